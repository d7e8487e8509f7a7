package cleanup

import "context"

// RemoveMountPoint clears all layers of one mount point, with the mounts inside
// them, and then removes that one empty directory or that file. It is what a CSI
// driver's NodeUnpublishVolume needs, and is safe to repeat.
//
// It never recurses: a directory that holds anything once it is unmounted is left,
// with [syscall.ENOTEMPTY], and a mount in that directory is never unmounted, so that
// a wrong path, such as a pod's, loses no volume. So the path may also lie on a share.
// A file is deleted whatever it holds, and whether or not it was mounted on, as mount-utils
// does for a block volume's target. A symlink is refused: [FollowRoot] clears its target,
// and [SafeRemoveAll] removes the link alone.
//
// It takes every option but [KeepDir], [EmptyMountedRoot], [EmptyIfMountedOrLinked],
// [Keep] and [EmptyDirsOnly].
func RemoveMountPoint(ctx context.Context, path string, opts ...Option) error {
	entry := entryPoint{op: "remove mount point", refused: []string{"KeepDir", "EmptyMountedRoot", "EmptyIfMountedOrLinked", "Keep", "EmptyDirsOnly"}, layersOnly: true}
	return entry.do(ctx, path, opts, func(c *call) error {
		c.RootOnly, c.AllowNetwork = true, true
		return inTurn(c.guard, c.unmount, c.verify, c.guardAgain, c.remove)
	})
}
