// Package unmount is the engine that takes down the mounts of any number of roots, for
// packages mount and cleanup. Read it in this order:
//
//	run.go       the loop: look, make a pass, wait, look again
//	look.go      the roots, and what their tree is now
//	decide.go    what to do with one mount; pure
//	schedule.go  in which order; pure
//	attempts.go  who makes the system calls, and what happens when one blocks
//	shares.go    which network or FUSE mount does not answer
//	records.go   what has happened to each mount, and the events
//	report.go    the errors, and the mounts that go only when their mount point is removed
//
// All state belongs to the calling goroutine. Each attempt is a task on a worker.
package unmount

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// An unmountLoop is one Unmount.
type unmountLoop struct {
	job  *Job
	pool *worker.Pool
	// tasksCtx ends with the Unmount. A blocked task that wakes after that starts nothing more.
	tasksCtx context.Context
	network  *networkChecker

	// The attempts that have started and not ended. Those that are not pending were left behind.
	tasks    []*worker.Task
	attempts map[*worker.Task]*attempt
	pending  int

	records    map[mountKey]*record
	twins      map[mountKey]twinPair // by the outside mount; kept only for listeners
	listings   int
	arrivals   int       // looks that found mounts nobody expected
	anyFailed  bool      // some attempt has failed or blocked
	retryStart time.Time // when the one retry budget began
	lastForce  time.Time // when a forced unmount last returned
}

// Unmount unmounts the tree. It adds no failure only if the last look found nothing to take but
// the tree's Leftovers, and no unmount was in flight after it. It touches nothing if refuses, which
// may be nil, objects to the first look.
func (j *Job) Unmount(refuses func() bool) {
	ctx, cancel := context.WithCancel(j.ctx)
	defer cancel()
	e := &unmountLoop{
		job: j, pool: j.first.Pool, tasksCtx: ctx, network: &networkChecker{ctx: ctx, checks: map[checkKey]*check{}},
		attempts: map[*worker.Task]*attempt{}, twins: map[mountKey]twinPair{},
	}
	done, interruption := e.run(refuses)
	if e.listings == 0 {
		j.failures.Add("unmount", j.first.Root.Path, interruption)
		return
	}
	cancel()
	e.pool.WaitBriefly(e.tasks...)
	e.wait(0)
	e.announceRemainingTwins(e.job.Tree.Table)
	if !done {
		e.report(interruption)
	}
}

// run ends when the work is done, when nothing is left to try, or with what interrupted it.
func (e *unmountLoop) run(refuses func() bool) (done bool, interruption error) {
	for {
		if err := e.refresh(); err != nil {
			return false, err
		}
		if e.listings == 1 && refuses != nil && refuses() {
			return true, nil
		}
		tried, changed := e.runPass()
		changed = e.awaitAfterForce() || changed
		if tried && e.job.ctx.Err() != nil {
			return false, e.job.ctx.Err()
		}
		pause, hope := e.nextPass()
		switch {
		case changed:
			e.wait(e.pauseForArrivals())
		case hope:
			e.wait(pause)
		case slices.ContainsFunc(e.tasks, e.isLiveFallback):
			e.wait(min(longestBlockedPause, e.pool.StallTimeout))
		case tried, e.job.Listing.VisibleOnly:
			// Look once more. A new child may be why a mount was busy, and a kept one may
			// have children that are to go.
		default:
			// An unmount can have left the table while its filesystem is still being
			// written. It may be another call's. Once it has ended, the look is stale.
			unmounts := e.job.inFlight()
			if len(unmounts) == 0 && !e.wait(0) {
				return len(e.job.Tree.UnmountOrder) == 0, nil
			}
			if slices.ContainsFunc(unmounts, func(t *worker.Task) bool { return e.job.await(t) != nil }) {
				return false, e.job.ctx.Err()
			}
			e.wait(0)
		}
	}
}

func (e *unmountLoop) refresh() error {
	var earlier []*mounttree.Node
	if e.listings > 0 {
		earlier = e.job.Tree.UnmountOrder
	}
	expectsMore := e.listings == 0 || e.job.Listing.VisibleOnly
	if err := e.job.loadTree(e.depthNeeded()); err != nil {
		return err
	}
	if i := slices.IndexFunc(e.job.Tree.UnmountOrder, func(n *mounttree.Node) bool { return n.OuterMount != nil }); i >= 0 && e.job.first.Config.AsMountUtils {
		e.listings = 0 // this one error says it all
		return diagnose.MountInsideError(e.job.Tree.UnmountOrder[i])
	}
	for _, t := range e.job.Targets {
		if base := e.job.Tree.Table.Node(t.Root.MountID); base != nil && base.ToUnmount() {
			t.Root.Close() // or its descriptor would keep that mount busy
		}
	}
	e.rememberTwins(earlier)
	e.updateRecords(expectsMore)
	e.cancelObsoleteAttempts()
	return nil
}

func (e *unmountLoop) depthNeeded() kernel.Depth {
	switch t := e.job.first; {
	case len(e.twins) > 0:
		return kernel.WholeTable // to tell which of them are left
	case e.anyFailed:
		return kernel.RelatedMounts
	case e.listings > 0, t.Config.Policy.Detach == FromStart, t.Config.Policy.Force == FromStart, len(e.job.Targets) > 1:
		return kernel.Subtree
	case len(t.Config.Keep) > 0, t.Config.Strict:
		return kernel.IndependentMounts
	}
	return kernel.VisibleMounts
}

// runPass takes down as much of the last look's tree as it can. A mount is attempted as soon
// as its children and whatever hid it have gone. It reports whether anything was attempted,
// and whether the table may have changed.
func (e *unmountLoop) runPass() (tried, changed bool) {
	order := newSchedule(e.job.Tree)
	offer := func(leaves []*mounttree.Node) {
		for _, a := range order.add(e.attemptsOn(leaves)) {
			a.record.history.err, a.record.history.blockedFor, a.record.refused = e.job.propagationError(a.node), 0, true
		}
	}
	offer(e.job.Tree.Leaves())
	// A caller's mounter is promised one call at a time. And where branches can change what
	// becomes of each other, the result has to be the same every time.
	atOnce := parallelAttempts
	if e.job.Mounter != nil || e.job.Tree.OrderMatters() {
		atOnce = 1
	}
	for {
		for e.job.ctx.Err() == nil && e.pending < atOnce {
			a := order.next(e.pending)
			if a == nil {
				break
			}
			e.start(a)
		}
		if e.pending == 0 {
			return tried, changed
		}
		r, _ := e.nextResult(context.Background()) // each attempt ends or is left behind, whatever becomes of ctx
		tried = true
		changed = changed || !r.skipped && (e.job.Listing.VisibleOnly || !errors.Is(r.err, syscall.EBUSY))
		switch {
		case r.late:
			e.recordLate(r)
		case r.attempt.makeRslave:
			e.recordRslave(r, order.rslaveEnded(r.attempt.node, r.err == nil))
		default:
			e.recordUnmount(r, e.job.Listing.VisibleOnly)
			if r.err == nil {
				offer(order.leavesAfter(r.attempt.node))
			}
		}
	}
}

// recordLate takes in the result of an attempt that was left behind. It frees no other
// mount: the next look does that.
func (e *unmountLoop) recordLate(r result) {
	switch {
	case isCancellation(r.err): // that it was blocked says more
	case r.attempt.makeRslave:
		e.recordRslave(r, nil)
	default:
		e.recordUnmount(r, false)
	}
}

// awaitAfterForce lets the blocked attempts return that force has just ended, and reports whether any
// has. They need that under IfBlocked, where force comes when they have used up all their time.
func (e *unmountLoop) awaitAfterForce() (woken bool) {
	until := e.lastForce.Add(longestBlockedPause)
	for len(e.tasks) > 0 && time.Now().Before(until) && e.job.ctx.Err() == nil {
		woken = e.wait(time.Until(until)) || woken
	}
	return woken
}

// wait holds back the next look, but not past the end of a blocked attempt or of the context.
// It reports whether an attempt has ended.
func (e *unmountLoop) wait(pause time.Duration) (ended bool) {
	ctx, cancel := context.WithTimeout(e.job.ctx, pause)
	defer cancel()
	for r, ok := e.nextResult(ctx); ok; r, ok = e.nextResult(ctx) {
		e.recordLate(r)
		ended = true
		cancel()
	}
	return ended
}
