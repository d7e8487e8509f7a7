package unmount

import (
	"errors"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/worker"
)

// report adds the failures of a loop that has ended without success, one for each underlying cause.
// It adds none only if every remaining mount will be detached when the caller removes a mount point.
// interruption is the error that stopped the loop, or nil if the loop ran out of things to try.
func (l *loop) report(interruption error) {
	tree, failures := l.Tree, l.failures
	failed, untried := l.failedMounts()
	inFlight := l.inFlight()
	holders := l.findHolders(failed)

	// A mount that the caller will detach by removing its mount point is not a failure.
	total := len(failed)
	failed = slices.DeleteFunc(failed, func(n *mounttree.Node) bool { return l.deferToRemoval(n, holders[n.ID]) })
	deferred := total - len(failed)

	// First comes the error for the call as a whole, if there is one.
	var cause error
	switch {
	case interruption != nil && (untried || len(failed) > 0):
		cause = fault.Wrap(interruption, fault.ErrMountsRemain)
	case interruption != nil:
		// No mount is known to be left over, but the loop stopped before a listing could prove that.
		cause = interruption
	case deferred > 0 && deferred == len(tree.Leaves()):
		// Every remaining mount is deferred, or waits only for a deferred mount. That is no error.
	case len(tree.UnmountOrder) > 0 && len(failed) == 0:
		// Mounts remain, but none has an error of its own. The call must still fail.
		cause = fault.ErrMountsRemain
	case len(tree.UnmountOrder) == 0 && len(inFlight) == 0:
		// The loop gave up waiting for an unmount, which has ended since. No listing has followed it.
		cause = fault.New(fault.ErrInFlight, "an unmount was still in flight when the mounts were last listed", "try again")
	}
	failures.Check(fault.OpUnmount, l.first.Root.Path, cause)

	reported := map[string]bool{}
	for _, n := range failed {
		reported[n.Path] = true
		l.reportMount(n, holders[n.ID])
	}
	// An unmount can still be in flight after its mount has left the table, or belong to another
	// call.
	for _, task := range inFlight {
		if path := task.Work.Mount.Path; !reported[path] {
			failures.Add(fault.OpUnmount, path, worker.InFlightError(task.StalledFor(), nil))
		}
	}
}

// reportMount adds the failure of one mount, with the holders that keep it busy and a hint. Mounts
// that fail for one common reason, such as a missing capability, are grouped into one failure.
func (l *loop) reportMount(n *mounttree.Node, found survey.Finding) {
	r := l.records[n.ID]
	// MNT_FORCE is withheld if it would also fail the I/O on a mount of the filesystem outside the
	// tree.
	forceWithheld := r.policy.Force != Never && n.IsNetwork() && !l.Tree.MayForce(n)
	explained := diagnose.ExplainUnmount(n, r.failure(), found, r.policy.detachHintFor(r.timedOut, r.err), forceWithheld)
	cause := fault.Wrap(explained, fault.ErrMountsRemain)
	if place, common := diagnose.CommonCause(n, r.err); common {
		l.failures.AddGrouped(fault.OpUnmount, place, n.Path, cause)
	} else {
		l.failures.Add(fault.OpUnmount, n.Path, cause)
	}
}

// failedMounts returns the remaining mounts that have an error of their own. It leaves out a mount
// that still has a child or is still hidden, because the child or the hiding mount is the real
// problem. untried reports whether some remaining mount was never tried, or had its attempt
// canceled.
func (l *loop) failedMounts() (failed []*mounttree.Node, untried bool) {
	// UnmountOrder has children before parents, so a mount's entry is set before the loop reaches it.
	hasChild := map[*mounttree.Node]bool{}
	for _, n := range l.Tree.UnmountOrder {
		r := l.records[n.ID]
		if r.gone {
			continue
		}
		waitsForAnother := hasChild[n] || n.HiddenBy != nil && !l.records[n.HiddenBy.ID].gone
		hasChild[n.Parent] = true
		if r.err == nil || isCancellation(r.err) && !errors.Is(r.err, fault.ErrInFlight) {
			untried = true
		} else if !waitsForAnother {
			failed = append(failed, n)
		}
	}
	return failed, untried
}

// findHolders searches for what keeps each of the failed mounts busy, and returns the findings by
// mount ID. It considers only as many mounts as an error can list.
func (l *loop) findHolders(failed []*mounttree.Node) map[uint64]survey.Finding {
	var busy []mounttree.Mount
	for _, n := range failed[:min(len(failed), fault.MaxListed)] {
		if errors.Is(l.records[n.ID].err, syscall.EBUSY) {
			busy = append(busy, n.Mount)
		}
	}
	// A fake that was built from this machine's mount table has real mount IDs, and the search would blame
	// real processes for a simulated EBUSY.
	if l.Mounter.IsMounttestFake() {
		return l.Mounter.Fake().FindHolders(busy)
	}
	return survey.FindHolders(l.ctx, l.pool, busy)
}

// deferToRemoval reports whether the caller will detach the failed mount n by removing its mount
// point. If so, it adds that mount point to Tree.Deferred. Only a stacked mount qualifies, in two
// cases:
//
//   - The unmount was refused, because it would propagate to a foreign mount.
//   - The mount is busy, a holder was found, and the mount has a foreign twin. The holder may be using
//     only the twin, such as another pod's copy of the volume, because umount2 also fails if a twin is in
//     use (propagate_mount_busy in fs/pnode.c). Package cleanup checks for holders of this mount point
//     before it removes the mount point.
func (l *loop) deferToRemoval(n *mounttree.Node, found survey.Finding) bool {
	twinMayBeBusy := len(found.Holders) > 0 && n.ForeignTwin() != ""
	return (l.records[n.ID].refused || twinMayBeBusy) && l.Tree.DeferToRemoval(n)
}

// detachHintFor returns the advice on how to allow a lazy unmount of a mount that failed with err. It
// returns "" if the policy already allows a lazy unmount of the mount, or if the mounter cannot make
// one.
func (p *Policy) detachHintFor(timedOut bool, err error) string {
	switch {
	case p.fallbacks(timedOut).Detach, errors.Is(err, fault.ErrPlainOnly):
		return ""
	case p.Detach == IfBlocked:
		return "pass Detach with AsFallback"
	}
	return "pass Detach"
}

// DetachHint returns the advice on how to allow a lazy unmount of a mount that is busy but not hung.
// It returns "" if the policy already allows that.
func (p *Policy) DetachHint() string { return p.detachHintFor(false, nil) }

// DetachesBusy reports whether the policy allows a lazy unmount of a mount that is busy but not hung.
func (p *Policy) DetachesBusy() bool { return p.fallbacks(false).Detach }

// propagationError returns the error for a mount that is not unmounted because its unmount may
// propagate to a foreign mount.
func (j *Job) propagationError(n *mounttree.Node) error {
	return diagnose.PropagationError(n, j.Mounter.IsMounttestFake(), j.first.Config.Removes != nil)
}
