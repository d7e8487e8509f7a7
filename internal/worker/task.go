package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
)

const (
	// BlockedAfter is how long a task may make no progress before it counts as blocked. A healthy
	// unmount takes well under a millisecond.
	BlockedAfter = 100 * time.Millisecond
	// pollInterval is how often Pool.Wait checks its tasks for progress.
	pollInterval = BlockedAfter / 4
)

// errGoexit is the result of a task whose function called runtime.Goexit instead of returning, as
// happens when a mock mounter calls t.Fatal.
var errGoexit = errors.New("the mounter ended its goroutine")

// A Task is one run of a function on a worker. The function receives its Task, and uses the Task to
// report progress and to learn whether anybody still waits for the result.
type Task struct {
	// Ctx ends when the task is abandoned, which means that nobody waits for it any more. From then
	// on the task must not start a destructive system call.
	Ctx context.Context
	// Abandon cancels Ctx. It cannot interrupt a system call that has already begun.
	Abandon context.CancelFunc
	// Namespace is the mount namespace and root directory that the task runs in.
	Namespace *sys.Namespace
	// Work is the work that the task has most recently claimed. It is written under registry.mu.
	Work Work
	// inFlight is set once the task has begun an unmount. It is guarded by registry.mu.
	inFlight bool

	pool     *Pool
	ended    chan struct{}        // closed when the task's function has finished
	err      error                // the function's result, valid once ended is closed
	repanic  func()               // if the function panicked, panics again with the same value
	waitsFor atomic.Pointer[Task] // the other task, while this task is in waitUntil
	progress atomic.Uint64        // the number of calls to NoteProgress

	// mu guards the fields below, which StalledFor uses to detect that the task is blocked.
	mu           sync.Mutex
	seenProgress uint64        // the value of progress when StalledFor last sampled it
	seenAt       time.Time     // when StalledFor last sampled progress
	stalled      time.Duration // how long the task has been seen to make no progress
	onBlocked    func()        // set by ReleaseIfBlocked, and called once if the task blocks
}

// end removes the task from the registry and announces that the task has ended. It must be called
// by defer, so that it also runs after runtime.Goexit and can save a panic for Result.
func (t *Task) end() {
	if value := recover(); value != nil {
		t.repanic = func() { panic(value) }
	}
	t.register(nil, nil)
	close(t.ended)
	t.wakeCaller()
}

// wakeCaller makes Pool.Wait check its tasks at once. It never blocks.
func (t *Task) wakeCaller() {
	select {
	case t.pool.wake <- struct{}{}:
	default:
	}
}

// HasEnded reports whether the task's function has finished, by returning or otherwise.
func (t *Task) HasEnded() bool {
	select {
	case <-t.ended:
		return true
	default:
		return false
	}
}

// Result returns the error from the task's function. If the function panicked, Result panics with
// the same value on the calling goroutine. Call Result only after the task has ended.
func (t *Task) Result() error {
	if t.repanic != nil {
		t.repanic()
	}
	return t.err
}

// HasCustomMounter reports whether the task belongs to a call with a user-supplied mounter.
func (t *Task) HasCustomMounter() bool { return t.pool.HasCustomMounter }

// StallTimeout returns the StallTimeout of the task's pool.
func (t *Task) StallTimeout() time.Duration { return t.pool.StallTimeout }

// NoteProgress tells the watchdog that the task is not blocked. A task that makes many system calls
// calls NoteProgress between them, so that the timeouts apply to each call and not to their sum.
func (t *Task) NoteProgress() { t.progress.Add(1) }

// StalledFor returns how long the task has been seen to make no progress. For a task that is waiting
// for another task, it returns the other task's value.
//
// The time is measured by calling StalledFor repeatedly, as Pool.Wait does. Once the time reaches
// BlockedAfter, StalledFor also starts the release function given to ReleaseIfBlocked, if any.
func (t *Task) StalledFor() time.Duration {
	if other := t.waitsFor.Load(); other != nil {
		return other.StalledFor()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	progress := t.progress.Load()
	progressed := progress != t.seenProgress
	switch gap := now.Sub(t.seenAt); {
	case progressed && gap < pollInterval:
		// Take no new sample until pollInterval has passed, so that frequent calls to StalledFor do
		// not start the count any earlier.
		return 0
	case progressed:
		t.stalled = 0
	case t.stalled < BlockedAfter:
		// Count at most one pollInterval for each sample. A longer gap means that the watching
		// goroutine was stopped, throttled or running the user's code, and the task may have had no
		// CPU time either. Such a gap is no evidence of a blocked system call.
		t.stalled += min(gap, pollInterval)
	default:
		// The task is already known to be blocked, so the whole gap counts.
		t.stalled += gap
	}
	t.seenProgress = progress
	t.seenAt = now
	if t.stalled >= BlockedAfter && t.onBlocked != nil {
		// onBlocked closes a descriptor, which can block too, so it gets a goroutine of its own.
		go t.onBlocked()
		t.onBlocked = nil
	}
	return t.stalled
}

// waitUntil makes t wait for other, or for a part of other's work, until done is closed. other may
// belong to another call into the library. If t is abandoned first, waitUntil returns the error of
// t's context, which also matches fault.ErrInFlight if other is blocked.
func (t *Task) waitUntil(done <-chan struct{}, other *Task) error {
	t.waitsFor.Store(other)
	defer t.waitsFor.Store(nil)
	defer t.NoteProgress()
	t.wakeCaller()
	select {
	case <-done:
		return nil
	case <-t.Ctx.Done():
		return other.giveUpError(t.Ctx.Err())
	}
}

// ReleaseIfBlocked runs call and returns its error. If the task comes to count as blocked during
// call, release is run on another goroutine, for example to close a descriptor that keeps a mount
// busy. In that case ReleaseIfBlocked returns only after release has finished too.
func (t *Task) ReleaseIfBlocked(call func() error, release func()) error {
	released := make(chan struct{})
	t.swapOnBlocked(func() {
		release()
		close(released)
	})
	err := call()
	if t.swapOnBlocked(nil) == nil {
		// StalledFor has cleared onBlocked, which means that it has started release.
		<-released
	}
	return err
}

// swapOnBlocked sets t.onBlocked to f and returns the previous value.
func (t *Task) swapOnBlocked(f func()) (old func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old = t.onBlocked
	t.onBlocked = f
	return old
}

// RunOnCaller hands f to the goroutine that is waiting for the task in Pool.Wait, which calls f.
// This is how the user's event handlers come to run on the user's own goroutine. RunOnCaller does
// not wait for f to finish, and may drop f if the task has been abandoned. The time that f takes
// does not count as a stall of the task.
func (t *Task) RunOnCaller(f func()) {
	call := func() {
		f()
		t.NoteProgress()
	}
	select {
	case t.pool.callerFuncs <- call:
	case <-t.Ctx.Done():
	}
}

// giveUpError returns the error of a caller that stops waiting for t. ctxErr is the error of that
// caller's context, which is all that there is to say unless t is blocked.
func (t *Task) giveUpError(ctxErr error) error {
	stalled := t.StalledFor()
	if ctxErr != nil && stalled < BlockedAfter {
		return ctxErr
	}
	return InFlightError(stalled, ctxErr)
}

// InFlightError returns an error that says how long a system call has been running. The error matches
// fault.ErrInFlight, and also ctxErr if ctxErr is not nil.
func InFlightError(blockedFor time.Duration, ctxErr error) error {
	text := fmt.Sprintf("a system call is still running after %v", blockedFor.Round(time.Millisecond))
	if ctxErr != nil {
		text += ": " + ctxErr.Error()
	}
	hint := "a filesystem is flushing or frozen, or its disk or server does not answer; try again later"
	return fault.Wrap(fault.New(ctxErr, text, hint), fault.ErrInFlight)
}
