package mounttest

import "github.com/teardown/teardown/internal/mounttree"

// newBind returns a new bind mount of the path source, not yet attached to any path. If recursive
// is true, the bind comes with copies of the mounts below source, as with mount --rbind.
func (ns *namespace) newBind(source string, recursive bool) *node {
	original, dentry := ns.lookup(source)
	var children []*node
	if recursive {
		children = original.childrenWithin(dentry)
	}
	bound := ns.clone(original, children)
	bound.info.FSRoot = dentry
	return bound
}

// clone returns an unattached copy of n that carries copies of the given children of n and of all
// their descendants. Each copy has a new mount ID, and the same peer group and master as its
// original.
func (ns *namespace) clone(n *node, children []*node) *node {
	ns.lastID++
	copied := &node{info: n.info}
	copied.info.ID = ns.lastID
	for _, child := range children {
		ns.clone(child, child.children()).setParent(copied, child.dentry)
	}
	return copied
}

// attach mounts top, an unattached mount with its descendants, on path. If the mount that contains
// path is shared, the new mounts become shared too, and attach also mounts a copy of them under
// each peer and slave of the containing mount. See "SHARED SUBTREES" in mount_namespaces(7).
func (ns *namespace) attach(top *node, path string) {
	parent, dentry := ns.lookup(path)
	pending := []pendingMount{{top, parent}}
	if parent.info.PeerGroup != 0 {
		for _, n := range top.subtree() {
			ns.setPropagation(n, Shared)
		}
		propagate := propagator{ns: ns, dentry: dentry, origin: parent, visited: map[uint64]bool{}}
		propagate.copyToGroup(parent.info.PeerGroup, top, false)
		pending = append(pending, propagate.copies...)
	}
	// Nothing is added to the mount table until all copies have been made. Otherwise a new mount
	// that is a peer of its own parent, as after mount --bind /a /a, would receive a copy of
	// itself.
	for _, p := range pending {
		ns.attachOne(p.top, p.parent, dentry)
	}
}

// A pendingMount is a new mount, top, that is waiting to be attached to the mount parent.
type pendingMount struct{ top, parent *node }

// attachOne attaches top to parent on dentry, a path within parent's filesystem, and adds top and
// its descendants to the mount table. It does not propagate the new mounts.
//
// A propagated copy can arrive on a dentry that already has a mount. As in the kernel, the copy is
// then inserted underneath the existing mount, which stays visible.
func (ns *namespace) attachOne(top, parent *node, dentry string) {
	existing := parent.childAt(dentry)
	top.setParent(parent, dentry)
	for _, n := range top.subtree() {
		n.info.Path = mounttree.Rebase(n.dentry, n.parent.info.FSRoot, n.parent.info.Path)
		ns.addToTable(n)
	}
	if existing != nil {
		newParent := top.topOfStack()
		existing.setParent(newParent, newParent.info.FSRoot)
	}
}

// A propagator makes the propagated copies of one new mount, like propagate_mnt in the kernel's
// fs/pnode.c. Copies made under mounts that are peers become peers of each other. A copy made under
// a slave becomes a slave of the copy that was made under the slave's master.
type propagator struct {
	ns      *namespace
	dentry  string          // the new mount's mount point, as a path within origin's filesystem
	origin  *node           // the parent of the new mount, which needs no copy
	visited map[uint64]bool // the IDs of the peer groups that copyToGroup has been called for
	copies  []pendingMount  // the copies made so far, which the caller has to attach
}

// copyToGroup makes a copy of source for each member of the given peer group that contains
// p.dentry, and then does the same for the group's slaves, recursively. asSlave is true if the
// group was reached as a slave of another group, in which case the copies become slaves of source
// instead of its peers.
func (p *propagator) copyToGroup(groupID uint64, source *node, asSlave bool) {
	p.visited[groupID] = true
	for _, peer := range p.ns.group(groupID).peers.containing(p.dentry) {
		if peer != p.origin {
			// Each further copy is cloned from the previous copy, so that all the copies for this
			// group end up in one peer group.
			source = p.copyTo(peer, source, asSlave)
			asSlave = false
		}
	}
	for _, slave := range p.ns.group(groupID).slavesFor(p.dentry) {
		switch {
		case p.visited[slave.info.PeerGroup]:
			// The slave was handled together with the rest of its own peer group.
		case slave.info.PeerGroup != 0:
			p.copyToGroup(slave.info.PeerGroup, source, true)
		default:
			p.copyTo(slave, source, true)
		}
	}
}

// copyTo clones source with its descendants, records that the copy is to be attached to receiver,
// and returns the copy. Each copied mount is a slave of its original if asSlave is true, and a peer
// of its original otherwise. If receiver is shared, the copied mounts are made shared too.
func (p *propagator) copyTo(receiver, source *node, asSlave bool) *node {
	copied := p.ns.clone(source, source.children())
	for _, n := range copied.subtree() {
		if asSlave {
			n.info.Master = n.info.PeerGroup
			n.info.PeerGroup = 0
		}
		if receiver.info.PeerGroup != 0 {
			p.ns.setPropagation(n, Shared)
		}
	}
	p.copies = append(p.copies, pendingMount{copied, receiver})
	return copied
}
