package cleanup

import (
	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/mount"
)

// These errors are for use with [errors.Is]. The errors about unmounting are in package mount.
var (
	// ErrMountBoundary means that the removal stopped at a mount point, or at a file or directory
	// in which a mount stores its data.
	ErrMountBoundary = fault.ErrMountBoundary
	// ErrNetworkFilesystem means that the root is on a network or FUSE filesystem.
	// See [AllowNetwork].
	ErrNetworkFilesystem = fault.ErrNetworkFilesystem
	// ErrGuardRefused means that a function given to [Guard] returned an error. The failure also
	// matches the error that the function returned.
	ErrGuardRefused = fault.ErrGuardRefused
)

func newError(op, path string, cause error) error {
	return (*mount.Error)(diagnose.Describe[mount.Holder](op, path, cause))
}
