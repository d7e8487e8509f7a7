package mounttest

import "github.com/teardown/teardown/internal/mounttree"

// bind returns a detached copy of what is at source.
func (w *world) bind(source string, recursive bool) *node {
	original, location := w.lookup(source)
	var inside []*node
	if recursive {
		inside = original.childrenWithin(location)
	}
	bound := w.clone(original, inside)
	bound.FSRoot = location
	return bound
}

// clone copies n and the subtrees of those children. Each copy is a peer of
// its original, and a slave of the same master.
func (w *world) clone(n *node, children []*node) *node {
	w.lastID++
	copied := &node{Mount: n.Mount}
	copied.ID = w.lastID
	for _, child := range children {
		w.clone(child, child.children()).placeOn(copied, child.site)
	}
	return copied
}

// attach mounts a detached tree on path, and a copy wherever that propagates to.
func (w *world) attach(tree *node, path string) {
	parent, site := w.lookup(path)
	placements := []placement{{tree, parent}}
	if parent.PeerGroup != 0 {
		for _, n := range tree.subtree() {
			w.setPropagation(n, Shared)
		}
		spread := spreading{w: w, site: site, origin: parent, visited: map[uint64]bool{}}
		spread.toGroup(parent.PeerGroup, tree, false)
		placements = append(placements, spread.placements...)
	}
	for _, p := range placements {
		w.place(p.tree, p.parent, site)
	}
}

type placement struct{ tree, parent *node }

// place tucks the tree beneath a mount that is at the site already.
func (w *world) place(tree, parent *node, site string) {
	earlier := parent.childAt(site)
	tree.placeOn(parent, site)
	for _, n := range tree.subtree() {
		n.Path = mounttree.Rebase(n.site, n.parent.FSRoot, n.parent.Path)
		w.enter(n)
	}
	if earlier != nil {
		top := tree.topOfStack()
		earlier.placeOn(top, top.FSRoot)
	}
}

// spreading makes the copies of one new mount. They relate to each other as the
// mounts that receive them do.
type spreading struct {
	w          *world
	site       string
	origin     *node
	visited    map[uint64]bool
	placements []placement
}

func (s *spreading) toGroup(group uint64, source *node, asSlave bool) {
	s.visited[group] = true
	for _, peer := range s.w.group(group).peers.showing(s.site) {
		if peer != s.origin {
			source, asSlave = s.copyTo(peer, source, asSlave), false
		}
	}
	for _, slave := range s.w.group(group).slavesFor(s.site) {
		switch {
		case s.visited[slave.PeerGroup]:
		case slave.PeerGroup != 0:
			s.toGroup(slave.PeerGroup, source, true)
		default:
			s.copyTo(slave, source, true)
		}
	}
}

func (s *spreading) copyTo(receiver, source *node, asSlave bool) *node {
	copied := s.w.clone(source, source.children())
	for _, n := range copied.subtree() {
		if asSlave {
			n.Master, n.PeerGroup = n.PeerGroup, 0
		}
		if receiver.PeerGroup != 0 {
			s.w.setPropagation(n, Shared)
		}
	}
	s.placements = append(s.placements, placement{copied, receiver})
	return copied
}
