package mounttree

import (
	"cmp"
	"path"
)

// A Dentry identifies a directory entry by its filesystem and its path within that filesystem. Two
// paths that lead to the same entry through different mounts have equal Dentry values. With
// /disk/kubelet bound on /kubelet, that is true of /kubelet/v and /disk/kubelet/v.
type Dentry struct {
	device   device
	pathInFS string
}

// DentryAt returns the directory entry of m's filesystem that is at path. path must be at or below
// m's mount point.
func (m *Mount) DentryAt(path string) Dentry { return Dentry{m.device(), m.PathInFS(path)} }

// dentry returns the directory entry that n is mounted on. n's parent must be in the table.
func (n *Node) dentry() Dentry { return n.Parent.DentryAt(n.Path) }

// PropagationDentry returns a value that is equal for any two mounts if unmounting one can
// propagate to the other. That is the directory entry that n is mounted on. If n's parent is private
// or not listed, the value is made from n's path alone.
func (n *Node) PropagationDentry() Dentry {
	if n.Parent == nil || n.Parent.PeerGroup == 0 && n.Parent.Master == 0 {
		return Dentry{pathInFS: n.Path}
	}
	return n.dentry()
}

// A DirIndex is a set of directories that tells whether a Dentry lies in one of them, through
// whichever mount the Dentry was reached. It maps a filesystem, and a directory's path within that
// filesystem, to the path that was given to Add.
type DirIndex map[device]map[string]string

// Add adds the directory at path, which must lie on the mount m.
func (d DirIndex) Add(m *Mount, path string) {
	if d[m.device()] == nil {
		d[m.device()] = map[string]string{}
	}
	d[m.device()][m.PathInFS(path)] = path
}

// Find returns the innermost directory of the index that is or contains dentry, and dentry's path
// through that directory. Both results are "" if there is no such directory.
func (d DirIndex) Find(dentry Dentry) (dir, entry string) {
	if byPathInFS := d[dentry.device]; byPathInFS != nil {
		for ancestor := range Upward(dentry.pathInFS) {
			if dir := byPathInFS[ancestor]; dir != "" {
				return dir, Rebase(dentry.pathInFS, ancestor, dir)
			}
		}
	}
	return "", ""
}

// dentryOf returns the Dentry of entry, which is a path at or below a root. The bool is false if the
// table does not say where the root lies in its filesystem, as in a chroot, or with a custom mounter
// that lists no device numbers.
func (tree *Tree) dentryOf(entry string) (Dentry, bool) {
	containing := cmp.Or(Nearest(tree.roots, entry), new(Root)).ContainingMount
	if containing == nil || containing.device() == (device{}) || !path.IsAbs(containing.FSRoot) {
		return Dentry{}, false
	}
	return containing.DentryAt(entry), true
}
