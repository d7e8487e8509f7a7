package worker

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/sys"
)

// DefaultStallTimeout is how long the library waits for one blocked system call by default. It is
// this long because unmounting a healthy overlayfs can spend over a minute flushing data.
const DefaultStallTimeout = 2 * time.Minute

// A Pool runs the tasks of one call into the library. Only the goroutine that made that call may
// wait for the pool's tasks.
type Pool struct {
	// Namespace is the caller's mount namespace and root directory. All workers run in it.
	Namespace *sys.Namespace
	// StallTimeout is how long Run waits for a task that makes no progress.
	StallTimeout time.Duration
	// HasCustomMounter is set if the call uses a mounter that the user supplied. Such a mounter may
	// be a fake, which changes how Task.Claim and Pool.UnmountsInFlight treat the tasks of other calls.
	HasCustomMounter bool

	workers     *workerSet
	wake        chan struct{} // wakes Wait when a task ends or starts to wait for another task
	callerFuncs chan func()   // carries functions from Task.RunOnCaller to Wait, which calls them
	onPoll      func()        // if set, Wait calls it each time that it goes on waiting
}

// A workerSet holds the worker goroutines of one call. Several Pool values can use the same set;
// see WithStallTimeout and borrowPool.
type workerSet struct {
	idle   chan func(error) // idle workers receive their next function from this channel
	closed chan struct{}    // closed by Pool.Close to make the workers exit
	// users counts the open pools and live workers that use the Namespace. The last of them closes
	// the Namespace, which can be long after Pool.Close if a worker is blocked.
	users atomic.Int32
}

// Open returns a pool whose workers run in the mount namespace and root directory of the calling
// thread. The caller must close the pool.
func Open(stallTimeout time.Duration) (*Pool, error) {
	namespace, err := sys.CurrentNamespace()
	if err != nil {
		return nil, err
	}
	return newPool(namespace, stallTimeout, &workerSet{idle: make(chan func(error)), closed: make(chan struct{})}), nil
}

// newPool returns a pool that uses workers, and counts the pool as a user of namespace.
func newPool(namespace *sys.Namespace, stallTimeout time.Duration, workers *workerSet) *Pool {
	workers.users.Add(1)
	return &Pool{
		Namespace:    namespace,
		StallTimeout: stallTimeout,
		workers:      workers,
		wake:         make(chan struct{}, 1),
		callerFuncs:  make(chan func()),
	}
}

// WithStallTimeout returns a copy of p that uses the same workers but another StallTimeout. Close
// only the original pool, never the copy.
func (p Pool) WithStallTimeout(stallTimeout time.Duration) *Pool {
	p.StallTimeout = stallTimeout
	return &p
}

// Close tells the workers to exit, and does not wait for them. A worker that is blocked in a system
// call exits after that call returns.
func (p *Pool) Close() {
	close(p.workers.closed)
	p.release()
}

// release drops one reference to p.Namespace, and closes the Namespace if no reference is left.
func (p *Pool) release() {
	if p.workers.users.Add(-1) == 0 {
		p.Namespace.Close()
	}
}

// Go calls f on an idle worker, or on a new worker if none is idle, and does not wait for f. f
// receives a non-nil error if the worker could not enter the caller's mount namespace and root
// directory. Only the pool's owner, before Close, and the pool's running workers may call Go.
func (p *Pool) Go(f func(error)) {
	select {
	case p.workers.idle <- f:
	default:
		p.workers.users.Add(1)
		p.Namespace.Go(func(err error) { p.runWorker(f, err) })
	}
}

// runWorker is the main loop of a worker. It calls f, and then each function that Go hands to it,
// until the pool is closed. enterErr is the error, if any, from entering the caller's namespace.
func (p *Pool) runWorker(f func(error), enterErr error) {
	defer p.release()
	for {
		f(enterErr)
		select {
		case f = <-p.workers.idle:
		case <-p.workers.closed:
			return
		}
	}
}

// Start calls run on a worker, and returns the new task without waiting for it. To release the
// task's context, the caller must eventually call the task's Abandon or cancel ctx.
func (p *Pool) Start(ctx context.Context, run func(*Task) error) *Task {
	t, _ := p.StartUnless(ctx, Work{}, nil, run)
	return t
}

// StartUnless is Start for a task that claims the work w. If pick returns one of the other tasks,
// StartUnless starts nothing and returns that task. Task.ClaimAfter has the rules for pick.
func (p *Pool) StartUnless(ctx context.Context, w Work, pick func(others []*Task) *Task, run func(*Task) error) (t *Task, started bool) {
	// t.err keeps the value errGoexit only if run never returns to the assignment below.
	t = &Task{Namespace: p.Namespace, pool: p, ended: make(chan struct{}), err: errGoexit, seenAt: time.Now()}
	t.Ctx, t.Abandon = context.WithCancel(ctx)
	if other := t.register(&w, pick); other != nil {
		t.Abandon()
		return other, false
	}
	p.Go(func(err error) {
		defer t.end()
		if err == nil {
			err = run(t)
		}
		t.err = err
	})
	return t, true
}

// Wait is the watchdog. It waits until one of tasks has ended, or has made no progress for as long as
// limit, and then returns that task. It returns nil if ctx ends first. The tasks may belong to other
// calls. While it waits, Wait also calls the functions that the pool's tasks pass to RunOnCaller.
func (p *Pool) Wait(ctx context.Context, limit time.Duration, tasks ...*Task) *Task {
	for {
		var lastEnded chan struct{} // A task of another pool does not send on p.wake.
		for _, t := range tasks {
			if t.HasEnded() || t.StalledFor() >= limit {
				return t
			}
			lastEnded = t.ended
		}
		if p.onPoll != nil {
			p.onPoll()
		}
		select {
		case <-p.wake:
		case <-lastEnded:
		case <-time.After(min(pollInterval, p.StallTimeout)):
		case f := <-p.callerFuncs:
			f()
		case <-ctx.Done():
			return nil
		}
	}
}

// BlockedThreshold returns BlockedAfter, or the pool's StallTimeout if that is shorter. Pass it to
// Wait as the limit in order to move on to other work as soon as a task counts as blocked.
func (p *Pool) BlockedThreshold() time.Duration { return min(BlockedAfter, p.StallTimeout) }

// WaitBriefly waits until each of the abandoned tasks has ended or counts as blocked, for at most
// twice BlockedAfter in all. A task that is not blocked thereby gets time to end, so that it does
// nothing after the call into the library has returned.
func (p *Pool) WaitBriefly(tasks ...*Task) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*BlockedAfter)
	defer cancel()
	for _, t := range tasks {
		p.Wait(ctx, p.BlockedThreshold(), t)
	}
}

// Run calls run on a worker and returns run's error. Run stops waiting if ctx ends or if the task
// makes no progress for p.StallTimeout. It then returns an error that matches fault.ErrInFlight, or
// just ctx's error if the task is not blocked.
//
// After an error, run may still be running. So the caller may read the variables that run writes
// only if Run returns nil.
func (p *Pool) Run(ctx context.Context, run func(*Task) error) error {
	t := p.Start(ctx, run)
	defer t.Abandon()
	if err := p.Await(ctx, t); err != nil {
		return err
	}
	return t.Result()
}

// Await waits until t, which may belong to another call, has ended. It then returns nil, whatever
// t's result was. It gives up as Run does.
func (p *Pool) Await(ctx context.Context, t *Task) error {
	if p.Wait(ctx, p.StallTimeout, t) == nil {
		p.WaitBriefly(t)
	}
	if t.HasEnded() {
		return nil
	}
	return t.giveUpError(ctx.Err())
}

// RunExclusive is like Run, but does not call run while another task in the process is doing the
// same work w; see Task.Claim. Retrying on a dead server therefore leaves one thread blocked in the
// kernel, instead of one more for each retry.
func (p *Pool) RunExclusive(ctx context.Context, w Work, run func(*Task) error) error {
	return p.Run(ctx, WithClaim(w, run))
}
