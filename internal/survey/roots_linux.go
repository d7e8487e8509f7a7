package survey

// This file recognizes the entries of the roots under any path, in any mount namespace.

import (
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
)

// A root is a Root of one query.
type root struct {
	Root
	query *removalQuery
	// mount is the mount with the root's MountID. It is nil in a chroot, whose table omits the mount that
	// contains it.
	mount *mounttree.Node
}

// A hit is an entry of a root.
type hit struct {
	*root
	entry string // the entry's path, starting with the root's
}

// rootsByDir holds roots by one kind of path to their directories.
type rootsByDir map[string][]*root

// find returns the entries at a path of that kind. Of each query's roots, the innermost wins.
func (x rootsByDir) find(path string) (hits []hit) {
	for dir := range mounttree.Upward(path) {
		for _, r := range x[dir] {
			if !slices.ContainsFunc(hits, func(h hit) bool { return h.query == r.query }) {
				hits = append(hits, hit{r, mounttree.Rebase(path, dir, r.Path)})
			}
		}
	}
	return hits
}

// A rootIndex holds the roots of all the queries of a survey, so that each mount is looked up once
// however many calls are waiting.
type rootIndex struct {
	roots []*root
	// byPath has the roots by their paths in the caller's view, whatever is mounted there.
	byPath rootsByDir
	// byDevice has them by filesystem, and by the path from its top, which is the same in every namespace.
	byDevice map[uint64]rootsByDir
	// inChroot is set if some root's mount is not listed, so that byDevice lacks the root.
	inChroot bool
	// dirsAbove has the roots' paths and the directories above those. mountsAbove has the mounts that
	// contain the roots, and the mounts above those.
	dirsAbove   []string
	mountsAbove []*mounttree.Node
}

// newRootIndex finds the roots of the queries in own, the caller's view.
func newRootIndex(queries []*removalQuery, own *view) rootIndex {
	x := rootIndex{byPath: rootsByDir{}, byDevice: map[uint64]rootsByDir{}}
	isAbove := map[string]bool{}
	for _, q := range queries {
		for _, given := range q.Roots {
			r := &root{Root: given, query: q}
			x.roots = append(x.roots, r)
			x.byPath[r.Path] = append(x.byPath[r.Path], r)
			for dir := range mounttree.Upward(r.Path) {
				if !isAbove[dir] {
					isAbove[dir] = true
					x.dirsAbove = append(x.dirsAbove, dir)
				}
			}
			if n := own.Node(r.MountID); n != nil && mounttree.Within(r.Path, n.Path) {
				x.place(r, n)
			} else {
				x.inChroot = true
			}
		}
	}
	return x
}

// place records that n is the mount that contains r.
func (x *rootIndex) place(r *root, n *mounttree.Node) {
	r.mount = n
	if x.byDevice[deviceOf(n)] == nil {
		x.byDevice[deviceOf(n)] = rootsByDir{}
	}
	byDir, dir := x.byDevice[deviceOf(n)], n.PathInFS(r.Path)
	byDir[dir] = append(byDir[dir], r)
	for ; n != nil && !slices.Contains(x.mountsAbove, n); n = n.Parent {
		x.mountsAbove = append(x.mountsAbove, n)
	}
}

// hitsOn returns the entries that are at path on the mount n.
func (x *rootIndex) hitsOn(n *mounttree.Node, path string) []hit {
	byDir := x.byDevice[deviceOf(n)]
	if byDir == nil && !x.inChroot || strings.HasSuffix(n.FSRoot, mounttree.DeletedSuffix) {
		return nil
	}
	path = n.PathInFS(path)
	hits := byDir.find(path)
	if !x.inChroot {
		return hits
	}
	// The table does not say where a chroot lies in its filesystem. So try each directory above as the
	// chroot's "/": the filesystem's /jail/kubelet/data may be the caller's /kubelet/data.
	for dir := range mounttree.Upward(path) {
		if dir != "/" && dir != path {
			hits = append(hits, slices.DeleteFunc(x.byPath.find(path[len(dir):]), func(h hit) bool { return h.mount != nil })...)
		}
	}
	return hits
}

// hitsAt returns the entries that a path without symlinks leads to in v.
func (r *removal) hitsAt(v *view, path string) (hits []hit) {
	n := v.MountAt(path)
	if n != nil {
		hits = r.hitsOn(n, path)
	}
	// In a chroot the mount is not listed. A table from before the unmount has mounts that have gone.
	if v == r.own && len(hits) == 0 && (n == nil || v.isOld) {
		return r.byPath.find(path)
	}
	return hits
}

// isOwnMount reports whether m is the mount that contains r, or a copy of that in another namespace.
func (r *root) isOwnMount(m mount) bool {
	if r.mount == nil || r.mount.Parent == nil || m.Parent == nil {
		return m.ID == r.MountID
	}
	return m.Parent.DentryAt(m.Path) == r.mount.Parent.DentryAt(r.mount.Path)
}
