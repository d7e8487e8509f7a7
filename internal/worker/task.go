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
	// BlockedAfter is how long a task may be silent before it counts as blocked. A healthy
	// unmount takes well under a millisecond.
	BlockedAfter = 100 * time.Millisecond
	pollInterval = BlockedAfter / 4
)

// errGoexit is the result of work that ended its goroutine, as t.Fatal in a mock does.
var errGoexit = errors.New("the mounter ended its goroutine")

// A Task is one function at work on a worker. Its context ends when nobody waits for it any
// more, and from then on it starts nothing destructive.
type Task struct {
	Ctx       context.Context
	Abandon   context.CancelFunc
	Namespace *sys.Namespace
	// Work is what it has last claimed. Like inFlight, it changes under the registry's lock.
	Work     Work
	inFlight bool

	pool     *Pool
	ended    chan struct{}
	err      error
	repanic  func()
	waitsFor atomic.Pointer[Task]
	progress atomic.Uint64

	mu           sync.Mutex
	seenProgress uint64
	seenAt       time.Time
	stalled      time.Duration
	onBlocked    func()
}

// end is deferred, so that it also sees a panic and runtime.Goexit.
func (t *Task) end() {
	if value := recover(); value != nil {
		t.repanic = func() { panic(value) }
	}
	t.register(nil, nil)
	close(t.ended)
	t.wakeCaller()
}

func (t *Task) wakeCaller() {
	select {
	case t.pool.wake <- struct{}{}:
	default:
	}
}

// HasEnded reports whether the task's function has returned.
func (t *Task) HasEnded() bool {
	select {
	case <-t.ended:
		return true
	default:
		return false
	}
}

// Result returns what the function of an ended task returned, or panics as that did.
func (t *Task) Result() error {
	if t.repanic != nil {
		t.repanic()
	}
	return t.err
}

// HasCustomMounter reports whether the task's call has a mounter of the caller's own.
func (t *Task) HasCustomMounter() bool { return t.pool.HasCustomMounter }

// NoteProgress shows that the task is not blocked.
func (t *Task) NoteProgress() { t.progress.Add(1) }

// StalledFor returns for how long the task has been seen without a beat. A task that waits for
// another is as silent as that one.
func (t *Task) StalledFor() time.Duration {
	if other := t.WaitsFor(); other != nil {
		return other.StalledFor()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now, beats := time.Now(), t.progress.Load()
	switch gap := now.Sub(t.seenAt); {
	case beats != t.seenProgress && gap < pollInterval: // the count starts at a tick, however often it is asked
		return 0
	case beats != t.seenProgress:
		t.stalled = 0
	case t.stalled < BlockedAfter:
		// A watcher that comes late was stopped, throttled or in the caller's code, and
		// the task may have had no CPU either. So only time under watch can show a block.
		t.stalled += min(gap, pollInterval)
	default:
		t.stalled += gap
	}
	t.seenProgress, t.seenAt = beats, now
	if t.stalled >= BlockedAfter && t.onBlocked != nil {
		go t.onBlocked() // closing a descriptor can block too
		t.onBlocked = nil
	}
	return t.stalled
}

// WaitsFor returns the task that this one is waiting for, or nil.
func (t *Task) WaitsFor() *Task { return t.waitsFor.Load() }

// WaitFor holds the task until another has ended. The other may belong to any call.
func (t *Task) WaitFor(other *Task) error {
	t.waitsFor.Store(other)
	defer t.waitsFor.Store(nil)
	defer t.NoteProgress()
	t.wakeCaller()
	select {
	case <-other.ended:
		return nil
	case <-t.Ctx.Done():
	}
	if other.StalledFor() < BlockedAfter {
		return t.Ctx.Err()
	}
	return other.InFlightError(t.Ctx.Err())
}

// ReleaseIfBlocked makes a system call, and has unpin called if that blocks. It returns when both have.
func (t *Task) ReleaseIfBlocked(call func() error, unpin func()) error {
	unpinned := make(chan struct{})
	t.swapOnBlocked(func() {
		unpin()
		close(unpinned)
	})
	err := call()
	if t.swapOnBlocked(nil) == nil { // Silence has taken it
		<-unpinned
	}
	return err
}

func (t *Task) swapOnBlocked(unpin func()) (old func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old, t.onBlocked = t.onBlocked, unpin
	return old
}

// RunOnCaller has f called by the goroutine that waits for the task, unless that has stopped waiting.
// The time that f takes is no silence of the task's.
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

// InFlightError describes the task's system call as unfinished. ctxErr may be nil.
func (t *Task) InFlightError(ctxErr error) error {
	text := fmt.Sprintf("a system call is still running after %v", t.StalledFor().Round(time.Millisecond))
	if ctxErr != nil {
		text += ": " + ctxErr.Error()
	}
	hint := "a filesystem is flushing or frozen, or its disk or server does not answer; try again later"
	return fault.Wrap(fault.New(ctxErr, text, hint), fault.ErrInFlight)
}
