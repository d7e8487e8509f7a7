package mounttree

import (
	"cmp"
	"slices"
)

// This file decides which twins are copies of the tree's mounts, and so may be unmounted by
// propagation. A twin is a mount that the kernel unmounts together with a mount of the tree. Every
// twin that no rule here accepts is foreign, and propagation.go protects it.
//
// The mount table does not say which of two twins is the original. The main evidence is position:
// the table lists mounts in the order in which they were made, so an original comes before its
// copies. That evidence can be wrong in two ways. A new mount namespace lists the mounts that it
// inherited depth first, whatever their age (copy_mnt_ns and copy_tree in fs/namespace.c). And if a
// mount was made in another namespace, all the mounts in this table are copies, in any order.
// host.go makes up for the first, where the host's table can be read.

// markCopies sets judgedCopy on each foreign twin that isCopy accepts, and removes the twin from
// its set's foreign list. It reports whether it removed any.
func (tree *Tree) markCopies() (found bool) {
	for _, n := range slices.Backward(tree.UnmountOrder) { // parents first
		if n.twins == nil || len(n.twins.foreign) == 0 {
			continue
		}
		// Compute this before DeleteFunc changes the foreign list, which isStackedInRootDir may read.
		isOriginalOvermount := n.isOlderThanOutsideMounts() && n.isStackedInRootDir()
		n.twins.foreign = slices.DeleteFunc(n.twins.foreign, func(twin *Node) bool {
			if twin.judgedCopy || tree.isCopy(twin, n, isOriginalOvermount) {
				twin.judgedCopy = true
				twin.Root = cmp.Or(twin.Root, n.Root)
				found = true
			}
			return twin.judgedCopy
		})
	}
	return found
}

// isCopy reports whether twin may be unmounted by propagation when n, a mount of the tree, is
// unmounted. That is so for a propagated copy of n. It is also so for any mount on an entry of the
// root, which is treated as a copy even if it was mounted first.
//
// isOriginalOvermount says that n is an overmount which, by its position in the table, was mounted
// in the root and did not propagate there.
func (tree *Tree) isCopy(twin, n *Node, isOriginalOvermount bool) bool {
	switch {
	case twin.kept:
		return false
	case isOnRootDirByOtherPath(twin, n):
		return true
	case n.twins.hostObjects:
		// The rules below rely on the order of this table, and the host's table knows better.
		return false
	case twin.Parent == nil:
		// The rules below need the twin's parent, which a chroot's table may omit.
		return false
	case !twin.ShowsSameDir(&n.Mount):
		// A copy shows the same directory of the same filesystem as its original.
		return false
	case n.isOvermountWithoutOuterMount() && tree.mayServeAnotherPath(twin):
		return false
	}
	return isCopyInsideCopy(twin, n) ||
		isCopyBeneathOlderMount(twin, n) ||
		tree.isCopyInSourceOfRootBind(twin, n) ||
		isOriginalOvermount && isCopyOnBindSource(twin, n)
}

// isOnRootDirByOtherPath reports whether twin is mounted on an entry of the root itself, seen
// through another path, or is inside such a mount:
//
//	mount --bind /kubelet /other
//	mount -t tmpfs tmpfs /other/v    # copied to /kubelet/v
//
// /other/v is the twin of /kubelet/v. It is unmounted even though it is the original, because the
// entry v cannot be removed while anything is mounted on it.
func isOnRootDirByOtherPath(twin, n *Node) bool {
	// Twins are on the same entry, so if n is directly on an entry of the root, twin is too.
	directlyOnRootEntry := !n.isNested() && !n.addedFromOutside
	return twin.ownedAlias || directlyOnRootEntry
}

// isCopyInsideCopy reports whether twin is a copy because its parent is a copy, and twin was
// mounted after that parent:
//
//	mount /dev/sdb /disk
//	mount --bind /disk/kubelet /kubelet
//	mount -t tmpfs tmpfs /kubelet/v             # copied to /disk/kubelet/v
//	mount -t tmpfs tmpfs /kubelet/v/inner       # copied to /disk/kubelet/v/inner
//	mount -t tmpfs tmpfs /disk/kubelet/v/host   # copied to /kubelet/v/host
//
// /disk/kubelet/v/inner is the twin of /kubelet/v/inner, and is unmounted with it. The twin
// /disk/kubelet/v/host is the oldest mount on its directory entry, so it is an original, and stays.
func isCopyInsideCopy(twin, n *Node) bool {
	isOriginal := twin.position == n.twins.oldestOutside && twin.position < n.position
	return twin.Parent.judgedCopy && twin.position > twin.Parent.position && !isOriginal
}

// isCopyBeneathOlderMount reports whether twin is a copy because it lies beneath an older mount.
// When a mount propagates to a mount point that is occupied, the kernel puts the copy underneath
// the mount that is there (attach_recursive_mnt in fs/namespace.c):
//
//	mount /dev/sdb /data/m
//	mount --bind /data /kubelet/v
//	mount -t tmpfs tmpfs /kubelet/v/m    # copied to /data/m, beneath the disk
//
// The tmpfs on /data/m is the twin of /kubelet/v/m, and is unmounted with it. The disk stays. The
// twin must also be newer than n, because otherwise it cannot be a copy of n.
func isCopyBeneathOlderMount(twin, n *Node) bool {
	over := twin.overmount()
	return over != nil && over.position < twin.position && twin.position > n.position
}

// isCopyInSourceOfRootBind reports whether twin is a copy of n in the directory that is bound on
// the root. Nodes that keep the kubelet's directory on a data disk have this layout:
//
//	mount /dev/sdb /disk
//	mount --bind /disk/kubelet /kubelet
//	mount -t tmpfs tmpfs /kubelet/v    # copied to /disk/kubelet/v
//
// /disk/kubelet/v is the twin of /kubelet/v. It is newer than both the bind and /kubelet/v, so it is
// unmounted with /kubelet/v. The rule does not apply with MountPointOnly, where a bind on the root
// is a volume or a subPath, and the mounts in its source are foreign.
func (tree *Tree) isCopyInSourceOfRootBind(twin, n *Node) bool {
	parentIsRootBind := n.Parent.Path == n.Root.Path && !tree.selection.MountPointOnly
	return parentIsRootBind && n.isOlderThanOutsideMounts() && twin.wasMountedAfterBind(n.Parent)
}

// wasMountedAfterBind reports whether the table shows that n was mounted after bind. bind is the
// mount on the root, and n is a twin in the directory that bind shows.
//
// If bind shows the whole of a mount at another path, n's later position is not enough:
//
//	mount /dev/sdb /var
//	mount /dev/sdc /data
//	mount -t tmpfs tmpfs /data/m
//	mount --rbind /data /var/kubelet    # the root
//	unshare --mount --propagation unchanged
//
// The new namespace lists its mounts depth first, so the original /data/m comes after the bind and
// after its copy /var/kubelet/m. The result is false here, and /data/m stays.
func (n *Node) wasMountedAfterBind(bind *Node) bool {
	source := n.Parent
	if source.FSRoot == bind.FSRoot && source.Path != bind.Path {
		// A depth-first table lists bind between source and its child n only if bind is inside
		// source. So that order proves the table to be in order of age, unless bind is inside.
		mayBeDepthFirst := source.position > bind.position || source.containsMount(bind)
		// A directory such as /dev is the host's, and is never a data disk for the root.
		if mayBeDepthFirst || bind.isSystemDir() {
			return false
		}
	}
	return n.position > bind.position
}

// isCopyOnBindSource reports whether twin is the copy of the overmount n that propagated back to
// the source of the bind underneath n. The caller has checked that n is older than twin.
//
//	mount /dev/sdb /data
//	mount --bind /data /kubelet/v
//	mount -t tmpfs tmpfs /kubelet/v    # copied onto /data
//
// The tmpfs on /data is the twin. It is unmounted with n, and /data shows the disk again.
//
// The twin's parent (the disk on /data) existed before n was mounted, so the table should list that
// parent before n. If the parent is listed later and is not itself a copy, the table is not in order
// of age. The twin may then be the original, and stays.
func isCopyOnBindSource(twin, n *Node) bool {
	return twin.Parent.judgedCopy || twin.Parent.position < n.position
}

// isOlderThanOutsideMounts reports whether the table lists n before every mount outside the tree
// that is on the same directory entry. If so, n is probably the original.
func (n *Node) isOlderThanOutsideMounts() bool { return n.position < n.twins.oldestOutside }

// isStackedInRootDir reports whether n is an overmount in a stack that was begun directly in the
// root: the bottom mount is on the root's own filesystem or on the mount on the root, and has no
// foreign twin. Any other stack may have been brought in by a recursive bind, and then the order of
// the table does not tell where an overmount was made. So the result is false for the tmpfs here:
//
//	mount /dev/sdb /kubelet/a
//	mount --bind /data /kubelet/a/v
//	mount -t tmpfs tmpfs /kubelet/a/v    # copied to /data
//
// Its twin on /data counts as foreign, and stays.
func (n *Node) isStackedInRootDir() bool {
	// Find the lowest mount of n's stack that belongs to n's root.
	bottom := n
	if n.stackBottom.inTree {
		bottom = n.stackBottom
	}
	for bottom.isOvermount() && bottom.isNested() {
		bottom = bottom.Parent
	}
	insideAnotherMount := bottom.isNested() && bottom.Parent.Path != n.Root.Path
	hasForeignTwin := bottom.twins != nil && bottom.hasForeignTwin()
	return bottom != n && !insideAnotherMount && !hasForeignTwin
}

// markAmbiguousTwin sets AmbiguousTwin on the uppermost mount of n's stack, if that mount is a
// bind from a data disk on the root and a twin in the bind's source could be either a copy or the
// original. After
//
//	mount /dev/sdb /disk
//	mount --bind /disk/kubelet /kubelet
//
// either of these commands can give the same mount table:
//
//	mount -t tmpfs tmpfs /kubelet/v         # in a container, as by a CSI driver
//	mount -t tmpfs tmpfs /disk/kubelet/v    # on the host
//
// /disk/kubelet/v is the twin of /kubelet/v. In the first case it is a copy, which a make-rslave
// would leave behind for good. In the second it is the host's mount, which propagation would
// unmount. So RslaveTarget refuses /kubelet/v, and both mounts stay.
func (tree *Tree) markAmbiguousTwin(n *Node) {
	bind := n
	for bind.overmount() != nil {
		bind = bind.overmount()
	}
	bind.AmbiguousTwin = ""
	root := bind.Root
	isFromOtherDisk := bind.Path == root.Path && (root.ContainingMount == nil || root.ContainingMount.device() != bind.device())
	// With Strict, with MountPointOnly and for a directory such as /dev, twins are meant to stay.
	if !isFromOtherDisk || !bind.ToUnmount() || root.Strict || tree.selection.MountPointOnly || bind.isSystemDir() {
		return
	}
	bind.AmbiguousTwin = findAmbiguousTwin(bind)
}

// findAmbiguousTwin returns the path of a foreign twin that appeared in the source of bind after
// bind was made, or "" if there is none. bind is the mount on the root.
//
// The result is also "" if the source has a twin that is older than bind:
//
//	mount /dev/sdb /disk
//	mount -t tmpfs tmpfs /disk/kubelet/old
//	mount --rbind /disk/kubelet /kubelet
//	mount -t tmpfs tmpfs /disk/kubelet/v
//
// /disk/kubelet/old shows that somebody else mounts in /disk/kubelet. So the twin /disk/kubelet/v
// is not ambiguous but foreign: /kubelet is made a slave, and both mounts in /disk/kubelet stay.
func findAmbiguousTwin(bind *Node) (path string) {
	for _, n := range bind.Children {
		if n.twins == nil {
			continue
		}
		for _, twin := range n.twins.foreign {
			if twin.Parent == nil || twin.inTree || !twin.ShowsSameDir(&n.Mount) {
				continue
			}
			if twin.position < bind.position {
				return ""
			}
			if twin.wasMountedAfterBind(bind) && twin.Parent.position < bind.position {
				path = twin.Path
			}
		}
	}
	return path
}
