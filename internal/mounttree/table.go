package mounttree

import (
	"cmp"
	"iter"
	"slices"
)

// A Node is a mount with its relations.
type Node struct {
	Mount
	Parent   *Node // nil if the table does not list it
	Children []*Node
	bottom   *Node // of its stack, which may have thousands of layers

	// The rest is filled in for the mounts of a Tree.

	// Root is the one that the mount is taken for.
	Root *Root
	// HiddenBy is the sibling that has to go before this mount can be reached.
	HiddenBy *Node
	// Stays is set on a mount that is kept, holds a kept one, or is hidden by one.
	Stays bool
	// NeedsRslave is set if unmounting would take a foreign mount along, unless
	// OuterMount is made a recursive slave first. Without an Enclosure it must be left.
	NeedsRslave bool
	OuterMount  *Node
	// AmbiguousTwin is set on an Enclosure that must not be cut. It is the path of the mount that a cut may strand.
	AmbiguousTwin string

	age     int  // position in the table: lower is older, where the order was not lost
	inTree  bool // at or below the root and within reach, or adopted
	adopted bool // in the tree though its path is not below the root
	kept    bool // asked for by the caller, or holding such a mount
	own     bool // on the root's own directory by another path, or inside such a mount
	goes    bool // an outside copy that may go with its twin
	isTwin  bool // an outside twin of some mount of the tree
	reached bool // an outside twin of a mount whose unmount spreads
	twins   *twinSet
	allows  Mode // the ways in which it may be unmounted, beside the plain one
	// removedAs is the mount point of its stack by the root's path, if the caller is going to
	// remove that. It is empty for a mount inside another of the tree.
	removedAs string
	// PathInRoot is set if Path runs through another name of the root.
	PathInRoot string
}

// A Table is a mount table linked into the kernel's tree.
type Table struct {
	nodes []Node
	byID  map[uint64]*Node
	// byPath has the children of the mounts that a lookup has entered.
	byPath  map[*Node]map[string]*Node
	orphans []*Node // mounts whose parents are not listed
	slash   *Node   // the mount that lookups start from
	twins   *twinIndex
}

// NewTable links mounts, which are in the kernel's order and have distinct IDs. It
// accepts any such list: a table read while mounts change need not be a tree.
func NewTable(mounts []Mount) *Table {
	t := &Table{nodes: make([]Node, len(mounts)), byID: make(map[uint64]*Node, len(mounts)), byPath: map[*Node]map[string]*Node{}}
	for i, m := range mounts {
		t.nodes[i] = Node{Mount: m, age: i}
		t.byID[m.ID] = &t.nodes[i]
	}
	for i := range t.nodes {
		n := &t.nodes[i]
		if parent := t.byID[n.ParentID]; parent != nil && Within(n.Path, parent.Path) {
			n.Parent = parent
		}
	}
	t.breakCycles()
	for i := range t.nodes {
		if n := &t.nodes[i]; n.Parent != nil {
			n.Parent.Children = append(n.Parent.Children, n)
		} else {
			t.orphans = append(t.orphans, n)
		}
	}
	noteBottoms(t.orphans)
	// A mount on / that has siblings under an unlisted parent only covers a chroot.
	if slash := t.childrenByPath(nil)["/"]; slash != nil && !slices.ContainsFunc(t.orphans, slash.isUnlistedSibling) {
		t.slash = slash
	}
	return t
}

func (n *Node) isUnlistedSibling(other *Node) bool {
	return other != n && other.ParentID == n.ParentID && n.ID != n.ParentID
}

func noteBottoms(siblings []*Node) {
	for _, n := range siblings {
		if n.bottom = n; n.covers() {
			n.bottom = n.Parent.bottom
		}
		noteBottoms(n.Children)
	}
}

// breakCycles keeps a reused ID from hiding mounts in a loop of parents.
func (t *Table) breakCycles() {
	climbedFrom := make([]int, len(t.nodes))
	for i := range t.nodes {
		n := &t.nodes[i]
		for n != nil && climbedFrom[n.age] == 0 {
			climbedFrom[n.age] = i + 1
			if n.Parent != nil && climbedFrom[n.Parent.age] == i+1 {
				n.Parent = nil
			}
			n = n.Parent
		}
	}
}

// HasDistinctIDs reports whether every mount has an ID of its own.
func (t *Table) HasDistinctIDs() bool { return len(t.byID) == len(t.nodes) }

// Node returns the mount with that ID, or nil.
func (t *Table) Node(id uint64) *Node { return t.byID[id] }

// Mounts yields every mount, in the table's order.
func (t *Table) Mounts() iter.Seq[*Mount] {
	return func(yield func(*Mount) bool) {
		for i := range t.nodes {
			if !yield(&t.nodes[i].Mount) {
				return
			}
		}
	}
}

// Contains reports whether m is in the table.
func (t *Table) Contains(m Mount) bool {
	n := t.byID[m.ID]
	return n != nil && n.Is(&m)
}

// HasMountWithin reports whether a mount is listed at or below dir.
func (t *Table) HasMountWithin(dir string) bool {
	return slices.ContainsFunc(t.nodes, func(n Node) bool { return Within(n.Path, dir) })
}

// MountAt returns the mount that a lookup of path ends in. It is nil in a chroot for
// a path on the root's own mount, which the table does not list.
func (t *Table) MountAt(path string) *Node {
	holder := t.slash
	for next := t.step(holder, path); next != nil; next = t.step(holder, path) {
		holder = next
	}
	return holder
}

// IsMountPoint reports whether a lookup of path ends at the root of a mount.
func (t *Table) IsMountPoint(path string) bool {
	top := t.MountAt(path)
	return top != nil && top.Path == path
}

// passesThrough reports whether a lookup of n's path enters n.
func (t *Table) passesThrough(n *Node) bool { return n.holds(t.MountAt(n.Path)) }

func (n *Node) holds(inner *Node) bool {
	for inner != nil && inner != n {
		inner = inner.Parent
	}
	return inner == n
}

// step returns the first child of a mount that a lookup of path enters. A mount
// over / is never entered, because lookups start beneath it.
func (t *Table) step(from *Node, path string) (first *Node) {
	for dir := range Upward(path) {
		if n := t.childrenByPath(from)[dir]; n != nil && dir != "/" {
			first = n
		}
	}
	return first
}

// childrenByPath takes nil for a mount that is not listed. Of two at one path, the later is in sight.
func (t *Table) childrenByPath(parent *Node) map[string]*Node {
	if t.byPath[parent] == nil {
		t.byPath[parent] = map[string]*Node{}
		for _, n := range cmp.Or(parent, &Node{Children: t.orphans}).Children {
			t.byPath[parent][n.Path] = n
		}
	}
	return t.byPath[parent]
}

// Refs returns the other mounts of the data at path, or of a part of it. The
// result is false if the table does not list the mount that holds path.
func (t *Table) Refs(path string) ([]*Node, bool) {
	holder := t.MountAt(path)
	if holder == nil {
		return nil, false
	}
	var refs []*Node
	location := holder.locate(path)
	for i := range t.nodes {
		n := &t.nodes[i]
		if n.device() == holder.device() && n.Path != path && Within(n.FSRoot, location) && (holder.Path != path || !n.sharesPoint(holder)) {
			refs = append(refs, n)
		}
	}
	return refs, true
}

// sharesPoint reports whether both are in stacks on one directory entry, by whichever paths.
func (n *Node) sharesPoint(other *Node) bool {
	n, other = n.bottom, other.bottom
	return n.Parent != nil && other.Parent != nil && n.Parent.device() != (device{}) && n.site() == other.site()
}

// covers reports whether n is stacked on its parent's root.
func (n *Node) covers() bool { return n.Parent != nil && n.Path == n.Parent.Path }

// cover returns the mount stacked on n's root, or nil.
func (n *Node) cover() *Node {
	for _, child := range n.Children {
		if child.covers() {
			return child
		}
	}
	return nil
}

// isNested reports whether n is inside, or on top of, another mount that is taken for the same root.
func (n *Node) isNested() bool { return n.Parent != nil && n.Parent.inTree && n.Parent.Root == n.Root }
