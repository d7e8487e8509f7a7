package mounttree

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"
)

// Some mounts cannot be unmounted without harm, or cannot be reached at all:
//
//	mount --bind /staging /pod/target
//	mount /dev/sdc /staging            # is copied onto /pod/target
//
// To unmount the copy on /pod/target is to unmount /dev/sdc from /staging, and the bind
// beneath cannot be made a slave, since no path leads to it. But the kernel detaches every
// mount on a directory that is removed from another namespace, and that spreads to no peer.
// This file works out which mounts may be left to such a removal.

// A DeferredMountPoint is a mount point whose mounts go only when it is removed.
type DeferredMountPoint struct {
	Path   string // by the root's path
	Dentry Dentry
	mounts map[uint64]Mount // all that sit on it or inside it, by whichever path
}

// Has reports whether m is one of the mounts that were judged to go with the mount point.
func (l DeferredMountPoint) Has(m Mount) bool {
	judged, found := l.mounts[m.ID]
	// The table marks a bind whose source has gone, as it may have with another leftover.
	m.FSRoot = strings.TrimSuffix(m.FSRoot, "//deleted")
	judged.FSRoot = strings.TrimSuffix(judged.FSRoot, "//deleted")
	return found && judged.Is(&m)
}

// siteOf locates an entry at or below the root. The result is false if the table
// does not say where the root's directory lies, as a chroot's or a fake's does not.
func (tree *Tree) siteOf(entry string) (Dentry, bool) {
	base := cmp.Or(Nearest(tree.roots, entry), new(Root)).ContainingMount
	if base == nil || base.device() == (device{}) || !path.IsAbs(base.FSRoot) {
		return Dentry{}, false
	}
	return base.DentryAt(entry), true
}

// MountsOn returns the mounts that removing the entry at site would detach: those on it or
// on an entry below it, and all that is mounted inside them.
func (t *Table) MountsOn(site Dentry) (mounts []*Node) {
	for i := range t.nodes {
		if n := &t.nodes[i]; n.Parent != nil && n.Parent.device() == site.device && Within(n.site().location, site.location) {
			n.Walk(func(inner *Node) { mounts = append(mounts, inner) })
		}
	}
	return mounts
}

// EachMountIn is MountsOn for every entry of the dirs. It visits each mount with the entry that it
// would be detached from.
func (t *Table) EachMountIn(dirs DirIndex, visit func(entry string, n *Node)) {
	for i := range t.nodes {
		if n := &t.nodes[i]; n.Parent != nil && dirs[n.Parent.device()] != nil {
			if _, entry := dirs.Find(n.site()); entry != "" {
				n.Walk(func(inner *Node) { visit(entry, inner) })
			}
		}
	}
}

// PathsTo returns the path of each mount that a lookup of one of the mounts may pass through or
// end in, other than "/". An outer one comes before those below it.
func (t *Table) PathsTo(mounts []*Node) (paths []string) {
	for i := range t.nodes {
		dir := t.nodes[i].Path
		if dir != "/" && slices.ContainsFunc(mounts, func(n *Node) bool { return Within(n.Path, dir) }) {
			paths = append(paths, dir)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// DeferToRemoval reports whether n is a layer of a stack that the caller can take by removing
// its mount point. If so, that becomes one of the Leftovers.
func (tree *Tree) DeferToRemoval(n *Node) bool {
	return n.covers() && n.removedAs != "" && tree.leave(n.removedAs)
}

// leave makes an entry a Leftover, unless its removal would detach a mount that has to stay.
func (tree *Tree) leave(path string) bool {
	if _, left := tree.leftovers[path]; left {
		return true
	}
	site, known := tree.siteOf(path)
	if !known {
		return false
	}
	leftover := DeferredMountPoint{path, site, map[uint64]Mount{}}
	for _, n := range tree.Table.MountsOn(site) {
		if !n.ToUnmount() && !n.goes && !n.own {
			return false
		}
		leftover.mounts[n.ID] = n.Mount
	}
	tree.leftovers[path] = leftover
	return true
}

// Deferred returns the mount points that have been left to the removal, outer ones first.
func (tree *Tree) Deferred() (leftovers []DeferredMountPoint) {
	for _, path := range slices.Sorted(maps.Keys(tree.leftovers)) {
		leftovers = append(leftovers, tree.leftovers[path])
	}
	return leftovers
}

// removes reports whether the caller is going to remove the entry at path.
func (tree *Tree) removes(path string) bool {
	return tree.selection.Removes != nil && tree.selection.Removes(path)
}
