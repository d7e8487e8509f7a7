package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
)

func unmountFailures() *fault.List {
	return &fault.List{Describe: func(path string, cause error) error { return newError("unmount", path, cause) }}
}

// report ends a run with one error for each root cause. interruption is why the
// run could not go on, if that was not for want of things to try.
func (r *run) report(interruption error) error {
	if r.tree == nil {
		return newError("unmount", r.root.Path, interruption)
	}
	r.settle()
	r.announceCopies()
	failures := unmountFailures()
	stuck, untried := r.stuck()
	if interruption != nil {
		if untried || len(stuck) > 0 {
			interruption = fault.Wrap(interruption, ErrMountsRemain)
		}
		failures.Add(r.root.Path, interruption)
	} else if len(r.tree.Order) > 0 && len(stuck) == 0 {
		failures.Add(r.root.Path, ErrMountsRemain)
	}
	held, named := r.findHolders(stuck), map[string]bool{}
	for _, n := range stuck {
		named[n.Path] = true
		failures.Add(n.Path, heldError{fault.Wrap(r.explain(n), ErrMountsRemain), held[n.ID]})
	}
	for _, unmount := range r.unfinished {
		if !named[unmount.Path] {
			failures.Add(unmount.Path, unmount.Err())
		}
	}
	return failures.Err(r.root.Path)
}

// settle hears of every flight, and notes which unmounts go on all the same.
func (r *run) settle() {
	for f := range r.flights {
		f.cancel()
	}
	for len(r.flights) > 0 {
		r.land(<-r.landed)
	}
	if !r.verified {
		r.unfinished = r.inFlight()
	}
}

// stuck returns the mounts that failed by themselves, and not for a child or a
// cover. It also reports whether any mount was left without a verdict.
func (r *run) stuck() (stuck []*mounttree.Node, untried bool) {
	remaining := map[*mounttree.Node]bool{}
	for _, n := range r.tree.Order {
		e := r.entries[keyOf(n)]
		if e.gone {
			continue
		}
		waits := remaining[n] || n.HiddenBy != nil && !r.entries[keyOf(n.HiddenBy)].gone
		remaining[n.Parent] = true
		if e.err == nil || isCancellation(e.err) && !errors.Is(e.err, ErrInFlight) {
			untried = true
		} else if !waits {
			stuck = append(stuck, n)
		}
	}
	return stuck, untried
}

func isCancellation(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

func (r *run) findHolders(stuck []*mounttree.Node) map[uint64][]Holder {
	var busy []mounttree.Mount
	for _, n := range stuck[:min(len(stuck), fault.Listed)] {
		if errors.Is(r.entries[keyOf(n)].err, syscall.EBUSY) {
			busy = append(busy, n.Mount)
		}
	}
	held := map[uint64][]Holder{}
	for id, found := range holders.Find(r.ctx, r.pool, r.root.Path, busy) {
		for _, h := range found {
			held[id] = append(held[id], Holder(h))
		}
	}
	return held
}

// explain adds what to do next to a mount's last error.
func (r *run) explain(n *mounttree.Node) error {
	err := r.entries[keyOf(n)].err
	hint := fault.Hint(err)
	switch {
	case errors.Is(err, syscall.EBUSY) && r.force != Never && n.IsNetwork() && !r.tree.MayForce(n):
		hint = "it was not forced, because its filesystem is also mounted outside the tree; stop what uses it, or pass Detach"
	case errors.Is(err, syscall.EBUSY):
		hint = "stop what uses it, or pass Detach"
	case errors.Is(err, syscall.EPERM):
		hint = "unmounting needs CAP_SYS_ADMIN"
	case isUnreachable(err) && n.NetworkAncestor() != nil && r.detach == Never:
		hint = "it lies inside a network or FUSE mount that does not answer; pass Detach to take both"
	case isDoubtful(err) && hint == "" && n.Enclosure != nil && r.detach == Never:
		hint = "it is still mounted; in a user namespace, a mount that came from outside is locked, and goes only with the one around it: pass Detach"
	case isDoubtful(err) && hint == "":
		hint = "it is still mounted; in a user namespace, a mount that came from outside is locked"
	}
	return fault.New(err, err.Error(), hint)
}

// uncuttable never advises unmounting by hand, which would take the twin. Deleting a mount
// point from another namespace is the one way to drop a mount that does not propagate.
func (c *config) uncuttable(n *mounttree.Node) error {
	const remedy = "tear it down from a private mount namespace (unshare --mount), which detaches it and spreads nowhere"
	twin := n.ForeignTwin()
	switch {
	case twin != "":
		return fault.New(ErrPropagation, fmt.Sprintf("its unmount would spread to the mount at %q, and the propagation cannot be cut from here", twin), remedy)
	case c.strict:
		return fault.New(ErrPropagation, "it covers a shared mount, whose propagation cannot be cut from here", remedy)
	}
	return fault.New(ErrPropagation, "its unmount would spread to a mount that has to stay, and the propagation cannot be cut from here", remedy)
}

func (r *run) announceCopies() {
	twins := slices.SortedFunc(maps.Values(r.twins), func(a, b mounttree.Twin) int { return compareMounts(a.Outside, b.Outside) })
	for _, twin := range twins {
		if r.tree.Table.Lists(twin.Outside) && !r.tree.Table.Lists(twin.Inside) {
			r.emit(CopyLeft, twin.Outside, nil)
		}
	}
}

func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
