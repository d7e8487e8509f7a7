package mounttree

import (
	"cmp"
	"path"
	"slices"
)

// judge decides which unmounts would take a foreign mount along.
//
// No rule is exact, since different histories give the same table. A lost mount
// is worse than a stranded copy, so a twin is foreign unless some mount of the
// tree can show it to be a copy.
func (tree *Tree) judge() {
	if len(tree.UnmountOrder) == 0 {
		return
	}
	index := tree.Table.twinIndex()
	clear(index.sets) // the tree may have grown
	for _, n := range slices.Backward(tree.UnmountOrder) {
		n.twins, n.OuterMount = index.of(n), tree.enclosure(n)
		if n.covers() && n.isNested() {
			n.removedAs = n.Parent.removedAs
		}
	}
	// Claims build on those of parents, also across branches, hence the repeat.
	for tree.claimCopies() {
	}
	losesForeign := map[*twinSet]bool{}
	for _, n := range slices.Backward(tree.UnmountOrder) {
		if n.twins == nil {
			continue
		}
		loses, known := losesForeign[n.twins]
		if !known {
			loses = n.twins.losesForeign()
			losesForeign[n.twins] = loses
		}
		n.NeedsRslave = loses || tree.wantsCutAnyway(n)
	}
	for _, n := range tree.tops {
		tree.findDoubtfulTwin(n)
	}
	tree.markReached()
}

// markReached marks the outside twins that the tree's unmounts will spread to.
func (tree *Tree) markReached() {
	// A stack that is left to the removal of its mount point takes no twin along.
	left := map[string]bool{}
	for _, n := range tree.UnmountOrder {
		if n.NeedsRslave && n.covers() && n.removedAs != "" {
			left[n.Path] = true
		}
	}
	for _, n := range tree.UnmountOrder {
		// Any other mount with nothing to cut is refused, and that error speaks for its twins.
		if n.twins == nil || n.twins.spreads || n.NeedsRslave && n.OuterMount != nil || Nearest(left, n.Path) {
			continue
		}
		n.twins.spreads = true
		for _, twin := range n.twins.outside {
			twin.reached = true
		}
	}
}

// wantsCutAnyway reports whether n's unmount must not spread, though the table shows no loss.
func (tree *Tree) wantsCutAnyway(n *Node) bool {
	switch {
	case n.Root.Strict && n.isNested():
		return true
	case n.OuterMount != nil:
		// An anchored or redundant twin is worth a cut, though not a refusal. And a driver's
		// container does not show the source of a volume, so there every inner mount gets one.
		return len(n.twins.foreign) > 0 || tree.selection.MountPointOnly || n.twinsItsEnclosure() || tree.mayBeUnseenBind(n.Parent)
	}
	return n.covers() && n.removedAs != "" && tree.Table.mayHaveUnseenTwin(n)
}

// losesForeign reports whether unmounting the set without a cut changes what a foreign path shows.
func (set *twinSet) losesForeign() bool {
	isLoss := func(twin *Node) bool { return !twin.anchored() && (twin.kept || !twin.isRedundant()) }
	return slices.ContainsFunc(set.foreign, isLoss) || set.uncoversForeign()
}

// anchored reports whether a mount that stays is inside n. The kernel does not let an
// unmount spread to such a mount. A cover is not inside: it would drop into n's place.
func (n *Node) anchored() bool {
	return slices.ContainsFunc(n.Children, func(child *Node) bool { return !child.covers() && !child.goes && !child.ToUnmount() })
}

// claimCopies goes through the tree, parents first, and reports whether it found
// more twins that may go.
func (tree *Tree) claimCopies() (found bool) {
	for _, n := range slices.Backward(tree.UnmountOrder) {
		if n.twins == nil || len(n.twins.foreign) == 0 {
			continue
		}
		firstCover := n.cameFirst() && n.stackedInRoot()
		n.twins.foreign = slices.DeleteFunc(n.twins.foreign, func(twin *Node) bool {
			if twin.goes || tree.isCopy(twin, n, firstCover) {
				twin.goes, twin.Root, found = true, cmp.Or(twin.Root, n.Root), true
			}
			return twin.goes
		})
	}
	return found
}

func (tree *Tree) isCopy(twin, n *Node, firstCover bool) bool {
	switch {
	case twin.kept:
		return false
	case twin.own, !n.isNested() && !n.adopted:
		return true // it is on the root's own directory, seen by another path
	case twin.Parent == nil, !twin.ShowsSameDir(&n.Mount), n.isUncuttableLayer() && tree.mayBeInService(twin):
		return false
	}
	// An original is older than its copies. So the oldest at a site was made where it
	// is, also if that is on a copy of the tree.
	original := twin.age == n.twins.firstOutside && twin.age < n.age
	// A bind on one mount point is a volume or a subPath, never a data disk.
	onDisk := n.Parent.Path == n.Root.Path && !tree.selection.MountPointOnly
	return twin.Parent.goes && twin.age > twin.Parent.age && !original ||
		twin.tucked() && twin.age > n.age ||
		onDisk && n.cameFirst() && twin.madeInRootSince(n.Parent) ||
		firstCover && twin.copiedBackFrom(n)
}

// cameFirst reports whether n is older than every outside mount at its site.
func (n *Node) cameFirst() bool { return n.age < n.twins.firstOutside }

// tucked reports whether n lies beneath an older mount, where only propagation
// puts one. That may have come from outside as well, and says nothing of the older one.
func (n *Node) tucked() bool {
	cover := n.cover()
	return cover != nil && cover.age < n.age
}

// madeInRootSince reports whether n sits in the directory that is bound on the root, and came after
// that bind. If a whole outside mount was bound, that takes more proof: a cloned namespace lists each
// mount right before those inside it, so only a bind between the two shows that ages were not lost.
func (n *Node) madeInRootSince(bind *Node) bool {
	source := n.Parent
	if source.FSRoot == bind.FSRoot && source.Path != bind.Path && (source.age > bind.age || source.holds(bind) || bind.isSystemDir()) {
		return false
	}
	return n.age > bind.age
}

// findDoubtfulTwin looks at a root that is bound from another disk, and is to go. These two give the same table:
//
//	mount --bind /disk/kubelet /root; mount tmpfs /root/v            # from a container, as by a CSI driver
//	mount --bind /disk/kubelet /root; mount tmpfs /disk/kubelet/v    # on the host
//
// A cut would leave the first one's copy on /disk/kubelet/v for good, and an unmount would take the
// second one's original. So neither is made. There is no doubt if the bind has brought older mounts
// along, since the directory is then somebody else's.
func (tree *Tree) findDoubtfulTwin(bind *Node) {
	for bind.cover() != nil {
		bind = bind.cover()
	}
	bind.AmbiguousTwin = ""
	fromDisk := bind.Path == bind.Root.Path && (bind.Root.ContainingMount == nil || bind.Root.ContainingMount.device() != bind.device())
	if !fromDisk || !bind.ToUnmount() || bind.Root.Strict || tree.selection.MountPointOnly || bind.isSystemDir() {
		return
	}
	doubtful := ""
	for _, n := range bind.Children {
		if n.twins == nil {
			continue
		}
		for _, twin := range n.twins.foreign {
			switch {
			case twin.Parent == nil, twin.inTree, !twin.ShowsSameDir(&n.Mount):
			case twin.age < bind.age:
				return
			case twin.madeInRootSince(bind) && twin.Parent.age < bind.age:
				doubtful = twin.Path
			}
		}
	}
	bind.AmbiguousTwin = doubtful
}

// copiedBackFrom reports whether n is the copy, on the source of a bind, of a cover
// that the tree had first. A source that looks younger than the cover shows that
// the order was lost, as it is in a cloned namespace.
func (n *Node) copiedBackFrom(cover *Node) bool {
	return n.Parent.goes || n.Parent.age < cover.age
}

// stackedInRoot reports whether n covers a stack that was begun in the root's own
// directory. A deeper one may have been brought in by a recursive bind, where the
// order says nothing about who made a cover.
func (n *Node) stackedInRoot() bool {
	bottom := n
	if n.bottom.inTree {
		bottom = n.bottom
	}
	for bottom.covers() && bottom.isNested() {
		bottom = bottom.Parent
	}
	nested := bottom.isNested() && bottom.Parent.Path != n.Root.Path
	return bottom != n && !nested && (bottom.twins == nil || len(bottom.twins.foreign) == 0)
}

// uncoversForeign reports whether unmounting the set makes twins of two mounts
// that are not twins yet. When a covered mount goes by propagation its cover
// drops into its place: a foreign one outside, and one of ours inside.
func (set *twinSet) uncoversForeign() bool {
	return len(set.inside) > 1 &&
		slices.ContainsFunc(set.outside, func(n *Node) bool { c := n.cover(); return c != nil && !c.goes }) &&
		slices.ContainsFunc(set.inside, func(n *Node) bool { c := n.cover(); return c != nil && c.twins != set })
}

// twinsItsEnclosure reports whether the unmount would spread to the very mount
// that has to be held in order to reach n, which would make it busy.
func (n *Node) twinsItsEnclosure() bool {
	return n.OuterMount != nil && n.OuterMount.Parent != nil && n.OuterMount.site() == n.site()
}

// enclosure returns a mount of the tree above n that a path leads to whenever
// one leads to n: the nearest, or in strict mode the outermost.
func (tree *Tree) enclosure(n *Node) *Node {
	if !n.isNested() {
		return nil
	}
	above := n.Parent.OuterMount
	if n.Parent.Stays {
		above = tree.enclosure(n.Parent)
	}
	if n.covers() || n.Root.Strict && above != nil {
		return above
	}
	return n.Parent
}

// RslaveTarget returns the mount, if any, to make a recursive slave before n is unmounted in that
// mode. The result is false if n must be left.
//
// A lazy unmount takes all descendants along, and so their twins. A forced one takes those
// that were automounted.
func (n *Node) RslaveTarget(mode Mode) (target *Node, ok bool) {
	if n.NeedsRslave {
		return n.OuterMount, n.OuterMount != nil && n.OuterMount.AmbiguousTwin == ""
	}
	if mode != (Mode{}) {
		n.Walk(func(descendant *Node) {
			if descendant.NeedsRslave {
				target = n
			}
		})
	}
	return target, true
}

// ForeignTwin returns the path of a mount that n's unmount must not take, or "".
func (n *Node) ForeignTwin() string {
	if n.twins == nil || len(n.twins.foreign) == 0 {
		return ""
	}
	return n.twins.foreign[0].Path
}

// A mount on top of a shared bind is copied onto the bind's source and onto every other bind
// of it, and unmounting one copy takes them all. If no mount of the tree lies around the
// stack, nothing can be cut to prevent that. What follows judges such a layer by what the other
// paths would show without it, since the table's order is lost in a driver's container.

// isUncuttableLayer reports whether n is such a layer.
func (n *Node) isUncuttableLayer() bool { return n.covers() && n.OuterMount == nil }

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
	return !layer.isRedundant() && t.lacksSourceOf(layer.Parent)
}

// lacksSourceOf reports whether a mount is a bind of a subdirectory, and the table has no mount
// around that directory with which it shares unmounts.
func (t *Table) lacksSourceOf(bind *Node) bool {
	// A share's root is a path on its server, and says nothing of a bind.
	if bind.IsNetwork() || bind.FSRoot == "/" || !path.IsAbs(bind.FSRoot) {
		return false
	}
	for i := range t.nodes {
		source := &t.nodes[i]
		if source.device() == bind.device() && source.FSRoot != bind.FSRoot && Within(bind.FSRoot, source.FSRoot) &&
			t.twinIndex().receives(source, bind.PeerGroup) {
			return false
		}
	}
	return true
}

// mayBeUnseenBind reports whether n, or a mount of the tree around it, looks like a recursive bind of
// something that only the host can see. A pod's table has no twin of /root/dev/pts after this:
//
//	mount --rbind /dev /root/dev        # on the host
//
// A bind on the root itself is how the pod got that directory, and its unmounts have to reach the host.
func (tree *Tree) mayBeUnseenBind(n *Node) bool {
	unseen, known := tree.unseenBinds[n]
	if !known {
		unseen = n.isSystemDir() || n.isNested() && tree.mayBeUnseenBind(n.Parent) ||
			n.PeerGroup != 0 && cmp.Or(n.PathInRoot, n.Path) != n.Root.Path && tree.Table.lacksSourceOf(n)
		tree.unseenBinds[n] = unseen
	}
	return unseen
}

// isSystemDir reports whether n is a kernel filesystem, or has one right in it, as /dev has /dev/pts
// and / has /proc. An overlay like that is a container's own root.
func (n *Node) isSystemDir() bool {
	return IsKernelInterface(n.FSType) || n.FSRoot == "/" && n.FSType != "overlay" && slices.ContainsFunc(n.Children, func(child *Node) bool {
		dir, _ := Split(child.Path)
		return dir == n.Path && IsKernelInterface(child.FSType)
	})
}
