package survey

// This file tells whether a file or mount, of any namespace, is among those that a teardown takes away. It
// goes by the mount tables alone, and so never waits for a filesystem.

import (
	"cmp"
	"path"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
)

// A reach is all that a teardown takes away: the roots, and the volumes that are mounted in them. Its
// methods return a file's entry, which is its path through a root, or "" if the teardown leaves it alone.
type reach struct {
	Scope
	roots   mounttree.DirIndex
	isRoot  map[string]bool
	byID    map[uint64]mount
	entries map[*mounttree.Node]string // the mount points in the roots, at whatever depth of mounts

	// volumes and outside have what the caller's mounts show, in the roots and elsewhere.
	volumes, outside mounttree.DirIndex
	// originals has the caller's mounts. The same mount on the same entry in another namespace is a mere copy.
	originals map[[2]mounttree.Dentry]bool
}

// newReach takes the mounts of all views, parents before children.
func newReach(scope Scope, own *view, mounts []mount) *reach {
	r := &reach{
		Scope: scope, roots: mounttree.DirIndex{}, isRoot: map[string]bool{}, byID: map[uint64]mount{}, entries: map[*mounttree.Node]string{},
		volumes: mounttree.DirIndex{}, outside: mounttree.DirIndex{}, originals: map[[2]mounttree.Dentry]bool{},
	}
	for _, root := range scope.Roots {
		r.roots.Add(&own.ContainingMount(root.Path, root.KeepRoot).Mount, root.Path)
		r.isRoot[root.Path] = true
	}
	for _, m := range mounts {
		r.byID[m.ID] = cmp.Or(r.byID[m.ID], m)
		if outer := r.entries[m.Parent]; outer != "" {
			r.entries[m.Node] = mounttree.Rebase(m.Path, m.Parent.Path, outer)
		} else if m.Parent != nil {
			_, r.entries[m.Node] = r.roots.Find(siteOf(m.Node))
		}
		if m.view != own {
			continue
		}
		r.originals[[2]mounttree.Dentry{siteOf(m.Node), shownBy(m.Node)}] = true
		if volume := m.Mount; r.goes(m.Node) {
			volume.Path = r.entries[m.Node]
			r.volumes.Add(&volume, volume.Path)
		} else {
			r.outside.Add(&m.Mount, m.Path)
		}
	}
	return r
}

// siteOf returns the directory entry that n is mounted on, as far as the table shows it.
func siteOf(n *mounttree.Node) mounttree.Dentry {
	if n.Parent == nil {
		return mounttree.Dentry{}
	}
	return n.Parent.DentryAt(n.Path)
}

// shownBy returns the directory entry that n shows, even if that has been deleted. So a container that has
// outlived an earlier teardown is still found.
func shownBy(n *mounttree.Node) mounttree.Dentry {
	m := n.Mount
	m.FSRoot = strings.TrimSuffix(m.FSRoot, mounttree.DeletedSuffix)
	return m.DentryAt(m.Path)
}

// canReach reports whether a mount of v shows what n shows, or a directory above that.
func canReach(v *view, n *mounttree.Node) bool {
	shown := mounttree.DirIndex{}
	for other := range v.Nodes() {
		shown.Add(&other.Mount, other.Path)
	}
	dir, _ := shown.Find(shownBy(n))
	return dir != ""
}

// goes reports whether n is to be unmounted, or is a copy of such a mount.
func (r *reach) goes(n *mounttree.Node) bool { return r.entries[n] != "" && r.Unmounts(r.entries[n]) }

// stored returns the entry of a file that is on a root's own filesystem.
func (r *reach) stored(file mounttree.Dentry) string {
	if _, entry := r.roots.Find(file); entry != "" && !r.IsKept(entry) {
		return entry
	}
	return ""
}

// sourceOf returns the entry that n is a bind of.
func (r *reach) sourceOf(n *mounttree.Node) string { return r.stored(shownBy(n)) }

// fileOf returns the entry of a file that a thread of v refers to.
func (r *reach) fileOf(v *view, ref reference) string {
	m := r.byID[ref.mountID]
	if ref.mountID == 0 {
		m = mount{v.MountAt(pathIn(v, ref.path)), v}
	}
	if m.Node == nil { // No table lists the mount, so it has been unmounted already.
		return ""
	}
	file := pathIn(m.view, ref.path)
	if !mounttree.Within(file, m.Path) { // The path is too long to show, or has left the bind.
		file = m.Path
	}
	if r.goes(m.Node) {
		return mounttree.Rebase(file, m.Path, r.entries[m.Node])
	}
	return r.stored(m.DentryAt(file))
}

// pathIn turns a path from a link in /proc into one of v's table, which starts at the threads' root directory.
func pathIn(v *view, link string) string {
	if v.root == "" || !mounttree.Within(link, v.root) {
		return link
	}
	return mounttree.Rebase(link, v.root, "/")
}

// volumeOf returns the entry in a volume that n is a bind of.
func (r *reach) volumeOf(n *mounttree.Node) string {
	hostDir, hostPath := r.outside.Find(shownBy(n))
	volume, entry := r.volumes.Find(shownBy(n))
	switch {
	case shownBy(n) == siteOf(n): // It is a service's bind of a directory on itself.
	case hostDir != "" && hostDir == hostPath: // The host has the same mount, as of /dev.
	case hostDir == "" || volume == entry: // Data that the host has elsewhere counts only if it is just what the volume shows.
		return entry
	}
	return ""
}

// mountOf returns the entry for whose sake the mounts of another namespace count as a use, and the mount
// point there. Of several binds it takes the shortest entry: /var/lib/etcd says more than the etc-hosts
// that every container has.
func (r *reach) mountOf(v *view, isKubelet bool) (entry, point string) {
	var private string
	isInVolume := func(n *mounttree.Node) bool { return r.entries[n] != "" && !r.isRoot[r.entries[n]] }
	for n := range v.Nodes() {
		switch {
		case r.originals[[2]mounttree.Dentry{siteOf(n), shownBy(n)}]:
		case !isInVolume(n):
			if source := cmp.Or(r.sourceOf(n), r.volumeOf(n)); source != "" && (entry == "" || len(source) < len(entry)) {
				entry, point = source, n.Path
			}
		// A private namespace keeps its copies of the mounts that the host has since unmounted.
		case n.Parent.Master == 0 && !isKubelet:
		// A copy that an earlier unmount has stranded is, or lies in, a mount with children. A mount under
		// another path is part of a view of the whole host.
		case r.goes(n) && r.entries[n] == path.Join(v.root, n.Path) && len(n.Children) == 0 && !isInVolume(n.Parent):
			private = r.entries[n]
		}
	}
	return cmp.Or(entry, private), cmp.Or(point, private)
}
