package mounttree

import (
	"cmp"
	"path"
	"slices"
)

// This file has the rules for twins that are not in this mount table. A pod sees only some of the
// host's mounts, but its unmounts propagate to the others too. So these rules look for signs that a
// mount of the tree is a bind of something that only the host can see.

// mayBeVolumeOfUnlistedSource reports whether the root is a single volume's mount point, as it is
// with MountPointOnly. A CSI driver's container often does not see the source of such a volume:
//
//	mount /dev/sdb /data
//	mount -t tmpfs tmpfs /data/inner
//	mount --rbind /data /kubelet/v    # the root; the container does not see /data
//
// /data/inner is the twin of /kubelet/v/inner, and nothing in the container's table hints at it. So
// no unmount inside the volume may propagate: /kubelet/v is made a slave, and /data/inner stays.
func (tree *Tree) mayBeVolumeOfUnlistedSource() bool { return tree.selection.MountPointOnly }

// mayBeUnlistedRbind reports whether n, or a mount of the tree around n, looks like a recursive
// bind whose source may not be in this mount table. Suppose that the host runs:
//
//	mount --rbind /dev /kubelet/dev
//	mount /dev/sdb /data
//	mount /dev/sdc /data/sub/disk
//	mount --rbind /data/sub /kubelet/v
//
// A pod that has only /kubelet sees neither of the twins /dev/pts and /data/sub/disk. But it sees
// that /kubelet/dev is a system directory, and that /kubelet/v is a bind of a subdirectory whose
// source is not listed. Both binds are made slaves, and the twins stay.
func (tree *Tree) mayBeUnlistedRbind(n *Node) bool {
	result, known := tree.unlistedRbinds[n]
	if !known {
		result = n.isSystemDir() ||
			n.isNested() && tree.mayBeUnlistedRbind(n.Parent) ||
			tree.isSharedBindOfUnlistedSource(n)
		tree.unlistedRbinds[n] = result
	}
	return result
}

// isSharedBindOfUnlistedSource reports whether n is a shared bind of a subdirectory whose source is
// not in the table. A bind on the root itself does not count. That bind is how a pod was given the
// root, and the unmounts inside it have to propagate to the host.
func (tree *Tree) isSharedBindOfUnlistedSource(n *Node) bool {
	isOnRoot := cmp.Or(n.PathInRoot, n.Path) == n.Root.Path
	return n.PeerGroup != 0 && !isOnRoot && tree.Table.lacksSourceOf(n)
}

// shouldDeferForUnlistedTwin reports whether n is an overmount that may have a twin which is not in
// this mount table, and that the caller can detach by removing the mount point instead:
//
//	mount /dev/sdb /data
//	mount --bind /data/vol /kubelet/v
//	mount /dev/sdc /data/vol    # copied onto /kubelet/v
//
// /dev/sdc on /data/vol is the twin. A container that cannot see /data would unmount that twin by
// unmounting /kubelet/v. So /kubelet/v becomes a deferred mount point, and the twin stays.
func (tree *Tree) shouldDeferForUnlistedTwin(n *Node) bool {
	canDefer := n.isOvermount() && n.removableMountPoint != ""
	return canDefer && !n.isRedundant() && tree.Table.lacksSourceOf(n.Parent)
}

// lacksSourceOf reports whether bind shows a subdirectory of its filesystem, and the table has no
// mount that could be its source. A source shows a directory above that subdirectory, and is a peer
// or slave of bind.
func (t *Table) lacksSourceOf(bind *Node) bool {
	// The FSRoot of a network mount can be a path on the server, so it is no sign of a bind.
	if bind.IsNetwork() || bind.FSRoot == "/" || !path.IsAbs(bind.FSRoot) {
		return false
	}
	for i := range t.nodes {
		source := &t.nodes[i]
		showsDirAbove := source.device() == bind.device() && source.FSRoot != bind.FSRoot && Within(bind.FSRoot, source.FSRoot)
		if showsDirAbove && t.twinIndex().receivesFrom(source, bind.PeerGroup) {
			return false
		}
	}
	return true
}

// isSystemDir reports whether n looks like one of the host's system directories. Either n is a
// kernel filesystem such as sysfs, or n is a whole filesystem with a kernel filesystem mounted
// directly in its top directory, as /dev has /dev/pts and "/" has /proc. An overlay of the second
// kind does not count, because it is a container's own root filesystem.
func (n *Node) isSystemDir() bool {
	if IsKernelInterface(n.FSType) {
		return true
	}
	if n.FSRoot != "/" || n.FSType == "overlay" {
		return false
	}
	return slices.ContainsFunc(n.Children, func(child *Node) bool {
		dir, _ := Split(child.Path)
		return dir == n.Path && IsKernelInterface(child.FSType)
	})
}
