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

// freeSurprises is how many looks may find new mounts whatever the retry budget.
const freeSurprises = 3

var errKeepsArriving = fault.New(nil, "mounts keep arriving, or come back after they are unmounted",
	"stop whatever mounts them, such as the kubelet or a CSI driver")

// The kernel reuses IDs at once, so the path is part of a mount's key.
type key struct {
	id   uint64
	path string
}

func keyOf(m *mounttree.Mount) key { return key{m.ID, m.Path} }

type record struct {
	history
	mount         mounttree.Mount
	target        *Target
	lastLook      int
	refused       bool // err says why it was not attempted, on the last look's word
	extraPatience time.Duration
}

// A twin is a mount outside the tree, and the mount of the tree at the same site.
type twin struct {
	outside, inside mounttree.Mount
	target          *Target
}

func (e *engine) of(n *mounttree.Node) *record { return e.records[keyOf(&n.Mount)] }

func (r *record) emit(kind string, err error) { r.target.emit(kind, r.mount, err) }

// update brings the records in line with a fresh look. New mounts are expected if the look
// before could not see them all.
func (e *engine) update(expected bool) {
	if e.looks == 0 {
		e.records = make(map[key]*record, len(e.Tree.UnmountOrder))
	}
	e.looks++
	var newcomers []*record
	for _, n := range e.Tree.UnmountOrder {
		r := e.of(n)
		// A successor is not to be forced or detached for its predecessor's failures.
		if r == nil || r.gone || !r.mount.Is(&n.Mount) {
			r = &record{mount: n.Mount, target: e.targetOf(n)}
			e.records[keyOf(&n.Mount)], newcomers = r, append(newcomers, r)
		}
		r.lastLook = e.looks
		// Children explain an EBUSY, and a refusal is made anew from each look.
		if r.refused || len(n.Children) > 0 && errors.Is(r.err, syscall.EBUSY) {
			r.err, r.refused = nil, false
		}
	}
	if len(newcomers) > 0 && !expected {
		e.surprises++
	}
	for _, r := range newcomers {
		if e.surprises > freeSurprises && !expected && !e.withinBudget(r, time.Now()) {
			r.err = errKeepsArriving
		}
	}
	e.forgetVanished()
}

// pauseForArrivals keeps a contest with something that mounts from taking a whole core.
func (e *engine) pauseForArrivals() time.Duration {
	if e.surprises <= freeSurprises {
		return 0
	}
	return min(Backoff(e.surprises-freeSurprises), time.Until(e.firstBusy.Add(e.first.Config.Policy.RetryBusy)))
}

// withinBudget starts the retry budget if it has not begun. All targets draw on it at once.
func (e *engine) withinBudget(r *record, now time.Time) bool {
	e.firstBusy = cmp.Or(e.firstBusy, now)
	return now.Before(e.firstBusy.Add(r.target.Config.Policy.RetryBusy))
}

// forgetVanished announces the mounts that went by propagation, or by somebody else. One that
// is blocked has not finished going.
func (e *engine) forgetVanished() {
	var unannounced []*record
	maps.DeleteFunc(e.records, func(_ key, r *record) bool {
		vanished := r.lastLook != e.looks
		if vanished && !r.gone && (r.queued || !errors.Is(r.err, fault.ErrInFlight)) {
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
func (e *engine) decide(n *mounttree.Node, now time.Time) step {
	r := e.of(n)
	r.unanswered = r.unanswered || e.shares.isHung(n)
	h, t := r.history, r.target
	s := situation{retryUntil: e.firstBusy.Add(t.Config.Policy.RetryBusy), mayForce: t.Config.Policy.Force != Never && e.Tree.MayForce(n)}
	if h.err == nil {
		return t.Config.Policy.next(h, s, now)
	}
	share, blocked := e.shareThatStops(n, r)
	if share != nil {
		s.share = &surrounding{share, e.Tree.MayForce(share), e.of(share).rescuer}
	}
	if blocked > 0 { // the time counts from when that share was asked
		h.blocked, h.unanswered = blocked, blocked >= t.Config.Policy.StallTimeout
	}
	if n.IsNetwork() && !e.Mounter.InMemory() && t.Config.Policy.wantsAnswer(h, s) {
		s.ask = func() answer { return e.shares.ask(t.Pool, n) }
	}
	for outer := n.OuterMount; s.enclosure == nil && outer != nil && outer.ToUnmount(); outer = outer.OuterMount {
		if r := e.of(outer); r.target.Config.Policy.Detach != Never && (!r.rescuer || !errors.Is(r.err, syscall.EINVAL)) {
			s.enclosure = &surrounding{node: outer, rescuer: r.rescuer}
		}
	}
	return t.Config.Policy.next(h, s, now)
}

// shareThatStops returns the share, if any, that keeps a lookup from getting to n. A fake's
// shares cannot be asked, so there it is the outermost. The options of an inner target do not
// reach a share around that target.
func (e *engine) shareThatStops(n *mounttree.Node, r *record) (share *mounttree.Node, blocked time.Duration) {
	around := n.NetworkAncestors()
	switch t := r.target; {
	case len(around) == 0, !diagnose.IsUnreachable(r.err), t.Config.Policy.Force == Never && t.Config.Policy.Detach == Never:
		return nil, 0
	case e.Mounter.InMemory():
		share = around[0]
	default:
		share, blocked = e.shares.blame(t.Pool, n, around)
	}
	if share != nil && e.of(share).target.allows() != r.target.allows() {
		return nil, blocked
	}
	return share, blocked
}

// attemptsOn returns the next attempt for each of the leaves that has one.
func (e *engine) attemptsOn(leaves []*mounttree.Node) (attempts []*attempt) {
	for _, n := range leaves {
		next := e.decide(n, time.Time{})
		if next.through != nil {
			outer := e.of(next.through)
			outer.rescuer = true // once, for all the mounts inside it
			// The calls that force wakes keep it busy for a moment, so it has to be forced again.
			outer.unanswered = outer.unanswered || e.of(n).unanswered
			n = next.through
		}
		if next.attempt {
			attempts = append(attempts, &attempt{node: n, mode: next.mode, overtakes: next.overtakes, record: e.of(n)})
		}
	}
	return attempts
}

// nextPass returns how long to wait before another pass, and whether that would attempt anything.
func (e *engine) nextPass() (pause time.Duration, hope bool) {
	now := time.Now()
	for _, n := range e.Tree.Leaves() {
		if next := e.decide(n, now); next.attempt && (!hope || next.after < pause) {
			pause, hope = next.after, true
		}
	}
	return pause, hope
}

// note takes in the result of an unmount. If the look did not show children, they may be why it is busy.
func (e *engine) note(res result, mayHaveChildren bool) {
	r := res.record
	e.troubled = e.troubled || res.err != nil
	if r.gone || mayHaveChildren && errors.Is(res.err, syscall.EBUSY) {
		return
	}
	knownBlocked := r.blocked > 0 && !r.queued
	e.add(r, res.mode, res)
	if r.blocked > 0 && !r.queued && (!res.yielded || !knownBlocked) {
		r.emit(InFlight, nil)
	}
	e.announce(res)
}

func (e *engine) announce(res result) {
	r, busy := res.record, errors.Is(res.err, syscall.EBUSY)
	if res.mode.Force && (r.gone || busy) {
		r.emit(Forced, res.err)
	}
	switch {
	case r.gone && res.mode.Detach:
		res.node.Walk(func(n *mounttree.Node) {
			if inner := e.of(n); inner != nil && !inner.gone {
				inner.gone = true
				inner.emit(Detached, nil)
			}
		})
		r.emit(Detached, nil)
	case r.gone && !res.mode.Force:
		r.emit(Unmounted, nil)
	case busy && e.withinBudget(r, r.ended):
		r.emit(Retrying, res.err)
	}
}

// noteCut takes in the result of a cut. Its failure is that of the unmounts which it has stopped.
func (e *engine) noteCut(res result, stopped []*attempt) {
	if res.err == nil {
		res.target.emit(PropagationCut, res.node.Mount, nil)
		return
	}
	if res.blocked > 0 && !res.yielded {
		res.target.emit(InFlight, res.node.Mount, nil)
	}
	res.err = fault.Wrap(fault.Prefix(fmt.Sprintf("cannot cut the propagation of %q", res.node.Path), res.err), fault.ErrPropagation)
	e.troubled = true
	for _, a := range stopped {
		e.add(a.record, a.mode, res)
	}
}

// add takes in the result of an attempt in that mode.
func (e *engine) add(r *record, mode mounttree.Mode, res result) {
	r.mode, r.err, r.ended, r.gone = mode, res.err, time.Now(), res.err == nil
	r.blocked, r.queued = res.blocked, res.queued
	// Without a time, it is a mounter's own word that it has stopped waiting.
	overdue := res.blocked >= r.target.Config.Policy.StallTimeout || res.blocked == 0 && errors.Is(res.err, fault.ErrInFlight)
	r.unanswered = r.unanswered || overdue && !res.queued
	r.detached = r.detached || mode.Detach
	if mode.Force && !res.late {
		r.forced++
	}
	if mode.Force && res.blocked == 0 && r.target.Config.Policy.Force == IfBlocked {
		e.lastForce = r.ended
	}
	if errors.Is(res.err, syscall.EBUSY) {
		r.busy++
	} else if isDoubtful(res.err) {
		r.doubts++
	}
}

// noteTwins remembers the outside twins of the tree, and of the mounts of the look before.
func (e *engine) noteTwins(earlier []*mounttree.Node) {
	if !e.hasListeners() {
		return
	}
	e.Tree.EachOutsideTwin(earlier, func(outside mounttree.Mount, inside *mounttree.Node) {
		key := keyOf(&outside)
		e.twins[key] = cmp.Or(e.twins[key], twin{outside, inside.Mount, e.targetOf(inside)})
	})
}

func (e *engine) announceCopies(last *mounttree.Table) {
	for _, t := range slices.SortedFunc(maps.Values(e.twins), func(a, b twin) int { return compareMounts(a.outside, b.outside) }) {
		if last.Contains(t.outside) && !last.Contains(t.inside) {
			t.target.emit(CopyLeft, t.outside, nil)
		}
	}
}

func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
