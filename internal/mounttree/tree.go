package mounttree

import (
	"cmp"
	"slices"
)

// A Root is a directory whose mounts are to go.
type Root struct {
	Path             string
	KeepRoot, Strict bool
	// ContainingMount is filled in: the mount that holds the directory and stays, or nil if that is not listed.
	ContainingMount *Node
}

// A Selection says which mounts are to go.
type Selection struct {
	// Roots has outer ones first. One inside another takes the mounts in it as if it were alone.
	Roots []*Root
	Keep  func(Mount) bool // may be nil
	// Allows says whether a mount may be detached or forced. Mounts that differ in that are
	// foreign to each other, or one root's Detach would take a twin that is busy in another.
	Allows func(*Node) Mode
	// MountPointOnly takes only the mounts on a root itself, and what is inside them.
	MountPointOnly bool
	// Removes says which of the roots' entries the caller is going to remove. It is nil for a
	// caller that only unmounts.
	Removes func(path string) bool
}

// A Tree is the part of a table at and below some roots, by whichever path that is seen.
type Tree struct {
	Table *Table
	// UnmountOrder lists the mounts to take: children before parents, and a cover
	// before what it hides.
	UnmountOrder []*Node
	// OuterMounts lists the mounts that may have to be cut, inner ones first.
	OuterMounts []*Node
	// Obstacles lists the mounts, other than kept ones, that will still stop a removal
	// when Order has gone.
	Obstacles []Obstacle

	selection   Selection
	roots       map[string]*Root
	dirs        DirIndex // of the roots, where the table says in which filesystems they lie
	tops        []*Node  // the mounts on the roots' own filesystems, kept ones too
	outermost   []*Node  // those of them that are not inside the mounts of an outer root
	outsiders   map[device]bool
	unseenBinds map[*Node]bool
	leftovers   map[string]DeferredMountPoint
}

// Select marks the tree in the table, so a table serves one Select only. earlier is the tree of
// the same call's last look, or nil.
func (t *Table) Select(s Selection, earlier *Tree) *Tree {
	tree := &Tree{Table: t, selection: s, roots: map[string]*Root{}, dirs: DirIndex{}, leftovers: map[string]DeferredMountPoint{}, unseenBinds: map[*Node]bool{}}
	for _, tops := range tree.findTops() {
		if !tops[0].inTree {
			tree.markKept(tops, nil)
			tree.outermost = append(tree.outermost, tops...)
		}
		tree.tops = append(tree.tops, tops...)
	}
	for _, n := range tree.tops {
		if !n.Stays && tree.removes(n.Path) {
			n.removedAs = n.Path
		}
	}
	tree.list(tree.outermost)
	aliases := tree.findAliases()
	tree.markOwn(aliases, earlier)
	tree.judge()
	if tree.adopt(aliases) {
		tree.judge()
	}
	tree.findBuried()
	// Where the kubelet's directory is bound on itself, a cut strands copies that no path leads to.
	if s.MountPointOnly && len(tree.Obstacles) > 0 && tree.removes(s.Roots[0].Path) { // it has one root
		tree.leave(s.Roots[0].Path)
	}
	return tree
}

// findTops gives each root its Base, and each child of a base its innermost root. It returns
// those children, base by base. The work is linear in the roots and the mounts.
func (tree *Tree) findTops() (byBase [][]*Node) {
	var bases []*Node
	rootsOn := map[*Node]map[string]*Root{}
	for _, root := range tree.selection.Roots {
		dir := root.Path
		if !root.KeepRoot {
			dir, _ = Split(dir)
		}
		root.ContainingMount = tree.Table.MountAt(dir)
		if rootsOn[root.ContainingMount] == nil {
			bases, rootsOn[root.ContainingMount] = append(bases, root.ContainingMount), map[string]*Root{}
		}
		rootsOn[root.ContainingMount][root.Path], tree.roots[root.Path] = root, root
		if _, known := tree.siteOf(root.Path); known {
			tree.dirs.Add(&root.ContainingMount.Mount, root.Path)
		}
	}
	for _, base := range bases {
		var tops []*Node
		for _, n := range tree.Table.childrenAndStrays(base) {
			switch root := Nearest(rootsOn[base], n.Path); {
			case root == nil:
			case tree.selection.MountPointOnly && n.Path != root.Path:
				tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: n.Path, Path: n.Path})
			default:
				n.Root, tops = root, append(tops, n)
			}
		}
		if len(tops) > 0 {
			byBase = append(byBase, tops)
		}
	}
	return byBase
}

// childrenAndStrays includes the mounts that lost their parents in a torn read of the table.
// Nothing shows them to be hidden, so they must not be overlooked.
func (t *Table) childrenAndStrays(base *Node) []*Node {
	if base == nil {
		return t.orphans
	}
	slash := base
	for slash.Parent != nil {
		slash = slash.Parent
	}
	strays := slices.DeleteFunc(slices.Clone(t.orphans), func(n *Node) bool { return n.ParentID == slash.ParentID })
	return append(strays, base.Children...)
}

// markKept works out which mounts stay, and reports whether any does.
func (tree *Tree) markKept(siblings []*Node, root *Root) (stays, kept bool) {
	sortSiblings(siblings)
	for _, n := range siblings {
		n.inTree, n.Root = true, cmp.Or(n.Root, root)
		n.Stays, n.kept = tree.markKept(n.Children, n.Root)
		if tree.selection.Keep != nil && tree.selection.Keep(n.Mount) {
			n.Stays, n.kept = true, true
		}
		if n.HiddenBy != nil && n.HiddenBy.Stays {
			n.Walk(func(hidden *Node) { hidden.Stays = true })
		}
		stays, kept = stays || n.Stays, kept || n.kept
	}
	return stays, kept
}

// sortSiblings puts each mount after the one that hides it, and notes which that is.
func sortSiblings(siblings []*Node) {
	if len(siblings) < 2 {
		return
	}
	slices.SortFunc(siblings, func(a, b *Node) int { return cmp.Or(cmp.Compare(a.Path, b.Path), b.age-a.age) })
	byPath := make(map[string]*Node, len(siblings))
	for _, n := range siblings {
		n.HiddenBy = cmp.Or(n.HiddenBy, Nearest(byPath, n.Path))
		if n.Path != "/" { // a mount over / is never entered
			byPath[n.Path] = n
		}
	}
}

func (tree *Tree) list(siblings []*Node) {
	for _, n := range siblings {
		tree.list(n.Children)
		if len(n.Children) > 0 {
			tree.OuterMounts = append(tree.OuterMounts, n)
		}
		if !n.Stays {
			tree.UnmountOrder, n.allows = append(tree.UnmountOrder, n), tree.selection.Allows(n)
		}
	}
}

// Walk visits n and its descendants, children first.
func (n *Node) Walk(visit func(*Node)) {
	for _, child := range n.Children {
		child.Walk(visit)
	}
	visit(n)
}

// Roots returns the roots, each with its Base.
func (tree *Tree) Roots() []*Root { return tree.selection.Roots }

// Staying returns the outermost mounts of the tree that stay.
func (tree *Tree) Staying() []*Node {
	return slices.DeleteFunc(slices.Clone(tree.tops), (*Node).ToUnmount)
}

// Leaves returns the mounts that could go right now. Every other mount in Order
// waits for one of them.
func (tree *Tree) Leaves() []*Node { return leaves(tree.outermost, nil) }

func leaves(siblings, found []*Node) []*Node {
	for _, n := range siblings {
		if n.HiddenBy == nil {
			found = n.Leaves(found)
		}
	}
	return found
}

// Leaves appends to found the leaves at or below n, taking n to be within reach.
func (n *Node) Leaves(found []*Node) []*Node {
	if len(n.Children) == 0 && !n.Stays {
		return append(found, n)
	}
	return leaves(n.Children, found)
}

// NetworkAncestors returns the network mounts that a lookup of n has to pass through and that are
// to go, outermost first.
func (n *Node) NetworkAncestors() (shares []*Node) {
	for ; n.Parent != nil && n.Parent.ToUnmount(); n = n.Parent {
		if !n.covers() && n.Parent.IsNetwork() {
			shares = append(shares, n.Parent)
		}
	}
	slices.Reverse(shares)
	return shares
}

// NearestNetworkAncestor returns the nearest network mount that a lookup of n has to pass through,
// be it in the tree or not, or nil. The mount at / does not count: every lookup starts there.
func (n *Node) NearestNetworkAncestor() *Node {
	for n = n.bottom; n.Parent != nil && n.Parent.Path != "/"; n = n.Parent.bottom {
		if n.Parent.IsNetwork() {
			return n.Parent
		}
	}
	return nil
}

// MayForce reports whether n is a network mount whose filesystem is mounted
// nowhere but on mounts that may be forced, and their copies. A forced unmount fails I/O on them all.
func (tree *Tree) MayForce(n *Node) bool {
	if !n.IsNetwork() {
		return false
	}
	if tree.outsiders == nil {
		tree.outsiders = map[device]bool{}
		for i := range tree.Table.nodes {
			if other := &tree.Table.nodes[i]; !other.allows.Force && (other.ToUnmount() || !other.goes) {
				tree.outsiders[other.device()] = true
			}
		}
	}
	return !tree.outsiders[n.device()]
}

// ToUnmount reports whether n is to be unmounted.
func (n *Node) ToUnmount() bool { return n.inTree && !n.Stays }
