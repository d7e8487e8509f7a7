package cleanup

import (
	"context"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// SafeRemoveAll removes path and all it safely can below it, and never unmounts.
// At each mount it stops, leaves the mount point and its parents, and reports
// [ErrMountBoundary]. One failure does not stop the rest.
//
// It refuses, deleting nothing, if path is itself a mount point (see
// [EmptyMountedRoot]), if it lies on a network or FUSE filesystem other than the
// very mount at / (see [AllowNetwork]), or while an unmount in the tree is in flight.
// If path is a symlink, only the link is removed, wherever it leads (see [FollowRoot]).
//
// Through [WithUnmount] it takes mount.StallTimeout and mount.WithMounter. What that mounter
// lists counts as mounted, on top of what the kernel says; it is asked nothing else.
func SafeRemoveAll(ctx context.Context, path string, opts ...Option) error {
	return entryPoint{op: "remove", neverUnmounts: true}.do(ctx, path, opts, func(c *call) error {
		if c.hasMounter() {
			return inTurn(c.guard, c.removeAroundListed)
		}
		return inTurn(c.guard, c.remove)
	})
}

// removeAroundListed stops at the mounts that the mounter lists, as the walk does at real ones.
func (c *call) removeAroundListed() (err error) {
	request := c.unmountRequest()
	request.Keep = append(request.Keep, func(mounttree.Mount) bool { return true })
	if c.tree, err = unmount.List(c.ctx, c.pool, request); err != nil {
		return err
	}
	boundaries := fault.List{Describe: describeRemoval}
	for _, n := range slices.DeleteFunc(c.tree.Staying(), func(n *mounttree.Node) bool { return n.HiddenBy != nil || c.keeps(n.Path) }) {
		boundaries.Add(c.respell(n.Path), c.ErrBoundary())
	}
	if err := c.respectListed(); err != nil {
		return err
	}
	return multierr.Append(boundaries.Err(c.Root.Path), c.remove())
}
