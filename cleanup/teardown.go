package cleanup

import (
	"context"
	"time"

	"github.com/teardown/teardown/internal/unmount"
)

var tearDown = entryPoint{op: "tear down"}

// Teardown unmounts everything at or below root and then removes it: guard,
// [mount.UnmountTree], verify, guard again, [SafeRemoveAll].
//
// If a mount remains that was not to be kept, nothing is deleted: the files beside
// a stuck volume are what its driver needs to try again. That includes a mount that sits
// on one of the root's entries by another path and has to stay; its error matches
// [ErrMountBoundary] too. What a fake mounter lists counts as mounted, on top of what
// the kernel says. Deletion is never faked. A symlinked root is refused without [FollowRoot].
//
// A layer on top of a shared bind may be impossible to unmount without its copy on the bind's
// source. When all else has gone and no process is seen to use it, Teardown removes that mount
// point from a private copy of the mount namespace. That detaches the layers on it and no
// others, and is reported as [mount.Detached].
func Teardown(ctx context.Context, root string, opts ...Option) error {
	return tearDown.do(ctx, root, opts, (*call).tearDown)
}

func (c *call) tearDown() error {
	return inTurn(c.guard, c.unmount, c.verify, c.guardAgain, c.refuseHolders, c.removeLeftovers, c.remove)
}

func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// unmountRequest adds to the caller's options those that say which mounts are to go.
func (c *call) unmountRequest() unmount.Request {
	request := unmount.Request{Config: c.unmounting, Root: c.Root, Describe: newError}
	if request.KeepRoot = c.EmptyMountedRoot; len(c.Keep.Paths) > 0 {
		request.Keep = append(request.Keep, c.keepsMount)
	}
	if !request.InMemory { // a fake's mounts outlive the removal of their mount points
		request.Removes = c.removes
	}
	return request
}

func (c *call) unmount() (err error) {
	c.retryUntil = time.Now().Add(c.unmounting.RetryBusy)
	if c.tree, err = unmount.Run(c.ctx, c.pool, c.unmountRequest()); err != nil {
		return err
	}
	c.leftovers = c.tree.Leftovers()
	return inTurn(c.traceKeptAgain, func() error { return c.refuseObstacles(c.tree) })
}
