// Package dependents finds the mounts whose data is stored in a root, and would be lost with it:
//
//	mount --bind /root/dir /elsewhere
//	mount -t overlay -o upperdir=/root/upper,... overlay /elsewhere
//	mount -o loop /root/disk.img /elsewhere
//
// It only reads. Start with find_linux.go. names_linux.go works out which file is meant by a path in
// a mount's options.
package dependents

import (
	"github.com/teardown/teardown/internal/mounttree"
)

// A Result is what one look shows.
type Result struct {
	Found []Dependent
	// Provisional is set if the path of a layer or an image runs through a mount that is to go, and
	// may lead into a root afterwards.
	Provisional bool
}

// A Dependent is a mount that is not sure to go, and one entry of a root that it needs.
type Dependent struct {
	Mount mounttree.Mount
	// MayGo is set if the mount may go along with one that is unmounted.
	MayGo bool
	// Entry is by the root's path, and Role says what it is to the mount.
	Entry string
	Role  Role
}

// A Role is worded for an error.
type Role string

// The roles.
const (
	Source      Role = "the source"
	SourceFile  Role = "the source file" // of a bind of anything but a directory
	Layer       Role = "a layer"
	BackingFile Role = "the backing store"
)
