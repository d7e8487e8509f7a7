package mounttree

import (
	"cmp"
	"slices"
	"sync"
)

// A Root is a directory whose mounts are to be unmounted.
type Root struct {
	Path string
	// KeepRoot leaves the mounts on Path itself in place. Only the mounts below Path are unmounted.
	KeepRoot bool
	// Strict keeps the unmount of every mount inside another mount of the tree from propagating,
	// even if the table shows no foreign twin. It is set by mount.StrictIsolation.
	Strict bool
	// ContainingMount is set by Select to the mount whose filesystem holds the root directory. With
	// KeepRoot that is the mount that Path leads to. Otherwise it is the mount that Path's parent
	// directory leads to. It is nil if the table does not list that mount, as in a chroot.
	ContainingMount *Node
}

// A Selection tells Select which mounts to unmount.
type Selection struct {
	// Roots lists the roots, outer ones first. A mount that is below several roots belongs to the
	// innermost, and is judged as if that root were the only one.
	Roots []*Root
	// Keep reports whether the caller wants a mount to stay. It may be nil.
	Keep func(Mount) bool
	// AllowedMode returns whether a mount may be detached or forced. Twins with different results count as
	// foreign to each other. Otherwise a lazy unmount in one root could propagate to a busy mount in
	// a root that does not allow Detach.
	AllowedMode func(*Node) Mode
	// MountPointOnly selects only the mounts on the root itself, and the mounts inside those. It is
	// for a call that removes one mount point, so Roots has one element.
	MountPointOnly bool
	// Removes reports whether the caller is going to remove the entry at path, which is in a root. It
	// is nil for a caller that only unmounts.
	Removes func(path string) bool
	// HostMounts, if not nil, returns the host's mount table, or nil if that is the caller's own or
	// cannot be seen. Select calls it at most once, and only for a mount that is stacked or nested.
	HostMounts func() []Mount
}

// A Tree holds the mounts at and below some roots, and the decisions about them. It also includes
// the aliases and copies at other paths that have to be unmounted explicitly (see outside.go).
type Tree struct {
	Table *Table
	// UnmountOrder lists the mounts to unmount. A child comes before its parent, and a mount comes
	// before the mounts that it hides.
	UnmountOrder []*Node
	// Obstacles lists the mounts that will still be on entries of a root once all of UnmountOrder
	// has been unmounted. It leaves out the mounts that Staying returns, and those below them.
	Obstacles []Obstacle

	selection Selection
	roots     map[string]*Root // the roots by path
	rootDirs  DirIndex         // the roots whose places in their filesystems are known
	// topLevel has the first level of mounts in each root, kept ones included. For the root /kubelet,
	// that is a mount on /kubelet/v, but not a mount on /kubelet/v/inner inside it. A mount whose parent
	// is missing from the table also counts as first level.
	topLevel []*Node
	// outermost has the mounts of the tree whose parents are not in the tree. Unlike topLevel, it omits
	// the mounts of a root that lies inside another root's mount, and includes mounts at other paths
	// that addOutsideMounts has added.
	outermost []*Node
	deferred  map[string]DeferredMountPoint // the deferred mount points by path
	onHost    func() *Tree                  // the result of selectOnHost, computed on first use

	unforceable    map[device]bool // MayForce's cache of the filesystems that must not be forced
	unlistedRbinds map[*Node]bool  // mayBeUnlistedRbind's cache of its results
}

// Select finds the mounts that s asks for, orders them, and decides how each can be unmounted
// without unmounting a foreign mount. It stores its decisions in the table's nodes, so it can be
// called only once for each Table. earlier is the Tree from the same call's previous listing, or nil.
func (t *Table) Select(s Selection, earlier *Tree) *Tree {
	tree := &Tree{
		Table:          t,
		selection:      s,
		roots:          map[string]*Root{},
		rootDirs:       DirIndex{},
		deferred:       map[string]DeferredMountPoint{},
		unlistedRbinds: map[*Node]bool{},
	}
	tree.onHost = sync.OnceValue(tree.selectOnHost)

	// Find and order the mounts under the roots' own paths.
	for _, siblings := range tree.findTopLevel() {
		// The mounts of an inner root may have been marked already, as descendants of an outer root's.
		if !siblings[0].inTree {
			tree.markSubtrees(siblings, nil)
			tree.outermost = append(tree.outermost, siblings...)
		}
		tree.topLevel = append(tree.topLevel, siblings...)
	}
	for _, n := range tree.topLevel {
		if !n.Stays && tree.callerRemoves(n.Path) {
			n.removableMountPoint = n.Path
		}
	}
	tree.appendToOrder(tree.outermost)

	// Decide which unmounts may propagate. Then add the caller's mounts at other paths that
	// propagation will miss. The added mounts have twins too, so decide again.
	aliases := tree.findAliases()
	tree.markOwnedAliases(aliases, earlier)
	tree.decidePropagation()
	if tree.addOutsideMounts(aliases) {
		tree.decidePropagation()
	}
	tree.findHiddenByRootMount()

	// A single mount point can have copies that neither a path nor propagation reaches:
	//
	//	mount --bind /kubelet /kubelet
	//	mount --rbind /dev /kubelet/v    # the root; copied to the /kubelet/v beneath the first bind
	//
	// Making /kubelet/v a slave leaves the hidden copy behind, and it is recorded in Obstacles. No
	// path leads to it, but removing the mount point detaches it.
	if s.MountPointOnly && len(tree.Obstacles) > 0 && tree.callerRemoves(s.Roots[0].Path) {
		tree.deferMountPoint(s.Roots[0].Path)
	}
	return tree
}

// findTopLevel returns the mounts that are at or below a root and directly on the root's containing
// mount, in one group for each containing mount. It sets the Root of each of these mounts to the
// innermost root. It takes time linear in the number of roots and mounts.
func (tree *Tree) findTopLevel() (groups [][]*Node) {
	var containingMounts []*Node
	rootsOn := map[*Node]map[string]*Root{}
	for _, root := range tree.selection.Roots {
		tree.addRoot(root)
		if rootsOn[root.ContainingMount] == nil {
			containingMounts = append(containingMounts, root.ContainingMount)
			rootsOn[root.ContainingMount] = map[string]*Root{}
		}
		rootsOn[root.ContainingMount][root.Path] = root
	}
	for _, containing := range containingMounts {
		var group []*Node
		for _, n := range tree.Table.childrenAndParentless(containing) {
			switch root := Nearest(rootsOn[containing], n.Path); {
			case root == nil: // The mount is outside the roots.
			case tree.selection.MountPointOnly && n.Path != root.Path:
				tree.Obstacles = append(tree.Obstacles, Obstacle{Entry: n.Path, Path: n.Path})
			default:
				n.Root = root
				group = append(group, n)
			}
		}
		if len(group) > 0 {
			groups = append(groups, group)
		}
	}
	return groups
}

// addRoot sets root.ContainingMount, and adds the root to the tree's indexes.
func (tree *Tree) addRoot(root *Root) {
	root.ContainingMount = tree.Table.ContainingMount(root.Path, root.KeepRoot)
	tree.roots[root.Path] = root
	if _, known := tree.dentryOf(root.Path); known {
		tree.rootDirs.Add(&root.ContainingMount.Mount, root.Path)
	}
}

// childrenAndParentless returns the children of parent, and the mounts whose parents are missing
// from the table. Before Linux 5.8, a read of mountinfo can skip lines while mounts change. A mount
// whose parent was skipped may still be in a root, so it must not be overlooked. A nil parent stands
// for the unlisted mount that contains a chroot.
func (t *Table) childrenAndParentless(parent *Node) []*Node {
	if parent == nil {
		return t.parentless
	}
	// The outermost mount and its siblings always lack a listed parent. That is not a skipped line.
	outermost := parent
	for outermost.Parent != nil {
		outermost = outermost.Parent
	}
	lostParent := slices.DeleteFunc(slices.Clone(t.parentless), func(n *Node) bool { return n.ParentID == outermost.ParentID })
	return append(lostParent, parent.Children...)
}

// markSubtrees marks the siblings and their descendants as part of the tree, and works out which of
// them stay. A sibling that has no Root yet gets root. The results report whether any of these mounts
// stays, and whether the caller's Keep accepted any.
func (tree *Tree) markSubtrees(siblings []*Node, root *Root) (anyStays, anyKept bool) {
	sortSiblings(siblings)
	for _, n := range siblings {
		n.inTree = true
		n.Root = cmp.Or(n.Root, root)
		// A mount has to stay if a mount inside it stays.
		n.Stays, n.kept = tree.markSubtrees(n.Children, n.Root)
		if tree.selection.Keep != nil && tree.selection.Keep(n.Mount) {
			n.Stays = true
			n.kept = true
		}
		// No path will ever lead to a mount that is hidden by a mount that stays.
		if n.HiddenBy != nil && n.HiddenBy.Stays {
			n.Walk(func(hidden *Node) { hidden.Stays = true })
		}
		anyStays = anyStays || n.Stays
		anyKept = anyKept || n.kept
	}
	return anyStays, anyKept
}

// sortSiblings sorts the children of one mount so that each comes after the sibling that hides it,
// and sets HiddenBy. A mount on /kubelet/v hides a sibling on /kubelet/v/inner. Of two siblings on
// the same path, which old kernels allow, the newer hides the older.
func sortSiblings(siblings []*Node) {
	if len(siblings) < 2 {
		return
	}
	slices.SortFunc(siblings, func(a, b *Node) int { return cmp.Or(cmp.Compare(a.Path, b.Path), b.position-a.position) })
	byPath := make(map[string]*Node, len(siblings))
	for _, n := range siblings {
		n.HiddenBy = cmp.Or(n.HiddenBy, Nearest(byPath, n.Path))
		if n.Path != "/" { // A mount stacked on "/" hides nothing, because lookups start beneath it.
			byPath[n.Path] = n
		}
	}
}

// appendToOrder appends the siblings and their descendants, children first, to UnmountOrder unless
// they stay.
func (tree *Tree) appendToOrder(siblings []*Node) {
	for _, n := range siblings {
		tree.appendToOrder(n.Children)
		if !n.Stays {
			tree.UnmountOrder = append(tree.UnmountOrder, n)
			n.allowedMode = tree.selection.AllowedMode(n)
		}
	}
}

// Roots returns the roots, each with its ContainingMount filled in.
func (tree *Tree) Roots() []*Root { return tree.selection.Roots }

// Staying returns the mounts that stay and are directly on a root's containing mount.
func (tree *Tree) Staying() []*Node {
	return slices.DeleteFunc(slices.Clone(tree.topLevel), (*Node).ToUnmount)
}

// Outermost returns the mounts of the tree whose parents are not in the tree. A mount comes before
// the mounts that it hides.
func (tree *Tree) Outermost() []*Node { return tree.outermost }

// Leaves returns the mounts in UnmountOrder that can be unmounted right now, because they have no
// children and are not hidden. Every other mount in UnmountOrder has to wait for one of them.
func (tree *Tree) Leaves() []*Node { return appendLeaves(nil, tree.outermost) }

func appendLeaves(found, siblings []*Node) []*Node {
	for _, n := range siblings {
		if n.HiddenBy == nil && len(n.Children) == 0 && !n.Stays {
			found = append(found, n)
		} else if n.HiddenBy == nil {
			found = appendLeaves(found, n.Children)
		}
	}
	return found
}

// ToUnmount reports whether n is in the tree and does not stay, that is, whether n is in UnmountOrder.
func (n *Node) ToUnmount() bool { return n.inTree && !n.Stays }

// IsUnmountedUnderRoot reports whether n is to be unmounted and is under a root's own path. If such a mount is
// still there after the unmounts, a listing of the root shows it, and the call fails.
func (n *Node) IsUnmountedUnderRoot() bool { return n.ToUnmount() && !n.addedFromOutside }

// WillBeUnmounted reports whether unmounting the tree, as it is now, unmounts n directly or by propagation.
func (n *Node) WillBeUnmounted() bool { return n.ToUnmount() || n.isUnmountedByPropagation() }

// MayBeUnmounted reports whether unmounting the tree might unmount n, directly or by propagation. It is true
// even for a foreign twin, because each unmount can change where the next one propagates to.
func (n *Node) MayBeUnmounted() bool { return n.ToUnmount() || n.ownedAlias || n.isOutsideTwin }

// isNested reports whether n's parent is in the tree and belongs to the same root as n. n is then
// either inside that parent or stacked on it.
func (n *Node) isNested() bool { return n.Parent != nil && n.Parent.inTree && n.Parent.Root == n.Root }

// NetworkAncestors returns the network and FUSE mounts that a lookup of n's path passes through and
// that are to be unmounted themselves, outermost first. The mounts underneath a stack's top mount do
// not count, because a lookup asks them nothing.
func (n *Node) NetworkAncestors() (ancestors []*Node) {
	for ; n.Parent != nil && n.Parent.ToUnmount(); n = n.Parent {
		if !n.isOvermount() && n.Parent.IsNetwork() {
			ancestors = append(ancestors, n.Parent)
		}
	}
	slices.Reverse(ancestors)
	return ancestors
}

// NearestNetworkAncestor returns the innermost network or FUSE mount that a lookup of n's path passes
// through, whether or not that mount is in the tree, or nil if there is none. The mount on "/" does
// not count, because every lookup starts there.
func (n *Node) NearestNetworkAncestor() *Node {
	for n = n.stackBottom; n.Parent != nil && n.Parent.Path != "/"; n = n.Parent.stackBottom {
		if n.Parent.IsNetwork() {
			return n.Parent
		}
	}
	return nil
}

// MayForce reports whether n may be unmounted with MNT_FORCE. That flag aborts the pending requests
// of the whole filesystem, on every mount of it (umount2(2)). So n must be a network or FUSE mount,
// and every mount of its filesystem must either allow Force or be a copy outside the tree.
func (tree *Tree) MayForce(n *Node) bool {
	if !n.IsNetwork() {
		return false
	}
	if tree.unforceable == nil {
		tree.unforceable = map[device]bool{}
		for i := range tree.Table.nodes {
			other := &tree.Table.nodes[i]
			isOutsideCopy := other.judgedCopy && !other.ToUnmount()
			if !other.allowedMode.Force && !isOutsideCopy {
				tree.unforceable[other.device()] = true
			}
		}
	}
	return !tree.unforceable[n.device()]
}
