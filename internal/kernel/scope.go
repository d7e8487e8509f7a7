package kernel

import (
	"github.com/teardown/teardown/internal/mounttree"
)

// A Scope says which mounts a call to List must return. List may return more.
type Scope struct {
	// Roots are the directories whose mounts the caller asks about.
	Roots []*mounttree.Root
	// Depth says how complete the listing must be.
	Depth Depth
	// NeedSources is set if Mount.Source must be filled in, because the mounts will be passed to
	// the user's event handlers or Keep predicates.
	NeedSources bool
	// NeedTable rules out a walk of the root. A walk sees neither the mounts elsewhere nor those that are
	// hidden under a mount that stays on the root.
	NeedTable bool
}

// A Listing is one fresh answer to "what is mounted?". It comes either from the mount table or
// from a walk of a small root directory.
type Listing struct {
	// Mounts holds at least the mounts that the Scope asked for.
	Mounts []mounttree.Mount
	// VisibleOnly is set if Mounts came from a walk and may lack child mounts and hidden mounts.
	// The caller must then list again before it concludes that nothing else is mounted.
	VisibleOnly bool

	// The remaining fields are set only if the mount table was read. Concurrent calls share them, so
	// they must not be changed.

	// All is the whole mount table.
	All []mounttree.Mount
	// Overlays maps the mountinfo ID of each overlayfs mount to its filesystem options, which name
	// the overlay's layers.
	Overlays map[uint64]string
	// NewestID is the highest unique mount ID that existed just before the table was read, or 0 if
	// listmount(2) is not available.
	NewestID uint64
}

// A Depth says how complete a listing must be. Each Depth includes everything that the lower ones
// promise. The lower the Depth, the more often List can avoid reading the mount table.
type Depth int

const (
	// VisibleMounts asks for the mounts that a walk of the root directory meets, without entering
	// any of them. These mounts may have child mounts, or hide mounts, that are not listed.
	//
	// Such a listing is enough only for a plain unmount, one that is neither lazy nor forced. A
	// plain unmount fails if the mount has a child. It does propagate, but only to mounts on the
	// same entry of the root directory, seen by another path, and those are to be unmounted too.
	VisibleMounts Depth = iota
	// IndependentMounts is VisibleMounts with one more promise: a plain unmount of a listed mount
	// cannot propagate to an unlisted mount under the root, which the user might want to keep.
	IndependentMounts
	// Subtree asks for every mount at or below the root's path. It also asks for every mount
	// elsewhere that must stay, but that unmounting those would remove by propagation.
	Subtree
	// RelatedMounts asks for the mounts at, below and above the root, and the same for every other
	// path at which a bind mount shows one of those directories. See mounttree.FilterRelated.
	RelatedMounts
	// WholeTable asks for every mount in the mount table.
	WholeTable
)
