package mounttree

import "slices"

// This file deals with the mounts outside the roots' paths that propagation will not unmount. It
// adds those that are the caller's to the tree, and reports those that stop a removal as obstacles.

// An Obstacle is a mount that will stay on an entry that a removal of the root would have to delete.
type Obstacle struct {
	Entry string // the entry's path through the root
	Path  string // the mount's path in the mount table
	// HiddenByRootMount is set if the mount is hidden beneath a mount on the root that stays. Such a
	// mount does not stop the removal of any visible entry, but would be left behind unnoticed.
	HiddenByRootMount bool
}

// addOutsideMounts adds to the tree the owned aliases and the copies that propagation will not
// unmount, and reports whether it added any. Propagation misses an alias under a private mount, and
// every copy of a mount whose parent is made a slave. The aliases that have to stay become Obstacles.
func (tree *Tree) addOutsideMounts(aliases []alias) bool {
	aliases = tree.aliasesToHandle(aliases)
	toAdd := tree.copiesLeftBehind()
	for _, a := range aliases {
		// An alias inside another owned alias is added together with the outer alias.
		if a.node.ownedAlias && !a.node.Parent.ownedAlias && !tree.keepsAnyMountIn(a) {
			toAdd = append(toAdd, a.node)
		}
	}
	toAdd = tree.Table.filterReachable(toAdd)
	for _, top := range toAdd {
		top.Walk(func(n *Node) {
			n.inTree = true
			n.addedFromOutside = true
			n.Root = top.Root
		})
		top.Walk(func(n *Node) { sortSiblings(n.Children) })
	}
	outermost := slices.DeleteFunc(toAdd, func(n *Node) bool { return n.Parent.addedFromOutside })
	tree.outermost = append(tree.outermost, outermost...)
	tree.appendToOrder(outermost)

	for _, a := range aliases {
		if !a.node.addedFromOutside {
			tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: a.pathInRoot, Path: a.node.Path})
		} else if !a.node.Parent.inTree {
			a.node.Walk(func(n *Node) { n.PathInRoot = Rebase(n.Path, a.node.Path, a.pathInRoot) })
			if tree.callerRemoves(a.pathInRoot) {
				a.node.removableMountPoint = a.pathInRoot
			}
		}
	}
	return len(outermost) > 0
}

// aliasesToHandle removes from aliases those that need no action: the ones that propagation will
// unmount, and the ones at or below a mount of their root that stays, where nothing is deleted.
func (tree *Tree) aliasesToHandle(aliases []alias) []alias {
	staying := map[string]*Root{}
	for _, n := range tree.Staying() {
		staying[n.Path] = n.Root
	}
	return slices.DeleteFunc(aliases, func(a alias) bool {
		return a.node.isUnmountedByPropagation() || Nearest(staying, a.pathInRoot) == a.root
	})
}

// isUnmountedByPropagation reports whether unmounting the tree, as it is now, will unmount n as
// well. n must be a copy that an unmount propagates to, and so must every mount inside n, because
// the kernel does not propagate an unmount to a mount that still has a submount.
func (n *Node) isUnmountedByPropagation() bool {
	remains := func(child *Node) bool { return !child.isUnmountedByPropagation() }
	return n.judgedCopy && n.receivesUnmount && !slices.ContainsFunc(n.Children, remains)
}

// keepsAnyMountIn reports whether the caller keeps the alias or a mount inside it. It calls Keep with
// each mount's path through the root as well as with its listed path, because the caller may know
// only the root's path.
func (tree *Tree) keepsAnyMountIn(a alias) (kept bool) {
	if keep := tree.selection.Keep; keep != nil {
		a.node.Walk(func(n *Node) {
			inRoot := n.Mount
			inRoot.Path = Rebase(n.Path, a.node.Path, a.pathInRoot)
			kept = kept || keep(inRoot) || keep(n.Mount)
		})
	}
	return kept
}

// copiesLeftBehind returns the outermost copies, other than owned aliases, that contain only copies
// and that propagation will miss because of a make-rslave inside their twin:
//
//	mount /dev/sdb /disk
//	mount --bind /disk/kubelet /kubelet
//	mount --rbind /dev /kubelet/dev    # copied to /disk/kubelet/dev
//
// /kubelet/dev is made a slave to protect the host's /dev/pts. The copy /disk/kubelet/dev/pts then
// stays too, and keeps /disk/kubelet/dev mounted. So /disk/kubelet/dev is returned, to be unmounted
// by its own path. The copies of a Strict root's mounts are meant to stay, and are not returned.
func (tree *Tree) copiesLeftBehind() (copies []*Node) {
	for i := range tree.Table.nodes {
		n := &tree.Table.nodes[i]
		if !n.judgedCopy || n.Root.Strict || n.ownedAlias || n.inTree {
			continue
		}
		isOutermostCopy := n.Parent != nil && !n.Parent.judgedCopy
		if isOutermostCopy && !n.isUnmountedByPropagation() && n.wholeStackReceivesUnmount() && n.containsOnlyCopies() {
			copies = append(copies, n)
		}
	}
	return copies
}

// wholeStackReceivesUnmount reports whether the tree's unmounts propagate to n and to every mount
// stacked on n. If so, those mounts can be unmounted with no make-rslave. That is required because
// n's parent is outside the tree, and must not be made a slave.
func (n *Node) wholeStackReceivesUnmount() bool {
	for n != nil && n.receivesUnmount {
		n = n.overmount()
	}
	return n == nil
}

// containsOnlyCopies reports whether n and all of its descendants have been judged to be copies.
func (n *Node) containsOnlyCopies() bool {
	onlyCopies := true
	n.Walk(func(inner *Node) { onlyCopies = onlyCopies && inner.judgedCopy })
	return onlyCopies
}

// filterReachable returns those of the mounts that can be unmounted by path, either now or once
// other mounts in the result have been unmounted. The result also includes any sibling that hides one
// of the mounts and is going to be unmounted by propagation. A mount comes after the one that hides it.
func (t *Table) filterReachable(mounts []*Node) (reachable []*Node) {
	wanted := map[*Node]bool{}
	for _, n := range mounts {
		wanted[n] = true
	}
	seenParents := map[*Node]bool{}
	for _, n := range mounts {
		parent := n.Parent
		if seenParents[parent] {
			continue
		}
		seenParents[parent] = true
		if parent.inTree || !t.lookupEnters(parent) {
			continue
		}
		sortSiblings(parent.Children)
		// If propagation would unmount the hiding mount anyway, unmount it explicitly, so that it is
		// gone before the hidden mount is tried.
		for _, sibling := range slices.Backward(parent.Children) {
			if hider := sibling.HiddenBy; wanted[sibling] && hider != nil && hider.isUnmountedByPropagation() {
				wanted[hider] = true
			}
		}
		for _, sibling := range parent.Children {
			staysHidden := sibling.HiddenBy != nil && !wanted[sibling.HiddenBy]
			wanted[sibling] = wanted[sibling] && !staysHidden
			if wanted[sibling] && !sibling.inTree {
				reachable = append(reachable, sibling)
			}
		}
	}
	return reachable
}

// findHiddenByRootMount adds an Obstacle for each mount that is hidden by a mount on the root that
// stays, unless propagation will unmount the hidden mount:
//
//	mount -t tmpfs tmpfs /kubelet/pods/v
//	mount /dev/sdb /kubelet    # the root, with KeepRoot
//
// No path leads to the tmpfs, so it cannot be unmounted while the disk stays.
func (tree *Tree) findHiddenByRootMount() {
	rootMounts := map[string]*Node{}
	for _, root := range tree.selection.Roots {
		if root.ContainingMount != nil && root.ContainingMount.Path == root.Path {
			rootMounts[root.Path] = root.ContainingMount
		}
	}
	if len(rootMounts) == 0 {
		return
	}
	for i := range tree.Table.nodes {
		n := &tree.Table.nodes[i]
		rootMount := Nearest(rootMounts, n.Path)
		if rootMount == nil || n.inTree || n.Path == rootMount.Path || n.Parent == nil || n.isUnmountedByPropagation() {
			continue
		}
		isBeneathRootStack := n.Parent == rootMount.stackBottom.Parent
		isInMountOfRootStack := n.Parent.stackBottom == rootMount.stackBottom
		if isBeneathRootStack || isInMountOfRootStack {
			tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: n.Path, Path: n.Path, HiddenByRootMount: true})
		}
	}
}
