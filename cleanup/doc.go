// Package cleanup deletes directory trees without losing what is mounted in them.
//
// Removal walks by descriptor and asks the kernel at every directory whether it
// is still on the same mount, so it is safe whatever ran before it and whatever is
// mounted meanwhile. It never follows a symlink below the root.
//
// Nor does it delete what a mount that stays is stored in: a bind's source, an overlay's
// layer or a loop device's image. See [IgnoreDependentMounts]. And since to remove an entry
// detaches what other namespaces have mounted on it, an entry stays while such a mount is
// in use, unless [mount.Detach] allows that. Idle copies go.
//
// Not protected: a mount that only another namespace has and that is stored in the root,
// and the mounts of processes that /proc does not show.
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
	// ErrMountBoundary means that removal stopped at a mount point, or at what a mount is stored in.
	ErrMountBoundary = fault.ErrMountBoundary
	// ErrNetworkFilesystem means that the root lies on a network or FUSE filesystem.
	ErrNetworkFilesystem = fault.ErrNetworkFilesystem
	// ErrGuardRefused comes with the error that a [Guard] returned.
	ErrGuardRefused = fault.ErrGuardRefused
)

func newError(op, path string, cause error) error {
	return &mount.Error{Op: op, Path: path, Err: fault.Wrap(cause), Holders: diagnose.HoldersIn[mount.Holder](cause), Hint: fault.Hint(cause)}
}
