package mounttree

import (
	"math"
	"slices"
	"strings"
)

// This file finds twins. A twin of a mount is another mount that the kernel unmounts together with
// it: both are on the same directory entry, and the twin's parent is a peer or slave of the mount's
// parent ("Unmount semantics" in mount_namespaces(7)).
//
//	mount --bind /data /kubelet/v        # a peer of the mount that contains /data
//	mount -t tmpfs tmpfs /data/m         # copied to /kubelet/v/m
//
// /data/m and /kubelet/v/m are twins of each other. Whether a twin may be unmounted is decided in
// copies.go.

// A twinSet holds the mounts that the kernel unmounts together: those on one directory entry whose
// parents are members or slaves of one peer group. All mounts of the tree with the same twinKey use
// one set, so that a stack of n mounts that are twins of each other does not take n² time.
type twinSet struct {
	inside  []*Node // the mounts that are to be unmounted anyway
	outside []*Node // the other mounts, including those of the tree that stay or allow another Mode
	foreign []*Node // the mounts in outside that have not been judged to be copies
	// oldestOutside is the lowest table position among the mounts on this directory entry that are
	// neither to be unmounted with this set's Mode nor owned aliases. It also counts mounts that are
	// not twins, because the original may be under a parent that has since been made private.
	oldestOutside int
	// propagates is set if some mount in inside will be unmounted with no make-rslave before it,
	// or is refused because it has no outer mount. See markReceivers.
	propagates bool
	// hostObjects is set if the host's table shows that the unmounts must not propagate. See host.go.
	hostObjects, hostAsked bool
}

// A twinKey identifies a twinSet.
type twinKey struct {
	dentry      Dentry // the mount point
	peerGroup   uint64 // the peer group of the parent mount
	allowedMode Mode   // see Selection.AllowedMode
}

// A twinIndex finds the twins of a mount without a search of the whole table.
type twinIndex struct {
	byDentry   map[Dentry][]*Node   // the mounts on each directory entry
	masters    map[uint64]uint64    // the master of each peer group that is also a slave
	sets       map[twinKey]*twinSet // the sets that twinsOf has built
	parentless []*Node              // the mounts, other than on "/", whose parents are not listed
}

// twinIndex returns the table's index, and builds it on the first call.
func (t *Table) twinIndex() *twinIndex {
	if t.twins != nil {
		return t.twins
	}
	index := &twinIndex{
		byDentry: make(map[Dentry][]*Node, len(t.nodes)),
		masters:  map[uint64]uint64{},
		sets:     map[twinKey]*twinSet{},
	}
	for i := range t.nodes {
		n := &t.nodes[i]
		if n.PeerGroup != 0 && n.Master != 0 {
			index.masters[n.PeerGroup] = n.Master
		}
		if n.Parent != nil {
			dentry := n.dentry()
			index.byDentry[dentry] = append(index.byDentry[dentry], n)
		} else if n.Path != "/" {
			index.parentless = append(index.parentless, n)
		}
	}
	t.twins = index
	return index
}

// twinsOf returns the set that holds n and its twins. It returns nil if n's parent is not listed,
// or is not shared, in which case n's unmount does not propagate.
func (index *twinIndex) twinsOf(n *Node) *twinSet {
	if n.Parent == nil || n.Parent.PeerGroup == 0 {
		return nil
	}
	key := twinKey{n.dentry(), n.Parent.PeerGroup, n.allowedMode}
	if index.sets[key] == nil {
		index.sets[key] = index.buildSet(key)
	}
	return index.sets[key]
}

// buildSet collects the mounts of the set with the given key. Every outside mount starts as foreign.
func (index *twinIndex) buildSet(key twinKey) *twinSet {
	set := &twinSet{oldestOutside: math.MaxInt}
	for _, n := range index.byDentry[key.dentry] {
		if !key.isInside(n) && !n.ownedAlias {
			set.oldestOutside = min(set.oldestOutside, n.position)
		}
		if index.receivesFrom(n.Parent, key.peerGroup) {
			set.add(n, key.isInside(n))
		}
	}
	// A chroot's table omits the mount that contains the chroot, so the directory entry of a mount
	// directly on that mount is unknown. In a chroot at /jail, a mount listed as /data/m is really on
	// /jail/data/m. Count it as a twin if the key's path ends in /data/m.
	for _, n := range index.parentless {
		if strings.HasSuffix(key.dentry.pathInFS, n.Path) {
			set.add(n, key.isInside(n))
		}
	}
	set.foreign = slices.Clone(set.outside)
	return set
}

// isInside reports whether n is to be unmounted, and allows the same Mode as the key.
func (key twinKey) isInside(n *Node) bool { return n.ToUnmount() && n.allowedMode == key.allowedMode }

func (set *twinSet) add(n *Node, inside bool) {
	if inside {
		set.inside = append(set.inside, n)
	} else {
		set.outside = append(set.outside, n)
		n.isOutsideTwin = true
	}
}

// receivesFrom reports whether mounts and unmounts propagate from the peer group to n: whether n is
// a member of the group, its slave, a slave of one of its slaves, and so on.
func (index *twinIndex) receivesFrom(n *Node, group uint64) bool {
	master := n.Master
	// The limit on hops ends the loop if an inconsistent table has a cycle of masters.
	for hops := 0; master != 0 && master != group && hops < len(index.masters); hops++ {
		master = index.masters[master]
	}
	return n.PeerGroup == group || master == group
}

// SelfAndTwins returns n and the other mounts that an unmount of n propagates to.
func (t *Table) SelfAndTwins(n *Node) []*Node {
	if set := t.twinIndex().twinsOf(n); set != nil {
		return slices.Concat(set.inside, set.outside)
	}
	return []*Node{n}
}

// OrderMatters reports whether the result can depend on the order of unmounts in different branches
// of the tree, so that they must not run concurrently. That is so if an overmount has a twin outside
// the tree, as when it was copied onto the source of the bind underneath it.
func (tree *Tree) OrderMatters() bool {
	return slices.ContainsFunc(tree.UnmountOrder, func(n *Node) bool {
		return n.isOvermount() && n.twins != nil && len(n.twins.outside) > 0
	})
}

// EachOutsideTwin calls visit for each mount outside the tree that an unmount in the tree could
// propagate to. inside is a mount of the tree that outside is a twin of.
//
// earlier holds the tree's mounts from the previous listing, which may not have included their twins.
// These mounts may have been unmounted since. visit is also called for their twins in this table.
func (tree *Tree) EachOutsideTwin(earlier []*Node, visit func(outside Mount, inside *Node)) {
	seen := map[*twinSet]bool{nil: true}
	for _, n := range tree.UnmountOrder {
		if !seen[n.twins] {
			seen[n.twins] = true
			for _, outside := range n.twins.outside {
				visit(outside.Mount, n)
			}
		}
	}
	for _, n := range earlier {
		parent := tree.Table.Node(n.ParentID)
		if parent == nil || !Within(n.Path, parent.Path) {
			continue // n's parent has been unmounted, and the kernel may have reused the parent's ID.
		}
		for _, twin := range tree.Table.SelfAndTwins(&Node{Mount: n.Mount, Parent: parent, inTree: true}) {
			if !twin.ToUnmount() && twin.ShowsSameDir(&n.Mount) {
				visit(twin.Mount, n)
			}
		}
	}
}
