package remove

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
)

// Package cleanup makes these refusals too, for what a fake mounter lists. None advises
// unmounting by hand, which can take the host's own mounts along.

const stopMounting = "stop whatever mounts there, and try again"

var (
	// ErrRootIsMounted is matched by what Request.ErrMountedRoot returns.
	ErrRootIsMounted = errors.New("the root is a mount point")

	// ErrHasData is the refusal for a mount point that is a regular file, and is not empty.
	ErrHasData = fault.New(syscall.ENOTEMPTY, "it is a file that is not empty",
		"check the path; if it is right, its data was written while nothing was mounted there, and may be the only copy")

	errNotDir = fault.Invalid("it is not a directory") //nolint:unused // off Linux
)

// ErrMountedRoot is the refusal for a root that is a mount point.
func (r *Request) ErrMountedRoot() error {
	hint := "use Teardown to unmount it, or pass EmptyMountedRoot if it is a disk to be emptied"
	switch {
	case r.EmptyMountedRoot:
		hint = "it cannot be opened to be emptied: check that its server still exports it"
	case r.AfterUnmount && len(r.Keep.Paths) > 0:
		hint = "a mount that holds a kept path stays whole; if it is a disk to be emptied of the rest, pass EmptyMountedRoot"
	case r.AfterUnmount:
		return fault.Wrap(r.ErrBoundary(), ErrRootIsMounted)
	}
	return fault.Wrap(fault.New(fault.ErrMountBoundary, "it is a mount point", hint), ErrRootIsMounted)
}

// ErrBoundary is the refusal for a mount below the root.
func (r *Request) ErrBoundary() error {
	if r.AfterUnmount {
		return fault.New(fault.ErrMountBoundary, "it has become a mount point during the call", stopMounting)
	}
	return fault.New(fault.ErrMountBoundary, "it is a mount point", "use Teardown to unmount it, or pass Keep with this path")
}

// ErrOnNetwork is the refusal for a root on a filesystem of that type.
func ErrOnNetwork(fstype string) error {
	return fault.New(fault.ErrNetworkFilesystem, "it lies on a network or FUSE filesystem ("+fault.Quote(fstype)+")",
		"pass AllowNetwork to delete on a share")
}

// ErrKernelInterface is the refusal to empty a filesystem of that type as if it were a disk.
func ErrKernelInterface(fstype string) error {
	return fault.New(fs.ErrInvalid, "it is a kernel interface ("+fstype+") and no data disk, so emptying it would change the machine", "check the path")
}
