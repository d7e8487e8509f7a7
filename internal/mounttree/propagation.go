package mounttree

import "slices"

// This file decides which unmounts must be kept from propagating. When a mount is unmounted, the
// kernel also unmounts its twins: the mounts on the same directory entry under every peer and slave
// of its parent ("Unmount semantics" in mount_namespaces(7), propagate_umount in fs/pnode.c).
// With /kubelet as the root, take:
//
//	mount --rbind /dev /kubelet/dev
//
// /kubelet/dev is a peer of /dev, so a plain `umount /kubelet/dev/pts` also unmounts the host's
// /dev/pts. The host keeps /dev/pts because of these steps:
//
//  1. twinIndex.twinsOf (twins.go) finds that /dev/pts is a twin of /kubelet/dev/pts.
//  2. A twin is foreign, that is, not the caller's to unmount, unless a rule in isCopy (copies.go)
//     shows it to be a copy. No rule applies to /dev/pts, which is older than /kubelet/dev/pts.
//  3. unmountHarmsForeign is therefore true, and decidePropagation sets NeedsRslave on
//     /kubelet/dev/pts.
//  4. RslaveTarget names the mount around it, /kubelet/dev. internal/unmount/sweep.go then puts
//     `mount --make-rslave /kubelet/dev` before the unmount, and no unmount propagates from a slave to
//     its master. Mounter.call in internal/unmount/attempts.go makes both calls.
//
// Making every mount a slave would be simpler, but would leave behind the copies that should be
// unmounted, such as a volume's copies in containers. No rule can be exact, because different
// histories give the same mount table. Unmounting a foreign mount is worse than leaving a copy
// behind, so a twin stays when in doubt. docs/propagation.md lists the limits.

// decidePropagation sets OuterMount and NeedsRslave on every mount in UnmountOrder, and records
// which twins outside the tree the unmounts will reach. Select calls it a second time if mounts
// have been added to the tree.
func (tree *Tree) decidePropagation() {
	if len(tree.UnmountOrder) == 0 {
		return
	}
	index := tree.Table.twinIndex()
	clear(index.sets) // Cached sets are out of date if mounts have been added to the tree.

	// Visit parents first, because a mount's fields are derived from those of its parent.
	for _, n := range slices.Backward(tree.UnmountOrder) {
		n.twins = index.twinsOf(n)
		n.OuterMount = tree.findOuterMount(n)
		if n.isOvermount() && n.isNested() {
			n.removableMountPoint = n.Parent.removableMountPoint
		}
		tree.askHost(n)
	}

	// A twin can count as a copy because its parent is a copy, and the parent may be judged later,
	// in another branch of the tree. So repeat until no more copies are found.
	for tree.markCopies() {
	}

	harmsForeign := map[*twinSet]bool{} // Thousands of stacked mounts can have the same set.
	for _, n := range slices.Backward(tree.UnmountOrder) {
		if n.twins == nil {
			continue
		}
		harms, known := harmsForeign[n.twins]
		if !known {
			harms = n.twins.unmountHarmsForeign()
			harmsForeign[n.twins] = harms
		}
		n.NeedsRslave = harms || tree.needsRslaveAsPrecaution(n)
	}
	for _, n := range tree.topLevel {
		tree.markAmbiguousTwin(n)
	}
	tree.markReceivers()
}

// RslaveTarget returns the mount to make a recursive slave before n is unmounted in the given mode,
// or nil if none is needed. ok is false if n must not be unmounted at all: its unmount must not
// propagate, and either it has no outer mount or the outer mount has an AmbiguousTwin.
func (n *Node) RslaveTarget(mode Mode) (target *Node, ok bool) {
	if n.NeedsRslave {
		return n.OuterMount, n.OuterMount != nil && n.OuterMount.AmbiguousTwin == ""
	}
	// A lazy unmount also unmounts all of n's descendants, and a forced unmount those that were
	// automounted (do_umount and shrink_submounts in fs/namespace.c). Those unmounts propagate
	// too, so n itself has to become a slave if any descendant has a twin to protect.
	if mode != (Mode{}) {
		n.Walk(func(descendant *Node) {
			if descendant.NeedsRslave {
				target = n
			}
		})
	}
	return target, true
}

// ForeignTwin returns the path of a foreign mount that n's unmount could propagate to, or "" if
// the table shows none.
func (n *Node) ForeignTwin() string {
	if n.twins == nil || len(n.twins.foreign) == 0 {
		return ""
	}
	return n.twins.foreign[0].Path
}

// findOuterMount returns the mount of the tree that can be made a recursive slave to keep n's
// unmount from propagating, or nil if there is none. That is normally n's parent. If n is an
// overmount, no path leads to its parent, so the result is the mount around the whole stack. For a
// Strict root the result is the outermost mount around n. A mount outside the tree is never
// returned, because its propagation is not the caller's to change.
func (tree *Tree) findOuterMount(n *Node) *Node {
	if !n.isNested() {
		return nil
	}
	aroundParent := n.Parent.OuterMount
	if n.Parent.Stays { // OuterMount is set only on the mounts in UnmountOrder.
		aroundParent = tree.findOuterMount(n.Parent)
	}
	if n.isOvermount() || n.Root.Strict && aroundParent != nil {
		return aroundParent
	}
	return n.Parent
}

// unmountHarmsForeign reports whether letting the set's unmounts propagate would unmount a kept
// mount, or change what the path of a foreign mount shows.
func (set *twinSet) unmountHarmsForeign() bool {
	return set.hostObjects || slices.ContainsFunc(set.foreign, (*Node).isHarmedByUnmount) || set.makesOvermountsTwins()
}

// isHarmedByUnmount reports whether an unmount that propagates to the foreign twin n does harm.
// It does none if the kernel leaves n mounted, or if n's path shows the same files without n and
// the caller has not asked to keep n.
func (n *Node) isHarmedByUnmount() bool {
	if n.hasSubmountThatStays() {
		return false
	}
	return n.kept || !n.isRedundant()
}

// hasSubmountThatStays reports whether a mount that will stay is mounted inside n. The kernel does
// not propagate an unmount to a twin that has a submount (mount_namespaces(7)):
//
//	mount --bind /data /kubelet/v
//	mount /dev/sdb /data               # copied onto /kubelet/v
//	mount -t tmpfs tmpfs /data/inner   # foreign, so it stays
//
// The disk on /data is the twin of the upper mount on /kubelet/v. That upper mount can be unmounted
// safely, because /data/inner keeps the disk mounted on /data. An overmount on n gives no such
// protection: the kernel unmounts n and moves the overmount down into n's place.
func (n *Node) hasSubmountThatStays() bool {
	return slices.ContainsFunc(n.Children, func(child *Node) bool {
		return !child.isOvermount() && !child.judgedCopy && !child.ToUnmount()
	})
}

// makesOvermountsTwins reports whether unmounting the set would turn a foreign mount into a twin of
// a mount of the tree. When propagation unmounts a mount that has an overmount, the overmount moves
// down onto the mount point, and there it has new twins:
//
//	mount /dev/sdb /data/m               # foreign
//	mount --bind /data /kubelet/a
//	mount --bind /data /kubelet/b
//	mount -t tmpfs tmpfs /kubelet/a/m    # copied to /kubelet/b/m, and beneath the disk on /data/m
//	mount --make-private /kubelet/b/m
//	mount /dev/sdc /kubelet/b/m          # has no twin yet
//
// Unmounting /kubelet/a/m would unmount both copies of the tmpfs. The two disks would then be twins,
// and unmounting /dev/sdc would unmount /dev/sdb. So /kubelet/a is made a slave first.
func (set *twinSet) makesOvermountsTwins() bool {
	hasForeignOvermount := func(n *Node) bool {
		over := n.overmount()
		return over != nil && !over.judgedCopy
	}
	hasOvermountNotInSet := func(n *Node) bool {
		over := n.overmount()
		return over != nil && over.twins != set
	}
	return len(set.inside) > 1 &&
		slices.ContainsFunc(set.outside, hasForeignOvermount) &&
		slices.ContainsFunc(set.inside, hasOvermountNotInSet)
}

// needsRslaveAsPrecaution reports whether n's unmount must be kept from propagating although the
// table shows no foreign mount that it would harm. n's parent must be shared.
func (tree *Tree) needsRslaveAsPrecaution(n *Node) bool {
	switch {
	case n.isStrictlyIsolated():
		return true
	case n.OuterMount != nil:
		// Here a make-rslave is possible, so these weaker reasons are enough. Without an outer
		// mount they would make the unmount fail, which they do not justify.
		return n.hasForeignTwin() ||
			tree.mayBeVolumeOfUnlistedSource() ||
			n.isOnSameDentryAsOuterMount() ||
			tree.mayBeUnlistedRbind(n.Parent)
	default:
		return tree.shouldDeferForUnlistedTwin(n)
	}
}

// isStrictlyIsolated reports whether n is inside or on top of another mount of a Strict root. Such
// an unmount never propagates, whether or not the table shows a twin:
//
//	mount -t tmpfs tmpfs /kubelet/v
//	mount -t tmpfs tmpfs /kubelet/v/inner
//
// /kubelet/v is made a slave first, so the copies of /kubelet/v/inner in other namespaces stay.
func (n *Node) isStrictlyIsolated() bool { return n.Root.Strict && n.isNested() }

// hasForeignTwin reports whether n has a foreign twin, including one that its unmount would not
// harm:
//
//	mount --bind /data/a /data/a
//	mount --rbind /data /kubelet/v
//
// The bind on /data/a is the twin of /kubelet/v/a. The path /data/a would show the same files
// without the bind, but the bind is foreign, and making /kubelet/v a slave keeps it mounted.
func (n *Node) hasForeignTwin() bool { return len(n.twins.foreign) > 0 }

// isOnSameDentryAsOuterMount reports whether n and its outer mount are mounted on the same
// directory entry, so that n's unmount can propagate to the outer mount itself:
//
//	mount --bind /kubelet/v /kubelet/v
//	mount --rbind /kubelet /kubelet/v
//
// /kubelet/v/v and the upper mount on /kubelet/v are both mounted on the directory v, and are twins.
// To reach /kubelet/v/v the unmount holds a descriptor of /kubelet/v, so a twin is in use, and the
// unmount would fail with EBUSY. Making /kubelet/v a slave first avoids that.
func (n *Node) isOnSameDentryAsOuterMount() bool {
	return n.OuterMount != nil && n.OuterMount.Parent != nil && n.OuterMount.dentry() == n.dentry()
}

// markReceivers sets receivesUnmount on each twin outside the tree that one of the tree's unmounts
// will propagate to.
func (tree *Tree) markReceivers() {
	// The stacks on these paths are detached by removing their mount points, which does not propagate.
	deferredPaths := map[string]bool{}
	for _, n := range tree.UnmountOrder {
		if n.NeedsRslave && n.isOvermount() && n.removableMountPoint != "" {
			deferredPaths[n.Path] = true
		}
	}
	for _, n := range tree.UnmountOrder {
		if n.twins == nil || n.twins.propagates {
			continue
		}
		// A mount that needs a make-rslave and has no outer mount is refused. It counts as
		// propagating here, so that its copies are not reported in addition to that error.
		stoppedByRslave := n.NeedsRslave && n.OuterMount != nil
		if stoppedByRslave || Nearest(deferredPaths, n.Path) {
			continue
		}
		n.twins.propagates = true
		for _, twin := range n.twins.outside {
			twin.receivesUnmount = true
		}
	}
}
