package unmount

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// List returns the tree that Run would set out to take, or nil if there is no telling.
// With a tree, the error names the mounts that Run would refuse.
func List(ctx context.Context, pool *worker.Pool, request Request) (*mounttree.Tree, error) {
	tree, _, err := request.lookAtTree(ctx, pool, kernel.Surroundings, nil)
	if err != nil {
		return nil, request.Describe("list mounts", request.Root.Path, err)
	}
	refusals := request.failures()
	refused := map[string]bool{} // the top layer speaks for its stack
	for _, n := range tree.Order {
		if _, ok := n.CutFor(); !ok && !refused[n.Path] && !tree.LeaveToRemoval(n) {
			refused[n.Path] = true
			refusals.Add(n.Path, fault.Wrap(request.uncuttable(n), fault.ErrMountsRemain))
		}
	}
	return tree, refusals.Err(request.Root.Path)
}

// Table returns the whole table, and the root as that spells it.
func Table(ctx context.Context, pool *worker.Pool, request Request) (table *mounttree.Table, root string, err error) {
	var mounts []mounttree.Mount
	err = pool.Do(ctx, request.listing(), func(t *worker.Task) (err error) {
		mounts, _, err = request.list(t, kernel.Everything)
		return err
	})
	if err != nil {
		return nil, "", err
	}
	return request.link(mounts)
}

// IsMounted reports whether the request's mounter has a mount on the root.
func IsMounted(ctx context.Context, pool *worker.Pool, request Request) (bool, error) {
	if request.Mounter == nil {
		return request.Root.Mounted, nil
	}
	table, root, err := Table(ctx, pool, request)
	if err != nil {
		return false, err
	}
	top := table.At(root)
	return root == "/" || top != nil && top.Path == root, nil
}

// lookAtTree finds the tree, to that depth at least. The predicates of Keep run here, on the
// calling goroutine.
func (r *Request) lookAtTree(ctx context.Context, pool *worker.Pool, depth kernel.Depth, earlier *mounttree.Tree) (*mounttree.Tree, kernel.Depth, error) {
	var seen struct {
		mounts   []mounttree.Mount
		depth    kernel.Depth
		replaced bool
	}
	err := pool.Do(ctx, r.listing(), func(t *worker.Task) (err error) {
		if seen.mounts, seen.depth, err = r.list(t, depth); err != nil {
			return err
		}
		// A look knows paths alone, and by now the root's may be another directory's.
		err = r.Root.Confirm(t)
		if seen.replaced = errors.Is(err, rootpath.ErrReplaced); !seen.replaced {
			return err
		}
		if seen.depth < kernel.Everything {
			seen.mounts, seen.depth, err = r.list(t, kernel.Everything)
			return err
		}
		return nil
	})
	if err != nil {
		return nil, 0, err
	}
	table, root, err := r.link(seen.mounts)
	if err != nil {
		return nil, 0, err
	}
	tree := table.Select(mounttree.Selection{
		Root: root, KeepRoot: r.KeepRoot, Keep: r.keeps, Strict: r.Strict, LayersOnly: r.LayersOnly, Removes: r.Removes, Earlier: earlier,
	})
	// If somebody has unmounted what held the root, its mounts have gone with that.
	if seen.replaced && (len(tree.Order) > 0 || table.Node(r.Root.Mount()) != nil) {
		return nil, 0, rootpath.ErrReplaced
	}
	return tree, seen.depth, nil
}

// refuseInner names a mount inside the root's layers, for a caller that takes none.
func (r *Request) refuseInner(tree *mounttree.Tree) error {
	if !r.AsMountUtils {
		return nil
	}
	for _, n := range tree.Order {
		if n.Enclosure != nil {
			text := fmt.Sprintf("%v: it has a mount inside, at %q", syscall.EBUSY, n.Path)
			return fault.Wrap(fault.New(syscall.EBUSY, text, "have whatever made that mount unmount it first"), fault.ErrMountsRemain)
		}
	}
	return nil
}

func (r *Request) keeps(m mounttree.Mount) bool {
	return slices.ContainsFunc(r.Keep, func(keep func(mounttree.Mount) bool) bool { return keep(m) })
}

func (r *Request) listing() worker.Work {
	return worker.Work{Name: "list " + r.Root.Path, Owner: r.Owner, Via: r.Root.Via()}
}

func (r *Request) list(t *worker.Task, depth kernel.Depth) ([]mounttree.Mount, kernel.Depth, error) {
	if r.Mounter == nil {
		return kernel.Look(t, kernel.Scope{Root: r.Root.Path, KeepRoot: r.KeepRoot, Depth: depth, Sources: len(r.Keep)+len(r.Listeners) > 0})
	}
	mounts, err := r.Mounter.List(t.Context, r.Root.Path, mounttree.Mode{Detach: r.Detach != Never, Force: r.Force != Never})
	return mounts, kernel.Everything, err
}

// link also returns the root as the listing spells it. A fake may have been told of
// /var/folders/x where that is /private/var/folders/x.
func (r *Request) link(mounts []mounttree.Mount) (table *mounttree.Table, root string, err error) {
	if table = mounttree.Link(mounts); r.Mounter == nil {
		return table, r.Root.Path, nil
	}
	var underReal, underSpelled, aboveReal, aboveSpelled bool
	for _, m := range mounts {
		if !path.IsAbs(m.Path) || path.Clean(m.Path) != m.Path {
			return nil, "", fault.Invalid("the mounter listed a path that is not absolute and clean: " + fault.Quote(m.Path))
		}
		underReal = underReal || mounttree.Within(m.Path, r.Root.Path)
		underSpelled = underSpelled || mounttree.Within(m.Path, r.Root.Spelled)
		holdsReal, holdsSpelled := mounttree.Within(r.Root.Path, m.Path), mounttree.Within(r.Root.Spelled, m.Path)
		aboveReal, aboveSpelled = aboveReal || holdsReal && !holdsSpelled, aboveSpelled || holdsSpelled && !holdsReal
	}
	switch {
	case !table.Distinct():
		return nil, "", fault.Invalid("the mounter listed two mounts with the same ID")
	// In the kernel's table, a mount above the spelled path alone is just where the symlink lies.
	case !underReal && (underSpelled || r.InMemory && aboveSpelled && !aboveReal):
		return table, r.Root.Spelled, nil
	}
	return table, r.Root.Path, nil
}
