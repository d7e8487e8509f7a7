package mounttest

import (
	"cmp"
	"maps"
	"slices"

	"github.com/teardown/teardown/mount"
)

// A node is one mount of the fake, with links to its parent mount and its child mounts.
type node struct {
	// info is the mount's entry in the mount table, as Mounter.List returns it.
	info mount.Mount
	// inTable is true from when the mount is added to the mount table until it is unmounted.
	inTable bool
	// position is the mount's position in the mount table. A lower position means an older mount.
	position int

	// parent is the mount that this mount is attached to. The field stays set after an unmount,
	// because topOfStack and namespace.removeMounts follow it from unmounted nodes.
	parent *node
	// dentry is the mount point as a path within the parent's filesystem. If the directory /data of
	// a disk is bound on /mnt, then a mount on /mnt/a has the dentry "/data/a". Propagated copies
	// of a mount have different paths but the same dentry.
	dentry string
	// childrenByDentry holds the child mounts, keyed by their dentry field. A dentry normally has
	// one child, because a second mount on the same path becomes a child of the first mount. A
	// table given to Parse can have several children on one dentry, and then the last child is
	// visible.
	childrenByDentry map[string][]*node
	// childrenByDir maps each directory of this mount's filesystem to the child mounts at or below
	// that directory. It is nil until the first recursive bind from this mount. With this index,
	// thousands of recursive binds do not each have to scan all the children.
	childrenByDir map[string]map[*node]bool
	// attachOrder is 1 for the first mount that was attached to the parent, 2 for the second, and
	// so on.
	attachOrder int
	// attachCount is the number of children that have ever been attached to this mount.
	attachCount int
	// cachedTop is the last result of topOfStack, so that a lookup need not climb thousands of
	// stacked mounts again. The cached mount may have been unmounted or overmounted since.
	cachedTop *node
}

// childAt returns the child of n that is mounted on dentry, a path within n's filesystem. It
// returns nil if there is no such child, and the child that was attached last if there are several.
func (n *node) childAt(dentry string) *node {
	if children := n.childrenByDentry[dentry]; len(children) > 0 {
		return children[len(children)-1]
	}
	return nil
}

// overmount returns the mount that is stacked directly on top of n, or nil if there is none.
func (n *node) overmount() *node { return n.childAt(n.info.FSRoot) }

// topOfStack returns the topmost of the mounts stacked on n, or n if nothing is stacked on it.
func (n *node) topOfStack() *node {
	// The cached top may be out of date. Go down past the mounts that have been unmounted since it
	// was cached, and then up through the mounts that have been added.
	top := cmp.Or(n.cachedTop, n)
	for !top.inTable {
		top = top.parent
	}
	for top.overmount() != nil {
		top = top.overmount()
	}
	n.cachedTop = top
	return top
}

func (n *node) hasChildren() bool { return len(n.childrenByDentry) > 0 }

// children returns a new slice of n's child mounts, in the order in which they were attached.
func (n *node) children() (children []*node) {
	for _, onDentry := range n.childrenByDentry {
		children = append(children, onDentry...)
	}
	return inAttachOrder(children)
}

// childrenWithin returns the children of n that are mounted at or below dir, a path within n's
// filesystem, in the order in which they were attached. The first call builds n.childrenByDir.
func (n *node) childrenWithin(dir string) []*node {
	if n.childrenByDir == nil {
		n.childrenByDir = map[string]map[*node]bool{}
		for _, child := range n.children() {
			n.indexByDir(child)
		}
	}
	return inAttachOrder(slices.Collect(maps.Keys(n.childrenByDir[dir])))
}

// indexByDir records child in n.childrenByDir, under the child's dentry and every directory above
// it.
func (n *node) indexByDir(child *node) {
	for dir := range prefixes(child.dentry) {
		if n.childrenByDir[dir] == nil {
			n.childrenByDir[dir] = map[*node]bool{}
		}
		n.childrenByDir[dir][child] = true
	}
}

// inAttachOrder sorts the children of one mount in place, first attached first, and returns the
// slice.
func inAttachOrder(siblings []*node) []*node {
	slices.SortFunc(siblings, func(a, b *node) int { return cmp.Compare(a.attachOrder, b.attachOrder) })
	return siblings
}

// subtree returns n and all its descendants, with each parent before its children.
func (n *node) subtree() []*node { return n.appendSubtree(nil) }

func (n *node) appendSubtree(nodes []*node) []*node {
	nodes = append(nodes, n)
	for _, child := range n.children() {
		nodes = child.appendSubtree(nodes)
	}
	return nodes
}

// setParent makes n a child of parent, mounted on dentry, a path within parent's filesystem. If n
// already has a parent, n is moved. setParent does not update n's path or the mount table.
func (n *node) setParent(parent *node, dentry string) {
	n.removeFromParent()
	if parent.childrenByDentry == nil {
		parent.childrenByDentry = map[string][]*node{}
	}
	parent.attachCount++
	n.parent = parent
	n.info.ParentID = parent.info.ID
	n.dentry = dentry
	n.attachOrder = parent.attachCount
	parent.childrenByDentry[dentry] = append(parent.childrenByDentry[dentry], n)
	if parent.childrenByDir != nil {
		parent.indexByDir(n)
	}
}

// removeFromParent removes n from its parent's two indexes of children. It leaves n.parent set.
func (n *node) removeFromParent() {
	if n.parent == nil {
		return
	}
	siblings := n.parent.childrenByDentry
	siblings[n.dentry] = slices.DeleteFunc(siblings[n.dentry], func(sibling *node) bool { return sibling == n })
	if len(siblings[n.dentry]) == 0 {
		delete(siblings, n.dentry)
	}
	for dir := range prefixes(n.dentry) {
		delete(n.parent.childrenByDir[dir], n)
	}
}
