package mounttree

import (
	"slices"
	"strings"
)

// An alias is a mount that sits on the root's own directory, or on something in it,
// as seen through another mount of that filesystem. It stops a removal as surely as
// one under the root's own path does.
type alias struct {
	*Node
	name string // the same place by the root's path
	root *Root
}

// An Obstacle is a mount that stays, on an entry that a removal would have to delete.
type Obstacle struct {
	Entry string // the entry, by the root's path
	Path  string // where the mount shows
	// HiddenByRootMount is set if it stops no removal, but a disk on the root hides it: see findBuried.
	HiddenByRootMount bool
}

func (tree *Tree) findAliases() (aliases []alias) {
	for i := range tree.Table.nodes {
		n := &tree.Table.nodes[i]
		if n.Parent == nil || n.Parent.ToUnmount() || n.ToUnmount() || tree.dirs[n.Parent.device()] == nil {
			continue
		}
		dir, name := tree.dirs.Find(n.site())
		if root := tree.roots[dir]; root != nil && n.Parent != root.ContainingMount && (name != root.Path || !root.KeepRoot) {
			aliases = append(aliases, alias{n, name, root})
		}
	}
	return aliases
}

// AddInnerRoot lets EntryAt and SourceOf know a root that lies in the tree, on a mount that stays.
func (tree *Tree) AddInnerRoot(path string) {
	parent, _ := Split(path)
	if holder := tree.Table.MountAt(parent); holder != nil && holder.Stays {
		tree.dirs.Add(&holder.Mount, path)
	}
}

// EntryAt returns the entry of a root that the path leads to, by whichever name of the root, or "".
func (tree *Tree) EntryAt(path string) string {
	holder := tree.Table.MountAt(path)
	if holder != nil {
		_, entry := tree.dirs.Find(holder.DentryAt(path))
		return entry
	}
	if Nearest(tree.roots, path) != nil { // on a chroot's own mount
		return path
	}
	return ""
}

// SourceOf returns the entry of a root that m is a bind of, or "".
func (tree *Tree) SourceOf(m *Mount) string {
	if strings.HasSuffix(m.FSRoot, "//deleted") {
		return ""
	}
	if _, entry := tree.dirs.Find(m.DentryAt(m.Path)); entry != "" || tree.Table.slash != nil {
		return entry
	}
	// The table does not say where a chroot lies in its filesystem, so any directory may be its /.
	for jail := range Upward(m.FSRoot) {
		if entry := m.FSRoot[len(jail):]; jail != "/" && entry != "" && tree.EntryAt(entry) == entry {
			return entry
		}
	}
	return ""
}

// MustGo reports whether n is to be unmounted, and lies where a look at the root proves that.
func (n *Node) MustGo() bool { return n.ToUnmount() && !n.adopted }

// MayGo reports whether n is to be unmounted, or may go along with a mount that is. Each unmount
// changes what the next one spreads to, so that holds for any twin.
func (n *Node) MayGo() bool { return n.ToUnmount() || n.own || n.isTwin }

// markOwn marks the aliases that are the tree's, with all that is inside them.
// One that was so at the earlier look still is, though the twin that showed it has been unmounted.
func (tree *Tree) markOwn(aliases []alias, earlier *Tree) {
	twinned := map[string]bool{}
	for _, n := range tree.tops {
		twinned[n.Path] = true
	}
	for _, a := range aliases {
		wasOwn := earlier != nil && earlier.Table.Contains(a.Mount) && earlier.Table.Node(a.ID).own
		if !a.own && !a.inTree && tree.owns(a, twinned[a.name] || wasOwn) {
			a.Walk(func(n *Node) { n.own, n.Root = true, a.root })
		}
	}
}

// owns reports whether an alias is the tree's. It is not if the root itself lies in a
// view of somebody else's directory: /jail/dev/pts has no claim on the host's /dev/pts.
func (tree *Tree) owns(a alias, twinned bool) bool {
	base, view := a.root.ContainingMount, a.Parent
	switch {
	case a.holds(base), tree.selection.MountPointOnly && a.name != a.root.Path:
		return false
	case view.age > base.age:
		return base.Master == 0 || base.Master != view.PeerGroup
	}
	if base.PeerGroup == 0 || !tree.Table.twinIndex().receives(view, base.PeerGroup) {
		return false
	}
	// A copy may have lost its twin to an earlier call that failed. It is still known for a copy
	// in a slave view, such as a container's /host, and it is nobody's if it is hidden.
	isSlave := view.PeerGroup != base.PeerGroup
	return twinned || a.age > base.age || isSlave || tree.selection.MountPointOnly && !tree.Table.passesThrough(a.Node)
}

// adopt adds to the tree what is its own outside the root's path, and would not go by
// propagation: a cut strands the copies below it, and a private view has no twins. It
// reports whether there was any, and notes the aliases that have to stay.
func (tree *Tree) adopt(aliases []alias) bool {
	staying := map[string]*Root{}
	for _, n := range tree.Staying() {
		staying[n.Path] = n.Root
	}
	aliases = slices.DeleteFunc(aliases, func(a alias) bool { return a.vanishes() || Nearest(staying, a.name) == a.root })
	stranded := tree.strandedCopies()
	for _, a := range aliases {
		if a.own && !a.Parent.own && !tree.keepsAny(a) {
			stranded = append(stranded, a.Node)
		}
	}
	stranded = tree.Table.inReach(stranded)
	for _, top := range stranded {
		top.Walk(func(n *Node) { n.inTree, n.adopted, n.Root = true, true, top.Root })
		top.Walk(func(n *Node) { sortSiblings(n.Children) })
	}
	stranded = slices.DeleteFunc(stranded, func(n *Node) bool { return n.Parent.adopted })
	tree.outermost = append(tree.outermost, stranded...)
	tree.list(stranded)
	for _, a := range aliases {
		if !a.adopted {
			tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: a.name, Path: a.Path})
		} else if !a.Parent.inTree {
			a.Walk(func(n *Node) { n.PathInRoot = Rebase(n.Path, a.Path, a.name) })
			if tree.removes(a.name) {
				a.removedAs = a.name
			}
		}
	}
	return len(stranded) > 0
}

// findBuried notes the mounts that a root's own disk hides, and that do not go by propagation:
//
//	mount tmpfs /kubelet/pods/p/volume
//	mount /dev/sdb /kubelet
func (tree *Tree) findBuried() {
	disks := map[string]*Node{}
	for _, root := range tree.selection.Roots {
		if root.ContainingMount != nil && root.ContainingMount.Path == root.Path {
			disks[root.Path] = root.ContainingMount
		}
	}
	for i := 0; i < len(tree.Table.nodes) && len(disks) > 0; i++ {
		n := &tree.Table.nodes[i]
		disk := Nearest(disks, n.Path)
		if disk == nil || n.inTree || n.Path == disk.Path || n.Parent == nil || n.vanishes() {
			continue
		}
		if n.Parent == disk.bottom.Parent || n.Parent.bottom == disk.bottom {
			tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: n.Path, Path: n.Path, HiddenByRootMount: true})
		}
	}
}

// vanishes reports whether n goes along with the tree as it stands.
func (n *Node) vanishes() bool {
	return n.goes && n.reached && !slices.ContainsFunc(n.Children, func(child *Node) bool { return !child.vanishes() })
}

// keepsAny asks under both names, since the caller may know only the root's.
func (tree *Tree) keepsAny(a alias) (kept bool) {
	if keep := tree.selection.Keep; keep != nil {
		a.Walk(func(n *Node) {
			renamed := n.Mount
			renamed.Path = Rebase(n.Path, a.Path, a.name)
			kept = kept || keep(renamed) || keep(n.Mount)
		})
	}
	return kept
}

// strandedCopies returns the copies elsewhere, as in the directory that is bound on the
// root, that hold nothing but copies and are left only because of a cut inside them.
func (tree *Tree) strandedCopies() (stranded []*Node) {
	for i := range tree.Table.nodes {
		n := &tree.Table.nodes[i]
		if n.goes && !n.Root.Strict && !n.own && !n.inTree && n.Parent != nil && !n.Parent.goes && !n.vanishes() && n.spreadsFreely() {
			onlyCopies := true
			n.Walk(func(inner *Node) { onlyCopies = onlyCopies && inner.goes })
			if onlyCopies {
				stranded = append(stranded, n)
			}
		}
	}
	return stranded
}

// spreadsFreely reports whether the stack that n begins needs no cut. Outside the
// tree there is nothing around it to cut.
func (n *Node) spreadsFreely() bool {
	for n != nil && n.reached {
		n = n.cover()
	}
	return n == nil
}

// inReach returns those of the mounts that a path leads to, once the others have gone.
// Each comes after the one that hides it.
func (t *Table) inReach(mounts []*Node) (reachable []*Node) {
	wanted, seen := map[*Node]bool{}, map[*Node]bool{}
	for _, n := range mounts {
		wanted[n] = true
	}
	for _, n := range mounts {
		view := n.Parent
		if seen[view] {
			continue
		}
		if seen[view] = true; view.inTree || !t.passesThrough(view) {
			continue
		}
		sortSiblings(view.Children)
		for _, sibling := range slices.Backward(view.Children) {
			if hider := sibling.HiddenBy; wanted[sibling] && hider != nil && hider.vanishes() {
				wanted[hider] = true // it goes anyway, and has to go first
			}
		}
		for _, sibling := range view.Children {
			hidden := sibling.HiddenBy != nil && !wanted[sibling.HiddenBy]
			if wanted[sibling] = wanted[sibling] && !hidden; wanted[sibling] && !sibling.inTree {
				reachable = append(reachable, sibling)
			}
		}
	}
	return reachable
}
