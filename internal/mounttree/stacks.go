package mounttree

import (
	"path"
	"slices"
)

// A mount on top of a shared bind is copied onto the bind's source and onto every other bind
// of it, and unmounting one copy takes them all. If no mount of the tree lies around the
// stack, nothing can be cut to prevent that. This file judges such a layer by what the other
// paths would show without it, since the table's order is lost in a driver's container.

// isUncuttableLayer reports whether n is such a layer.
func (n *Node) isUncuttableLayer() bool { return n.covers() && n.Enclosure == nil }

// isRedundant reports whether n's path would show the same without n, as after this:
//
//	mount --bind /staging /pod/target
//	mount --bind /staging /pod/target   # also stacks a copy on /staging
func (n *Node) isRedundant() bool {
	beneath := n.Parent
	if beneath == nil || n.device() == (device{}) || n.device() != beneath.device() || n.FSRoot != beneath.locate(n.Path) {
		return false
	}
	hidden := func(sibling *Node) bool { return sibling != n && Within(sibling.Path, n.Path) }
	return !slices.ContainsFunc(beneath.Children, hidden)
}

// mayBeInService reports whether the twin of an uncuttable layer has to stay, however young
// it looks, because it may be what a staging path or another pod's target is meant to show:
//
//	mount --bind /fuse/dir /pod1/target; mount --bind /fuse/dir /pod2/target
//	mount --bind /restarted/dir /pod1/target   # its copy on /pod2/target revives that pod
//
// A caller that removes the mount point can always leave such a twin. One that only unmounts
// would have to fail, so it goes by age where the twin covers a whole local filesystem.
func (tree *Tree) mayBeInService(twin *Node) bool {
	if !twin.covers() || twin.bottom.goes {
		return false
	}
	return tree.selection.Removes != nil || twin.bottom.IsNetwork() || twin.bottom.FSRoot != "/"
}

// mayHaveUnseenTwin reports whether a layer that hides something covers a bind whose source
// the table does not show. A container that cannot see /data would take the host's disk here:
//
//	mount --bind /data/vol /pod/target
//	mount /dev/sdc /data/vol            # is copied onto /pod/target
func (t *Table) mayHaveUnseenTwin(layer *Node) bool {
	bind := layer.Parent
	// A share's root is a path on its server, and says nothing of a bind.
	if bind.IsNetwork() || bind.FSRoot == "/" || !path.IsAbs(bind.FSRoot) || layer.isRedundant() {
		return false
	}
	for i := range t.nodes {
		if source := &t.nodes[i]; source.device() == bind.device() && source.FSRoot != bind.FSRoot && Within(bind.FSRoot, source.FSRoot) {
			return false
		}
	}
	return true
}
