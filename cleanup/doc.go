// Package cleanup deletes directory trees without losing what is mounted in them.
//
// Removal walks by descriptor and asks the kernel at every directory whether it
// is still on the same mount, so it is safe whatever ran before it and whatever is
// mounted meanwhile. It never follows a symlink below the root.
//
// Not protected: files stored under the root are deleted even if they are visible
// elsewhere, as a bind's source or an overlay's layer is. And removing a directory
// that is a mount point only in another namespace detaches that mount there,
// deleting none of its data.
//
// Paths, contexts, namespaces and errors are as in package mount: a missing path
// is success, each root cause is one [*mount.Error], and no failure matches
// [io/fs.ErrNotExist]. Off Linux removal gives [errors.ErrUnsupported].
package cleanup

import (
	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/mount"
)

// Sentinels for [errors.Is]. Package mount has those about unmounting.
var (
	// ErrMountBoundary means that removal stopped at a mount point.
	ErrMountBoundary = fault.ErrMountBoundary
	// ErrNetworkFilesystem means that the root lies on a network or FUSE filesystem.
	ErrNetworkFilesystem = fault.ErrNetworkFilesystem
	// ErrGuardRefused comes with the error that a [Guard] returned.
	ErrGuardRefused = fault.ErrGuardRefused
)

func newError(op, path string, cause error) error {
	return &mount.Error{Op: op, Path: path, Err: fault.Wrap(cause), Holders: diagnose.HoldersIn[mount.Holder](cause), Hint: fault.Hint(cause)}
}
