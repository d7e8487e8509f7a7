package mounttree

import (
	"iter"
	"maps"
	"slices"
	"strings"
)

// This file decides which mounts may be detached by removing their mount point. That is for mounts
// that no path leads to, and for mounts that cannot be unmounted without harm:
//
//	mount /dev/sdb /staging
//	mount --bind /staging /kubelet/v
//	mount /dev/sdc /staging    # copied onto /kubelet/v
//
// /dev/sdc on /staging is the twin of the upper mount on /kubelet/v, so `umount /kubelet/v` would
// unmount it. The bind underneath cannot be made a slave, because no path leads to it.
//
// But a directory can be removed from a mount namespace in which it is not a mount point. The kernel
// then detaches the mounts on it in all other namespaces, and that does not propagate
// (mount_namespaces(7), __detach_mounts in fs/namespace.c). Package remove does this from a temporary
// copy of the namespace. Both mounts on /kubelet/v are detached, and /staging keeps /dev/sdc.

// A DeferredMountPoint is a mount point whose mounts are not unmounted, but are detached by removing
// the mount point from a copy of the mount namespace.
type DeferredMountPoint struct {
	Path   string // the mount point's path through the root
	Dentry Dentry
	mounts map[uint64]Mount // by ID, every mount that the removal will detach, under any path
}

// DeletedSuffix is what mountinfo appends to FSRoot once the source of a bind has been deleted.
const DeletedSuffix = "//deleted"

// MountIDs yields the IDs of the mounts that were approved for detaching.
func (d DeferredMountPoint) MountIDs() iter.Seq[uint64] { return maps.Keys(d.mounts) }

// Detaches reports whether m is one of the mounts that were approved for detaching when the mount point
// was deferred.
func (d DeferredMountPoint) Detaches(m Mount) bool {
	approved, found := d.mounts[m.ID]
	// If m is a bind, removing another deferred mount point may have deleted its source in the
	// meantime. That changes m's FSRoot, but m is still the same mount.
	m.FSRoot = strings.TrimSuffix(m.FSRoot, DeletedSuffix)
	approved.FSRoot = strings.TrimSuffix(approved.FSRoot, DeletedSuffix)
	return found && approved.Is(&m)
}

// DeferToRemoval reports whether n, instead of being unmounted, can be detached later by deleting its
// mount point. If so, it adds the mount point to the list that Tree.Deferred returns. There are three
// conditions: n is stacked on another mount, the caller is going to delete that mount point anyway,
// and the deletion detaches no mount that has to stay.
func (tree *Tree) DeferToRemoval(n *Node) bool {
	return n.isOvermount() && n.removableMountPoint != "" && tree.deferMountPoint(n.removableMountPoint)
}

// deferMountPoint records the entry at path as a deferred mount point, and reports whether it could.
// It refuses if removing the entry would detach a foreign or kept mount, or if the table does not
// tell which mounts are on the entry.
func (tree *Tree) deferMountPoint(path string) bool {
	if _, already := tree.deferred[path]; already {
		return true
	}
	dentry, known := tree.dentryOf(path)
	if !known {
		return false
	}
	point := DeferredMountPoint{path, dentry, map[uint64]Mount{}}
	for _, n := range tree.Table.MountsOn(dentry) {
		if !n.ToUnmount() && !n.judgedCopy && !n.ownedAlias {
			return false
		}
		point.mounts[n.ID] = n.Mount
	}
	tree.deferred[path] = point
	return true
}

// Deferred returns the deferred mount points, outer ones first.
func (tree *Tree) Deferred() (points []DeferredMountPoint) {
	for _, path := range slices.Sorted(maps.Keys(tree.deferred)) {
		points = append(points, tree.deferred[path])
	}
	return points
}

// callerRemoves reports whether the caller is going to remove the entry at path.
func (tree *Tree) callerRemoves(path string) bool {
	return tree.selection.Removes != nil && tree.selection.Removes(path)
}

// MountsOn returns the mounts that removing dentry would detach: the mounts on dentry or on an entry
// below it, under any path, and all their descendants.
func (t *Table) MountsOn(dentry Dentry) (mounts []*Node) {
	if t.atOrBelow == nil {
		t.atOrBelow = map[Dentry][]*Node{}
		for n := range t.Nodes() {
			if n.Parent == nil {
				continue
			}
			for dir := range Upward(n.dentry().pathInFS) {
				key := Dentry{n.Parent.device(), dir}
				t.atOrBelow[key] = append(t.atOrBelow[key], n)
			}
		}
	}
	for _, n := range t.atOrBelow[dentry] {
		n.Walk(func(inner *Node) { mounts = append(mounts, inner) })
	}
	return mounts
}

// PathsTo returns every mount point, other than "/", that is at or above the path of one of the
// mounts. The paths are sorted, so each comes before the paths below it.
func (t *Table) PathsTo(mounts []*Node) (paths []string) {
	onTheWay := map[string]bool{}
	for _, n := range mounts {
		for dir := range Upward(n.Path) {
			onTheWay[dir] = true
		}
	}
	for n := range t.Nodes() {
		if n.Path != "/" && onTheWay[n.Path] {
			paths = append(paths, n.Path)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}
