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
	// Patience is how long a task may be silent before it counts as blocked. A healthy
	// unmount takes well under a millisecond.
	Patience = 100 * time.Millisecond
	tick     = Patience / 4
)

// A Task is a worker as its work and its watchers see it. Its context ends when nobody
// waits for it any more, and from then on it starts nothing destructive.
type Task struct {
	context.Context
	Abandon context.CancelFunc
	View    *sys.View

	workers  *workers
	beats    atomic.Uint64
	toCaller chan func()

	mu        sync.Mutex
	seenBeats uint64
	seenAt    time.Time
	silence   time.Duration
	unpin     func()
}

// NewTask returns a task in the pool's view. Abandon must be called in the end.
func (p *Pool) NewTask(ctx context.Context) *Task {
	t := &Task{View: p.View, workers: p.workers}
	t.Context, t.Abandon = context.WithCancel(ctx)
	t.Beat()
	return t
}

// Beat shows that the task is not blocked.
func (t *Task) Beat() { t.beats.Add(1) }

// Silence returns for how long the task has been seen without a beat.
func (t *Task) Silence() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, beats := time.Now(), t.beats.Load()
	switch gap := now.Sub(t.seenAt); {
	case beats != t.seenBeats:
		t.silence = 0
	case t.silence < Patience:
		// A watcher that comes late was stopped, throttled or in the caller's code, and
		// the task may have had no CPU either. So only time under watch can show a block.
		t.silence += min(gap, tick)
	default:
		t.silence += gap
	}
	t.seenBeats, t.seenAt = beats, now
	if t.silence >= Patience && t.unpin != nil {
		go t.unpin() // closing a descriptor can block too
		t.unpin = nil
	}
	return t.silence
}

// IfBlocked makes a system call, and has unpin called if that blocks. It returns when both have.
func (t *Task) IfBlocked(call func() error, unpin func()) error {
	var unpinning sync.WaitGroup
	unpinning.Add(1)
	t.mu.Lock()
	t.unpin = func() { unpin(); unpinning.Done() }
	t.mu.Unlock()

	err := call()

	t.mu.Lock()
	called := t.unpin == nil
	t.unpin = nil
	t.mu.Unlock()
	if called {
		unpinning.Wait()
	}
	return err
}

// OnCaller has f called by the goroutine that waits in Do, unless that has stopped waiting.
// The task is not watched meanwhile, so f may take its time.
func (t *Task) OnCaller(f func()) {
	select {
	case t.toCaller <- f:
	case <-t.Done():
	}
}

// await waits until done is closed, ctx ends, or the task has been silent for limit.
func (t *Task) await(ctx context.Context, done <-chan struct{}, limit time.Duration, calls <-chan func()) error {
	watch := time.NewTicker(min(tick, limit))
	defer watch.Stop()
	for t.Silence() < limit {
		select {
		case <-done:
			return nil
		case f := <-calls:
			f()
			t.Beat() // it has been waiting for f, whatever another watcher has made of that
		case <-watch.C:
		case <-ctx.Done():
			return t.windDown(ctx.Err(), done, watch.C)
		}
	}
	return t.Blocked(nil)
}

// windDown gives a task that is not blocked a moment to notice that its context has ended,
// so that it does nothing after its caller has returned.
func (t *Task) windDown(ctxErr error, done <-chan struct{}, ticks <-chan time.Time) error {
	for range WindDownTicks {
		if t.Silence() >= Patience {
			return t.Blocked(ctxErr)
		}
		select {
		case <-done:
			return nil
		case <-ticks:
		}
	}
	return ctxErr
}

// WindDownTicks is the longest that a call outlasts its context. It is time enough to
// tell a blocked task from one that is about to end.
const WindDownTicks = int(2 * Patience / tick)

// Blocked describes the task's system call as unfinished. ctxErr may be nil.
func (t *Task) Blocked(ctxErr error) error {
	text := fmt.Sprintf("a system call is still running after %v", t.Silence().Round(time.Millisecond))
	if ctxErr != nil {
		text += ": " + ctxErr.Error()
	}
	hint := "a filesystem is flushing or frozen, or its disk or server does not answer; try again later"
	return fault.Wrap(fault.New(ctxErr, text, hint), fault.ErrInFlight)
}

// ErrGoexit is the result of work that ended its goroutine, as t.Fatal in a mock does.
var ErrGoexit = errors.New("the mounter ended its goroutine")

// A panicked carries a panic to the caller's goroutine.
type panicked struct{ resume func() }

func (panicked) Error() string { return "panicked" }

// Catch calls work, and then deliver with its result, however work ends.
func Catch(work func() error, deliver func(error)) {
	err := ErrGoexit
	defer func() {
		if value := recover(); value != nil {
			err = panicked{func() { panic(value) }}
		}
		deliver(err)
	}()
	err = work()
}

// Rethrow panics as the work did whose result err is, if it did.
func Rethrow(err error) {
	if p, ok := err.(panicked); ok { //nolint:errorlint // Catch delivers it bare
		p.resume()
	}
}
