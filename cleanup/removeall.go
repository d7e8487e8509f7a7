package cleanup

import "context"

// SafeRemoveAll removes path and all it safely can below it, and never unmounts.
// At each mount it stops, leaves the mount point and its parents, and reports
// [ErrMountBoundary]. One failure does not stop the rest.
//
// It refuses, deleting nothing, if path is itself a mount point (see
// [EmptyMountedRoot]), if it lies on a network or FUSE filesystem other than the
// very mount at / (see [AllowNetwork]), or while an unmount in the tree is in flight.
// If path is a symlink, only the link is removed, wherever it leads (see [FollowRoot]).
//
// It takes every option but [WithUnmount].
func SafeRemoveAll(ctx context.Context, path string, opts ...Option) error {
	entry := entryPoint{op: "remove", refused: []string{"WithUnmount"}, removesLink: true}
	return entry.do(ctx, path, opts, (*call).guardAndRemove)
}
