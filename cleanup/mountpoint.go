package cleanup

import "context"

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
// [Keep] and [EmptyDirsOnly].
func RemoveMountPoint(ctx context.Context, path string, opts ...Option) error {
	entry := entryPoint{op: "remove mount point", refused: []string{"KeepDir", "EmptyMountedRoot", "EmptyIfMountedOrLinked", "Keep", "EmptyDirsOnly"}, layersOnly: true}
	return entry.do(ctx, path, opts, func(c *call) error {
		c.RootOnly, c.AllowNetwork = true, true
		return c.tearDown()
	})
}
