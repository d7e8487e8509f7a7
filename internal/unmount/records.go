package unmount

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// This file remembers, from one look to the next, what has happened to each mount. It tells the
// listeners as that happens.

// freeArrivals is how many looks may find new mounts whatever the retry budget.
const freeArrivals = 3

var errKeepsArriving = fault.New(nil, "mounts keep arriving, or come back after they are unmounted",
	"stop whatever mounts them, such as the kubelet or a CSI driver")

// The kernel reuses IDs at once, so the path is part of a mount's key.
type mountKey struct {
	id   uint64
	path string
}

func keyOf(m *mounttree.Mount) mountKey { return mountKey{m.ID, m.Path} }

type record struct {
	history     history
	mount       mounttree.Mount
	target      *Target
	lastListing int
	refused     bool // err says why it was not attempted, on the last look's word
	extraWait   time.Duration
}

// A twinPair is a mount outside the tree, and the mount of the tree at the same site.
type twinPair struct {
	outside, inside mounttree.Mount
	target          *Target
}

func (e *unmountLoop) recordOf(n *mounttree.Node) *record { return e.records[keyOf(&n.Mount)] }

func (r *record) emit(kind string, err error) { r.target.emit(kind, r.mount, err) }

// updateRecords brings the records in line with a fresh look. New mounts are expected if the look
// before could not see them all.
func (e *unmountLoop) updateRecords(expected bool) {
	if e.listings == 0 {
		e.records = make(map[mountKey]*record, len(e.job.Tree.UnmountOrder))
	}
	e.listings++
	var newcomers []*record
	for _, n := range e.job.Tree.UnmountOrder {
		r := e.recordOf(n)
		// A successor is not to be forced or detached for its predecessor's failures.
		if r == nil || r.history.unmounted || !r.mount.Is(&n.Mount) {
			r = &record{mount: n.Mount, target: e.job.targetOf(n)}
			e.records[keyOf(&n.Mount)], newcomers = r, append(newcomers, r)
		}
		r.lastListing = e.listings
		// Children explain an EBUSY, and a refusal is made anew from each look.
		if r.refused || len(n.Children) > 0 && errors.Is(r.history.err, syscall.EBUSY) {
			r.history.err, r.refused = nil, false
		}
	}
	if len(newcomers) > 0 && !expected {
		e.arrivals++
	}
	for _, r := range newcomers {
		if e.arrivals > freeArrivals && !expected && !e.withinRetryBudget(r, time.Now()) {
			r.history.err = errKeepsArriving
		}
	}
	e.forgetVanished()
}

// pauseForArrivals keeps a contest with something that mounts from taking a whole core.
func (e *unmountLoop) pauseForArrivals() time.Duration {
	if e.arrivals <= freeArrivals {
		return 0
	}
	return min(Backoff(e.arrivals-freeArrivals), time.Until(e.retryStart.Add(e.job.first.Config.Policy.RetryBusy)))
}

// withinRetryBudget starts the retry budget if it has not begun. All targets draw on it at once.
func (e *unmountLoop) withinRetryBudget(r *record, now time.Time) bool {
	e.retryStart = cmp.Or(e.retryStart, now)
	return now.Before(e.retryStart.Add(r.target.Config.Policy.RetryBusy))
}

// forgetVanished announces the mounts that went by propagation, or by somebody else. One that
// is blocked has not finished going.
func (e *unmountLoop) forgetVanished() {
	var unannounced []*record
	maps.DeleteFunc(e.records, func(_ mountKey, r *record) bool {
		vanished := r.lastListing != e.listings
		if vanished && !r.history.unmounted && (r.history.throttled || !errors.Is(r.history.err, fault.ErrInFlight)) {
			unannounced = append(unannounced, r)
		}
		return vanished
	})
	slices.SortFunc(unannounced, func(a, b *record) int { return compareMounts(b.mount, a.mount) })
	for _, r := range unannounced {
		r.emit(Unmounted, nil)
	}
}

// decide gathers what Policy.next needs to know about a leaf of the tree.
func (e *unmountLoop) decide(n *mounttree.Node, now time.Time) step {
	r := e.recordOf(n)
	r.history.timedOut = r.history.timedOut || e.network.isHung(n)
	h, t := r.history, r.target
	s := situation{retryUntil: e.retryStart.Add(t.Config.Policy.RetryBusy), mayForce: t.Config.Policy.Force != Never && e.job.Tree.MayForce(n)}
	if h.err == nil {
		return t.Config.Policy.next(h, s, now)
	}
	share, blocked := e.blockingNetworkMount(n, r)
	if share != nil {
		s.networkMount = &ancestor{share, e.job.Tree.MayForce(share), e.recordOf(share).history.triedForInner}
	}
	if blocked > 0 { // the time counts from when that share was asked
		h.blockedFor, h.timedOut = blocked, blocked >= t.Config.Policy.StallTimeout
	}
	if n.IsNetwork() && !e.job.Mounter.InMemory() && t.Config.Policy.needsPing(h, s) {
		s.pingServer = func() checkStatus { return e.network.pingServer(t.Pool, n) }
	}
	for outer := n.OuterMount; s.outerMount == nil && outer != nil && outer.ToUnmount(); outer = outer.OuterMount {
		if r := e.recordOf(outer); r.target.Config.Policy.Detach != Never && (!r.history.triedForInner || !errors.Is(r.history.err, syscall.EINVAL)) {
			s.outerMount = &ancestor{node: outer, triedForInner: r.history.triedForInner}
		}
	}
	return t.Config.Policy.next(h, s, now)
}

// blockingNetworkMount returns the share, if any, that keeps a lookup from getting to n. A fake's
// shares cannot be asked, so there it is the outermost. The options of an inner target do not
// reach a share around that target.
func (e *unmountLoop) blockingNetworkMount(n *mounttree.Node, r *record) (share *mounttree.Node, blocked time.Duration) {
	around := n.NetworkAncestors()
	switch t := r.target; {
	case len(around) == 0, !diagnose.IsUnreachable(r.history.err), t.Config.Policy.Force == Never && t.Config.Policy.Detach == Never:
		return nil, 0
	case e.job.Mounter.InMemory():
		share = around[0]
	default:
		share, blocked = e.network.findBlocking(t.Pool, n, around)
	}
	if share != nil && e.recordOf(share).target.allowedModes() != r.target.allowedModes() {
		return nil, blocked
	}
	return share, blocked
}

// attemptsOn returns the next attempt for each of the leaves that has one.
func (e *unmountLoop) attemptsOn(leaves []*mounttree.Node) (attempts []*attempt) {
	for _, n := range leaves {
		next := e.decide(n, time.Time{})
		if next.ancestor != nil {
			outer := e.recordOf(next.ancestor)
			outer.history.triedForInner = true // once, for all the mounts inside it
			// The calls that force wakes keep it busy for a moment, so it has to be forced again.
			outer.history.timedOut = outer.history.timedOut || e.recordOf(n).history.timedOut
			n = next.ancestor
		}
		if next.attempt {
			attempts = append(attempts, &attempt{node: n, mode: next.mode, bypassBlocked: next.bypassBlocked, record: e.recordOf(n)})
		}
	}
	return attempts
}

// nextPass returns how long to wait before another pass, and whether that would attempt anything.
func (e *unmountLoop) nextPass() (pause time.Duration, hope bool) {
	now := time.Now()
	for _, n := range e.job.Tree.Leaves() {
		if next := e.decide(n, now); next.attempt && (!hope || next.delay < pause) {
			pause, hope = next.delay, true
		}
	}
	return pause, hope
}

// recordUnmount takes in the result of an unmount. If the look did not show children, they may be why it is busy.
func (e *unmountLoop) recordUnmount(res result, mayHaveChildren bool) {
	r := res.attempt.record
	e.anyFailed = e.anyFailed || res.err != nil
	if r.history.unmounted || mayHaveChildren && errors.Is(res.err, syscall.EBUSY) {
		return
	}
	knownBlocked := r.history.blockedFor > 0 && !r.history.throttled
	e.updateHistory(r, res.attempt.mode, res)
	if r.history.blockedFor > 0 && !r.history.throttled && (!res.skipped || !knownBlocked) {
		r.emit(InFlight, nil)
	}
	e.announceUnmount(res)
}

func (e *unmountLoop) announceUnmount(res result) {
	r, busy := res.attempt.record, errors.Is(res.err, syscall.EBUSY)
	if res.attempt.mode.Force && (r.history.unmounted || busy) {
		r.emit(Forced, res.err)
	}
	switch {
	case r.history.unmounted && res.attempt.mode.Detach:
		res.attempt.node.Walk(func(n *mounttree.Node) {
			if inner := e.recordOf(n); inner != nil && !inner.history.unmounted {
				inner.history.unmounted = true
				inner.emit(Detached, nil)
			}
		})
		r.emit(Detached, nil)
	case r.history.unmounted && !res.attempt.mode.Force:
		r.emit(Unmounted, nil)
	case busy && e.withinRetryBudget(r, r.history.ended):
		r.emit(Retrying, res.err)
	}
}

// recordRslave takes in the result of a cut. Its failure is that of the unmounts which it has stopped.
func (e *unmountLoop) recordRslave(res result, stopped []*attempt) {
	if res.err == nil {
		res.attempt.target.emit(PropagationCut, res.attempt.node.Mount, nil)
		return
	}
	if res.blockedFor > 0 && !res.skipped {
		res.attempt.target.emit(InFlight, res.attempt.node.Mount, nil)
	}
	res.err = fault.Wrap(fault.Prefix(fmt.Sprintf("cannot cut the propagation of %q", res.attempt.node.Path), res.err), fault.ErrPropagation)
	e.anyFailed = true
	for _, a := range stopped {
		e.updateHistory(a.record, a.mode, res)
	}
}

// updateHistory takes in the result of an attempt in that mode.
func (e *unmountLoop) updateHistory(r *record, mode mounttree.Mode, res result) {
	r.history.mode, r.history.err, r.history.ended, r.history.unmounted = mode, res.err, time.Now(), res.err == nil
	r.history.blockedFor, r.history.throttled = res.blockedFor, res.throttled
	// Without a time, it is a mounter's own word that it has stopped waiting.
	overdue := res.blockedFor >= r.target.Config.Policy.StallTimeout || res.blockedFor == 0 && errors.Is(res.err, fault.ErrInFlight)
	r.history.timedOut = r.history.timedOut || overdue && !res.throttled
	r.history.detachTried = r.history.detachTried || mode.Detach
	if mode.Force && !res.late {
		r.history.forceCount++
	}
	if mode.Force && res.blockedFor == 0 && r.target.Config.Policy.Force == IfBlocked {
		e.lastForce = r.history.ended
	}
	if errors.Is(res.err, syscall.EBUSY) {
		r.history.busyCount++
	} else if mayBeRace(res.err) {
		r.history.raceCount++
	}
}

// rememberTwins remembers the outside twins of the tree, and of the mounts of the look before.
func (e *unmountLoop) rememberTwins(earlier []*mounttree.Node) {
	if !e.job.hasListeners() {
		return
	}
	e.job.Tree.EachOutsideTwin(earlier, func(outside mounttree.Mount, inside *mounttree.Node) {
		key := keyOf(&outside)
		e.twins[key] = cmp.Or(e.twins[key], twinPair{outside, inside.Mount, e.job.targetOf(inside)})
	})
}

func (e *unmountLoop) announceRemainingTwins(last *mounttree.Table) {
	for _, t := range slices.SortedFunc(maps.Values(e.twins), func(a, b twinPair) int { return compareMounts(a.outside, b.outside) }) {
		if last.Contains(t.outside) && !last.Contains(t.inside) {
			t.target.emit(CopyLeft, t.outside, nil)
		}
	}
}

func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
