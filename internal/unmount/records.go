package unmount

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// freeSurprises is how many looks may find new mounts whatever the retry budget.
const freeSurprises = 3

var errKeepsArriving = fault.New(nil, "mounts keep arriving, or come back after they are unmounted",
	"stop whatever mounts them, such as the kubelet or a CSI driver")

// records remember, from one look to the next, what has happened to each mount. They
// tell the listeners as it happens.
type records struct {
	config *Config
	shares *shares
	byKey  map[key]*record
	twins  map[key]mounttree.Twin // by the outside mount; kept only for listeners

	looks      int
	surprises  int       // looks that found mounts nobody expected
	troubled   bool      // some attempt has failed or blocked
	retryUntil time.Time // zero until the retry budget is first drawn on
	lastForce  time.Time // when a forced unmount last returned
}

// The kernel reuses IDs at once, so the path is part of a mount's key.
type key struct {
	id   uint64
	path string
}

func keyOf(m *mounttree.Mount) key { return key{m.ID, m.Path} }

type record struct {
	history
	mount    mounttree.Mount
	lastLook int
	refused  bool // err says why it was not attempted, on the last look's word
}

func newRecords(config *Config) *records {
	return &records{config: config, twins: map[key]mounttree.Twin{}}
}

func (rs *records) of(n *mounttree.Node) *record { return rs.byKey[keyOf(&n.Mount)] }

func (rs *records) emit(kind string, m mounttree.Mount, err error) {
	for _, listen := range rs.config.Listeners {
		listen(Event{kind, m, err})
	}
}

// update brings the records in line with a fresh look. New mounts are expected if the look
// before could not see them all.
func (rs *records) update(tree *mounttree.Tree, expected bool) {
	if rs.looks++; rs.byKey == nil {
		rs.byKey = make(map[key]*record, len(tree.Order))
	}
	var newcomers []*record
	for _, n := range tree.Order {
		r := rs.of(n)
		// A successor is not to be forced or detached for its predecessor's failures.
		if r == nil || r.gone || !r.mount.Is(&n.Mount) {
			r = &record{mount: n.Mount}
			rs.byKey[keyOf(&n.Mount)], newcomers = r, append(newcomers, r)
		}
		// Children explain an EBUSY, and a refusal is made anew from each look.
		if r.lastLook = rs.looks; r.refused || len(n.Children) > 0 && errors.Is(r.err, syscall.EBUSY) {
			r.err, r.refused = nil, false
		}
	}
	if len(newcomers) > 0 && !expected {
		if rs.surprises++; rs.surprises > freeSurprises && !rs.withinBudget(time.Now()) {
			for _, r := range newcomers {
				r.err = errKeepsArriving
			}
		}
	}
	rs.forgetVanished()
}

// pauseForArrivals keeps a contest with something that mounts from taking a whole core.
func (rs *records) pauseForArrivals() time.Duration {
	if rs.surprises <= freeSurprises {
		return 0
	}
	return min(backoff(rs.surprises-freeSurprises), time.Until(rs.retryUntil))
}

// withinBudget starts the retry budget if it has not begun.
func (rs *records) withinBudget(now time.Time) bool {
	if rs.retryUntil.IsZero() {
		rs.retryUntil = now.Add(rs.config.RetryBusy)
	}
	return now.Before(rs.retryUntil)
}

// forgetVanished announces the mounts that went by propagation, or by somebody else. One that
// is blocked has not finished going.
func (rs *records) forgetVanished() {
	var unannounced []mounttree.Mount
	maps.DeleteFunc(rs.byKey, func(_ key, r *record) bool {
		vanished := r.lastLook != rs.looks
		if vanished && !r.gone && (r.queued || !errors.Is(r.err, fault.ErrInFlight)) {
			unannounced = append(unannounced, r.mount)
		}
		return vanished
	})
	slices.SortFunc(unannounced, func(a, b mounttree.Mount) int { return -compareMounts(a, b) })
	for _, m := range unannounced {
		rs.emit(Unmounted, m, nil)
	}
}

// decide gathers what Policy.next needs to know about a leaf of the tree.
func (rs *records) decide(tree *mounttree.Tree, n *mounttree.Node, now time.Time) step {
	r := rs.of(n)
	r.unanswered = r.unanswered || rs.shares.isHung(n)
	h := r.history
	s := situation{retryUntil: rs.retryUntil, mayForce: rs.config.Force != Never && tree.MayForce(n)}
	if h.err != nil {
		share, blocked := rs.shareThatStops(n, h)
		if share != nil {
			s.share = &surrounding{share, tree.MayForce(share), rs.of(share).rescuer}
		}
		if blocked > 0 { // the time counts from when that share was asked
			h.blocked, h.unanswered = blocked, blocked >= rs.config.StallTimeout
		}
		if n.IsNetwork() && !rs.config.InMemory && rs.config.wantsAnswer(h, s) {
			s.ask = func() answer { return rs.shares.ask(n) }
		}
		for outer := n.Enclosure; s.enclosure == nil && outer != nil && outer.Taken(); outer = outer.Enclosure {
			if r := rs.of(outer); !r.rescuer || !errors.Is(r.err, syscall.EINVAL) {
				s.enclosure = &surrounding{node: outer, rescuer: r.rescuer}
			}
		}
	}
	return rs.config.next(h, s, now)
}

// shareThatStops returns the share, if any, that keeps a lookup from getting to n. A fake's
// shares cannot be asked, so there it is the outermost.
func (rs *records) shareThatStops(n *mounttree.Node, h history) (share *mounttree.Node, blocked time.Duration) {
	around := n.SharesAround()
	switch c := rs.config; {
	case len(around) == 0, !isUnreachable(h.err), c.Force == Never && c.Detach == Never:
		return nil, 0
	case c.InMemory:
		return around[0], 0
	}
	return rs.shares.blame(n, around)
}

// attemptsOn returns the next attempt for each of the leaves that has one.
func (rs *records) attemptsOn(tree *mounttree.Tree, leaves []*mounttree.Node) (attempts []*attempt) {
	for _, n := range leaves {
		next := rs.decide(tree, n, time.Time{})
		if next.through != nil {
			outer := rs.of(next.through)
			outer.rescuer = true // once, for all the mounts inside it
			// The calls that force wakes keep it busy for a moment, so it has to be forced again.
			outer.unanswered = outer.unanswered || rs.of(n).unanswered
			n = next.through
		}
		if next.attempt {
			attempts = append(attempts, &attempt{node: n, mode: next.mode, overtakes: next.overtakes, record: rs.of(n)})
		}
	}
	return attempts
}

// nextPass returns how long to wait before another pass, and whether that would attempt anything.
func (rs *records) nextPass(tree *mounttree.Tree) (pause time.Duration, hope bool) {
	now := time.Now()
	for _, n := range tree.Leaves() {
		if next := rs.decide(tree, n, now); next.attempt && (!hope || next.after < pause) {
			pause, hope = next.after, true
		}
	}
	return pause, hope
}

func (r *record) refuse(why error) { r.err, r.blocked, r.refused = why, 0, true }

// note takes in the result of an unmount. If the look did not show children, they may be why it is busy.
func (rs *records) note(res result, mayHaveChildren bool) {
	r := res.record
	if rs.troubled = rs.troubled || res.err != nil; r.gone || mayHaveChildren && errors.Is(res.err, syscall.EBUSY) {
		return
	}
	knownBlocked := r.blocked > 0 && !r.queued
	rs.add(&r.history, res.mode, res)
	if r.blocked > 0 && !r.queued && (!res.yielded || !knownBlocked) {
		rs.emit(InFlight, r.mount, nil)
	}
	rs.announce(res)
}

func (rs *records) announce(res result) {
	r, busy := res.record, errors.Is(res.err, syscall.EBUSY)
	if res.mode.Force && (r.gone || busy) {
		rs.emit(Forced, r.mount, res.err)
	}
	switch {
	case r.gone && res.mode.Detach:
		for _, child := range res.node.Children {
			child.Walk(rs.noteDetached)
		}
		rs.emit(Detached, r.mount, nil)
	case r.gone && !res.mode.Force:
		rs.emit(Unmounted, r.mount, nil)
	case busy && rs.withinBudget(r.ended):
		rs.emit(Retrying, r.mount, res.err)
	}
}

func (rs *records) noteDetached(n *mounttree.Node) {
	if r := rs.of(n); r != nil && !r.gone {
		r.gone = true
		rs.emit(Detached, r.mount, nil)
	}
}

// noteCut takes in the result of a cut. Its failure is that of the unmounts which it has stopped.
func (rs *records) noteCut(res result, stopped []*attempt) {
	if res.err == nil {
		rs.emit(PropagationCut, res.node.Mount, nil)
		return
	}
	if res.blocked > 0 && !res.yielded {
		rs.emit(InFlight, res.node.Mount, nil)
	}
	text := fmt.Sprintf("cannot cut the propagation of %q: %v", res.node.Path, res.err)
	res.err, rs.troubled = fault.Wrap(fault.New(res.err, text, fault.Hint(res.err)), fault.ErrPropagation), true
	for _, a := range stopped {
		rs.add(&a.record.history, a.mode, res)
	}
}

// add takes in the result of an attempt in that mode.
func (rs *records) add(h *history, mode mounttree.Mode, res result) {
	h.mode, h.err, h.ended, h.gone = mode, res.err, time.Now(), res.err == nil
	h.blocked, h.queued = res.blocked, res.queued
	// Without a time, it is a mounter's own word that it has stopped waiting.
	overdue := res.blocked >= rs.config.StallTimeout || res.blocked == 0 && errors.Is(res.err, fault.ErrInFlight)
	h.unanswered = h.unanswered || overdue && !res.queued
	h.detached = h.detached || mode.Detach
	if mode.Force && !res.late {
		h.forced++
	}
	if mode.Force && res.blocked == 0 {
		rs.lastForce = h.ended
	}
	if errors.Is(res.err, syscall.EBUSY) {
		h.busy++
	} else if isDoubtful(res.err) {
		h.doubts++
	}
}

// noteTwins remembers the outside twins of a tree, and of the mounts that an earlier look
// saw without theirs.
func (rs *records) noteTwins(tree *mounttree.Tree, earlier []*mounttree.Node) {
	if len(rs.config.Listeners) == 0 {
		return
	}
	for _, twin := range slices.Concat(tree.Twins(), tree.TwinsOf(earlier)) {
		if key := keyOf(&twin.Outside); rs.twins[key] == (mounttree.Twin{}) {
			rs.twins[key] = twin
		}
	}
}

func (rs *records) announceCopies(last *mounttree.Table) {
	twins := slices.SortedFunc(maps.Values(rs.twins), func(a, b mounttree.Twin) int { return compareMounts(a.Outside, b.Outside) })
	for _, twin := range twins {
		if last.Lists(twin.Outside) && !last.Lists(twin.Inside) {
			rs.emit(CopyLeft, twin.Outside, nil)
		}
	}
}

func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
