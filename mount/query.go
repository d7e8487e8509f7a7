package mount

import (
	"context"
	"errors"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
)

// IsMountPoint reports whether something is mounted on path. It recognises bind mounts from the
// same filesystem and mounts on files. It does not access the mounted filesystem, so it also works
// for a mount whose server is dead.
//
// A symlink, dangling or not, is not a mount point. Pass [FollowRoot] to ask about the link's
// target. A path that does not exist gives an error matching [io/fs.ErrNotExist].
func IsMountPoint(ctx context.Context, path string, opts ...Option) (mounted bool, err error) {
	entry := entryPoint{op: OpCheckMountPoint, rules: rootpath.Rules{ReadOnly: true, LinkIsFile: true}}
	err = entry.run(ctx, path, opts, func(job *unmount.Job) error {
		t := job.Targets[0]
		if job.Mounter == nil {
			// Resolving the path has already asked the kernel, so the mount table is not needed.
			mounted = t.Root.Mounted
			return requireExists(t, new(mounttree.Table), mounted)
		}
		table, err := job.ReadTable()
		if err != nil {
			return err
		}
		mounted = t.ListedPath == "/" || table.IsMountPoint(t.ListedPath)
		return requireExists(t, table, mounted)
	})
	return mounted, err
}

// Refs returns the other mounts of the data at path, oldest first. These are the mounts of the same
// filesystem that show the directory at path or something below it, such as the bind mounts that
// the kubelet makes for a subPath. Only the caller's mount namespace is searched.
//
// Two kinds of mount are left out. One is a mount that shows a parent directory of path, since
// otherwise every bind from the system disk would have "/" as a reference. The other is the mount
// at path seen under a second path to the same mount point, as happens when a parent directory is
// bound from a data disk.
//
// A path that does not exist gives an error matching [io/fs.ErrNotExist]. A symlink is refused
// unless FollowRoot is given.
func Refs(ctx context.Context, path string, opts ...Option) (mounts []Mount, err error) {
	entry := entryPoint{op: OpFindReferences, rules: rootpath.Rules{ReadOnly: true}}
	err = entry.run(ctx, path, opts, func(job *unmount.Job) error {
		t := job.Targets[0]
		table, err := job.ReadTable()
		if err != nil {
			return err
		}
		refs, containingMountListed := table.Refs(t.ListedPath)
		if !containingMountListed && job.Mounter == nil && !t.Root.Missing {
			return errUnlistedMount
		}
		knownToMounter := job.Mounter != nil && (len(refs) > 0 || table.IsMountPoint(t.ListedPath))
		if err := requireExists(t, table, knownToMounter); err != nil {
			return err
		}
		mounts = exportMounts(refs)
		return nil
	})
	return mounts, err
}

var (
	// errMissing tells entryPoint.run to report that the path does not exist.
	errMissing = errors.New("missing")
	// errUnlistedMount is for Refs in a chroot whose "/" is not a mount point. The mount table then
	// omits the mount that contains the chroot, so Refs cannot tell which filesystem a path is on.
	errUnlistedMount = fault.New(syscall.EINVAL, "it lies on the mount of a chroot, which the table does not list",
		"bind the chroot's directory on itself before entering it")
)

// requireExists returns errMissing if the target's path does not exist. A path that is not on disk
// still exists if the mounter knows it, which the caller says with knownToMounter. With the fake of
// package mounttest, a path also exists if the table has a mount below it.
func requireExists(t *unmount.Target, table *mounttree.Table, knownToMounter bool) error {
	if !t.Root.Missing || knownToMounter {
		return nil
	}
	if t.Config.Mounter.IsMounttestFake() && table.HasMountWithin(t.ListedPath) {
		return nil
	}
	return errMissing
}
