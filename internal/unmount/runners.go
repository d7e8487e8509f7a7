package unmount

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// kernelRunners is how many unmounts run at once. Each waits for an RCU grace period,
	// which concurrent ones share.
	kernelRunners = 4
	// queueLength lets runners go from one attempt to the next without waking the engine.
	queueLength = 64
)

// A result is how an attempt ended, or that it has not.
type result struct {
	*attempt
	err error
	// blocked is how long the system call has been running that the attempt made or yielded to.
	blocked time.Duration
	// yielded is set if it was not made, and queued if that was for another mount's sake.
	yielded, queued bool
	// late is set on the second result of an attempt whose first said that it was blocked.
	late bool

	runner *runner
}

// runners make the attempts of one Run. They share one queue, so one that blocks holds up
// nothing but its own attempt.
type runners struct {
	ctx     context.Context
	pool    *worker.Pool
	request *Request

	queue     chan job
	results   chan result
	dismissed chan struct{}
	watchdog  *time.Ticker

	active, leftBehind []*runner
	pending            int // attempts that have started, and have had no result
	// extraPatience is for a mount whose attempt was left behind and then ended, as in a slow
	// share. If each were left behind, the next one's "blocked" would replace every real result.
	extraPatience map[key]time.Duration
}

type job struct {
	*attempt
	tree *mounttree.Tree
}

// A runner is a goroutine in the caller's mount namespace.
type runner struct {
	task *worker.Task
	// current is taken out by the runner when it ends the attempt, or else by the watchdog.
	// Whichever does so owes the result.
	current   atomic.Pointer[attempt]
	blockedIn *attempt // once it is left behind
}

func newRunners(ctx context.Context, pool *worker.Pool, request *Request) *runners {
	return &runners{
		ctx: ctx, pool: pool, request: request, watchdog: time.NewTicker(pool.Tick()), extraPatience: map[key]time.Duration{},
		queue: make(chan job, queueLength), results: make(chan result, queueLength), dismissed: make(chan struct{}),
	}
}

// haveRoom reports whether another attempt may start.
func (rs *runners) haveRoom(inOrder bool) bool {
	return rs.pending == 0 || !inOrder && rs.pending < queueLength
}

func (rs *runners) start(a *attempt, tree *mounttree.Tree) {
	rs.pending++
	rs.queue <- job{a, tree}
}

// next waits for the result of a pending attempt, or for a late one.
func (rs *runners) next() result {
	for {
		for len(rs.active) < min(rs.pending, kernelRunners) {
			r := &runner{task: rs.pool.NewTask(rs.ctx)}
			rs.active = append(rs.active, r)
			rs.pool.Go(func(viewErr error) { rs.run(r, viewErr) })
		}
		select {
		case r := <-rs.results:
			return rs.receive(r)
		case <-rs.watchdog.C:
			if r, found := rs.leaveBehind(); found {
				return r
			}
		}
	}
}

func (rs *runners) receive(r result) result {
	if r.late {
		rs.extraPatience[keyOf(&r.node.Mount)] += rs.patienceWith(r.attempt)
	} else {
		rs.pending--
	}
	if r.late || errors.Is(r.err, worker.ErrGoexit) {
		r.runner.task.Abandon()
		isIt := func(other *runner) bool { return other == r.runner }
		rs.active, rs.leftBehind = slices.DeleteFunc(rs.active, isIt), slices.DeleteFunc(rs.leftBehind, isIt)
	}
	worker.Rethrow(r.err)
	return r
}

// patienceWith returns how long an attempt may be silent before it is left behind.
func (rs *runners) patienceWith(a *attempt) time.Duration {
	return min(rs.pool.Patience()+rs.extraPatience[keyOf(&a.node.Mount)], rs.pool.Limit)
}

// leaveBehind is the watchdog. It stops waiting for the first runner that it finds blocked.
func (rs *runners) leaveBehind() (r result, found bool) {
	for i, each := range rs.active {
		a := each.current.Load()
		if a == nil {
			continue
		}
		if silence := each.task.Silence(); silence >= rs.patienceWith(a) && each.current.CompareAndSwap(a, nil) {
			each.blockedIn = a
			rs.active, rs.leftBehind = slices.Delete(rs.active, i, i+1), append(rs.leftBehind, each)
			rs.pending--
			return result{attempt: a, err: each.task.Blocked(nil), blocked: silence}, true
		}
	}
	return result{}, false
}

// await returns the late results that there are, after waiting that long for one.
func (rs *runners) await(pause time.Duration) (late []result) {
	if pause > 0 {
		select {
		case r := <-rs.results:
			late = append(late, rs.receive(r))
		case <-time.After(pause):
		case <-rs.ctx.Done():
		}
	}
	rs.watchdog.Reset(rs.pool.Tick())
	for len(rs.results) > 0 {
		late = append(late, rs.receive(<-rs.results))
	}
	return late
}

// isRescuing reports whether a share's force or detach, made for a mount inside it, has been
// left behind and is still worth waiting for. The way to it may lead through a slow share.
func (rs *runners) isRescuing() bool {
	return slices.ContainsFunc(rs.leftBehind, func(r *runner) bool {
		return r.blockedIn.overtakes && r.task.Err() == nil && r.task.Silence() < rs.pool.Limit
	})
}

// abandonPointless ends the context of each blocked attempt that has nothing left to do.
// The kernel's needs its mount. Another mounter's may be flushing one that has left the
// table, and is only taken to be stuck in a lookup if the share around that has gone too.
func (rs *runners) abandonPointless(table *mounttree.Table) {
	for _, r := range rs.leftBehind {
		n := r.blockedIn.node
		if via := n.Via(); !table.Lists(n.Mount) && (rs.request.Mounter == nil || via != nil && !table.Lists(via.Mount)) {
			r.task.Abandon()
		}
	}
}

// windDown abandons the runners that were left behind, and gives those that are not blocked
// any more a moment to deliver their results.
func (rs *runners) windDown(note func(result)) {
	for _, r := range rs.leftBehind {
		r.task.Abandon()
	}
	isAwake := func(r *runner) bool { return r.task.Silence() < rs.pool.Patience() }
	for ticks := 0; ticks < worker.WindDownTicks && slices.ContainsFunc(rs.leftBehind, isAwake); {
		select {
		case r := <-rs.results:
			note(rs.receive(r))
		case <-rs.watchdog.C:
			ticks++
		}
	}
}

// dismiss ends the runners. A blocked one ends when it wakes, and starts nothing more.
func (rs *runners) dismiss() {
	for _, r := range slices.Concat(rs.active, rs.leftBehind) {
		r.task.Abandon()
	}
	rs.watchdog.Stop()
	close(rs.queue)
	close(rs.dismissed)
}

// run is a runner's goroutine.
func (rs *runners) run(r *runner, viewErr error) {
	for j := range rs.queue {
		outcome := result{attempt: j.attempt, runner: r}
		r.task.Beat()
		r.current.Store(j.attempt)
		worker.Catch(func() error {
			if viewErr != nil {
				return viewErr
			}
			if err := rs.register(r.task, j, &outcome); err != nil {
				return err
			}
			return rs.call(r.task, j.attempt)
		}, func(err error) {
			r.task.Unregister()
			outcome.err, outcome.late = err, !r.current.CompareAndSwap(j.attempt, nil)
			select {
			case rs.results <- outcome:
			case <-rs.dismissed:
			}
		})
		if outcome.late {
			return
		}
	}
}

func (rs *runners) call(t *worker.Task, a *attempt) error {
	switch mounter := rs.request.Mounter; {
	case mounter == nil && a.cut:
		return kernel.MakeSlave(t, a.node.Mount)
	case rs.request.UnmountPath != nil:
		if err := kernel.Check(t, a.node.Mount); err != nil {
			return err
		}
		if err := t.BeginUnmount(); err != nil {
			return err
		}
		return rs.request.UnmountPath(a.node.Path)
	case mounter == nil:
		return kernel.Unmount(t, a.node.Mount, a.mode)
	case a.cut:
		return mounter.MakeSlave(t.Context, a.node.Mount)
	default:
		if err := t.BeginUnmount(); err != nil {
			return err
		}
		return mounter.Unmount(t.Context, a.node.Mount, a.mode)
	}
}
