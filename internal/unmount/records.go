package unmount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Every listing builds a new tree with new nodes. This file remembers what has happened to each mount
// from one listing to the next.

// freeArrivals is how many listings may show unexpected new mounts without drawing on the RetryBusy
// budget. After that, new mounts are unmounted only while the budget lasts, so the loop ends even if
// another process never stops mounting.
const freeArrivals = 3

var errKeepsArriving = fault.New(nil, "mounts keep arriving, or come back after they are unmounted",
	"stop whatever mounts them, such as the kubelet or a CSI driver")

// Before Linux 6.8 a mount that is made again gets the same ID, and so cannot be told from one that never went.
var errNotUnmounted = fault.New(nil, "the mounter reported success, but still lists the mount",
	"check that its Unmount waits for the unmount, returns its error, and works in the namespace that its List shows, "+
		"and that nothing mounts it again")

// A record is what the loop knows about one mount of the tree.
type record struct {
	node   *mounttree.Node // the mount in the last listing that showed it
	target *Target         // the target whose options apply to the mount
	policy *Policy         // that target's policy

	tried     bool // whether the current pass has dealt with the mount
	isRunning bool // whether the pass is waiting for an attempt on the mount
	gone      bool // whether the mounter has reported success; only the next listing proves it

	last    *attempt // the last attempt that has had an outcome
	outcome          // that outcome; err is nil if no failure is on record

	timedOut      bool // whether a system call on the mount has been blocked for the whole stall timeout
	busyCount     int  // how many attempts failed with EBUSY
	raceCount     int  // how many attempts failed with EINVAL or ENOENT
	forceCount    int  // how many attempts used MNT_FORCE
	detachTried   bool // whether an attempt has used MNT_DETACH
	triedForInner bool // whether the mount has been forced or detached to get rid of a mount inside it

	lookup *worker.Task // see findCulprit
}

// An outcome says how an attempt ended, or what it is waiting for.
type outcome struct {
	err error
	// blocker, if set, is the attempt's own blocked task, or another that keeps it from starting. err
	// is then ErrInFlight.
	blocker    *worker.Task
	blockedFor time.Duration // how long blocker had been blocked when it was last looked at
	// throttled is set if the attempt was not started because too many attempts on other mounts are
	// blocked. Its own mount may be perfectly healthy.
	throttled bool
	// refused is set if the attempt was not started because it may propagate to a foreign mount.
	refused bool
	// failedRslave, if set, is the path of the mount whose make-rslave had this outcome.
	failedRslave string
	retriesBusy  bool // whether err is EBUSY, and came within the RetryBusy budget
}

// failure returns the outcome's error as the caller is to see it.
func (o *outcome) failure() error {
	err := o.err
	if o.blocker != nil {
		err = worker.InFlightError(o.blockedFor, nil)
	}
	if o.throttled {
		err = fault.Prefix("it was not tried, since too many others are blocked; at "+fault.Quote(o.blocker.Work.Mount.Path), err)
	}
	if o.failedRslave != "" {
		err = fault.Wrap(fault.Prefix(fmt.Sprintf("cannot run make-rslave on %q", o.failedRslave), err), fault.ErrPropagation)
	}
	return err
}

func (l *loop) newRecord(n *mounttree.Node) *record {
	target := l.targetOf(n)
	return &record{node: n, target: target, policy: &target.Config.Policy}
}

// updateRecords makes the records match a new listing. expectsMore says that new mounts are no sign
// of another process mounting, because the previous listing was partial or there was none.
func (l *loop) updateRecords(expectsMore bool) {
	vanished := l.records
	l.records = make(map[uint64]*record, len(l.Tree.UnmountOrder))
	arrived := map[*record]error{} // with the error for each, in case that has to end
	for _, n := range l.Tree.UnmountOrder {
		r := vanished[n.ID]
		if r != nil && r.node.Path == n.Path {
			delete(vanished, n.ID)
		}
		// The kernel gives the ID of an unmounted mount to the next new mount. That gets a fresh record,
		// so that it is not forced or detached because of the earlier mount's failures.
		if r == nil || r.gone || !r.node.Is(&n.Mount) {
			cause := l.causeOfArrival(n, r)
			r = l.newRecord(n)
			arrived[r] = cause
			l.mountPoints[n.Path] = true
		}
		r.node, r.tried = n, false
		if l.isOutdated(r) {
			r.outcome = outcome{}
		}
		l.records[n.ID] = r
	}
	if len(arrived) > 0 && !expectsMore {
		l.arrivals++
		for r, err := range arrived {
			if l.arrivals > freeArrivals && l.budgetLeft(r.policy) <= 0 {
				r.err = err
			}
		}
	}
	// Reverse path order puts children before their parents.
	for _, r := range slices.SortedFunc(maps.Values(vanished), func(a, b *record) int { return compareMounts(b.node.Mount, a.node.Mount) }) {
		// The mount was unmounted by propagation or by another process. If its own unmount is still in
		// flight, the event is sent when that unmount succeeds.
		if !r.gone && (r.throttled || !errors.Is(r.err, fault.ErrInFlight)) {
			r.emit(Unmounted, nil)
		}
	}
}

// causeOfArrival returns the error for n if the loop gives up on it. earlier is the last record with n's ID, or nil.
func (l *loop) causeOfArrival(n *mounttree.Node, earlier *record) error {
	if earlier != nil && earlier.node.Is(&n.Mount) && l.Mounter != nil {
		return errNotUnmounted
	}
	return errKeepsArriving
}

// isOutdated reports whether the new listing calls for a fresh start on r's mount.
func (l *loop) isOutdated(r *record) bool {
	if task := r.blocker; task != nil {
		// The task that was in the way has ended without a result for this mount, or only flushes now.
		return task.HasEnded() && l.attempts[task] == nil || !l.Tree.Table.Contains(task.Work.Mount)
	}
	// Each listing judges propagation afresh. And a mount with children is always busy.
	return r.refused || len(r.node.Children) > 0 && errors.Is(r.err, syscall.EBUSY)
}

// budgetLeft returns how much of the policy's RetryBusy budget is left. The first call starts the
// budget. The budgets of all targets start at that same moment, so their waits do not add up.
func (l *loop) budgetLeft(policy *Policy) time.Duration {
	now := time.Now()
	l.retryStart = cmp.Or(l.retryStart, now)
	return policy.RetryBusy - now.Sub(l.retryStart)
}

// finish records the outcome of an attempt, and sends the events for it. An attempt that blocks has
// a second outcome if it ends.
func (l *loop) finish(a *attempt, o outcome) {
	l.anyFailed = l.anyFailed || o.err != nil
	if o.blocker != nil {
		o.blockedFor = o.blocker.StalledFor()
		// One event for a blocked system call, and not one for each unmount that waits for its make-rslave.
		if !o.throttled && (a.waiting == nil || l.attempts[o.blocker] == a) && !a.gone {
			a.emit(InFlight, nil)
		}
	}
	switch {
	case a.waiting != nil && o.err == nil:
		a.succeeded = true
		a.emit(PropagationCut, nil)
	case a.waiting != nil:
		o.failedRslave = a.node.Path
		for _, unmount := range a.waiting {
			if !unmount.gone {
				l.note(unmount, o)
			}
		}
	case a.gone:
	case l.Listing.VisibleOnly && errors.Is(o.err, syscall.EBUSY):
		// A child that the listing has left out may be the cause. The next listing includes children.
	default:
		l.note(a, o)
		l.announce(a)
	}
}

// note stores the outcome of an unmount in its record, and says when the next pass is due.
func (l *loop) note(a *attempt, o outcome) {
	if a.mode.Force && a != a.last { // An attempt that blocks and then ends counts once.
		a.forceCount++
	}
	if a.mode.Force && o.blocker == nil && a.policy.Force == IfBlocked {
		l.wokenAt = time.Now()
	}
	a.last, a.outcome, a.gone = a, o, o.err == nil
	a.detachTried = a.detachTried || a.mode.Detach
	a.triedForInner = a.triedForInner || a.forInner
	// If the attempt has ended with ErrInFlight, a custom mounter has stopped waiting for a blocked
	// system call. That counts as a timeout too.
	a.timedOut = a.timedOut || o.blocker == nil && errors.Is(o.err, fault.ErrInFlight)
	if mayBeRace(o.err) {
		a.raceCount++
	}
	l.wakeAfter(a)
}

// wakeAfter asks for the pass that follows the outcome of a. Even an attempt that will not be repeated
// is followed by one: the mount may have been busy because of a child that arrived after the listing.
func (l *loop) wakeAfter(a *attempt) {
	var pause time.Duration
	switch {
	case a.throttled:
		l.wakeWhileBelow(a.blockedFor, a.policy.StallTimeout)
		return
	case errors.Is(a.err, syscall.EBUSY):
		a.busyCount++
		left := l.budgetLeft(a.policy)
		if a.retriesBusy = left > 0; a.retriesBusy {
			pause = min(Backoff(a.busyCount), left) // The last retry comes just as the budget ends.
		} else if a.mode.Force {
			pause = Backoff(a.busyCount) // The processes whose requests were aborted need time to let go.
		}
	case l.arrivals > freeArrivals:
		// Do not let a race with a process that keeps mounting use a whole processor.
		pause = min(Backoff(l.arrivals-freeArrivals), l.budgetLeft(&l.first.Config.Policy))
	}
	l.wakeIn(pause)
}

func isCancellation(err error) bool {
	return fault.IsAny(err, context.Canceled, context.DeadlineExceeded)
}
