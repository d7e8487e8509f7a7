package mount

import (
	"context"

	"github.com/teardown/teardown/internal/unmount"
)

// UnmountTree unmounts everything at or below root, including all the mounts that are stacked on
// one mount point. It unmounts children before their parents, and a mount that hides other mounts
// before the hidden ones. Root need not be a mount point, and need not exist. After a failure,
// UnmountTree goes on with the other mounts.
//
// UnmountTree returns nil only if a fresh listing of the mounts shows nothing left to unmount, and
// every unmount system call at or below root has returned.
//
// Mounts that were bound in from outside root stay mounted at their original place. For example,
// if /dev is bound recursively below root, a plain unmount of the copy of /dev/pts would propagate
// to the host's /dev/pts. UnmountTree prevents that by first making the bind of /dev a recursive
// slave, as mount --make-rslave does.
//
// The mounts on root's files and directories are unmounted under every path at which they appear.
// If /mnt/disk/kubelet is bound on root, that includes the mounts below /mnt/disk/kubelet. The
// propagated copies in such a source directory are unmounted even where making a mount a slave
// would otherwise leave them behind.
//
// A nil error describes the caller's mount namespace only. An original mount that only another
// namespace can see is protected if its copy is in a bind of a subdirectory of a filesystem, or in
// a bind of a system directory such as /dev. Any other such mount is protected only with
// [StrictIsolation].
func UnmountTree(ctx context.Context, root string, opts ...Option) error {
	entry := entryPoint{op: OpUnmount}
	return entry.run(ctx, root, opts, func(job *unmount.Job) error {
		job.Unmount(nil)
		return nil
	})
}

// List returns the mounts that [UnmountTree] would try to unmount with the same options, in the
// order of unmounting. It changes nothing. A mount that appears under another path to root, such as
// the source of a bind on root, is listed only if propagation would not unmount it anyway.
//
// If UnmountTree would refuse some of the mounts with [ErrPropagation], List returns those errors
// together with the complete list.
func List(ctx context.Context, root string, opts ...Option) (mounts []Mount, err error) {
	entry := entryPoint{op: OpListMounts}
	err = entry.run(ctx, root, opts, func(job *unmount.Job) error {
		if job.ListTree() {
			mounts = exportMounts(job.Tree.UnmountOrder)
			job.PredictRefusals()
		}
		return nil
	})
	return mounts, err
}
