package unmount

import (
	"context"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// This file puts the attempts of one pass in order. It also puts a make-rslave before each unmount
// that would otherwise propagate to a foreign mount. For example, on a host whose mounts are shared,
// as systemd leaves them:
//
//	mount --rbind /dev /sandbox/dev
//	umount /sandbox/dev/pts            # also unmounts the host's /dev/pts
//
// /sandbox/dev is a peer of /dev, and the kernel repeats an unmount under every peer and slave of the
// mount's parent. See mount_namespaces(7), and propagate_umount in fs/pnode.c. So a pass does this:
//
//	mount --make-rslave /sandbox/dev   # unmounts below it no longer propagate to /dev
//	umount /sandbox/dev/pts            # the host's /dev/pts stays
//	umount /sandbox/dev
//
// Package mounttree decides which unmounts need a make-rslave, and on which mount.

// A pass makes at most one attempt on each mount of one listing.
type pass struct {
	*loop
	atOnce  int            // how many attempts may run side by side
	running []*worker.Task // the attempts that have neither ended nor turned out to be blocked
	// awaitsRslave maps a mount to the unmounts that must wait until it is a recursive slave.
	awaitsRslave map[*mounttree.Node][]*attempt
	isRslave     map[*mounttree.Node]bool
}

// makePass unmounts as much of the last listing's tree as it can. It returns once each attempt has
// ended or is blocked.
func (l *loop) makePass() {
	// mount.Mounter promises a custom mounter one call at a time. Attempts also run one at a time if
	// an unmount in one branch can affect another branch, so that timing cannot change the outcome.
	p := pass{loop: l, atOnce: 1, awaitsRslave: map[*mounttree.Node][]*attempt{}, isRslave: map[*mounttree.Node]bool{}}
	if l.Mounter == nil && !l.Tree.OrderMatters() {
		// The sweep waits for a mount's children before it goes on to the next branch. Begin with the
		// mounts that wait for nothing, so that the branches are unmounted side by side.
		p.atOnce = parallelAttempts
		for _, n := range l.Tree.Leaves() {
			p.try(n)
		}
	}
	p.sweep(l.Tree.Outermost()...)
	p.awaitAllBut(0)
}

// sweep unmounts the siblings and the mounts inside them, in the tree's UnmountOrder.
func (p *pass) sweep(siblings ...*mounttree.Node) {
	for _, n := range siblings {
		if n.HiddenBy != nil && p.remains(n.HiddenBy) {
			continue // No path leads to n.
		}
		p.sweep(n.Children...)
		if !slices.ContainsFunc(n.Children, p.remains) {
			p.try(n)
		}
		// A make-rslave stops the propagation of every unmount inside n, so it also leaves behind
		// propagated copies that ought to be unmounted. Therefore it comes after all the unmounts
		// inside n that can do without it.
		if p.makeRslave(n) {
			p.sweep(n)
		}
	}
}

// remains reports whether n is still mounted, after waiting for a running attempt on n.
func (p *pass) remains(n *mounttree.Node) bool {
	r := p.records[n.ID]
	for r != nil && r.isRunning {
		p.awaitAllBut(len(p.running) - 1)
	}
	return r == nil || !r.gone
}

// try starts the next attempt for n, if there is one. n has no children, and no mount hides it.
func (p *pass) try(n *mounttree.Node) {
	r := p.records[n.ID]
	if r == nil || r.tried {
		return
	}
	p.awaitAllBut(p.atOnce - 1)
	if r.gone || p.ctx.Err() != nil {
		return
	}
	// The attempt may be on a mount around n, which gets one attempt and not one for each mount inside.
	a := p.nextAttempt(r)
	if a == nil || a.tried {
		return
	}
	a.tried = true
	switch outer, allowed := a.node.RslaveTarget(a.mode); {
	case !allowed:
		// The unmount may propagate to a foreign mount, and no make-rslave can safely prevent that.
		a.outcome = outcome{err: p.propagationError(a.node), refused: true}
	case outer != nil && !p.isRslave[outer]:
		p.awaitsRslave[outer] = append(p.awaitsRslave[outer], a)
	default:
		p.start(a)
	}
}

// makeRslave makes outer a recursive slave if some unmount waits for that, and reports whether it did.
// Those unmounts can then be tried.
func (p *pass) makeRslave(outer *mounttree.Node) bool {
	waiting := p.awaitsRslave[outer]
	if waiting == nil {
		return false
	}
	delete(p.awaitsRslave, outer)
	// A make-rslave is no part of its mount's unmount history, so it gets a record of its own.
	rslave := &attempt{record: p.newRecord(outer), waiting: waiting}
	p.awaitAllBut(0)
	p.start(rslave)
	p.awaitAllBut(0)
	p.isRslave[outer] = rslave.succeeded
	for _, a := range waiting {
		a.tried = !rslave.succeeded
	}
	return rslave.succeeded
}

// awaitAllBut waits until at most n attempts are running. An attempt that turns out to be blocked
// keeps its task, and the pass goes on without it.
func (p *pass) awaitAllBut(n int) {
	for len(p.running) > n {
		// This wait needs no deadline, because every attempt soon ends or counts as blocked.
		task := p.pool.Wait(context.Background(), p.pool.BlockedThreshold(), p.running...)
		p.running = slices.DeleteFunc(p.running, func(other *worker.Task) bool { return other == task })
		a := p.attempts[task]
		a.isRunning = false
		if task.HasEnded() {
			p.collect(task)
		} else {
			p.finish(a, outcome{err: fault.ErrInFlight, blocker: task})
		}
	}
}
