package unmount

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
)

func (r *Request) failures() *fault.List {
	return &fault.List{Describe: func(path string, cause error) error { return r.Describe("unmount", path, cause) }}
}

// report returns one error for each root cause, and never nil. interruption is why the
// loop could not go on, if that was not for want of things to try.
func (e *engine) report(interruption error) error {
	root, failures := e.request.Root.Path, e.request.failures()
	stuck, untried := e.stuck()
	unfinished := e.pool.InFlight(e.tree.Root(), e.request.Owner)
	switch {
	case interruption != nil && (untried || len(stuck) > 0):
		failures.Add(root, fault.Wrap(interruption, fault.ErrMountsRemain))
	case interruption != nil:
		failures.Add(root, interruption)
	case len(e.tree.Order) > 0 && len(stuck) == 0:
		failures.Add(root, fault.ErrMountsRemain)
	case len(e.tree.Order) == 0 && len(unfinished) == 0: // it has ended since, but no look has followed
		failures.Add(root, fault.ErrInFlight)
	}
	held, named := holders.Find(e.ctx, e.pool, root, e.busy(stuck)), map[string]bool{}
	for _, n := range stuck {
		named[n.Path] = true
		failures.Add(n.Path, holders.Attach(fault.Wrap(e.explain(n), fault.ErrMountsRemain), held[n.ID]))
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
	for _, n := range stuck[:min(len(stuck), fault.Listed)] {
		if errors.Is(e.records.of(n).err, syscall.EBUSY) {
			busy = append(busy, n.Mount)
		}
	}
	return busy
}

// explain adds what to do next to a mount's last error.
func (e *engine) explain(n *mounttree.Node) error {
	h := e.records.of(n).history
	err, detach, force := h.err, e.request.Detach.given(h), e.request.Force.given(h)
	hint := fault.Hint(err)
	switch {
	case errors.Is(err, syscall.EBUSY) && force != Never && n.IsNetwork() && !e.tree.MayForce(n):
		hint = "it was not forced, because its filesystem is also mounted outside the tree; stop what uses it, or pass Detach"
	case errors.Is(err, syscall.EBUSY):
		hint = "stop what uses it, or pass Detach"
	case errors.Is(err, syscall.EPERM):
		hint = "unmounting needs CAP_SYS_ADMIN"
	case isUnreachable(err) && n.NetworkAncestor() != nil && detach == Never:
		hint = "it lies inside a network or FUSE mount that does not answer; pass Detach to take both"
	case isDoubtful(err) && hint == "" && n.Enclosure != nil && detach == Never:
		hint = "it is still mounted; in a user namespace, a mount that came from outside is locked, and goes only with the one around it: pass Detach"
	case isDoubtful(err) && hint == "":
		hint = "it is still mounted; in a user namespace, a mount that came from outside is locked"
	}
	return fault.New(err, err.Error(), hint)
}

// uncuttable never advises unmounting by hand, which would take the twin. Deleting a mount
// point from another namespace is the one way to drop a mount that does not propagate.
func (r *Request) uncuttable(n *mounttree.Node) error {
	const remedy = "tear it down from a private mount namespace (unshare --mount), which detaches it and spreads nowhere"
	twin := n.ForeignTwin()
	switch {
	case twin != "":
		return fault.New(fault.ErrPropagation, fmt.Sprintf("its unmount would spread to the mount at %q, and the propagation cannot be cut from here", twin), remedy)
	case r.Strict:
		return fault.New(fault.ErrPropagation, "it covers a shared mount, whose propagation cannot be cut from here", remedy)
	}
	return fault.New(fault.ErrPropagation, "its unmount would spread to a mount that has to stay, and the propagation cannot be cut from here", remedy)
}
