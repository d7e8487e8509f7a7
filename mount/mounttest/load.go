package mounttest

import (
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/mount"
)

// load fills an empty namespace with the mounts that Parse has read, keeping their IDs and their
// order. A mount whose parent is not among the mounts is attached to the mount on "/".
//
// If the mounts do not include the namespace's "/", load makes up a mount for "/" and keeps that
// mount out of the mount table. A process in a chroot sees the same kind of table, with no entry
// for "/".
func (ns *namespace) load(mounts []mounttree.Mount) {
	table := mounttree.NewTable(mounts)
	byID := make(map[uint64]*node, len(mounts))
	for _, m := range mounts {
		byID[m.ID] = &node{info: mount.Mount(m)}
		ns.addToTable(byID[m.ID])
		// Mounts that the test adds later must get numbers that the parsed table does not use.
		ns.lastID = max(ns.lastID, m.ID, m.ParentID)
		ns.lastGroup = max(ns.lastGroup, m.PeerGroup, m.Master)
		ns.lastMinor = max(ns.lastMinor, m.Minor)
	}
	if slash := table.MountAt("/"); slash != nil {
		ns.root = byID[slash.ID]
	} else {
		ns.root = &node{info: mount.Mount{ID: ns.unlistedRootID(table), Path: "/", FSRoot: "/"}}
	}
	for _, n := range ns.nodes {
		parent := ns.root
		if listed := table.Node(n.info.ID).Parent; listed != nil {
			parent = byID[listed.ID]
		}
		if n != ns.root {
			// setParent overwrites ParentID, but List has to return the parent ID that the input
			// gave.
			parsedParentID := n.info.ParentID
			n.setParent(parent, mounttree.Rebase(n.info.Path, parent.info.Path, parent.info.FSRoot))
			n.info.ParentID = parsedParentID
		}
	}
}

// unlistedRootID returns a mount ID for the mount on "/" that load makes up when the parsed table
// has none. The result is the first parent ID that belongs to no mount in the table, or else a new
// ID.
func (ns *namespace) unlistedRootID(table *mounttree.Table) uint64 {
	for _, n := range ns.nodes {
		if table.Node(n.info.ParentID) == nil {
			return n.info.ParentID
		}
	}
	ns.lastID++
	return ns.lastID
}
