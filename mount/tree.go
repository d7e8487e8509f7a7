package mount

import (
	"context"

	"github.com/teardown/teardown/internal/unmount"
)

// UnmountTree unmounts everything at or below root: all layers, children before
// their parents, and a cover before what it hides. Root need not be a mount point,
// and need not exist. One failure does not stop the rest.
//
// It returns nil only if a fresh look finds nothing left and no unmount in flight.
// Mounts that were bound in from outside, such as the host's /dev/pts under a
// recursive bind of /dev, are spared by cutting propagation inside the tree first.
//
// Mounts on root's own directory go too, by whichever path they are seen, and so do the
// copies that a cut would strand in a directory that is bound on root.
//
// nil speaks for this namespace only. An original that only another namespace can see
// is spared only with [StrictIsolation].
func UnmountTree(ctx context.Context, root string, opts ...Option) error {
	c, err := beginOnTree(ctx, root, opts)
	if err != nil {
		return newError("unmount", root, err)
	}
	defer c.end()
	_, err = unmount.Run(ctx, c.pool, c.request)
	return err
}

// List returns the mounts that [UnmountTree] would set out to take with the same
// options, in order. It changes nothing. Mounts under another name of root are listed
// only if they will not go by propagation.
//
// If UnmountTree would refuse some of them with [ErrPropagation], List returns
// those errors along with the whole list.
func List(ctx context.Context, root string, opts ...Option) ([]Mount, error) {
	c, err := beginOnTree(ctx, root, opts)
	if err != nil {
		return nil, newError("list mounts", root, err)
	}
	defer c.end()
	tree, err := unmount.List(ctx, c.pool, c.request)
	if tree == nil {
		return nil, err
	}
	return exportMounts(tree.Order), err
}
