package mounttree

import (
	"cmp"
	"slices"
)

// A Selection says which mounts are to go.
type Selection struct {
	Root     string
	KeepRoot bool
	Keep     func(Mount) bool // may be nil
	Strict   bool
	// LayersOnly takes only the mounts on the root itself, and what is inside them.
	LayersOnly bool
	// Removes says which of the root's entries the caller is going to remove. It is nil for a
	// caller that only unmounts.
	Removes func(path string) bool
	// Earlier is the tree of the same call's last look, or nil.
	Earlier *Tree
}

// A Tree is the part of a table at and below a root, by whichever path that is seen.
type Tree struct {
	Table *Table
	// Base is the mount that holds the root's directory and stays, or nil if that is not listed.
	Base *Node
	// Order lists the mounts to take: children before parents, and a cover
	// before what it hides.
	Order []*Node
	// Enclosures lists the mounts that may have to be cut, inner ones first.
	Enclosures []*Node
	// Obstacles lists the mounts, other than kept ones, that will still stop a removal
	// when Order has gone.
	Obstacles []Obstacle

	tops      []*Node // the mounts on the root's own filesystem, kept ones too
	selection Selection
	outsiders map[device]bool
	index     *twinIndex
	leftovers map[string]Leftover
}

// Select marks the tree in the table, so a table serves one Select only.
func (t *Table) Select(s Selection) *Tree {
	earlier := s.Earlier
	s.Earlier = nil // or each look would keep all before it in memory
	dir := s.Root
	if !s.KeepRoot {
		dir, _ = Split(s.Root)
	}
	tree := &Tree{Table: t, Base: t.At(dir), selection: s, leftovers: map[string]Leftover{}}
	tree.tops = t.tops(tree.Base, s.Root)
	if s.LayersOnly {
		tree.tops = slices.DeleteFunc(tree.tops, func(n *Node) bool {
			if n.Path != s.Root {
				tree.Obstacles = append(tree.Obstacles, Obstacle{n.Path, n.Path})
			}
			return n.Path != s.Root
		})
	}
	tree.markKept(tree.tops)
	for _, n := range tree.tops {
		if !n.Stays && tree.removes(n.Path) {
			n.removedAs = n.Path
		}
	}
	tree.list(tree.tops)
	aliases := tree.findAliases()
	tree.markOwn(aliases, earlier)
	if tree.judge(); tree.adopt(aliases) {
		tree.judge()
	}
	// Where the kubelet's directory is bound on itself, a cut strands copies that no path leads to.
	if s.LayersOnly && len(tree.Obstacles) > 0 && tree.removes(s.Root) {
		tree.leave(s.Root)
	}
	return tree
}

func (t *Table) tops(base *Node, root string) []*Node {
	candidates := slices.Clone(t.childrenOf(base))
	if base != nil {
		candidates = append(candidates, t.strays(base)...)
	}
	return slices.DeleteFunc(candidates, func(n *Node) bool { return !Within(n.Path, root) })
}

// strays returns the mounts that lost their parents in a torn read of the table.
// Nothing shows them to be hidden, so they must not be overlooked.
func (t *Table) strays(base *Node) []*Node {
	for base.Parent != nil {
		base = base.Parent
	}
	return slices.DeleteFunc(slices.Clone(t.orphans), func(n *Node) bool { return n.ParentID == base.ParentID })
}

// markKept works out which mounts stay, and reports whether any does.
func (tree *Tree) markKept(siblings []*Node) (stays, kept bool) {
	sortSiblings(siblings)
	for _, n := range siblings {
		n.inTree = true
		n.Stays, n.kept = tree.markKept(n.Children)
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
		for dir := n.Path; n.HiddenBy == nil && len(dir) > 1; dir, _ = Split(dir) {
			n.HiddenBy = byPath[dir]
		}
		byPath[n.Path] = n
	}
}

func (tree *Tree) list(siblings []*Node) {
	for _, n := range siblings {
		tree.list(n.Children)
		if len(n.Children) > 0 {
			tree.Enclosures = append(tree.Enclosures, n)
		}
		if !n.Stays {
			tree.Order = append(tree.Order, n)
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

// Staying returns the outermost mounts of the tree that stay.
func (tree *Tree) Staying() []*Node {
	return slices.DeleteFunc(slices.Clone(tree.tops), (*Node).Taken)
}

// Leaves returns the mounts that could go right now. Every other mount in Order
// waits for one of them.
func (tree *Tree) Leaves() []*Node { return leaves(tree.tops, nil) }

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

// SharesAround returns the network mounts that a lookup of n has to pass through and that are
// to go, outermost first.
func (n *Node) SharesAround() (shares []*Node) {
	for ; n.Parent != nil && n.Parent.Taken(); n = n.Parent {
		if !n.covers() && n.Parent.IsNetwork() {
			shares = append(shares, n.Parent)
		}
	}
	slices.Reverse(shares)
	return shares
}

// Via returns the nearest network mount that a lookup of n has to pass through,
// be it in the tree or not, or nil. The mount at / does not count: every lookup starts there.
func (n *Node) Via() *Node {
	for n = n.bottom; n.Parent != nil && n.Parent.Path != "/"; n = n.Parent.bottom {
		if n.Parent.IsNetwork() {
			return n.Parent
		}
	}
	return nil
}

// MayForce reports whether n is a network mount whose filesystem is mounted
// nowhere but on mounts that are to go, and their copies. A forced unmount fails I/O on them all.
func (tree *Tree) MayForce(n *Node) bool {
	if !n.IsNetwork() {
		return false
	}
	if tree.outsiders == nil {
		tree.outsiders = map[device]bool{}
		for i := range tree.Table.nodes {
			if other := &tree.Table.nodes[i]; !other.Taken() && !other.goes {
				tree.outsiders[other.device()] = true
			}
		}
	}
	return !tree.outsiders[n.device()]
}

// Root returns the root that the tree was selected by.
func (tree *Tree) Root() string { return tree.selection.Root }

// Taken reports whether n is to be unmounted.
func (n *Node) Taken() bool { return n.inTree && !n.Stays }
