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

// Every listing builds a new tree with new nodes. This file remembers what has happened to each mount
// from one listing to the next.

// freeArrivals is how many listings may show unexpected new mounts without drawing on the RetryBusy
// budget. After that, new mounts are unmounted only while the budget lasts, so the loop ends even if
// another process never stops mounting.
const freeArrivals = 3

var errKeepsArriving = fault.New(nil, "mounts keep arriving, or come back after they are unmounted",
	"stop whatever mounts them, such as the kubelet or a CSI driver")

// A mountKey identifies a mount across listings. It includes the path, because the kernel gives the
// ID of an unmounted mount to the next new mount.
type mountKey struct {
	id   uint64
	path string
}

func keyOf(m *mounttree.Mount) mountKey { return mountKey{m.ID, m.Path} }

// A record is what the loop remembers about one mount of the tree.
type record struct {
	history     history
	mount       mounttree.Mount
	target      *Target // the target whose options apply to the mount
	lastListing int     // the number of the last listing that showed the mount
	// refused is set if the mount was not tried, because the last listing showed that its unmount may
	// propagate to a foreign mount. history.err then explains the refusal.
	refused bool
	// extraWait is added to the time after which an attempt on this mount counts as blocked. It grows
	// each time that a blocked attempt ends after all.
	extraWait time.Duration
}

func (l *unmountLoop) recordOf(n *mounttree.Node) *record { return l.records[keyOf(&n.Mount)] }

// updateRecords makes the records match a new listing: it adds a record for each new mount, and
// drops the records of the mounts that are no longer in the tree. expectsMore says that new mounts
// are no sign of another process mounting, because the previous listing was partial or there was
// none.
func (l *unmountLoop) updateRecords(expectsMore bool) {
	mounts := l.job.Tree.UnmountOrder
	if l.listings == 0 {
		l.records = make(map[mountKey]*record, len(mounts))
	}
	l.listings++
	var added []*record
	for _, n := range mounts {
		r := l.recordOf(n)
		// A new mount can have the ID and path of an earlier mount. It gets a fresh record, so that
		// it is not forced or detached because of the earlier mount's failures.
		if r == nil || r.history.unmounted || !r.mount.Is(&n.Mount) {
			r = &record{mount: n.Mount, target: l.job.targetOf(n)}
			l.records[keyOf(&n.Mount)] = r
			added = append(added, r)
		}
		r.lastListing = l.listings
		// Forget a refusal, because each listing is judged afresh. Also forget an EBUSY if the mount
		// has children, because a mount with children is always busy.
		if r.refused || len(n.Children) > 0 && errors.Is(r.history.err, syscall.EBUSY) {
			r.history.err = nil
			r.refused = false
		}
	}
	if len(added) > 0 && !expectsMore {
		l.noteArrivals(added)
	}
	l.forgetVanished()
}

// noteArrivals counts a listing that showed unexpected new mounts. If that has happened too often and
// the RetryBusy budget has ended, it gives the new mounts an error, so that they are not tried.
func (l *unmountLoop) noteArrivals(added []*record) {
	l.arrivals++
	if l.arrivals <= freeArrivals {
		return
	}
	for _, r := range added {
		if !l.withinRetryBudget(r, time.Now()) {
			r.history.err = errKeepsArriving
		}
	}
}

// pauseForArrivals returns how long to wait before the next listing. The pause is 0 unless new
// mounts keep appearing. It then grows, so that a race with a process that keeps mounting does not
// use a whole CPU.
func (l *unmountLoop) pauseForArrivals() time.Duration {
	if l.arrivals <= freeArrivals {
		return 0
	}
	budgetEnd := l.retryStart.Add(l.job.first.Config.Policy.RetryBusy)
	return min(Backoff(l.arrivals-freeArrivals), time.Until(budgetEnd))
}

// withinRetryBudget reports whether now is within the RetryBusy budget of r's target. The first call
// starts the budget. The budgets of all targets start at that same moment, so their waits do not add
// up.
func (l *unmountLoop) withinRetryBudget(r *record, now time.Time) bool {
	l.retryStart = cmp.Or(l.retryStart, now)
	return now.Before(l.retryStart.Add(r.target.Config.Policy.RetryBusy))
}

// forgetVanished drops the records of the mounts that the last listing no longer shows. It sends an
// Unmounted event for each such mount that was unmounted by propagation or by another process.
func (l *unmountLoop) forgetVanished() {
	var unannounced []*record
	maps.DeleteFunc(l.records, func(_ mountKey, r *record) bool {
		if r.lastListing == l.listings {
			return false
		}
		// If the mount's own unmount is still in flight, the event is sent when that unmount
		// succeeds.
		h := &r.history
		if !h.unmounted && (h.throttled || !errors.Is(h.err, fault.ErrInFlight)) {
			unannounced = append(unannounced, r)
		}
		return true
	})
	// Reverse path order puts children before their parents.
	slices.SortFunc(unannounced, func(a, b *record) int { return compareMounts(b.mount, a.mount) })
	for _, r := range unannounced {
		r.emit(Unmounted, nil)
	}
}

// recordUnmount stores the result of an unmount in the mount's record, and sends the events for it.
// mayHaveChildren says that the listing left out child mounts. An EBUSY is then ignored, because an
// unlisted child may have caused it.
func (l *unmountLoop) recordUnmount(res result, mayHaveChildren bool) {
	r := res.attempt.record
	h := &r.history
	l.anyFailed = l.anyFailed || res.err != nil
	if h.unmounted || mayHaveChildren && errors.Is(res.err, syscall.EBUSY) {
		return
	}
	wasBlocked := h.blockedFor > 0 && !h.throttled
	l.updateHistory(r, res.attempt.mode, res)
	isBlocked := h.blockedFor > 0 && !h.throttled
	// Send one InFlight event for a blocked system call, not one for each retry that is skipped for
	// it.
	alreadyAnnounced := res.skipped && wasBlocked
	if isBlocked && !alreadyAnnounced {
		r.emit(InFlight, nil)
	}
	l.announceUnmount(res)
}

// recordRslave sends the events for the result of a make-rslave. If the make-rslave failed or
// blocked, its error becomes the error of each unmount in stopped, which are the unmounts that
// waited for it.
func (l *unmountLoop) recordRslave(res result, stopped []*attempt) {
	target := res.attempt.target
	node := res.attempt.node
	if res.err == nil {
		target.emit(PropagationCut, node.Mount, nil)
		return
	}
	if res.blockedFor > 0 && !res.skipped {
		target.emit(InFlight, node.Mount, nil)
	}
	prefix := fmt.Sprintf("cannot run make-rslave on %q", node.Path)
	res.err = fault.Wrap(fault.Prefix(prefix, res.err), fault.ErrPropagation)
	l.anyFailed = true
	for _, a := range stopped {
		l.updateHistory(a.record, a.mode, res)
	}
}

// recordLate records the result of an attempt that has ended after it was reported as blocked. It
// schedules no further unmounts: the next pass does that, from a fresh listing.
func (l *unmountLoop) recordLate(res result) {
	switch {
	case isCancellation(res.err):
		// Keep the earlier error, which says that the attempt was blocked and is the more useful one.
	case res.attempt.makeRslave:
		l.recordRslave(res, nil)
	default:
		l.recordUnmount(res, false)
	}
}

// updateHistory stores res in r's history, as the result of an unmount with the flags in mode.
func (l *unmountLoop) updateHistory(r *record, mode mounttree.Mode, res result) {
	h := &r.history
	policy := r.target.Config.Policy
	h.mode = mode
	h.err = res.err
	h.ended = time.Now()
	h.unmounted = res.err == nil
	h.blockedFor = res.blockedFor
	h.throttled = res.throttled

	// If the attempt has ended with ErrInFlight, a custom mounter has stopped waiting for a blocked
	// system call. That counts as a timeout too.
	mounterTimedOut := res.blockedFor == 0 && errors.Is(res.err, fault.ErrInFlight)
	if (res.blockedFor >= policy.StallTimeout || mounterTimedOut) && !res.throttled {
		h.timedOut = true
	}
	if mode.Detach {
		h.detachTried = true
	}
	// A late result belongs to an attempt that was counted when it blocked.
	if mode.Force && !res.late {
		h.forceCount++
	}
	if mode.Force && res.blockedFor == 0 && policy.Force == IfBlocked {
		l.lastForce = h.ended
	}
	if errors.Is(res.err, syscall.EBUSY) {
		h.busyCount++
	} else if mayBeRace(res.err) {
		h.raceCount++
	}
}
