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
func (e *engine) report(interruption error) {
	stuck, untried := e.stuck()
	unfinished, found := e.inFlight(), e.findHolders(stuck)
	failed := len(stuck)
	stuck = slices.DeleteFunc(stuck, func(n *mounttree.Node) bool { return e.leaveToRemoval(n, found[n.ID]) })
	cause := interruption
	switch left := failed - len(stuck); {
	case interruption != nil && (untried || len(stuck) > 0):
		cause = fault.Wrap(interruption, fault.ErrMountsRemain)
	case interruption != nil, left > 0 && left == len(e.Tree.Leaves()):
	case len(e.Tree.UnmountOrder) > 0 && len(stuck) == 0:
		cause = fault.ErrMountsRemain
	case len(e.Tree.UnmountOrder) == 0 && len(unfinished) == 0: // it has ended since, but no look has followed
		cause = fault.New(fault.ErrInFlight, "an unmount was still in flight at the last look", "try again")
	}
	e.failures.Check("unmount", e.first.Root.Path, cause)
	named := map[string]bool{}
	for _, n := range stuck {
		named[n.Path] = true
		r := e.of(n)
		notForced := r.target.Config.Policy.Force != Never && n.IsNetwork() && !e.Tree.MayForce(n)
		cause := fault.Wrap(diagnose.ExplainUnmount(n, r.err, found[n.ID], r.target.Config.Policy.detachOffer(r.history), notForced), fault.ErrMountsRemain)
		if place, shared := diagnose.CommonCause(n, r.err); shared {
			e.failures.AddGrouped("unmount", place, n.Path, cause)
		} else {
			e.failures.Add("unmount", n.Path, cause)
		}
	}
	for _, unmount := range unfinished {
		if path := unmount.Work.Mount.Path; !named[path] {
			e.failures.Add("unmount", path, unmount.InFlightError(nil))
		}
	}
}

// stuck returns the mounts that failed by themselves, and not for a child or a
// cover. It also reports whether any mount was left without a verdict.
func (e *engine) stuck() (stuck []*mounttree.Node, untried bool) {
	remaining := map[*mounttree.Node]bool{}
	for _, n := range e.Tree.UnmountOrder {
		r := e.of(n)
		if r.gone {
			continue
		}
		waits := remaining[n] || n.HiddenBy != nil && !e.of(n.HiddenBy).gone
		remaining[n.Parent] = true
		if r.err == nil || isCancellation(r.err) && !errors.Is(r.err, fault.ErrInFlight) {
			untried = true
		} else if !waits {
			stuck = append(stuck, n)
		}
	}
	return stuck, untried
}

func (e *engine) findHolders(stuck []*mounttree.Node) map[uint64]diagnose.Finding {
	var busy []mounttree.Mount
	for _, n := range stuck[:min(len(stuck), fault.MaxListed)] {
		// A fake made from a capture of this very machine has none of its holders.
		if errors.Is(e.of(n).err, syscall.EBUSY) && !e.Mounter.InMemory() {
			busy = append(busy, n.Mount)
		}
	}
	return diagnose.FindHolders(e.ctx, e.pool, busy)
}

// detachOffer is empty where passing Detach would change nothing.
func (p Policy) detachOffer(h history) string {
	switch {
	case p.Detach.given(h) != Never, errors.Is(h.err, fault.ErrPlainOnly):
		return ""
	case p.Detach == IfBlocked:
		return "pass Detach with AsFallback"
	}
	return "pass Detach"
}

// DetachHint is that for a mount that is busy and answers.
func (p Policy) DetachHint() string { return p.detachOffer(history{}) }

func (j *Job) uncuttable(n *mounttree.Node) error {
	return diagnose.PropagationError(n, j.Mounter.InMemory(), j.first.Config.Removes != nil)
}

// leaveToRemoval reports whether a mount that the loop has given up on is to go with its mount point.
//
// That is so if its unmount would spread too far. It is also so for a busy layer whose holder
// was found, since the holder may be on another pod's copy: the kernel refuses an unmount if any
// copy is in use. Package cleanup then tells the two apart.
func (e *engine) leaveToRemoval(n *mounttree.Node, found diagnose.Finding) bool {
	heldInSight := len(found.Holders) > 0 && n.ForeignTwin() != ""
	return (e.of(n).refused || heldInSight) && e.Tree.DeferToRemoval(n)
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
	e := &engine{Job: j, twins: map[key]twin{}}
	e.noteTwins(nil)
	e.announceCopies(now)
}
