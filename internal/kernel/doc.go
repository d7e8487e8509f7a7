// Package kernel is the real mounter: one look, one unmount, one cut. Its functions run
// as worker tasks.
package kernel

import (
	"github.com/teardown/teardown/internal/mounttree"
)

// A Scope says what a look has to show. How that is found is this package's business.
type Scope struct {
	Roots []*mounttree.Root
	Depth Depth
	// NeedSources is set if the caller's code gets to see the mounts, so Source must be right.
	NeedSources bool
	// NeedDependents is set if the look also has to show the mounts elsewhere whose files are in the
	// roots. Those up to the unique ID Cleared are known to have none there.
	NeedDependents bool
	CheckedUpToID  uint64
}

// A Listing is the result of a look.
type Listing struct {
	// Mounts has at least what the scope asked for.
	Mounts []mounttree.Mount
	// VisibleOnly is set if they are only the mounts in sight.
	VisibleOnly bool

	// The rest is set only if the mount table was read.

	// All is the whole table, and Overlays has the options of each overlay by its ID.
	All      []mounttree.Mount
	Overlays map[uint64]string
	// NewestID is the highest unique ID from before the read, or 0 if that is not known.
	NewestID uint64
}

// A Depth says how much a look shows. Each includes those before it.
type Depth int

const (
	// VisibleMounts is the mounts that a walk of the root meets. They may have children, or hide
	// others. Only a plain unmount is safe on that: it fails if there is a child, and the
	// twins of a mount on the root's own directory may always go.
	VisibleMounts Depth = iota
	// IndependentMounts makes sure that no such unmount spreads to a mount under the root that is not shown.
	IndependentMounts
	// Subtree is every mount under the root's path, and each twin that must be spared.
	Subtree
	// RelatedMounts is every mount that bears on the root, under its other names too.
	RelatedMounts
	// WholeTable is the whole table.
	WholeTable
)
