package mounttree

import (
	"slices"
	"strings"
)

// This file gets a second opinion from the host's mount table, for a caller whose own table may
// mislead. A cloned namespace has lost the ages that tell an original from a copy (copies.go), and a
// pod or chroot lacks some twins altogether (unlisted.go):
//
//	mount -t tmpfs tmpfs /mnt/disk/inner
//	mount --rbind /mnt/disk /kubelet/v    # a pod that has only /kubelet does not see /mnt/disk/inner
//
// Peer groups and device numbers are the same in every namespace. So the roots are looked up in the
// host's table, and its mounts are judged as if the call were made there. An unmount may propagate only
// if both tables allow it.

// askHost sets hostObjects on n's twin set if the host's table shows that n's unmount must not propagate.
func (tree *Tree) askHost(n *Node) {
	// A mount directly on an entry of a root is the caller's under every path. And the host need not
	// be asked about an unmount that is kept from propagating anyway.
	isolated := n.Root.Strict || n.OuterMount != nil && tree.mayBeVolumeOfUnlistedSource()
	if n.twins == nil || n.twins.hostAsked || !n.isNested() || isolated || tree.onHost() == nil {
		return
	}
	n.twins.hostAsked = true
	theirs := tree.onHost().Table.twinIndex().twinsOf(&Node{Mount: n.Mount, Parent: n.Parent})
	if len(theirs.inside) > 0 {
		n.twins.hostObjects = slices.ContainsFunc(theirs.inside, func(same *Node) bool { return same.NeedsRslave })
	} else if len(n.twins.outside) == 0 {
		// The host lacks n, so it cannot judge. But a twin that only the host shows is not known to be a copy.
		n.twins.hostObjects = slices.ContainsFunc(theirs.outside, func(twin *Node) bool {
			return twin.isHarmedByUnmount() && !tree.isInRootDir(twin)
		})
	}
}

// isInRootDir reports whether n, a mount of any table, is on an entry of a root or inside such a mount.
func (tree *Tree) isInRootDir(n *Node) bool {
	for ; n.Parent != nil; n = n.Parent {
		if root, _ := tree.rootDirs.Find(n.dentry()); root != "" {
			return true
		}
	}
	return false
}

// selectOnHost returns the tree that the same call would find on the host, or nil if the caller's table
// is the host's or the only one to be had.
func (tree *Tree) selectOnHost() *Tree {
	s := tree.selection
	if s.HostMounts == nil {
		return nil
	}
	mounts := s.HostMounts()
	if mounts == nil {
		return nil
	}
	host := NewTable(mounts)
	theirs := Selection{MountPointOnly: s.MountPointOnly, AllowedMode: func(*Node) Mode { return Mode{} }}
	if s.Removes != nil {
		theirs.Removes = func(string) bool { return false }
	}
	for _, root := range s.Roots {
		if found := tree.findRootIn(host, root); found.Path != "" {
			theirs.Roots = append(theirs.Roots, found)
		}
	}
	return host.Select(theirs, nil)
}

// findRootIn returns the root of the host's table that is the same directory as root. Its Path is "" if
// the host does not show that directory.
func (tree *Tree) findRootIn(host *Table, root *Root) *Root {
	found := &Root{KeepRoot: root.KeepRoot}
	if root.ContainingMount == nil {
		// In a chroot, the host lists the same mounts with longer paths.
		for _, n := range tree.Table.parentless {
			if same := host.Node(n.ID); same != nil {
				found.Path = strings.TrimSuffix(same.Path, n.Path) + root.Path
			}
		}
		return found
	}
	found.Path = host.pathOf(root.ContainingMount, root.Path, root.KeepRoot)
	// A bind on the root that the host lacks is how a pod was given the root. The host's root is then the
	// directory that the bind shows.
	if top := tree.Table.MountAt(root.Path); top != root.ContainingMount && (found.Path == "" || !host.IsMountPoint(found.Path)) {
		return &Root{Path: host.pathOf(top, root.Path, true), KeepRoot: true}
	}
	return found
}

// pathOf returns a path in t to the entry that another table shows at path, on its mount m, or "" if t has
// none. isInside says that the path must lead into the mounts on that entry, and not just up to them.
func (t *Table) pathOf(m *Node, path string, isInside bool) string {
	want := m.DentryAt(path)
	leadsThere := func(candidate string) bool {
		dir := candidate
		if !isInside {
			dir, _ = Split(dir)
		}
		containing := t.MountAt(dir)
		return containing != nil && containing.DentryAt(candidate) == want
	}
	if leadsThere(path) {
		return path
	}
	for n := range t.Nodes() {
		if n.device() == want.device && n.PeerGroup == m.PeerGroup && Within(want.pathInFS, n.FSRoot) {
			if candidate := Rebase(want.pathInFS, n.FSRoot, n.Path); leadsThere(candidate) {
				return candidate
			}
		}
	}
	return ""
}
