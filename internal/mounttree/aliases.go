package mounttree

// This file finds aliases, and decides which of them are the caller's to unmount. outside.go then
// adds those to the tree if propagation will not unmount them.

// An alias is a mount on a root, or on an entry below a root, that the table lists under another
// path because it was reached through another mount of the root's filesystem:
//
//	mount --bind /kubelet /other
//	mount --make-private /other
//	mount -t tmpfs tmpfs /other/v
//
// Nothing is listed below the root /kubelet. But /other/v is mounted on the same directory entry as
// /kubelet/v, so `rmdir /kubelet/v` fails with EBUSY.
type alias struct {
	node       *Node
	pathInRoot string // the mount point's path through the root: /kubelet/v in the example
	root       *Root
}

// findAliases returns the aliases of all roots. It leaves out mounts that are to be unmounted
// already, and for a root with KeepRoot the mounts on the root itself.
func (tree *Tree) findAliases() (aliases []alias) {
	for i := range tree.Table.nodes {
		n := &tree.Table.nodes[i]
		if n.Parent == nil || n.Parent.ToUnmount() || n.ToUnmount() || tree.rootDirs[n.Parent.device()] == nil {
			continue
		}
		rootPath, pathInRoot := tree.rootDirs.Find(n.dentry())
		root := tree.roots[rootPath]
		if root == nil || n.Parent == root.ContainingMount {
			continue
		}
		if pathInRoot != root.Path || !root.KeepRoot {
			aliases = append(aliases, alias{n, pathInRoot, root})
		}
	}
	return aliases
}

// markOwnedAliases sets ownedAlias on each alias that is the caller's to unmount, and on all mounts
// inside such an alias. earlier is the tree from the previous listing, or nil.
func (tree *Tree) markOwnedAliases(aliases []alias, earlier *Tree) {
	mountedInRoot := map[string]bool{}
	for _, n := range tree.topLevel {
		mountedInRoot[n.Path] = true
	}
	for _, a := range aliases {
		// An alias may have been owned because of its twin in the tree, and that twin may have been
		// unmounted since the previous listing. The alias is then judged as if it still had the twin.
		wasOwned := earlier != nil && earlier.Table.Contains(a.node.Mount) && earlier.Table.Node(a.node.ID).ownedAlias
		hasTwinInTree := mountedInRoot[a.pathInRoot] || wasOwned
		if !a.node.ownedAlias && !a.node.inTree && tree.ownsAlias(a, hasTwinInTree) {
			a.node.Walk(func(n *Node) {
				n.ownedAlias = true
				n.Root = a.root
			})
		}
	}
}

// ownsAlias reports whether the alias is the caller's to unmount. hasTwinInTree says that the tree
// has, or had, a mount on the same entry under the root's own path.
//
// The root's directory is visible through two mounts: the root's containing mount and the alias's
// parent. If the alias's parent is a later bind of the root, the alias is normally the caller's. If
// instead the root lies in a later bind of somebody else's directory, the alias may be foreign.
// It is still the caller's if the tree has its twin and the root's unmounts propagate to it:
//
//	mount /dev/sdb /disk
//	mount -t tmpfs tmpfs /disk/kubelet/v
//	mount --rbind /disk/kubelet /kubelet    # the root, with KeepRoot
//
// The alias /disk/kubelet/v is the twin of /kubelet/v, and is unmounted with it.
func (tree *Tree) ownsAlias(a alias, hasTwinInTree bool) bool {
	switch {
	case a.containsRoot(), tree.isBelowSingleMountPoint(a):
		return false
	case a.isInLaterBind():
		return !a.isInMasterOfRoot()
	case !tree.receivesFromRoot(a):
		return false
	}
	// The root lies in the later bind, but mounts made in the root propagate to the alias's parent.
	// The alias is the caller's if it has a twin in the tree, or looks like a copy whose twin an
	// earlier, failed call has unmounted.
	return hasTwinInTree || a.isNewerThanRootMount() || a.isInSlaveOfRoot() || tree.isHiddenOnSingleMountPoint(a)
}

// containsRoot reports whether the root itself lies on or inside the alias:
//
//	mount --bind /kubelet /kubelet/v    # the root is /kubelet/v, with KeepRoot
//
// The bind is mounted on the entry v of the very directory that it shows, so it is an alias of
// /kubelet/v/v. It stays, because unmounting it would unmount the root.
func (a alias) containsRoot() bool { return a.node.containsMount(a.root.ContainingMount) }

// isBelowSingleMountPoint reports whether the caller asked only for the mounts on the root itself
// (MountPointOnly), and the alias is on an entry below the root:
//
//	mount --bind /kubelet/v /other
//	mount --make-private /other
//	mount -t tmpfs tmpfs /other/inner
//
// With /kubelet/v as the root, /other/inner stays, and is reported as an Obstacle.
func (tree *Tree) isBelowSingleMountPoint(a alias) bool {
	return tree.selection.MountPointOnly && a.pathInRoot != a.root.Path
}

// isInLaterBind reports whether the alias's parent is newer than the root's containing mount:
//
//	mount --bind /kubelet /other
//	mount --make-private /other
//	mount -t tmpfs tmpfs /other/v
//
// /other is only a second path to the root, so the alias /other/v is unmounted.
func (a alias) isInLaterBind() bool { return a.node.Parent.position > a.root.ContainingMount.position }

// isInMasterOfRoot reports whether the root's containing mount is a slave of the alias's parent:
//
//	mount /dev/sdb /kubelet             # the root, with KeepRoot
//	mount --bind /kubelet /host
//	mount --make-slave /kubelet
//	mount -t tmpfs tmpfs /host/v        # copied to /kubelet/v
//
// A slave is not meant to change its master's mounts. So /kubelet/v is unmounted, and the alias
// /host/v stays, although /host is the later bind.
func (a alias) isInMasterOfRoot() bool {
	master := a.root.ContainingMount.Master
	return master != 0 && master == a.node.Parent.PeerGroup
}

// receivesFromRoot reports whether mounts made in the root propagate to the alias's parent. If they
// do not, the alias cannot be a copy of a mount in the root:
//
//	mount --bind /dev /jail/dev
//	mount --make-private /jail/dev
//	mount -t tmpfs tmpfs /jail/dev/pts    # the root
//
// The host's /dev/pts is an alias of the root /jail/dev/pts. The result is false, and /dev/pts stays.
func (tree *Tree) receivesFromRoot(a alias) bool {
	group := a.root.ContainingMount.PeerGroup
	return group != 0 && tree.Table.twinIndex().receivesFrom(a.node.Parent, group)
}

// isNewerThanRootMount reports whether the alias was mounted after the root's containing mount, and
// so can be a copy of a mount that was made in the root:
//
//	mount /dev/sdb /disk
//	mount --bind /disk/kubelet /kubelet    # the root, with KeepRoot
//	mount --rbind /dev /kubelet/dev        # copied to /disk/kubelet/dev
//	mount --make-rslave /kubelet/dev
//	umount /kubelet/dev/pts /kubelet/dev   # leaves the copy, which has a submount
//
// The alias /disk/kubelet/dev has lost its twin, but is newer than the bind, so it is unmounted. A
// mount that was in /disk/kubelet before the bind was made would stay.
func (a alias) isNewerThanRootMount() bool { return a.node.position > a.root.ContainingMount.position }

// isInSlaveOfRoot reports whether the alias's parent is a slave of the root's containing mount, and
// not a peer. The caller has checked that it is one or the other. A container often has the host's
// "/" as a slave on /host, and the host's kubelet directory as a shared bind, much like this:
//
//	mount /dev/sdb /host
//	mount -t tmpfs tmpfs /host/kubelet/v
//	mount --bind /host/kubelet /kubelet    # the root, with KeepRoot
//	mount --make-slave /host
//
// The alias /host/kubelet/v has no twin in the root. A slave's mounts normally come from its master,
// so the alias counts as a copy that was left behind, however old it is, and is unmounted.
func (a alias) isInSlaveOfRoot() bool {
	return a.node.Parent.PeerGroup != a.root.ContainingMount.PeerGroup
}

// isHiddenOnSingleMountPoint reports whether the caller asked only for the mounts on the root itself
// (MountPointOnly), and no path leads to the alias:
//
//	mount -t tmpfs tmpfs /kubelet/v
//	mount --bind /kubelet /kubelet    # hides the tmpfs
//
// The root here is /kubelet/v. The table still lists the tmpfs at that path, but the tmpfs is an alias
// because its parent is not the bind, which now contains the root. The tmpfs counts as the caller's,
// so that it can be detached by removing the mount point.
func (tree *Tree) isHiddenOnSingleMountPoint(a alias) bool {
	return tree.selection.MountPointOnly && !tree.Table.lookupEnters(a.node)
}
