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
	// Sources is set if the caller's code gets to see the mounts, so Source must be right.
	Sources bool
}

// A Depth says how much a look shows. Each includes those before it.
type Depth int

const (
	// InSight is the mounts that a walk of the root meets. They may have children, or hide
	// others. Only a plain unmount is safe on that: it fails if there is a child, and the
	// twins of a mount on the root's own directory may always go.
	InSight Depth = iota
	// Apart makes sure that no such unmount spreads to a mount under the root that is not shown.
	Apart
	// Subtree is every mount under the root's path, and each twin that must be spared.
	Subtree
	// Surroundings is every mount that bears on the root, under its other names too.
	Surroundings
	// Everything is the whole table.
	Everything
)
