// Package worker runs calls that may block for ever, so that the caller can always return.
// They run in the caller's mount namespace and root. One that is left behind is remembered,
// so that calling again does not block another thread.
//
// Read pool.go first: Start runs a task, and Wait is the one watchdog. task.go says how a task
// is seen to be blocked, and registry.go what the tasks of all calls know of each other.
package worker

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/sys"
)

// DefaultStallTimeout is how long one blocked system call is waited for. A healthy
// overlay can flush for over a minute.
const DefaultStallTimeout = 2 * time.Minute

// A Pool is the workers of one call into the library. Only the calling goroutine waits on it.
type Pool struct {
	Namespace *sys.Namespace
	// StallTimeout is how long a task may go without a sign of life before it is left behind.
	StallTimeout time.Duration
	// HasCustomMounter is set for a call with a mounter of the caller's own. See Task.Claim.
	HasCustomMounter bool

	workers     *workerSet
	wake        chan struct{} // a task has ended, or has begun to wait for another
	callerFuncs chan func()   // see Task.OnCaller
}

type workerSet struct {
	idle   chan func(error)
	closed chan struct{}
	users  atomic.Int32 // of the view: the caller, and every worker
}

// Open starts a pool in the view of the calling thread.
func Open(limit time.Duration) (*Pool, error) {
	view, err := sys.CurrentNamespace()
	if err != nil {
		return nil, err
	}
	return newPool(view, limit, &workerSet{idle: make(chan func(error)), closed: make(chan struct{})}), nil
}

func newPool(view *sys.Namespace, limit time.Duration, w *workerSet) *Pool {
	w.users.Add(1)
	return &Pool{Namespace: view, StallTimeout: limit, workers: w, wake: make(chan struct{}, 1), callerFuncs: make(chan func())}
}

// WithStallTimeout returns the same pool with another limit. Only p is to be closed.
func (p Pool) WithStallTimeout(limit time.Duration) *Pool {
	p.StallTimeout = limit
	return &p
}

// Close ends the workers; a blocked one ends when it wakes.
func (p *Pool) Close() {
	close(p.workers.closed)
	p.release()
}

func (p *Pool) release() {
	if p.workers.users.Add(-1) == 0 {
		p.Namespace.Close()
	}
}

// Go calls f on a worker, with an error if that could not enter the view. Only
// the pool's owner, before Close, and its running workers may call Go.
func (p *Pool) Go(f func(error)) {
	select {
	case p.workers.idle <- f:
	default:
		p.workers.users.Add(1)
		p.Namespace.Go(func(err error) { p.runWorker(f, err) })
	}
}

func (p *Pool) runWorker(f func(error), err error) {
	defer p.release()
	for {
		f(err)
		select {
		case f = <-p.workers.idle:
		case <-p.workers.closed:
			return
		}
	}
}

// Start has a worker call run. The task has to be abandoned in the end, or ctx has to end.
func (p *Pool) Start(ctx context.Context, run func(*Task) error) *Task {
	t := &Task{Namespace: p.Namespace, pool: p, ended: make(chan struct{}), err: errGoexit, seenAt: time.Now()}
	t.Ctx, t.Abandon = context.WithCancel(ctx)
	t.NoteProgress()
	p.Go(func(err error) {
		defer t.end()
		if err == nil {
			err = run(t)
		}
		t.err = err
	})
	return t
}

// Wait is the watchdog. It returns the first of the pool's tasks that has ended, or has been
// silent for as long as limit says. It returns nil if ctx ends before that.
func (p *Pool) Wait(ctx context.Context, limit func(*Task) time.Duration, tasks ...*Task) *Task {
	for {
		for _, t := range tasks {
			if t.HasEnded() || t.StalledFor() >= limit(t) {
				return t
			}
		}
		select {
		case <-p.wake:
		case <-time.After(min(pollInterval, p.StallTimeout)):
		case f := <-p.callerFuncs:
			f()
		case <-ctx.Done():
			return nil
		}
	}
}

// BlockedThreshold is the limit for Wait when other work is waiting.
func (p *Pool) BlockedThreshold(*Task) time.Duration { return min(BlockedAfter, p.StallTimeout) }

// WaitBriefly gives abandoned tasks a moment to end, so that they do nothing after the call has
// returned. That is time enough to tell a blocked task from one that is about to end.
func (p *Pool) WaitBriefly(tasks ...*Task) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*BlockedAfter)
	defer cancel()
	for _, t := range tasks {
		p.Wait(ctx, p.BlockedThreshold, t)
	}
}

// Run starts a task and waits until it returns, ctx ends, or it has been silent for the
// pool's limit. What run stores may be read only if Run returns nil.
func (p *Pool) Run(ctx context.Context, run func(*Task) error) error {
	t := p.Start(ctx, run)
	defer t.Abandon()
	if p.Wait(ctx, func(*Task) time.Duration { return p.StallTimeout }, t) == nil {
		p.WaitBriefly(t)
	}
	switch {
	case t.HasEnded():
		return t.Result()
	case ctx.Err() != nil && t.StalledFor() < BlockedAfter:
		return ctx.Err()
	}
	return t.InFlightError(ctx.Err())
}

// RunExclusive is Run for a task that first claims w. So calling again and again on a dead server blocks
// no more threads.
func (p *Pool) RunExclusive(ctx context.Context, w Work, run func(*Task) error) error {
	return p.Run(ctx, WithClaim(w, run))
}
