package remove

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// This file has the errors with which a removal refuses a root or a mount point. No hint advises
// running umount by hand, because that unmount can propagate to the host's own mounts.

// ErrHasData is the error for a mount point that turns out, once unmounted, to be a regular file
// with data in it. Such a file is not deleted.
var ErrHasData = fault.New(syscall.ENOTEMPTY, "it is a file that is not empty",
	"check the path; if it is right, its data was written while nothing was mounted there, and may be the only copy")

// errHasFiles is the same for a directory.
var errHasFiles = fault.New(syscall.ENOTEMPTY, syscall.ENOTEMPTY.Error(),
	"check the path; if it is right, its files were written while nothing was mounted there, and may be the only copy")

// errIsFile is the error for a file that Request.EmptyDirsOnly leaves.
var errIsFile = fault.New(syscall.ENOTEMPTY, "it is a file, and only empty directories are to be removed", "")

// stillMountedError returns the error for a deferred mount point that could not be removed. It says first
// that the path is still mounted: whoever reads only "directory not empty" and empties the directory
// wipes the volume, because the files in the way are underneath it.
func stillMountedError(cause error) error {
	text := "it is still mounted, because its mount point could not be removed: " + cause.Error()
	hint := fault.Hint(cause)
	if errors.Is(cause, errHasFiles) || errors.Is(cause, ErrHasData) {
		hint = "do not empty it, since it shows the volume; the data in the way lies underneath, and may be the only copy: " +
			"a bind of the parent directory shows it; use Teardown to delete that data with the mount point"
	}
	return fault.Wrap(fault.New(cause, text, hint), fault.ErrMountsRemain)
}

// CheckRoot returns an error if the root is unsuitable for a reason that unmounting cannot change, so
// that the caller can refuse before it unmounts anything.
//
// fstype is the type of the filesystem that the root is on. onSlash says that the root is on the
// same mount as "/". That mount may be a network mount, so that a diskless machine can clean up its
// own directories.
func (r *Request) CheckRoot(fstype string, onSlash bool) error {
	switch {
	case r.EmptyMountedRoot && mounttree.IsKernelInterface(fstype):
		return fault.New(fs.ErrInvalid,
			"it is a kernel interface ("+fstype+") and no data disk, so emptying it would change the machine", "check the path")
	case mounttree.IsNetwork(fstype) && !onSlash && !r.AllowNetwork && !r.Root.Missing:
		return fault.New(fault.ErrNetworkFilesystem, "it lies on a network or FUSE filesystem ("+fault.Quote(fstype)+")",
			"pass AllowNetwork to delete files there")
	case r.Root.NotDir && (r.KeepDir || r.Root.Followed):
		return fault.Invalid("it is not a directory")
	}
	return nil
}

// MountedRootError returns the error for a root that cannot be removed because it is a mount point.
// The hint depends on the request's options.
func (r *Request) MountedRootError() error {
	hint := "use Teardown to unmount it, or pass EmptyMountedRoot if it is a disk to be emptied"
	switch {
	case r.EmptyMountedRoot:
		hint = "it cannot be opened to be emptied: check that its server still exports it"
	case r.AfterUnmount && r.Keep.OnPath(r.Root.Path) != 0:
		hint = "a mount that holds a kept path stays whole; if it is a disk to be emptied of the rest, pass EmptyMountedRoot"
	case r.AfterUnmount:
		return r.BoundaryError()
	}
	return fault.New(fault.ErrMountBoundary, "it is a mount point", hint)
}

// BoundaryError returns the error for a mount point that the removal meets below the root.
func (r *Request) BoundaryError() error {
	if r.AfterUnmount {
		return fault.New(fault.ErrMountBoundary, "it has become a mount point during the call", diagnose.StopMountingHint)
	}
	return fault.New(fault.ErrMountBoundary, "it is a mount point", "use Teardown to unmount it, or pass Keep with this path")
}
