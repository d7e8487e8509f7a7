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
