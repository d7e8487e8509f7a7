package mounttest

import (
	"cmp"
	"maps"
	"slices"

	"github.com/teardown/teardown/mount"
)

// A node is one mount.
type node struct {
	mount.Mount
	listed bool
	age    int // its place in the table

	parent *node // which it remembers when it has gone
	// site is where in the parent's filesystem the mount sits.
	site string
	// bySite has the children. Only a capture can have several at one site, and the last is in sight.
	bySite map[string][]*node
	// below has the same children by each directory that they are within. It is made by the
	// first recursive bind from this mount, as there may be thousands of those.
	below map[string]map[*node]bool
	// rank is its place among its siblings, and placed how many children it has had.
	rank, placed int
	// lastTop saves climbing a stack of thousands for each of its layers. It may be stale.
	lastTop *node
}

func (n *node) childAt(site string) *node {
	if there := n.bySite[site]; len(there) > 0 {
		return there[len(there)-1]
	}
	return nil
}

func (n *node) cover() *node { return n.childAt(n.FSRoot) }

func (n *node) topOfStack() *node {
	top := cmp.Or(n.lastTop, n)
	for !top.listed {
		top = top.parent
	}
	for top.cover() != nil {
		top = top.cover()
	}
	n.lastTop = top
	return top
}

func (n *node) hasChildren() bool { return len(n.bySite) > 0 }

// children are in the order in which they were placed.
func (n *node) children() (children []*node) {
	for _, there := range n.bySite {
		children = append(children, there...)
	}
	return inRank(children)
}

func (n *node) childrenWithin(dir string) []*node {
	if n.below == nil {
		n.below = map[string]map[*node]bool{}
		for _, child := range n.children() {
			n.noteBelow(child)
		}
	}
	return inRank(slices.Collect(maps.Keys(n.below[dir])))
}

func (n *node) noteBelow(child *node) {
	for dir := range prefixes(child.site) {
		if n.below[dir] == nil {
			n.below[dir] = map[*node]bool{}
		}
		n.below[dir][child] = true
	}
}

func inRank(siblings []*node) []*node {
	slices.SortFunc(siblings, func(a, b *node) int { return cmp.Compare(a.rank, b.rank) })
	return siblings
}

// subtree lists n and its descendants, parents first.
func (n *node) subtree() []*node { return n.appendSubtree(nil) }

func (n *node) appendSubtree(nodes []*node) []*node {
	nodes = append(nodes, n)
	for _, child := range n.children() {
		nodes = child.appendSubtree(nodes)
	}
	return nodes
}

func (n *node) placeOn(parent *node, site string) {
	n.lift()
	if parent.bySite == nil {
		parent.bySite = map[string][]*node{}
	}
	parent.placed++
	n.parent, n.ParentID, n.site, n.rank = parent, parent.ID, site, parent.placed
	parent.bySite[site] = append(parent.bySite[site], n)
	if parent.below != nil {
		parent.noteBelow(n)
	}
}

func (n *node) lift() {
	if n.parent == nil {
		return
	}
	siblings := n.parent.bySite
	if siblings[n.site] = slices.DeleteFunc(siblings[n.site], func(sibling *node) bool { return sibling == n }); len(siblings[n.site]) == 0 {
		delete(siblings, n.site)
	}
	for dir := range prefixes(n.site) {
		delete(n.parent.below[dir], n)
	}
}
