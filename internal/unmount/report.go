package unmount

import (
	"errors"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// report adds one failure for each root cause, and none only if all that remains is left to the
// removal. interruption is why the loop could not go on, if that was not for want of things to try.
func (e *unmountLoop) report(interruption error) {
	stuck, untried := e.failedMounts()
	unfinished, found := e.job.inFlight(), e.findHolders(stuck)
	failed := len(stuck)
	stuck = slices.DeleteFunc(stuck, func(n *mounttree.Node) bool { return e.deferToRemoval(n, found[n.ID]) })
	cause := interruption
	switch left := failed - len(stuck); {
	case interruption != nil && (untried || len(stuck) > 0):
		cause = fault.Wrap(interruption, fault.ErrMountsRemain)
	case interruption != nil, left > 0 && left == len(e.job.Tree.Leaves()):
	case len(e.job.Tree.UnmountOrder) > 0 && len(stuck) == 0:
		cause = fault.ErrMountsRemain
	case len(e.job.Tree.UnmountOrder) == 0 && len(unfinished) == 0: // it has ended since, but no look has followed
		cause = fault.New(fault.ErrInFlight, "an unmount was still in flight at the last look", "try again")
	}
	e.job.failures.Check("unmount", e.job.first.Root.Path, cause)
	named := map[string]bool{}
	for _, n := range stuck {
		named[n.Path] = true
		r := e.recordOf(n)
		notForced := r.target.Config.Policy.Force != Never && n.IsNetwork() && !e.job.Tree.MayForce(n)
		cause := fault.Wrap(diagnose.ExplainUnmount(n, r.history.err, found[n.ID], r.target.Config.Policy.detachHintFor(r.history), notForced), fault.ErrMountsRemain)
		if place, shared := diagnose.CommonCause(n, r.history.err); shared {
			e.job.failures.AddGrouped("unmount", place, n.Path, cause)
		} else {
			e.job.failures.Add("unmount", n.Path, cause)
		}
	}
	for _, unmount := range unfinished {
		if path := unmount.Work.Mount.Path; !named[path] {
			e.job.failures.Add("unmount", path, unmount.InFlightError(nil))
		}
	}
}

// failedMounts returns the mounts that failed by themselves, and not for a child or a
// cover. It also reports whether any mount was left without a verdict.
func (e *unmountLoop) failedMounts() (stuck []*mounttree.Node, untried bool) {
	remaining := map[*mounttree.Node]bool{}
	for _, n := range e.job.Tree.UnmountOrder {
		r := e.recordOf(n)
		if r.history.unmounted {
			continue
		}
		waits := remaining[n] || n.HiddenBy != nil && !e.recordOf(n.HiddenBy).history.unmounted
		remaining[n.Parent] = true
		if r.history.err == nil || isCancellation(r.history.err) && !errors.Is(r.history.err, fault.ErrInFlight) {
			untried = true
		} else if !waits {
			stuck = append(stuck, n)
		}
	}
	return stuck, untried
}

func (e *unmountLoop) findHolders(stuck []*mounttree.Node) map[uint64]diagnose.Finding {
	var busy []mounttree.Mount
	for _, n := range stuck[:min(len(stuck), fault.MaxListed)] {
		// A fake made from a capture of this very machine has none of its holders.
		if errors.Is(e.recordOf(n).history.err, syscall.EBUSY) && !e.job.Mounter.InMemory() {
			busy = append(busy, n.Mount)
		}
	}
	return diagnose.FindHolders(e.job.ctx, e.pool, busy)
}

// detachHintFor is empty where passing Detach would change nothing.
func (p Policy) detachHintFor(h history) string {
	switch {
	case p.Detach.effective(h) != Never, errors.Is(h.err, fault.ErrPlainOnly):
		return ""
	case p.Detach == IfBlocked:
		return "pass Detach with AsFallback"
	}
	return "pass Detach"
}

// DetachHint is that for a mount that is busy and answers.
func (p Policy) DetachHint() string { return p.detachHintFor(history{}) }

func (j *Job) propagationError(n *mounttree.Node) error {
	return diagnose.PropagationError(n, j.Mounter.InMemory(), j.first.Config.Removes != nil)
}

// deferToRemoval reports whether a mount that the loop has given up on is to go with its mount point.
//
// That is so if its unmount would spread too far. It is also so for a busy layer whose holder
// was found, since the holder may be on another pod's copy: the kernel refuses an unmount if any
// copy is in use. Package cleanup then tells the two apart.
func (e *unmountLoop) deferToRemoval(n *mounttree.Node, found diagnose.Finding) bool {
	heldInSight := len(found.Holders) > 0 && n.ForeignTwin() != ""
	return (e.recordOf(n).refused || heldInSight) && e.job.Tree.DeferToRemoval(n)
}

// AnnounceDetached tells the listeners of the mounts that the removal of their mount points has
// taken since the last look, and of the twins that have stayed.
func (j *Job) AnnounceDetached() {
	if !j.hasListeners() {
		return
	}
	now, err := j.Table()
	if err != nil {
		return // the caller's own look reports that
	}
	for _, n := range j.Tree.UnmountOrder {
		if !now.Contains(n.Mount) {
			j.targetOf(n).emit(Detached, n.Mount, nil)
		}
	}
	e := &unmountLoop{job: j, twins: map[mountKey]twinPair{}}
	e.rememberTwins(nil)
	e.announceRemainingTwins(now)
}
