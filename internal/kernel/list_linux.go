package kernel

import (
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// List returns at least the mounts that s asks for.
//
// Reading the mount table takes longer the more mounts the host has, while walking a small root
// directory does not. So List tries a walk first. (scope.go explains the fields of s.) A walk that
// meets no mount proves that nothing is mounted under the root, if all of these conditions hold:
//
//   - s has a single root. One read of the table serves any number of roots.
//   - s.Depth is less than WholeTable, and s.NeedTable is not set.
//   - The root is on ext4, XFS, btrfs or tmpfs, and the kernel is Linux 5.12 or later.
//   - The walk meets at most 128 entries and 24 directories.
//   - No entry is a mount point only by another path or in another mount namespace.
//   - No directory changes during the walk.
//
// A walk that does meet mounts needs all but the last of those conditions, and these as well:
//
//   - s.Depth is at most Subtree.
//   - There are at most 8 mounts, and none is stacked on another or is a network or FUSE mount.
//   - The mounts have no children and hide no mounts, unless s.Depth allows leaving those out.
//   - The kernel is Linux 6.8 or later, for statmount(2), or 6.13 or later if s.NeedSources is set.
//   - The thread has no seccomp filter, which might kill the process for calling statmount.
//
// In every other case List reads the mount table. That includes a custom mounter that wraps
// mount.System(), whose List method asks for WholeTable.
func List(t *worker.Task, s Scope) (Listing, error) {
	if listing, ok := listByWalk(t, s); ok {
		return listing, nil
	}
	listing, err := listByTable(t, s.Roots)
	if err != nil {
		return Listing{}, err
	}
	listing.Mounts = listing.All
	if s.Depth < WholeTable {
		listing.Mounts = mounttree.FilterRelated(listing.All, s.Roots)
	}
	return listing, nil
}

// A tableQuery is one call's wish for a fresh mount table.
type tableQuery struct {
	roots   []*mounttree.Root
	listing Listing
}

// tableReads lets concurrent calls share a read. If each read for itself, 2,000 calls on 2,000 mounts
// would parse four million lines.
var tableReads worker.Shared[*tableQuery]

// listByTable reads the mount table, or waits for a read that begins after the call.
func listByTable(t *worker.Task, roots []*mounttree.Root) (Listing, error) {
	read := func(queries []*tableQuery) error {
		paths := map[string]bool{}
		for _, q := range queries {
			for _, root := range q.roots {
				paths[root.Path] = true
			}
		}
		listing := Listing{Overlays: map[uint64]string{}}
		err := listing.readWithUniqueIDs(t, paths)
		for _, q := range queries {
			q.listing = listing
		}
		return err
	}
	q := &tableQuery{roots: roots}
	var err error
	if sys.KernelAtLeast(5, 8) {
		err = tableReads.Ask(t, q, read)
	} else {
		// Here two reads have to agree about the roots, which the other calls' unmounts would prevent.
		err = read([]*tableQuery{q})
	}
	if err != nil {
		return Listing{}, err
	}
	return q.listing, nil
}

// listByWalk tries to list the mounts by walking the root directory. ok is false if the mount table
// has to be read instead.
func listByWalk(t *worker.Task, s Scope) (listing Listing, ok bool) {
	if s.Depth >= WholeTable || s.NeedTable || len(s.Roots) != 1 {
		return Listing{}, false
	}
	mounts, ok := walkRoot(t, s.Roots[0].Path, s.Roots[0].KeepRoot)
	if !ok {
		return Listing{}, false
	}
	// The last element of mounts is the mount that contains the root, and is not to be unmounted.
	if len(mounts) > 0 && !walkSatisfiesScope(t, s, mounts[:len(mounts)-1]) {
		return Listing{}, false
	}
	return Listing{Mounts: mounts, VisibleOnly: len(mounts) > 0 && s.Depth < Subtree}, true
}

// walkSatisfiesScope reports whether visible, the mounts that a walk of the root has met, are known
// to be everything that s asks for.
func walkSatisfiesScope(t *worker.Task, s Scope, visible []mounttree.Mount) bool {
	// Only the mount table shows a mount's peers and the other paths to the root. Calling statmount
	// for every mount on the host would take about as long as reading the table.
	if s.Depth >= RelatedMounts {
		return false
	}
	// Subtree must include every child mount. For IndependentMounts, a mount's own children are
	// harmless, because they make its plain unmount fail. But the unmount could propagate to a child
	// of another visible mount: if root/a is a shared bind of root, root/b has a copy at root/a/b.
	mustBeChildless := s.Depth == Subtree || s.Depth == IndependentMounts && len(visible) > 1
	for _, m := range visible {
		t.NoteProgress()
		switch {
		case s.NeedSources && m.Source == "": // statmount gives no source before Linux 6.13.
			return false
		case s.Depth > VisibleMounts && !hidesNoMount(m):
			return false
		case mustBeChildless && !t.Namespace.IsChildless(m.UniqueID):
			return false
		}
	}
	return true
}

// hidesNoMount reports whether m is known to hide no other mount, because the mount point under m
// is a file or an empty directory. It returns false if that cannot be determined.
func hidesNoMount(m mounttree.Mount) bool {
	dir, name, err := sys.OpenPathParent(m.Path)
	if err != nil {
		return false
	}
	defer dir.Close()
	return sys.HidesNoMount(dir, name)
}
