package mounttree

import (
	"cmp"
	"iter"
	"slices"
)

// A Node is a mount, linked to its parent and children, with what Select has decided about it.
type Node struct {
	Mount
	Parent   *Node // nil if the table does not list the parent
	Children []*Node
	// position is the mount's index in the mount table. A lower position means an older mount, except
	// among the mounts that a namespace inherited when it was created (see copies.go).
	position int
	// stackBottom is the lowest mount of the stack that this mount is in, or this mount itself if it
	// is not an overmount. It is stored because a stack can be thousands of mounts high.
	stackBottom *Node

	// Select fills in the remaining fields.

	// Root is the root that this mount is unmounted for.
	Root *Root
	// HiddenBy is the sibling that has to be unmounted before a path leads to this mount, or nil.
	HiddenBy *Node
	// Stays is set on a mount of the tree that will not be unmounted: the caller keeps it or a mount
	// inside it, or it is hidden by a mount that stays.
	Stays bool
	// NeedsRslave is set if this mount's unmount must not propagate, because it could reach a foreign
	// mount. OuterMount has to be made a recursive slave first. If OuterMount is nil, this mount
	// must not be unmounted.
	NeedsRslave bool
	// OuterMount is the mount of the tree around this mount that can be made a recursive slave to
	// keep this mount's unmount from propagating, or nil if there is none.
	OuterMount *Node
	// AmbiguousTwin is set on a bind on the root that must not be made a slave. It is the path of a
	// mount in the bind's source that could be either a copy or foreign: see markAmbiguousTwin.
	AmbiguousTwin string
	// PathInRoot is set on an alias that was added to the tree, and on the mounts inside the alias.
	// It is the mount point's path through the root, such as /kubelet/v for /disk/kubelet/v.
	PathInRoot string

	inTree           bool // The mount is part of the tree, whether it stays or not.
	addedFromOutside bool // The mount is an alias or a copy that addOutsideMounts added to the tree.
	kept             bool // Selection.Keep accepted the mount or one of its descendants.
	ownedAlias       bool // The mount is, or is inside, an alias that is the caller's to unmount.
	isOutsideTwin    bool // The mount is in the outside list of some twinSet.
	judgedCopy       bool // The mount is an outside twin that propagation is allowed to unmount.
	receivesUnmount  bool // The mount is an outside twin that one of the tree's unmounts will propagate to.

	twins       *twinSet // this mount and its twins, or nil if its unmount does not propagate
	allowedMode Mode     // whether this mount may be detached or forced, from Selection.AllowedMode
	// removableMountPoint is the path, through the root, of the mount point under this mount's stack,
	// if the caller is going to remove that entry. It is "" for a mount inside another mount of the tree.
	removableMountPoint string
}

// A Table is a mount table in which each mount is linked to its parent and children.
type Table struct {
	nodes []Node // in the order of the mount table
	byID  map[uint64]*Node
	// byPath caches the results of childrenByPath.
	byPath     map[*Node]map[string]*Node
	parentless []*Node    // the mounts whose parents are not listed
	slashMount *Node      // the mount that lookups of "/" start in, or nil if it is not listed
	twins      *twinIndex // nil until twinIndex is first called
	// atOrBelow has, for each directory entry, the mounts on it or on an entry below it. It is nil until
	// MountsOn is first called.
	atOrBelow map[Dentry][]*Node
}

// NewTable links mounts, which must be in the order of the mount table and have distinct IDs. The
// mounts need not form a tree, because a table that is read while mounts change can be inconsistent.
// A mount gets a nil Parent if its parent is missing, is not at or above its path, or closes a cycle.
func NewTable(mounts []Mount) *Table {
	t := &Table{
		nodes:  make([]Node, len(mounts)),
		byID:   make(map[uint64]*Node, len(mounts)),
		byPath: map[*Node]map[string]*Node{},
	}
	for i, m := range mounts {
		t.nodes[i] = Node{Mount: m, position: i}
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
			t.parentless = append(t.parentless, n)
		}
	}
	setStackBottoms(t.parentless)
	// If the mount on "/" has the same unlisted parent as other mounts, the caller is in a chroot on
	// that parent. The mount on "/" was then mounted over the chroot, and lookups do not start in it.
	if slash := t.childrenByPath(nil)["/"]; slash != nil && !slices.ContainsFunc(t.parentless, slash.isSiblingOf) {
		t.slashMount = slash
	}
	return t
}

// isSiblingOf reports whether n and other are different mounts with the same parent ID. The first
// mount of a namespace is listed as its own parent, and has no siblings.
func (n *Node) isSiblingOf(other *Node) bool {
	return other != n && other.ParentID == n.ParentID && n.ID != n.ParentID
}

// setStackBottoms sets stackBottom on the siblings and all their descendants.
func setStackBottoms(siblings []*Node) {
	for _, n := range siblings {
		n.stackBottom = n
		if n.isOvermount() {
			n.stackBottom = n.Parent.stackBottom
		}
		setStackBottoms(n.Children)
	}
}

// breakCycles clears one Parent link in each cycle of parents. A cycle can appear if the kernel
// reuses a mount ID while the table is being read. A walk down from the parentless mounts would
// never find the mounts in a cycle.
func (t *Table) breakCycles() {
	// visitedBy has, for each position, the number of the upward walk that first got there, or 0.
	visitedBy := make([]int, len(t.nodes))
	for i := range t.nodes {
		walk := i + 1
		n := &t.nodes[i]
		for n != nil && visitedBy[n.position] == 0 {
			visitedBy[n.position] = walk
			if n.Parent != nil && visitedBy[n.Parent.position] == walk {
				n.Parent = nil
			}
			n = n.Parent
		}
	}
}

// HasDistinctIDs reports whether no two mounts in the table have the same ID.
func (t *Table) HasDistinctIDs() bool { return len(t.byID) == len(t.nodes) }

// Node returns the mount with the given ID, or nil.
func (t *Table) Node(id uint64) *Node { return t.byID[id] }

// Nodes yields every mount, in the table's order.
func (t *Table) Nodes() iter.Seq[*Node] {
	return func(yield func(*Node) bool) {
		for i := range t.nodes {
			if !yield(&t.nodes[i]) {
				return
			}
		}
	}
}

// Contains reports whether the table lists m, as compared by [Mount.Is].
func (t *Table) Contains(m Mount) bool {
	n := t.byID[m.ID]
	return n != nil && n.Is(&m)
}

// HasMountWithin reports whether the table lists a mount at or below dir, hidden or not.
func (t *Table) HasMountWithin(dir string) bool {
	return slices.ContainsFunc(t.nodes, func(n Node) bool { return Within(n.Path, dir) })
}

// MountAt returns the mount that a lookup of path ends in. In a chroot it returns nil for a path on
// the mount that contains the chroot, because the table does not list that mount.
func (t *Table) MountAt(path string) *Node {
	current := t.slashMount
	for next := t.nextMountOnPath(current, path); next != nil; next = t.nextMountOnPath(current, path) {
		current = next
	}
	return current
}

// ContainingMount returns the mount whose filesystem holds the root directory at path: the mount that path
// leads to if that stays, as with Root.KeepRoot, and otherwise the one that its parent directory is on.
func (t *Table) ContainingMount(path string, keepRoot bool) *Node {
	if !keepRoot {
		path, _ = Split(path)
	}
	return t.MountAt(path)
}

// IsMountPoint reports whether a lookup of path ends at the root directory of a mount.
func (t *Table) IsMountPoint(path string) bool {
	top := t.MountAt(path)
	return top != nil && top.Path == path
}

// lookupEnters reports whether a lookup of n's path enters n. It is true if n is visible or has only
// overmounts on top of it, and false if another mount hides n's mount point.
func (t *Table) lookupEnters(n *Node) bool { return n.containsMount(t.MountAt(n.Path)) }

// nextMountOnPath returns the child of parent that a lookup of path enters, or nil if there is none.
// If several children are on the path, that is the one nearest to "/", which hides the others. A
// mount stacked on "/" is never entered, because lookups start beneath it.
func (t *Table) nextMountOnPath(parent *Node, path string) (next *Node) {
	for dir := range Upward(path) {
		if n := t.childrenByPath(parent)[dir]; n != nil && dir != "/" {
			next = n
		}
	}
	return next
}

// childrenByPath returns the children of parent by their paths. For a nil parent it returns the
// mounts whose parents are not listed. Of two children on one path it returns the later, which is the
// visible one.
func (t *Table) childrenByPath(parent *Node) map[string]*Node {
	if t.byPath[parent] == nil {
		t.byPath[parent] = map[string]*Node{}
		for _, n := range cmp.Or(parent, &Node{Children: t.parentless}).Children {
			t.byPath[parent][n.Path] = n
		}
	}
	return t.byPath[parent]
}

// Refs returns the mounts at other paths that show the file or directory at path, or something below
// it. The bool is false if the table does not list the mount that contains path.
func (t *Table) Refs(path string) ([]*Node, bool) {
	containing := t.MountAt(path)
	if containing == nil {
		return nil, false
	}
	var refs []*Node
	pathInFS := containing.PathInFS(path)
	for i := range t.nodes {
		n := &t.nodes[i]
		if n.device() != containing.device() || n.Path == path || !Within(n.FSRoot, pathInFS) {
			continue
		}
		// A mount on the same mount point as the mount at path, seen through another bind of the
		// parent directory, is a propagated copy and not a further use of the data.
		isCopy := containing.Path == path && n.hasSameMountPointAs(containing)
		if !isCopy {
			refs = append(refs, n)
		}
	}
	return refs, true
}

// hasSameMountPointAs reports whether the stacks of n and other are on the same directory entry,
// even if the table lists them under different paths.
func (n *Node) hasSameMountPointAs(other *Node) bool {
	a := n.stackBottom
	b := other.stackBottom
	return a.Parent != nil && b.Parent != nil && a.Parent.device() != (device{}) && a.dentry() == b.dentry()
}

// Walk calls visit for n and all its descendants, children before their parents.
func (n *Node) Walk(visit func(*Node)) {
	for _, child := range n.Children {
		child.Walk(visit)
	}
	visit(n)
}

// containsMount reports whether inner is n or a descendant of n.
func (n *Node) containsMount(inner *Node) bool {
	for inner != nil && inner != n {
		inner = inner.Parent
	}
	return inner == n
}

// isOvermount reports whether n is stacked directly on its parent, at the same path.
func (n *Node) isOvermount() bool { return n.Parent != nil && n.Path == n.Parent.Path }

// overmount returns the mount that is stacked directly on n, or nil.
func (n *Node) overmount() *Node {
	for _, child := range n.Children {
		if child.isOvermount() {
			return child
		}
	}
	return nil
}
