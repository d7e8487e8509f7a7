package cleanup

import (
	"context"
	"slices"

	"github.com/teardown/teardown/internal/handoff"
	"github.com/teardown/teardown/mount"
)

// Teardown unmounts everything at or below root and then removes it: guard,
// [mount.UnmountTree], verify, guard again, [SafeRemoveAll].
//
// If a mount remains that was not to be kept, nothing is deleted: the files beside
// a stuck volume are what its driver needs to try again. That includes a mount that sits
// on one of the root's entries by another path and has to stay; its error matches
// [ErrMountBoundary] too. What a fake mounter lists counts as mounted, on top of what
// the kernel says. Deletion is never faked. A symlinked root is refused without [FollowRoot].
func Teardown(ctx context.Context, root string, opts ...Option) error {
	return entryPoint{op: "tear down"}.do(ctx, root, opts, func(c *call) error {
		return inTurn(c.guard, c.unmount, c.verify, c.guardAgain, c.remove)
	})
}

func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// mountCtx is the context for calls into package mount.
func (c *call) mountCtx() context.Context { return handoff.With(c.ctx, &c.mount) }

// scoped adds the options that say which mounts are to go.
func (c *call) scoped(opts ...mount.Option) []mount.Option {
	opts = slices.Clone(opts)
	if c.EmptyMountedRoot {
		opts = append(opts, mount.KeepRoot())
	}
	if len(c.kept) > 0 {
		opts = append(opts, mount.Keep(c.keepsMount))
	}
	return opts
}

func (c *call) unmount() error {
	if err := mount.UnmountTree(c.mountCtx(), c.given, c.scoped(c.unmountOptions...)...); err != nil {
		return err
	}
	return inTurn(c.traceKeptAgain, c.refuseObstacles)
}
