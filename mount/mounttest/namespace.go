package mounttest

import (
	"cmp"
	"iter"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/mount"
)

// A namespace is the fake's model of one mount namespace. Mounter.mu guards all of its fields.
//
// The model implements propagation by itself and does not reuse the rules in package mounttree, so
// that a mistake in those rules cannot hide in the fake too. contract_linux_test.go compares the
// model with the real kernel. Mounts are indexed so that mounting and unmounting need not scan the
// whole table.
type namespace struct {
	// root is the mount on "/" at which every path lookup starts.
	root *node
	// nodes is the mount table, oldest mount first. It can still contain unmounted nodes, whose
	// inTable field is false, because removeFromTable deletes them in batches.
	nodes []*node
	// unmounted is the number of unmounted nodes that are still in the nodes slice.
	unmounted int
	// groups holds the peer groups by ID, which is the N of "shared:N" in mountinfo.
	groups map[uint64]*peerGroup
	// busy holds, for each path given to Mounter.Busy, how many more unmounts fail with EBUSY. A
	// negative count means that all of them fail.
	busy map[string]int
	// holders has the holders that were given to Mounter.Hold, by path.
	holders map[string][]survey.Holder
	// elsewhere and hangs have the calls of Mounter.HoldElsewhere and Mounter.HangServer that still apply.
	elsewhere []heldEntry
	hangs     []*hang
	// layers has the layers of each overlay.
	layers map[device][]place

	// These counters hold the highest mount ID, peer group ID, minor device number and position in
	// the mount table that have been used so far. Unlike the kernel, the fake never reuses a
	// number.
	lastID       uint64
	lastGroup    uint64
	lastMinor    uint32
	lastPosition int
}

// addRoot mounts a shared ext4 filesystem on "/" in an empty namespace.
func (ns *namespace) addRoot() {
	ns.root = ns.newFilesystem("ext4")
	ns.root.info.Path = "/"
	ns.setPropagation(ns.root, Shared)
	ns.addToTable(ns.root)
}

// newFilesystem returns a mount of a new filesystem, with a new mount ID and device number. The
// mount is not attached to any path yet.
func (ns *namespace) newFilesystem(fstype string) *node {
	ns.lastID++
	ns.lastMinor++
	return &node{info: mount.Mount{ID: ns.lastID, FSType: fstype, Source: fstype, Minor: ns.lastMinor, FSRoot: "/"}}
}

// addToTable appends n to the mount table, and records n in its peer group and its master's group.
func (ns *namespace) addToTable(n *node) {
	ns.lastPosition++
	n.position = ns.lastPosition
	n.inTable = true
	ns.nodes = append(ns.nodes, n)
	ns.addToGroups(n)
}

// removeFromTable removes n from the mount table. The caller must have made n private first, so
// that no peer group still refers to n.
func (ns *namespace) removeFromTable(n *node) {
	n.inTable = false
	ns.unmounted++
	// Compact the slice only when more than half of its nodes are unmounted. Deleting each node at
	// once would make unmounting a large tree take quadratic time.
	if ns.unmounted > len(ns.nodes)/2 {
		ns.nodes = slices.DeleteFunc(ns.nodes, func(n *node) bool { return !n.inTable })
		ns.unmounted = 0
	}
}

// table returns a copy of the mount table, oldest mount first.
func (ns *namespace) table() []mount.Mount {
	mounts := make([]mount.Mount, 0, len(ns.nodes)-ns.unmounted)
	for _, n := range ns.nodes {
		if n.inTable {
			mounts = append(mounts, n.info)
		}
	}
	return mounts
}

// oldestFirst sorts nodes in place by their position in the mount table, and returns the slice.
// Callers use it on nodes collected from maps, so that the fake behaves the same on every run.
func oldestFirst(nodes []*node) []*node {
	slices.SortFunc(nodes, func(a, b *node) int { return cmp.Compare(a.position, b.position) })
	return nodes
}

// lookup returns the visible mount that contains path, and the location of path within that mount's
// filesystem. For example, if the directory /data of a disk is bound on /mnt, then looking up
// /mnt/a returns the bind mount and "/data/a".
//
// The lookup starts at ns.root and ignores mounts stacked on "/", just as a process keeps its root
// directory when something is mounted over "/".
func (ns *namespace) lookup(path string) (containing *node, dentry string) {
	current := ns.root
	for dir := range prefixes(path) {
		if dir == "/" {
			continue
		}
		if child := current.childAt(mounttree.Rebase(dir, current.info.Path, current.info.FSRoot)); child != nil {
			current = child.topOfStack()
		}
	}
	return current, mounttree.Rebase(path, current.info.Path, current.info.FSRoot)
}

// prefixes yields each ancestor directory of path and then path itself. For "/a/b" it yields "/",
// "/a" and "/a/b".
func prefixes(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for end := 1; end <= len(path); end++ {
			endsElement := end == len(path) || path[end] == '/' || path[:end] == "/"
			if endsElement && !yield(path[:end]) {
				return
			}
		}
	}
}

// visibleMountOn returns the topmost mount whose mount point is path. It returns nil if nothing is
// mounted on path, or if a mount on a parent directory hides the mounts on path.
func (ns *namespace) visibleMountOn(path string) *node {
	if n, _ := ns.lookup(path); n.info.Path == path {
		return n
	}
	return nil
}
