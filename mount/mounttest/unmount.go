package mounttest

// This file models umount2(2). A "twin" of a mount is another mount that the kernel unmounts
// together with it, because the twin is on the same mount point under a peer or slave of the
// mount's parent. For example, if /a is shared, then after mount --rbind /a /b the mounts /a/x and
// /b/x are twins.

import (
	"maps"
	"slices"
	"syscall"
)

// unmount unmounts n and propagates the unmount to the peers and slaves of n's parent. A plain
// unmount fails with EBUSY if n has child mounts or has been made busy. A lazy unmount
// (MNT_DETACH) never fails, and also unmounts n's descendants and propagates those unmounts.
func (ns *namespace) unmount(n *node, lazy bool) error {
	if !lazy && (n.hasChildren() || ns.consumeBusy(n)) {
		return syscall.EBUSY
	}
	// Mounts on the same dentry whose parents are peers have the same twins, so search only once
	// for each such pair of peer group and dentry. Repeating mount --bind /v /v under a shared
	// mount doubles the stack on /v each time, and searching for each of those mounts would take
	// quadratic time.
	type search struct {
		parentGroup uint64
		dentry      string
	}
	searched := map[search]bool{}
	toUnmount := map[*node]bool{}
	var twins []*node
	for _, each := range n.subtree() {
		toUnmount[each] = true
		key := search{each.parent.info.PeerGroup, each.dentry}
		if !searched[key] {
			searched[key] = true
			twins = append(twins, ns.twins(each)...)
		}
	}
	addUnmountableTwins(toUnmount, twins)
	ns.removeMounts(toUnmount)
	return nil
}

// consumeBusy reports whether a plain unmount of n has to fail because n is in use. If the cause is
// Mounter.Busy, it uses up one of the failures that Busy asked for.
//
// The unmount also fails if the busy mount is a twin of n, that is, a mount that the unmount would
// propagate to. A busy twin that has child mounts is ignored. Compare propagate_mount_busy in the
// kernel's fs/pnode.c.
func (ns *namespace) consumeBusy(n *node) bool {
	for _, each := range append(ns.twins(n), n) {
		switch remaining := ns.busy[each.info.Path]; {
		case each.hasChildren():
		case len(ns.holders[each.info.Path]) > 0, ns.hasStuckProcess(each):
			return true
		case remaining != 0:
			ns.busy[each.info.Path] = max(remaining-1, -1) // A negative count means "always" and stays negative.
			return true
		}
	}
	return false
}

// twins returns the mounts that an unmount of n propagates to, oldest first and without n. They are
// the mounts on n's dentry under the peers and slaves of n's parent, including the slaves of
// slaves.
func (ns *namespace) twins(n *node) (twins []*node) {
	parentGroup := n.parent.info.PeerGroup
	if parentGroup == 0 {
		return nil
	}
	reached := map[uint64]bool{parentGroup: true}
	for queue := []uint64{parentGroup}; len(queue) > 0; queue = queue[1:] {
		g := ns.group(queue[0])
		for _, receiver := range slices.Concat(g.peers.containing(n.dentry), g.slaves.containing(n.dentry)) {
			twins = append(twins, receiver.childrenByDentry[n.dentry]...)
		}
		for slave := range g.sharedSlaves {
			if !reached[slave.info.PeerGroup] {
				reached[slave.info.PeerGroup] = true
				queue = append(queue, slave.info.PeerGroup)
			}
		}
	}
	return oldestFirst(slices.DeleteFunc(twins, func(twin *node) bool { return twin == n }))
}

// addUnmountableTwins adds twins, the mounts that an unmount propagates to, to the set toUnmount.
// It leaves out each twin that contains a mount that stays, because the kernel does not unmount
// such a twin. A mount stacked directly on top of a twin does not protect the twin: the twin is
// unmounted, and removeMounts moves the stacked mount down into the twin's place.
func addUnmountableTwins(toUnmount map[*node]bool, twins []*node) {
	twins = slices.DeleteFunc(twins, func(twin *node) bool { return toUnmount[twin] })
	for _, twin := range twins {
		toUnmount[twin] = true
	}
	stays := func(n *node) bool { return !toUnmount[n] }
	// A twin that turns out to stay can be inside another twin, which then has to stay too. So
	// repeat until nothing changes.
	for changed := true; changed; {
		changed = false
		for _, twin := range twins {
			for _, child := range twin.children() {
				if toUnmount[twin] && child != twin.overmount() && slices.ContainsFunc(child.subtree(), stays) {
					delete(toUnmount, twin)
					changed = true
				}
			}
		}
	}
}

// removeMounts removes the mounts in toUnmount from their peer groups, their parents and the mount
// table. If a mount that stays is stacked on a removed mount, removeMounts reattaches the staying
// mount where the removed mount was attached, so that its path does not change.
func (ns *namespace) removeMounts(toUnmount map[*node]bool) {
	var overmounts []*node
	for _, n := range oldestFirst(slices.Collect(maps.Keys(toUnmount))) {
		staying := slices.DeleteFunc(n.children(), func(child *node) bool { return toUnmount[child] })
		overmounts = append(overmounts, staying...)
		ns.setPropagation(n, Private)
		n.removeFromParent()
		ns.removeFromTable(n)
	}
	for _, n := range oldestFirst(overmounts) {
		// Several mounts underneath n may have been removed. n takes the place of the lowest of
		// them.
		bottom := n.parent
		for toUnmount[bottom.parent] {
			bottom = bottom.parent
		}
		if bottom.parent.childAt(bottom.dentry) != nil {
			// Another mount is attached to the same dentry, and n is about to hide that mount. The
			// cachedTop of an ancestor may point to the hidden mount, so clear those caches.
			for ancestor := bottom.parent; ancestor != nil; ancestor = ancestor.parent {
				ancestor.cachedTop = nil
			}
		}
		n.setParent(bottom.parent, bottom.dentry)
	}
}
