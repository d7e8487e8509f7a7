package mount

import (
	"context"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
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
// nil speaks for this namespace only. An original that only another namespace can see is
// spared if it lies in a bind of a subdirectory, or of a directory such as /dev. Any other is
// spared only with [StrictIsolation].
func UnmountTree(ctx context.Context, root string, opts ...Option) error {
	return onTree.do(ctx, "unmount", root, opts, func(job *unmount.Job) error {
		job.Unmount(nil)
		return nil
	})
}

// List returns the mounts that [UnmountTree] would set out to take with the same
// options, in order. It changes nothing. Mounts under another name of root are listed
// only if they will not go by propagation.
//
// If UnmountTree would refuse some of them with [ErrPropagation], List returns
// those errors along with the whole list.
func List(ctx context.Context, root string, opts ...Option) (mounts []Mount, err error) {
	err = onTree.do(ctx, "list mounts", root, opts, func(job *unmount.Job) error {
		if job.ListTree() {
			mounts = exportMounts(job.Tree.UnmountOrder)
			job.PredictRefusals()
		}
		return nil
	})
	return mounts, err
}

// An entryPoint is what differs between the functions before their work starts.
type entryPoint rootpath.Rules

var onTree entryPoint

// do resolves the path, and runs work on a job for that root.
func (e entryPoint) do(ctx context.Context, op, given string, opts []Option, work func(*unmount.Job) error) error {
	var failures fault.List
	target := &unmount.Target{Config: unmount.NewConfig()}
	for _, opt := range opts {
		if err := target.Config.Apply(unmount.Option(opt), e == onTree); err != nil {
			return newError(op, given, err)
		}
	}
	pool, err := worker.Open(target.Config.Policy.StallTimeout)
	if err != nil {
		return newError(op, given, err)
	}
	defer pool.Close()
	e.Follow, e.KeepsMount = target.Config.FollowRoot, target.Config.KeepRoot
	err = target.Resolve(ctx, pool, given, rootpath.Rules(e))
	defer target.Root.Close()
	if err == nil && target.Root.IsSymlink {
		err = rootpath.ErrLink
	} else if err == nil {
		err = work(unmount.NewJob(ctx, &failures, target))
	}
	switch {
	case err == errMissing: //nolint:errorlint // never wrapped
		return &Error{Op: op, Path: given, Err: syscall.ENOENT}
	case err != nil:
		return newError(op, given, err)
	}
	return failures.Err(target.Root.Path, newError)
}
