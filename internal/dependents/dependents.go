// Package dependents finds dependent mounts: mounts whose data is stored in a root, the directory
// that the caller wants to delete. Deleting the root would destroy the data of such a mount, wherever
// the mount itself is. With /data as the root, each of these commands makes a dependent mount:
//
//	mount --bind /data/dir /elsewhere
//	mount -t overlay -o upperdir=/data/upper,... overlay /elsewhere
//	mount -o loop /data/disk.img /elsewhere
//
// Each kind of mount depends on different files:
//
//	bind mount, or mounted btrfs subvolume       its source directory or file
//	overlayfs                                    its lower, upper and work directories
//	filesystem on a loop device, on a partition  the loop device's backing file
//	  of one, or on device-mapper, md or btrfs
//	  above one; bind of such a device's node
//	EROFS, eCryptfs or FUSE with a path as       that file or directory
//	  its source
//
// The mount table shows such paths as they were given to mount(2). They are recognized even if they
// go through symlinks, are relative, or are host paths that a pod sees under another name.
//
// The package only reports what it finds, and package cleanup decides what to refuse. It uses the
// types of mounttree, kernel and worker, and makes only system calls that read, through package sys.
//
// Read find_linux.go first. resolve_linux.go works out which file a path in the mount table means.
package dependents

import (
	"github.com/teardown/teardown/internal/mounttree"
)

// A Result holds the dependent mounts that Find found in one read of the mount table.
type Result struct {
	Found []Dependent
	// Provisional is set if the path of an overlay layer or a backing file passes through a mount
	// that is about to be unmounted. After that unmount the same path may lead to a file in a root,
	// so the search has to be repeated.
	Provisional bool
}

// A Dependent pairs a mount that may remain mounted with one file or directory in a root that holds
// the mount's data. A mount that depends on several files has one Dependent for each.
type Dependent struct {
	Mount mounttree.Mount
	// MayBeUnmounted is set if the teardown may still unmount the mount, for example by propagation when
	// another mount is unmounted.
	MayBeUnmounted bool
	// Entry is the path of the file or directory that the mount depends on. The path starts with the
	// root's path, even if the mount refers to the file by another path.
	Entry string
	// Role says what the mount uses Entry for.
	Role Role
}

// A Role says what a mount uses a file or directory for. Its value is a phrase for error messages,
// as in "it is a layer of a mount that stays".
type Role string

// These are the possible roles.
const (
	Source      Role = "the source"        // the source directory of a bind mount
	SourceFile  Role = "the source file"   // the source of a bind mount, if it is not a directory
	Layer       Role = "a layer"           // a lower, upper or work directory of an overlay
	BackingFile Role = "the backing store" // a loop device's file, or the source of EROFS, eCryptfs or FUSE
)
