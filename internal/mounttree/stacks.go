package mounttree

import "slices"

// This file has the rules for an overmount whose unmount cannot be kept from propagating:
//
//	mount /dev/sdb /staging
//	mount --bind /staging /kubelet/v
//	mount /dev/sdc /staging    # copied onto /kubelet/v
//
// A mount on top of a shared mount is copied onto all of that mount's peers, and unmounting any of
// the copies unmounts them all. To prevent that, the bind on /kubelet/v would have to become a
// slave. But no path leads to the bind, and no mount of the tree lies around it. Such an overmount
// is either unmounted together with its twins, or deferred (deferred.go), or refused.
//
// The rules ask what the twins' paths would show afterwards. They avoid relying on the order of the
// table, which is not the order of age in a CSI driver's container.

// isOvermountWithoutOuterMount reports whether n is stacked on another mount and has no outer
// mount, so that no make-rslave can keep its unmount from propagating.
func (n *Node) isOvermountWithoutOuterMount() bool { return n.isOvermount() && n.OuterMount == nil }

// isRedundant reports whether n's path would show the same files without n: n is a bind of the very
// directory that it is mounted on, and hides no other mount. Publishing a volume twice does that:
//
//	mount /dev/sdb /staging
//	mount --bind /staging /kubelet/v
//	mount --bind /staging /kubelet/v    # copied onto /staging
//
// The upper mount on /staging is the twin of the upper mount on /kubelet/v. It is redundant, so it
// may be unmounted by propagation, and /staging still shows the disk.
func (n *Node) isRedundant() bool {
	parent := n.Parent
	if parent == nil || n.device() == (device{}) { // A custom mounter may list no device numbers.
		return false
	}
	if n.device() != parent.device() || n.FSRoot != parent.PathInFS(n.Path) {
		return false
	}
	isHiddenByN := func(sibling *Node) bool { return sibling != n && Within(sibling.Path, n.Path) }
	return !slices.ContainsFunc(parent.Children, isHiddenByN)
}

// mayServeAnotherPath reports whether twin must stay even if the table shows it to be a copy. It is
// called when we unmount an overmount whose propagation no make-rslave can stop. The copy can be what
// a staging path or another pod's volume is meant to show, as after the restart of a FUSE server:
//
//	mount --bind /fuse/dir /kubelet/v
//	mount --bind /fuse/dir /pod2/v
//	mount --bind /restarted/dir /kubelet/v    # copied onto /pod2/v
//
// The upper mount on /pod2/v is the twin. It gave the second pod a working volume again, so it stays.
func (tree *Tree) mayServeAnotherPath(twin *Node) bool {
	// The twin replaces no foreign mount if nothing is underneath it, or only a copy is.
	if !twin.isOvermount() || twin.stackBottom.judgedCopy {
		return false
	}
	// A caller that removes mount points can defer the overmount, so the twin can always stay. For a
	// caller that only unmounts, protecting the twin makes the call fail. That caller trusts the
	// order of the table if the twin is stacked on the whole of a local filesystem.
	callerRemoves := tree.selection.Removes != nil
	return callerRemoves || twin.stackBottom.IsNetwork() || twin.stackBottom.FSRoot != "/"
}
