package mounttest

import (
	"cmp"
	"maps"
	"slices"
)

// A peerGroup holds the members of one peer group and the slaves of that group. These are the
// mounts that a mount or unmount under any member propagates to directly; see mount_namespaces(7).
// Only mounts that are in the mount table are recorded.
type peerGroup struct {
	// peers are the members of the group, which mountinfo shows with "shared:N".
	peers mountsByFSRoot
	// slaves are the slaves of the group ("master:N" in mountinfo) that are not shared themselves.
	slaves mountsByFSRoot
	// sharedSlaves are the slaves of the group that are also members of another peer group, and so
	// pass mounts and unmounts on to that other group.
	sharedSlaves map[*node]bool
}

// A mountsByFSRoot is a set of mounts, indexed by FSRoot: the directory of the filesystem that a
// mount shows. Thousands of binds from one disk can all be peers, while only a few of them contain
// any given directory. The index finds those few without scanning the rest.
type mountsByFSRoot map[string]map[*node]bool

func (set mountsByFSRoot) add(n *node) {
	if set[n.info.FSRoot] == nil {
		set[n.info.FSRoot] = map[*node]bool{}
	}
	set[n.info.FSRoot][n] = true
}

func (set mountsByFSRoot) remove(n *node) {
	delete(set[n.info.FSRoot], n)
	if len(set[n.info.FSRoot]) == 0 {
		delete(set, n.info.FSRoot)
	}
}

// containing returns the mounts in the set through which dentry, a path within their filesystem,
// can be reached, oldest first. Those are the mounts whose FSRoot is dentry or a directory above
// dentry.
func (set mountsByFSRoot) containing(dentry string) (nodes []*node) {
	for dir := range prefixes(dentry) {
		nodes = slices.AppendSeq(nodes, maps.Keys(set[dir]))
	}
	return oldestFirst(nodes)
}

// slavesFor returns the slaves of g that matter for a new mount on dentry, oldest first: the slaves
// that contain dentry, and all shared slaves. A shared slave matters even if it does not contain
// dentry, because one of its own peers or slaves may.
func (g *peerGroup) slavesFor(dentry string) []*node {
	return oldestFirst(slices.AppendSeq(g.slaves.containing(dentry), maps.Keys(g.sharedSlaves)))
}

// allSlaves returns every slave of g, shared or not, in no particular order.
func (g *peerGroup) allSlaves() []*node {
	slaves := slices.Collect(maps.Keys(g.sharedSlaves))
	for _, sameFSRoot := range g.slaves {
		slaves = slices.AppendSeq(slaves, maps.Keys(sameFSRoot))
	}
	return slaves
}

// group returns the peer group with the given ID, creating an empty group if there is none yet.
func (ns *namespace) group(id uint64) *peerGroup {
	if ns.groups == nil {
		ns.groups = map[uint64]*peerGroup{}
	}
	if ns.groups[id] == nil {
		ns.groups[id] = &peerGroup{peers: mountsByFSRoot{}, slaves: mountsByFSRoot{}, sharedSlaves: map[*node]bool{}}
	}
	return ns.groups[id]
}

// addToGroups records n as a member of the group n.info.PeerGroup and as a slave of the group
// n.info.Master. A group ID of 0 means no group.
func (ns *namespace) addToGroups(n *node) {
	if n.info.PeerGroup != 0 {
		ns.group(n.info.PeerGroup).peers.add(n)
	}
	if n.info.Master != 0 && n.info.PeerGroup != 0 {
		ns.group(n.info.Master).sharedSlaves[n] = true
	} else if n.info.Master != 0 {
		ns.group(n.info.Master).slaves.add(n)
	}
}

// setGroups sets the IDs of n's peer group and of n's master group, where 0 means none. Once n is
// in the mount table, those IDs must be changed only through setGroups, which keeps ns.groups up to
// date.
func (ns *namespace) setGroups(n *node, peerGroupID, masterID uint64) {
	if n.inTable && n.info.PeerGroup != 0 {
		ns.group(n.info.PeerGroup).peers.remove(n)
	}
	if n.inTable && n.info.Master != 0 {
		ns.group(n.info.Master).slaves.remove(n)
		delete(ns.group(n.info.Master).sharedSlaves, n)
	}
	n.info.PeerGroup = peerGroupID
	n.info.Master = masterID
	if n.inTable {
		ns.addToGroups(n)
	}
}

// setPropagation changes the propagation type of n alone, as mount --make-shared, --make-slave or
// --make-private does. It models change_mnt_propagation in the kernel's fs/pnode.c.
func (ns *namespace) setPropagation(n *node, p Propagation) {
	if p == Shared {
		if n.info.PeerGroup == 0 {
			ns.lastGroup++
			ns.setGroups(n, ns.lastGroup, n.info.Master)
		}
		return
	}
	formerGroup := n.info.PeerGroup
	ns.setGroups(n, 0, n.info.Master)
	if formerGroup != 0 && len(ns.group(formerGroup).peers) == 0 {
		// n was the last member of its peer group. The group's slaves become slaves of n's master,
		// or stop being slaves if n has no master.
		for _, slave := range ns.group(formerGroup).allSlaves() {
			ns.setGroups(slave, slave.info.PeerGroup, n.info.Master)
		}
		formerGroup = 0
	}
	if p == Private {
		ns.setGroups(n, 0, 0)
	} else {
		// n becomes a slave of its former peers. If n had no peers, n keeps the master it had, if
		// any.
		ns.setGroups(n, 0, cmp.Or(formerGroup, n.info.Master))
	}
}

// makeRslave makes n and every mount below n a slave, as mount --make-rslave does.
func (ns *namespace) makeRslave(n *node) {
	for _, each := range n.subtree() {
		ns.setPropagation(each, Slave)
	}
}
