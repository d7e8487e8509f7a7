package cleanup

import (
	"context"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/mount"
)

// Teardown unmounts everything at or below root and then deletes root. It calls the functions
// given to [Guard], unmounts as [mount.UnmountTree] does, verifies that no mount is left, calls
// the guards again, and deletes as [SafeRemoveAll] does.
//
// If any mount remains that the options did not ask to keep, nothing is deleted, because the
// driver of a stuck volume needs the files beside the volume in order to try again. That includes
// a mount that cannot be unmounted safely and that is on a file or directory of root seen under
// another path, such as /mnt/disk/kubelet/x when /mnt/disk/kubelet is bound on root. The error for
// such a mount also matches [ErrMountBoundary]. It also includes a mount on an entry of root that
// another mount namespace has and uses, unless [mount.Detach] allows detaching that.
//
// Teardown refuses these roots before it unmounts anything:
//
//   - a symlink, unless [FollowRoot] is given;
//   - a root on a network or FUSE filesystem, unless [AllowNetwork] is given;
//   - a root in which a remaining mount stores its data, unless [IgnoreDependentMounts] is given.
//
// A mount that is stacked on a shared bind mount is propagated to the bind's source, and it may
// be impossible to unmount the one without the other. Teardown handles such a mount point after
// all other unmounts, and only if it sees no process using the mounts on it: it removes the mount
// point from a temporary copy of the mount namespace. That detaches the mounts on that mount point
// and no others, and is reported as [mount.Detached]. If a mount is found after this step, these
// mount points and the files underneath them are already deleted, but no other file is.
//
// With a fake mounter, a path counts as mounted if either the fake or the kernel lists it.
// Deletion is never faked: the files are really deleted.
func Teardown(ctx context.Context, root string, opts ...Option) error {
	return newRequest(mount.OpTearDown, opts).TearDown(ctx, engine.Target{Path: root})
}

// A Target is one root for [TeardownAll].
type Target struct {
	// Path is the root to unmount and delete.
	Path string
	// Options apply to this root, in addition to the options given to TeardownAll. Where both set
	// a duration, a [mount.When] or the mounter, the value given here is used. If this root is
	// inside another target's root and is to be deleted completely, it also inherits the unmount
	// options of the outer target.
	Options []Option
}

// TeardownAll is [Teardown] for several roots. No root is deleted until all roots have been
// unmounted and verified. So a node reset that fails to unmount its run directory still has the
// binaries in its data directory.
//
// TeardownAll validates every target, calls the guards, unmounts every root, verifies every root,
// calls the guards again, and only then deletes. Each step is tried on all targets, and the call
// ends after the first step that had a failure. The mounts of all roots are unmounted together,
// within one [mount.RetryBusy] budget, so a busy or hung mount in one root does not delay another.
// The exception is targets that are given different mounters: the mounters work one after another,
// and each has its own budget.
//
// Roots may be nested, repeated, or reached through symlinks. Every root's path is resolved at the
// start of the call. Whatever one target keeps, no other target unmounts or deletes:
//
//   - A path given to [Keep] is kept by every target, and a root inside that path is left alone.
//     If Keep is given to TeardownAll itself, the path has to be inside a root or contain one.
//     Otherwise it is refused with [io/fs.ErrInvalid], and is the Path of that error.
//   - A root that is only to be emptied stays. So do the disk that is mounted on it, with
//     [EmptyMountedRoot], and the symlinks that lead to it.
//   - The files in a root with [EmptyDirsOnly] stay, except those in another root inside it.
//
// Inner roots are deleted first, and the others in the order given. One target's [mount.Detach] or
// [mount.Force] reaches no mount of a root beside it. A root that is a mount point and holds a kept path
// has to stay mounted, and so needs [EmptyMountedRoot].
//
// If a root is on a mount that another target unmounts, nothing on that mount is deleted. The root
// is simply no longer visible after the unmount.
func TeardownAll(ctx context.Context, targets []Target, opts ...Option) error {
	request, all := newRequestForAll(mount.OpTearDown, targets, opts)
	return request.TearDown(ctx, all...)
}

// RemoveMountPoint unmounts all the mounts that are stacked on path, and the mounts inside those,
// and then removes the empty directory or empty file at path. It is what a CSI driver's
// NodeUnpublishVolume needs, and it is safe to repeat.
//
// The volume's staging path and the target paths of other pods show the same files afterwards as
// before. To ensure that, a mount is made a recursive slave (mount --make-rslave) before a mount
// inside it is unmounted. A stacked mount that cannot be unmounted without its propagated copies
// is detached by removing the mount point, as described at [Teardown].
//
// Removing path also detaches whatever other mount namespaces still have mounted on it. So
// RemoveMountPoint first looks for a process that uses the mounts which the removal would detach.
// If it sees one, or cannot inspect a process that may be one, it fails with [syscall.EBUSY], unless
// [mount.Detach] allows detaching. It can see the host's processes only when it runs in the host's
// PID namespace.
//
// On a staging path, RemoveMountPoint succeeds even while the volume is still published. [mount.Refs]
// finds such binds, and [mount.WaitReleased] waits until the disk can be detached.
//
// RemoveMountPoint never recurses, so that a wrong path, such as a pod's directory, loses no
// volume. If the directory or regular file is not empty after the unmount, it is left in place and
// the error matches [syscall.ENOTEMPTY]. Only mounts on path, and inside those, are unmounted: if path
// is a plain directory, a mount on path/x stays, with [mount.ErrMountsRemain].
// Because no data is deleted, path may be on a
// network or FUSE filesystem.
//
// A symlink is refused. Pass [FollowRoot] to work on the link's target, or use [SafeRemoveAll] to
// remove only the link.
func RemoveMountPoint(ctx context.Context, path string, opts ...Option) error {
	request := newRequest(mount.OpRemoveMountPoint, opts, "KeepDir", "EmptyMountedRoot", "EmptyIfMountedOrLinked", "Keep", "EmptyDirsOnly")
	request.MountPointOnly = true
	return request.TearDown(ctx, engine.Target{Path: path})
}

// SafeRemoveAll deletes path and everything below it that can be deleted safely. It never
// unmounts. When it meets a mount point, it leaves the mount point and its parent directories in
// place and reports [ErrMountBoundary]. It does the same for a file or directory in which a mount
// stores its data (see [IgnoreDependentMounts]). After a failure it goes on with the other entries.
//
// SafeRemoveAll fails without deleting anything if:
//
//   - path itself is a mount point (see [EmptyMountedRoot]);
//   - path is on a network or FUSE filesystem, other than the mount at "/" (see [AllowNetwork]);
//   - an unmount at or below path has begun and does not return (see [mount.ErrInFlight]).
//
// If path is a symlink, only the link is removed, wherever it leads (see [FollowRoot]).
//
// [mount.Detach] applies to the mounts of other namespaces. Of a custom mounter only the List method
// is called, and a path counts as mounted if either the mounter or the kernel lists it.
func SafeRemoveAll(ctx context.Context, path string, opts ...Option) error {
	return newRequest(mount.OpRemove, opts).RemoveAll(ctx, engine.Target{Path: path})
}

// newRequest returns the request for a function that takes opts, other than those named in refused.
func newRequest(op string, opts []Option, refused ...string) engine.Request {
	return engine.Request{Op: op, NewError: newError, Options: combine(opts, refused...)}
}

// newRequestForAll is newRequest for a function that takes several targets.
func newRequestForAll(op string, targets []Target, opts []Option) (request engine.Request, all []engine.Target) {
	for _, t := range targets {
		all = append(all, engine.Target{Path: t.Path, Options: combine(t.Options)})
	}
	request = newRequest(op, opts)
	request.KeepsWholeRoots = true
	return request, all
}
