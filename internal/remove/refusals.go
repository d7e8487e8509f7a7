package remove

import (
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

var errMountPoint = fault.New(fault.ErrMountBoundary, "it is a mount point", "")

// errIsFile is the error for a file that Request.EmptyDirsOnly leaves.
var errIsFile = fault.New(syscall.ENOTEMPTY, "it is a file, and only empty directories are to be removed", "")

// stillMountedError returns the error for a deferred mount point that could not be removed. It says first
// that the path is still mounted: whoever reads only "directory not empty" and empties the directory
// wipes the volume, because the files in the way are underneath it.
func stillMountedError(cause error) error {
	err := fault.Prefix("it is still mounted, because its mount point could not be removed", cause)
	if fault.IsAny(cause, errHasFiles, ErrHasData) {
		err = fault.New(err, err.Error(), "do not empty it, since it shows the volume; the data in the way lies underneath, "+
			"and may be the only copy: reach that data through a bind of the parent directory")
		err = fault.Offer(err, "use Teardown to delete it with the mount point", "Teardown")
	}
	return fault.Wrap(err, fault.ErrMountsRemain)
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
		err := fault.New(fault.ErrNetworkFilesystem, "it lies on a network or FUSE filesystem ("+fault.Quote(fstype)+")", "")
		return fault.Offer(err, "pass AllowNetwork to delete files there", "AllowNetwork")
	case r.Root.NotDir && (r.KeepDir || r.Root.Followed):
		return fault.Invalid("it is not a directory")
	}
	return nil
}

// MountedRootError returns the error for a root that cannot be removed because it is a mount point.
// The hint depends on the request's options.
func (r *Request) MountedRootError() error {
	switch {
	case r.EmptyMountedRoot:
		return fault.New(errMountPoint, errMountPoint.Error(), "it cannot be opened to be emptied: check that its server still exports it")
	case r.AfterUnmount && r.Keep.OnPath(r.Root.Path) != 0:
		err := fault.Because(errMountPoint, "a mount that holds a kept path stays whole", "")
		return fault.Offer(err, "pass EmptyMountedRoot if it is a disk to be emptied of the rest", "EmptyMountedRoot")
	case r.AfterUnmount:
		return r.BoundaryError()
	}
	return fault.Offer(errMountPoint, "use Teardown to unmount it, or pass EmptyMountedRoot if it is a disk to be emptied", "Teardown", "EmptyMountedRoot")
}

// BoundaryError returns the error for a mount point that the removal meets below the root.
func (r *Request) BoundaryError() error {
	if r.AfterUnmount {
		return fault.New(fault.ErrMountBoundary, "it has become a mount point during the call", diagnose.StopMountingHint)
	}
	return fault.Offer(errMountPoint, "use Teardown to unmount it, or pass Keep with this path", "Teardown", "Keep")
}
