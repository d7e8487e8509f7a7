package unmount

import (
	"errors"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
)

func (r *Request) failures() *fault.List {
	return &fault.List{Describe: func(path string, cause error) error { return r.Describe("unmount", path, cause) }}
}

// report returns one error for each root cause. It is nil only if all that remains is left to
// the removal. interruption is why the loop could not go on, if that was not for want of things to try.
func (e *engine) report(interruption error) error {
	root, failures := e.request.Root.Path, e.request.failures()
	stuck, untried := e.stuck()
	unfinished := e.pool.InFlight(e.tree.Root(), e.request.Owner)
	found := holders.Find(e.ctx, e.pool, root, e.busy(stuck))
	failed := len(stuck)
	stuck = slices.DeleteFunc(stuck, func(n *mounttree.Node) bool { return e.leaveToRemoval(n, found) })
	left := failed - len(stuck)
	switch {
	case interruption != nil && (untried || len(stuck) > 0):
		failures.Add(root, fault.Wrap(interruption, fault.ErrMountsRemain))
	case interruption != nil:
		failures.Add(root, interruption)
	case left > 0 && left == len(e.tree.Leaves()):
	case len(e.tree.Order) > 0 && len(stuck) == 0:
		failures.Add(root, fault.ErrMountsRemain)
	case len(e.tree.Order) == 0 && len(unfinished) == 0: // it has ended since, but no look has followed
		failures.Add(root, fault.New(fault.ErrInFlight, "an unmount was still in flight at the last look", "try again"))
	}
	named := map[string]bool{}
	for _, n := range stuck {
		named[n.Path] = true
		if cause := fault.Wrap(e.explain(n, found), fault.ErrMountsRemain); errors.Is(cause, fault.ErrNoRight) {
			failures.AddAlike(root, n.Path, cause)
		} else {
			failures.Add(n.Path, cause)
		}
	}
	for _, unmount := range unfinished {
		if !named[unmount.Mount.Path] {
			failures.Add(unmount.Mount.Path, unmount.Task.Blocked(nil))
		}
	}
	return failures.Err(root)
}

// stuck returns the mounts that failed by themselves, and not for a child or a
// cover. It also reports whether any mount was left without a verdict.
func (e *engine) stuck() (stuck []*mounttree.Node, untried bool) {
	remaining := map[*mounttree.Node]bool{}
	for _, n := range e.tree.Order {
		r := e.records.of(n)
		if r.gone {
			continue
		}
		waits := remaining[n] || n.HiddenBy != nil && !e.records.of(n.HiddenBy).gone
		remaining[n.Parent] = true
		if r.err == nil || isCancellation(r.err) && !errors.Is(r.err, fault.ErrInFlight) {
			untried = true
		} else if !waits {
			stuck = append(stuck, n)
		}
	}
	return stuck, untried
}

func (e *engine) busy(stuck []*mounttree.Node) (busy []mounttree.Mount) {
	if e.request.InMemory { // a capture of this very machine has none of its holders
		return nil
	}
	for _, n := range stuck[:min(len(stuck), fault.Listed)] {
		if errors.Is(e.records.of(n).err, syscall.EBUSY) {
			busy = append(busy, n.Mount)
		}
	}
	return busy
}
