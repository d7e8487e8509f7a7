package survey

// This file recognizes the entries of the roots under any path, in any mount namespace.

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

// A place is a filesystem, and a path from the top of that filesystem. Unlike a path, it means the same
// in every mount namespace.
type place struct {
	device uint64
	path   string
}

func deviceOf(n *mounttree.Node) uint64 { return unix.Mkdev(n.Major, n.Minor) }

// placeOf returns the place that path leads to. path must lie on the mount n.
func placeOf(n *mounttree.Node, path string) place {
	return place{deviceOf(n), mounttree.Rebase(path, n.Path, n.FSRoot)}
}

// A root is a Root of one query.
type root struct {
	query   *removalQuery
	path    string
	mountID uint64
	// mount is the mount with that ID. It is nil in a chroot, whose table omits the mount that contains it.
	mount *mounttree.Node
}

// A hit is an entry of a root.
type hit struct {
	root  *root
	entry string // the entry's path, starting with the root's
}

// A rootIndex holds the roots of all the queries of a survey, so that each mount is looked up once
// however many calls are waiting.
type rootIndex struct {
	all     []*root
	byPlace map[place][]*root
	byPath  map[string][]*root
	devices map[uint64]bool // the filesystems in byPlace
	// inChroot is set if the place of some root is unknown.
	inChroot bool
	// dirsAbove has the roots' paths and the directories above those. mountsAbove has the mounts that
	// contain the roots, and the mounts above those.
	dirsAbove   []string
	mountsAbove []*mounttree.Node
}

// newRootIndex finds the roots of the queries in table, the caller's mount table.
func newRootIndex(queries []*removalQuery, table *mounttree.Table) rootIndex {
	x := rootIndex{byPlace: map[place][]*root{}, byPath: map[string][]*root{}, devices: map[uint64]bool{}}
	for _, q := range queries {
		for _, given := range q.request.Roots {
			r := &root{query: q, path: given.Path, mountID: given.MountID}
			x.all = append(x.all, r)
			x.byPath[r.path] = append(x.byPath[r.path], r)
			n := table.Node(r.mountID)
			if n == nil || !mounttree.Within(r.path, n.Path) {
				x.inChroot = true
				continue
			}
			r.mount = n
			x.byPlace[placeOf(n, r.path)] = append(x.byPlace[placeOf(n, r.path)], r)
			x.devices[deviceOf(n)] = true
			for ; n != nil && !slices.Contains(x.mountsAbove, n); n = n.Parent {
				x.mountsAbove = append(x.mountsAbove, n)
			}
		}
	}
	seen := map[string]bool{}
	for _, r := range x.all {
		for dir := range mounttree.Upward(r.path) {
			if !seen[dir] {
				seen[dir] = true
				x.dirsAbove = append(x.dirsAbove, dir)
			}
		}
	}
	return x
}

// on returns the entries that are at path on the mount n, one for each query that has such an entry.
func (x *rootIndex) on(n *mounttree.Node, path string) (hits []hit) {
	if !x.devices[deviceOf(n)] && !x.inChroot || strings.HasSuffix(n.FSRoot, mounttree.DeletedSuffix) {
		return nil
	}
	at := placeOf(n, path)
	for dir := range mounttree.Upward(at.path) {
		hits = addHits(hits, x.byPlace[place{at.device, dir}], at.path, dir)
		// The table does not say where a chroot lies in its filesystem. So try each directory above as
		// the chroot's "/": the place /jail/kubelet/data may be the caller's /kubelet/data.
		if rest := at.path[len(dir):]; x.inChroot && dir != "/" && rest != "" {
			hits = append(hits, slices.DeleteFunc(x.atPath(rest), func(h hit) bool { return h.root.mount != nil })...)
		}
	}
	return hits
}

// atPath returns the entries that have that path in the caller's view, whatever is mounted there.
func (x *rootIndex) atPath(path string) (hits []hit) {
	for dir := range mounttree.Upward(path) {
		hits = addHits(hits, x.byPath[dir], path, dir)
	}
	return hits
}

// addHits adds a hit for each of roots, which are at dir, a directory at or above path. It skips a root
// whose query has a hit already, so that a query's innermost root wins.
func addHits(hits []hit, roots []*root, path, dir string) []hit {
	for _, r := range roots {
		if !slices.ContainsFunc(hits, func(h hit) bool { return h.root.query == r.query }) {
			hits = append(hits, hit{r, mounttree.Rebase(path, dir, r.path)})
		}
	}
	return hits
}

// isOwnMount reports whether n is the mount that contains r, or a copy of that in another namespace.
func (r *root) isOwnMount(n *mounttree.Node) bool {
	if r.mount == nil || r.mount.Parent == nil || n.Parent == nil {
		return n.ID == r.mountID
	}
	return placeOf(n.Parent, n.Path) == placeOf(r.mount.Parent, r.mount.Path)
}
