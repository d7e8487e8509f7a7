package cleanup

import "context"

// Teardown unmounts everything at or below root and then removes it: guard,
// [mount.UnmountTree], verify, guard again, [SafeRemoveAll].
//
// If a mount remains that was not to be kept, nothing is deleted: the files beside
// a stuck volume are what its driver needs to try again. That includes a mount that sits
// on one of the root's entries by another path and has to stay; its error matches
// [ErrMountBoundary] too. What a fake mounter lists counts as mounted, on top of what
// the kernel says. Deletion is never faked. A symlinked root is refused without [FollowRoot],
// a root on a share without [AllowNetwork], and one that a mount which stays is stored in without
// [IgnoreDependentMounts], all before anything is unmounted.
//
// A layer on top of a shared bind may be impossible to unmount without its copy on the bind's
// source. When all else has gone and no process is seen to use it, Teardown removes that mount
// point from a private copy of the mount namespace. That detaches the layers on it and no
// others, and is reported as [mount.Detached].
func Teardown(ctx context.Context, root string, opts ...Option) error {
	return entryPoint{op: "tear down"}.do(ctx, []Target{{Path: root}}, opts, (*call).tearDown)
}

// A Target is one root for [TeardownAll].
type Target struct {
	Path string
	// Options are for this root, on top of the call's. Where both set a time, a When or
	// the mounter, these win. A root inside another that is to go whole also has that one's
	// options for the unmount.
	Options []Option
}

// TeardownAll is [Teardown] for several roots, of which none is deleted until all are
// unmounted and verified. So a reset that fails on its run directory still has the binaries in
// its data directory. It validates every target, asks the guards, unmounts every one, verifies
// every one, asks the guards again, and only then deletes. Each step is tried on all
// targets before its failures end the call. Their mounts are unmounted together, on one retry
// budget, so a busy or hung mount in one root holds up no other.
//
// Roots may be nested, repeated, or reached through symlinks, which are all resolved at the start.
// What one target keeps, no other unmounts or deletes:
//
//   - A path given to [Keep] stays in every target, and a root inside it is left alone. As an
//     option of the call, it has to lie in some root or hold one.
//   - A root that is only to be emptied stays, with its disk and the symlinks that lead to it.
//   - The files in a root with [EmptyDirsOnly] stay, unless they are in a root inside that.
//
// A root that lies on a mount which another target unmounts goes out of sight with that mount,
// and nothing on it is deleted.
func TeardownAll(ctx context.Context, targets []Target, opts ...Option) error {
	return entryPoint{op: "tear down", several: true}.do(ctx, targets, opts, (*call).tearDown)
}

// RemoveMountPoint clears all layers of one mount point, with the mounts inside
// them, and then removes that one empty directory or empty file. It is what a CSI
// driver's NodeUnpublishVolume needs, and is safe to repeat.
//
// The staging path and other pods' targets show afterwards what they showed before. For
// that, the propagation is cut before a mount inside goes, and a layer that no unmount
// can part from its copies is detached by the removal, as in [Teardown]. The removal also
// detaches what other namespaces still have on the path. So the call first looks for a
// process that uses those mounts, and fails with [syscall.EBUSY] if it sees one, unless
// [mount.Detach] allows that. It sees the host's processes only in the host's PID namespace.
//
// It never recurses: a directory or regular file that holds anything once it is unmounted
// is left, with [syscall.ENOTEMPTY], and a mount in that directory is never unmounted, so
// that a wrong path, such as a pod's, loses no volume. So the path may also lie on a share.
// A symlink is refused: [FollowRoot] clears its target, and [SafeRemoveAll] removes the
// link alone.
//
// It takes every option but [KeepDir], [EmptyMountedRoot], [EmptyIfMountedOrLinked],
// [Keep], [EmptyDirsOnly] and [IgnoreDependentMounts].
func RemoveMountPoint(ctx context.Context, path string, opts ...Option) error {
	refused := []string{"KeepDir", "EmptyMountedRoot", "EmptyIfMountedOrLinked", "Keep", "EmptyDirsOnly", "IgnoreDependentMounts"}
	return entryPoint{op: "remove mount point", refused: refused, layersOnly: true}.do(ctx, []Target{{Path: path}}, opts, (*call).tearDown)
}

// SafeRemoveAll removes path and all it safely can below it, and never unmounts.
// At each mount it stops, leaves the mount point and its parents, and reports
// [ErrMountBoundary]. It does the same at what a mount is stored in (see
// [IgnoreDependentMounts]). One failure does not stop the rest.
//
// It refuses, deleting nothing, if path is itself a mount point (see
// [EmptyMountedRoot]), if it lies on a network or FUSE filesystem other than the
// very mount at / (see [AllowNetwork]), or while an unmount in the tree is in flight.
// If path is a symlink, only the link is removed, wherever it leads (see [FollowRoot]).
//
// Through [WithUnmount] it takes mount.StallTimeout, mount.Detach for the mounts of other
// namespaces, and mount.WithMounter. What that mounter lists counts as mounted, on top of
// what the kernel says; it is asked nothing else.
func SafeRemoveAll(ctx context.Context, path string, opts ...Option) error {
	return entryPoint{op: "remove", neverUnmounts: true}.do(ctx, []Target{{Path: path}}, opts, func(c *call) {
		c.inTurn(c.admit, c.guard, c.removeAround)
	})
}
