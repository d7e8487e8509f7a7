// Package unmount is the engine that takes down a tree of mounts, for packages mount and
// cleanup. Read it in this order:
//
//	run.go       the loop: look, make a pass, wait, look again
//	look.go      what the tree is now
//	decide.go    what to do with one mount; pure
//	schedule.go  in which order; pure
//	runners.go   who makes the system calls, and what happens when one blocks
//	yield.go     when an attempt waits for another, of this call or any other
//	shares.go    which network or FUSE mount does not answer
//	records.go   what has happened to each mount, and the events
//	leftovers.go mounts that go only when their mount point is removed
//	report.go    the errors
//
// All state belongs to the calling goroutine. A runner gets an attempt, and sends back
// its result.
package unmount

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Request says what to unmount.
type Request struct {
	Config
	Root rootpath.Root
	// Describe makes the typed error for one failure.
	Describe func(op, path string, cause error) error
}

// An engine is one Run.
type engine struct {
	ctx     context.Context
	pool    *worker.Pool
	request *Request
	records *records
	runners *runners

	tree  *mounttree.Tree // of the last look
	depth kernel.Depth    // which that showed
}

// Run unmounts the tree, and returns it as the last look saw it. The error is nil only if
// that look found nothing to take but the tree's Leftovers, and no unmount was in flight after it.
func Run(ctx context.Context, pool *worker.Pool, request Request) (*mounttree.Tree, error) {
	e := &engine{ctx: ctx, pool: pool, request: &request, records: newRecords(&request.Config), runners: newRunners(ctx, pool, &request)}
	e.records.shares = newShares(ctx, pool)
	defer e.runners.dismiss()
	done, interruption := e.loop()
	if e.tree == nil {
		return nil, request.Describe("unmount", request.Root.Path, interruption)
	}
	e.runners.windDown(e.noteLate)
	e.records.announceCopies(e.tree.Table)
	if done {
		return e.tree, nil
	}
	return e.tree, e.report(interruption)
}

// loop ends when the work is done, when nothing is left to try, or with what interrupted it.
func (e *engine) loop() (done bool, interruption error) {
	for {
		if err := e.look(); err != nil {
			return false, err
		}
		tried, changed := e.pass()
		if e.awaitWoken(); tried && e.ctx.Err() != nil {
			return false, e.ctx.Err()
		}
		pause, hope := e.records.nextPass(e.tree)
		switch {
		case changed:
			e.wait(e.records.pauseForArrivals())
		case hope:
			e.wait(pause)
		case e.runners.isRescuing():
			e.wait(min(longestBlockedPause, e.request.StallTimeout))
		case tried, e.depth < kernel.Subtree:
			// Look once more. A new child may be why a mount was busy, and a kept one may
			// have children that are to go.
		default:
			// An unmount can have left the table while its filesystem is still being
			// written. It may be another call's. Once it has ended, the look is stale.
			unmounts := e.pool.InFlight(e.tree.Root(), e.request.Owner)
			if len(unmounts) == 0 {
				return len(e.tree.Order) == 0, nil
			}
			for _, unmount := range unmounts {
				if e.pool.Await(e.ctx, unmount) != nil {
					return false, e.ctx.Err()
				}
			}
			e.wait(0)
		}
	}
}

func (e *engine) look() error {
	tree, depth, err := e.request.lookAtTree(e.ctx, e.pool, e.depthNeeded(), e.tree)
	if err != nil {
		return err
	}
	if err := e.request.refuseInner(tree); err != nil {
		return err
	}
	var seenWithoutTwins []*mounttree.Node
	if e.tree != nil && e.depth < kernel.Surroundings {
		seenWithoutTwins = e.tree.Order
	}
	e.records.noteTwins(tree, seenWithoutTwins)
	e.records.update(tree, e.depth < kernel.Subtree)
	e.runners.abandonPointless(tree.Table)
	e.tree, e.depth = tree, depth
	return nil
}

func (e *engine) depthNeeded() kernel.Depth {
	switch r := e.request; {
	case len(e.records.twins) > 0:
		return kernel.Everything // to tell which of them are left
	case e.records.troubled:
		return kernel.Surroundings
	case e.tree != nil, r.Detach == FromStart, r.Force == FromStart, r.UnmountPath != nil:
		return kernel.Subtree
	case len(r.Keep) > 0, r.Strict:
		return kernel.Apart
	}
	return kernel.InSight
}

// pass takes down as much of the last look's tree as it can. A mount is attempted as soon
// as its children and whatever hid it have gone. It reports whether anything was attempted,
// and whether the table may have changed.
func (e *engine) pass() (tried, changed bool) {
	order := newSchedule(e.tree, e.request.Strict)
	offer := func(leaves []*mounttree.Node) {
		for _, refused := range order.add(e.records.attemptsOn(e.tree, leaves)) {
			refused.record.refuse(e.request.uncuttable(refused.node))
		}
	}
	offer(e.tree.Leaves())
	// A caller's mounter is promised one call at a time. And where branches can change what
	// becomes of each other, the result has to be the same every time.
	inOrder := e.request.Mounter != nil || e.request.UnmountPath != nil || e.tree.OrderMatters()
	for {
		for e.ctx.Err() == nil && e.runners.haveRoom(inOrder) {
			a := order.next(e.runners.pending)
			if a == nil {
				break
			}
			e.runners.start(a, e.tree)
		}
		if e.runners.pending == 0 {
			return tried, changed
		}
		r := e.runners.next()
		tried = true
		changed = changed || !r.yielded && (e.depth < kernel.Subtree || !errors.Is(r.err, syscall.EBUSY))
		switch {
		case r.late:
			e.noteLate(r)
		case r.cut:
			e.records.noteCut(r, order.cutEnded(r.node, r.err == nil))
		default:
			if e.records.note(r, e.depth < kernel.Subtree); r.err == nil {
				offer(order.freedBy(r.node))
			}
		}
	}
}

// noteLate takes in the result of an attempt that was left behind. It frees no other
// mount: the next look does that.
func (e *engine) noteLate(r result) {
	switch {
	case isCancellation(r.err): // that it was blocked says more
	case r.cut:
		e.records.noteCut(r, nil)
	default:
		e.records.note(r, false)
	}
}

// awaitWoken lets the blocked attempts return that force has just ended. They need that under
// IfBlocked alone, where force comes when they have used up all their time.
func (e *engine) awaitWoken() {
	until := e.records.lastForce.Add(longestBlockedPause)
	for e.request.Force == IfBlocked && len(e.runners.leftBehind) > 0 && time.Now().Before(until) && e.ctx.Err() == nil {
		e.wait(time.Until(until))
	}
}

// wait holds back the next look, but not past the end of a blocked attempt or of the context.
func (e *engine) wait(pause time.Duration) {
	for _, r := range e.runners.await(pause) {
		e.noteLate(r)
	}
}
