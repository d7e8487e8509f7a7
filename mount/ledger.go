package mount

import (
	"errors"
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

// A ledger remembers, from one look to the next, what has happened to each mount.
type ledger struct {
	cfg     *config
	entries map[mountKey]*entry
	twins   map[mountKey]mounttree.Twin // by the outside mount; kept only for events

	looks      int
	surprises  int       // looks that found mounts nobody expected
	retryUntil time.Time // zero until the retry budget is first drawn on
}

// The kernel reuses IDs at once, so the path is part of a mount's identity.
type mountKey struct {
	id   uint64
	path string
}

func keyOf(n *mounttree.Node) mountKey { return mountKey{n.ID, n.Path} }

// isSuccessor keeps a new mount from being forced or detached for an old one's failures.
func isSuccessor(m, old mounttree.Mount) bool {
	return m.UniqueID != old.UniqueID && m.UniqueID != 0 && old.UniqueID != 0 || !m.SameData(&old)
}

type entry struct {
	mount    mounttree.Mount
	lastLook int
	flight   *flight // the latest, until it lands

	// The last try.
	mode  Mode
	err   error
	ended time.Time
	gone  bool // if the mounter is to be believed

	tried    bool
	forced   int
	doubts   int  // tries that ended in EINVAL or ENOENT
	detached bool // a detach has been tried
	rescued  bool // forced or detached for the sake of a mount inside it
}

func newLedger(cfg *config) ledger {
	return ledger{cfg: cfg, entries: map[mountKey]*entry{}, twins: map[mountKey]mounttree.Twin{}}
}

// adopt carries flights over from an earlier ledger.
func (l *ledger) adopt(flights map[*flight]bool) {
	for f := range flights {
		n := f.tries[0].node
		l.entries[keyOf(n)] = &entry{mount: n.Mount, flight: f}
	}
}

// reconcile brings the ledger in line with a fresh look.
func (l *ledger) reconcile(tree *mounttree.Tree) {
	l.looks++
	var newcomers []*entry
	for _, n := range tree.Order {
		e := l.entries[keyOf(n)]
		if e == nil || e.gone || e.flight == nil && isSuccessor(n.Mount, e.mount) {
			e = &entry{mount: n.Mount}
			l.entries[keyOf(n)] = e
			newcomers = append(newcomers, e)
		}
		// Children explain an EBUSY, and a refusal is made anew from each look.
		if e.lastLook = l.looks; len(n.Children) > 0 && errors.Is(e.err, syscall.EBUSY) || !e.tried && errors.Is(e.err, ErrPropagation) {
			e.err = nil
		}
	}
	if l.looks > 1 && len(newcomers) > 0 {
		l.surprised(newcomers)
	}
	l.forgetVanished()
	if len(l.cfg.listeners) > 0 {
		for _, twin := range tree.Twins() {
			if key := (mountKey{twin.Outside.ID, twin.Outside.Path}); l.twins[key] == (mounttree.Twin{}) {
				l.twins[key] = twin
			}
		}
	}
}

func (l *ledger) surprised(newcomers []*entry) {
	if l.surprises++; l.crowded() && !l.withinBudget(time.Now()) {
		for _, e := range newcomers {
			e.err = errKeepsArriving
		}
	}
}

// crowded reports whether mounts have been arriving for a while.
func (l *ledger) crowded() bool { return l.surprises > freeSurprises }

// withinBudget starts the retry budget if it has not begun.
func (l *ledger) withinBudget(now time.Time) bool {
	if l.retryUntil.IsZero() {
		l.retryUntil = now.Add(l.cfg.retryBusy)
	}
	return now.Before(l.retryUntil)
}

func (l *ledger) forgetVanished() {
	var unannounced []mounttree.Mount
	maps.DeleteFunc(l.entries, func(_ mountKey, e *entry) bool {
		vanished := e.lastLook != l.looks && e.flight == nil
		if vanished && !e.gone && !errors.Is(e.err, ErrInFlight) {
			unannounced = append(unannounced, e.mount)
		}
		return vanished
	})
	slices.SortFunc(unannounced, func(a, b mounttree.Mount) int { return -compareMounts(a, b) })
	for _, m := range unannounced {
		l.cfg.emit(Unmounted, m, nil)
	}
}

func (l *ledger) refuse(n *mounttree.Node, why error) { l.entries[keyOf(n)].err = why }

func (l *ledger) departed(f *flight) {
	for _, t := range f.tries {
		e := l.entries[keyOf(t.node)]
		if e.flight = f; f.cut == nil {
			e.count(t.mode)
		}
	}
}

// arrived records the result of a flight. Failures of a probed tree are tentative.
func (l *ledger) arrived(f *flight, tentative bool) {
	if f.cut != nil && f.err == nil {
		l.cfg.emit(PropagationCut, f.cut.Mount, nil)
	}
	for _, t := range f.tries {
		e := l.entries[keyOf(t.node)]
		if e == nil || e.flight != f {
			continue // overtaken
		}
		if e.flight = nil; e.gone || f.cut != nil && f.err == nil {
			continue
		}
		if e.err, e.ended, e.gone = f.err, time.Now(), f.err == nil; f.cut != nil {
			e.count(t.mode)
		}
		if isDoubtful(f.err) {
			e.doubts++
		}
		l.announce(t, e, f.cut == nil, tentative)
	}
}

func (e *entry) count(mode Mode) {
	e.mode = mode
	e.tried = true
	e.detached = e.detached || mode.Detach
	if mode.Force {
		e.forced++
	}
}

func (l *ledger) announce(t try, e *entry, tried, tentative bool) {
	busy := errors.Is(e.err, syscall.EBUSY)
	if t.mode.Force && tried && (e.gone || busy) {
		l.cfg.emit(Forced, e.mount, e.err)
	}
	switch {
	case e.gone && t.mode.Detach:
		t.node.Walk(func(n *mounttree.Node) {
			if taken := l.entries[keyOf(n)]; taken != nil && (taken == e || !taken.gone) {
				taken.gone = true
				l.cfg.emit(Detached, n.Mount, nil)
			}
		})
	case e.gone && !t.mode.Force:
		l.cfg.emit(Unmounted, e.mount, nil)
	case busy && !tentative && l.withinBudget(e.ended):
		l.cfg.emit(Retrying, e.mount, e.err)
	}
}
