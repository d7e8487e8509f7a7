package mount

import (
	"context"
	"errors"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// IsMountPoint reports whether something is mounted on path. It is right for a
// bind from the same disk and for a file, and answers for a dead mount without
// asking it. A symlink is no mount point, dangling or not, unless [FollowRoot]
// asks about its target. A missing path gives an error matching [io/fs.ErrNotExist].
//
// It takes the options FollowRoot, [WithMounter] and [StallTimeout].
func IsMountPoint(ctx context.Context, path string, opts ...Option) (mounted bool, err error) {
	err = entryPoint{ReadOnly: true, LinkIsFile: true}.do(ctx, "check mount point", path, opts, func(job *unmount.Job) error {
		t, table := job.Targets[0], new(mounttree.Table)
		if job.Mounter == nil {
			mounted = t.Root.Mounted
		} else if table, err = job.Table(); err != nil {
			return err
		} else {
			mounted = t.ListedPath == "/" || table.IsMountPoint(t.ListedPath)
		}
		return requireExists(t, table, mounted)
	})
	return mounted, err
}

// Refs returns the other mounts of the data at path, oldest first: those of the
// same filesystem that show path's directory or something below it, as the binds
// for a kubelet subPath do. A mount that shows a parent directory is not one, or
// every bind from the root disk would name /. Nor is the mount at path under another
// name of its mount point, as where a parent directory is bound from a data disk.
// Only this namespace is searched.
// A missing path gives an error matching [io/fs.ErrNotExist].
//
// It takes the options [FollowRoot], without which a symlink is refused,
// [WithMounter] and [StallTimeout].
func Refs(ctx context.Context, path string, opts ...Option) (mounts []Mount, err error) {
	err = entryPoint{ReadOnly: true}.do(ctx, "find references", path, opts, func(job *unmount.Job) error {
		t := job.Targets[0]
		table, err := job.Table()
		if err != nil {
			return err
		}
		refs, listed := table.Refs(t.ListedPath)
		if !listed && job.Mounter == nil && !t.Root.Missing {
			return errUnlistedMount
		}
		err = requireExists(t, table, job.Mounter != nil && (len(refs) > 0 || table.IsMountPoint(t.ListedPath)))
		if err == nil {
			mounts = exportMounts(refs)
		}
		return err
	})
	return mounts, err
}

var (
	errMissing       = errors.New("missing")
	errUnlistedMount = fault.New(syscall.EINVAL, "it lies on the mount of a chroot, which the table does not list",
		"bind the chroot's directory on itself before entering it")
)

// requireExists takes the mounter's word for a path that is not on disk. In mounttest's fake, a
// path also exists if a mount is below it.
func requireExists(t *unmount.Target, table *mounttree.Table, listed bool) error {
	if !t.Root.Missing || listed || t.Config.Mounter.InMemory() && table.HasMountWithin(t.ListedPath) {
		return nil
	}
	return errMissing
}
