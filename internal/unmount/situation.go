package unmount

import (
	"errors"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/mounttree"
)

// This file connects the loop to Policy.next: it gathers the facts about a mount, and turns the step
// that Policy.next chooses into an attempt. A leaf is a mount that can be tried now, because it has
// no children and no other mount hides it.

// attemptsOn returns the next attempt for each of the leaves that still has something to try.
func (l *unmountLoop) attemptsOn(leaves []*mounttree.Node) (attempts []*attempt) {
	for _, n := range leaves {
		// The time affects only the step's delay, which is not used here.
		next := l.decide(n, time.Time{})
		if next.ancestor != nil {
			outer := &l.recordOf(next.ancestor).history
			// Mark the ancestor now, so that it gets one attempt and not one for each mount inside
			// it.
			outer.triedForInner = true
			// The system calls that MNT_FORCE aborts keep the ancestor busy for a moment, so it may
			// have to be forced again. IfBlocked allows that only if the ancestor counts as timed
			// out too.
			outer.timedOut = outer.timedOut || l.recordOf(n).history.timedOut
			n = next.ancestor
		}
		if next.attempt {
			a := &attempt{node: n, mode: next.mode, bypassBlocked: next.bypassBlocked, record: l.recordOf(n)}
			attempts = append(attempts, a)
		}
	}
	return attempts
}

// nextPass reports whether another pass over the same tree would attempt anything. If so, pause is
// the time until the earliest of those attempts is due.
func (l *unmountLoop) nextPass() (pause time.Duration, worthRetrying bool) {
	now := time.Now()
	for _, n := range l.job.Tree.Leaves() {
		if next := l.decide(n, now); next.attempt && (!worthRetrying || next.delay < pause) {
			pause = next.delay
			worthRetrying = true
		}
	}
	return pause, worthRetrying
}

// decide gathers the history and the situation of the leaf n, and returns the step that the policy
// chooses. It may start a statfs or a path lookup to find out which network mount is hung.
func (l *unmountLoop) decide(n *mounttree.Node, now time.Time) step {
	r := l.recordOf(n)
	r.history.timedOut = r.history.timedOut || l.network.isHung(n)
	h := r.history
	target := r.target
	policy := target.Config.Policy
	s := situation{
		retryUntil: l.retryStart.Add(policy.RetryBusy),
		mayForce:   policy.Force != Never && l.job.Tree.MayForce(n),
	}
	if h.err == nil {
		// The remaining facts matter only after a failure.
		return policy.next(h, s, now)
	}

	blocking, blockedFor := l.blockingNetworkMount(n, r)
	if blocking != nil {
		s.networkMount = &ancestor{
			node:          blocking,
			mayForce:      l.job.Tree.MayForce(blocking),
			triedForInner: l.recordOf(blocking).history.triedForInner,
		}
	}
	if blockedFor > 0 {
		// Judge the network mount by how long the lookup inside it has been blocked. The attempt on
		// n may have spent its time in a different network mount. h is a copy, so the record is
		// unchanged.
		h.blockedFor = blockedFor
		h.timedOut = blockedFor >= policy.StallTimeout
	}
	if n.IsNetwork() && !l.job.Mounter.IsMounttestFake() && policy.needsPing(h, s) {
		s.pingServer = func() checkStatus { return l.network.pingServer(target.Pool, n) }
	}
	if outer := l.detachableOuterMount(n); outer != nil {
		s.outerMount = &ancestor{node: outer, triedForInner: l.recordOf(outer).history.triedForInner}
	}
	return policy.next(h, s, now)
}

// detachableOuterMount returns the nearest mount around n that may be detached in order to remove n,
// or nil. It passes over a mount that was tried for that purpose and failed with EINVAL, because such
// a mount is itself locked in a user namespace.
func (l *unmountLoop) detachableOuterMount(n *mounttree.Node) *mounttree.Node {
	for outer := n.OuterMount; outer != nil && outer.ToUnmount(); outer = outer.OuterMount {
		r := l.recordOf(outer)
		if r.target.Config.Policy.Detach == Never {
			continue
		}
		locked := r.history.triedForInner && errors.Is(r.history.err, syscall.EINVAL)
		if !locked {
			return outer
		}
	}
	return nil
}

// blockingNetworkMount returns the network mount in the tree that keeps a path lookup from reaching
// n, or nil if there is none that could be forced or detached on n's behalf. r is n's record. If a
// lookup inside a network mount is blocked, blockedFor says for how long.
func (l *unmountLoop) blockingNetworkMount(n *mounttree.Node, r *record) (blocking *mounttree.Node, blockedFor time.Duration) {
	ancestors := n.NetworkAncestors()
	policy := r.target.Config.Policy
	switch {
	case len(ancestors) == 0, !diagnose.IsUnreachable(r.history.err):
		return nil, 0
	case policy.Force == Never && policy.Detach == Never:
		// Nothing could be done about a hung ancestor, so do not risk a blocked thread to find it.
		return nil, 0
	case l.job.Mounter.IsMounttestFake():
		// The paths of an in-memory fake cannot be looked up, so assume the outermost network mount.
		blocking = ancestors[0]
	default:
		blocking, blockedFor = l.network.findBlocking(r.target.Pool, n, ancestors)
	}
	// The network mount may belong to an outer target with different options. The Force or Detach of
	// an inner target must not be applied to a mount of the outer target.
	if blocking != nil && l.recordOf(blocking).target.allowedModes() != r.target.allowedModes() {
		return nil, blockedFor
	}
	return blocking, blockedFor
}
