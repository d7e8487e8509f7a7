package kubemount

import (
	"context"
	"syscall"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// New returns a [mount.Mounter] that unmounts through the mount-utils mounter m. Pass the result to
// [mount.WithMounter].
//
// For a mount that is in the kernel's mount table, the adapter takes the mount's ID and peer group from
// the kernel, and checks that the path still leads to that mount before it calls m.Unmount. Where an
// unmount must not propagate, the adapter does the equivalent of mount --make-rslave with a system
// call. Even so, it cannot promise as much as [mount.System]:
//
//   - m.Unmount takes a path and runs a program. A symlink or a mount that appears after the check can
//     make it unmount something else. That can also happen much later, if the program was blocked on a
//     dead server and then continues.
//   - m.Unmount takes no context. If it hangs, it is left running, and the error matches
//     [mount.ErrInFlight].
//   - The errno is recovered from the program's message, which works only if the message is in English.
//   - [mount.Detach] and [mount.Force] are refused with [io/fs.ErrInvalid].
//
// Every mount that m lists at or below the path being unmounted counts as mounted, even if the kernel
// does not list it, as with a fake or a mounter that works in another namespace. Such mounts are
// assumed to be nested as their paths are, and not to propagate. They count as one filesystem if they
// have the same device path, such as /dev/sdb.
//
// On systems other than Linux, mount-utils' stock mounter gives [errors.ErrUnsupported]. It never gives
// an empty list, which would look as if nothing were mounted.
func New(m mountutils.Interface) mount.Mounter { return adapter{unwrap(m)} }

// adapter implements mount.Mounter on top of a mount-utils mounter.
type adapter struct{ inner mountutils.Interface }

var errUnsupportedMode = fault.Offer(fault.Invalid("mount-utils cannot detach or force"), "use mount.System for that", "System")

// List returns the mounts for q. It fails if the caller may want to detach or force, so that such a
// call is refused before anything is unmounted.
func (a adapter) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	switch {
	case a.inner == nil:
		return nil, fault.Invalid("kubemount.New was given nil")
	case q.Mode != mount.Mode{}:
		return nil, errUnsupportedMode
	}
	return a.listMounts(ctx, q)
}

// Unmount checks that m is still mounted, and then has the mount-utils mounter unmount its path.
func (a adapter) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	if mode != (mount.Mode{}) {
		return errUnsupportedMode
	}
	path, err := a.checkStillMounted(ctx, m)
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return withErrno(a.inner.Unmount(path), path)
}

// MakeSlave makes m a recursive slave with a system call. It does nothing for a mount that only the
// mount-utils mounter lists, since such a mount is assumed not to propagate.
func (adapter) MakeSlave(ctx context.Context, m mount.Mount) error {
	if isSynthetic(m) {
		return nil
	}
	return mount.System().MakeSlave(ctx, m)
}

// checkStillMounted returns an error unless m is still mounted. It also returns the path to pass to the
// mounter's Unmount. For a mount that only the mounter lists, that is the path exactly as listed, which
// may contain escapes such as \040.
func (a adapter) checkStillMounted(ctx context.Context, m mount.Mount) (string, error) {
	if !isSynthetic(m) {
		return m.Path, checkPath(ctx, m)
	}
	// One Unmount of a FakeMounter removes all mounts that are stacked on a path, and a second Unmount
	// would be logged as if it had done something. So list again, and if the path is no longer listed,
	// return EINVAL, as umount2 does.
	points, err := a.inner.List()
	for _, point := range points {
		if pathOf(point) == m.Path {
			return point.Path, nil
		}
	}
	if err == nil {
		err = syscall.EINVAL
	}
	return "", err
}

// checkPath returns an error unless m.Path still leads to m, a mount in the kernel's table, without
// passing through a symlink. The lookup can block, so it runs on a worker.
func checkPath(ctx context.Context, m mount.Mount) error {
	work := worker.Work{Name: "check", Mount: mounttree.Mount(m)}
	return worker.RunWithoutPool(ctx, work, func(t *worker.Task) error { return kernel.CheckPath(t, work.Mount) })
}
