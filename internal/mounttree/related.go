package mounttree

import "slices"

// maxFilterSize limits the number of paths, of filesystems, and of directories per filesystem that
// FilterRelated compares each mount with. Beyond that, filtering would cost more time than it saves.
const maxFilterSize = 32

// FilterRelated returns the mounts that can affect what Select decides for the roots, in their
// original order. Select finds the same tree in the result as in the whole table, and is much faster
// on a host with thousands of mounts. If filtering is unsafe or too costly, all mounts are returned.
//
// The related mounts are those at, below and above each root. Twins and aliases are at other paths
// that show the same directories, so the mounts at, below and above those paths are related too.
func FilterRelated(mounts []Mount, roots []*Root) []Mount {
	// In a chroot, a twin can be recognized only by the end of its path, so any mount may be one.
	if isChroot(mounts) {
		return mounts
	}
	f := filter{visibleDirs: map[device][]string{}}
	for _, root := range roots {
		f.addPath(root.Path, true)
	}
	rootPaths := len(f.paths)
	isRelated := make([]bool, len(mounts))
	for next := 0; next < len(f.paths); next++ { // f.paths grows during the loop.
		p := f.paths[next]
		isRootPath := next < rootPaths
		for i := range mounts {
			switch m := &mounts[i]; {
			case p.withSubmounts && Within(m.Path, p.path):
				isRelated[i] = true
				f.addVisibleDir(m, m.FSRoot)
			case !Within(p.path, m.Path): // m is not at or above the path either.
			case isRootPath && m.IsNetwork():
				// The root is inside a network mount. The unmount loop limits the blocked unmounts
				// in that network mount across all roots, so it needs the other roots' mounts too.
				return mounts
			case isRootPath:
				isRelated[i] = true
				f.addVisibleDir(m, m.PathInFS(p.path))
			default:
				isRelated[i] = true
			}
		}
		if next == len(f.paths)-1 && len(f.visibleDirs) <= maxFilterSize {
			f.addOtherPaths(mounts)
		}
		if len(f.paths) > maxFilterSize || len(f.visibleDirs) > maxFilterSize || f.tooManyDirs {
			return mounts
		}
	}
	var related []Mount
	for i := range mounts {
		if isRelated[i] {
			related = append(related, mounts[i])
		}
	}
	return related
}

// isChroot reports whether mounts is the table of a chroot whose "/" is not a mount point. Such a
// table has no mount on "/", or has one with the same unlisted parent as another mount.
func isChroot(mounts []Mount) bool {
	i := slices.IndexFunc(mounts, func(m Mount) bool { return m.Path == "/" })
	return i < 0 || slices.ContainsFunc(mounts, func(m Mount) bool {
		return m.ParentID == mounts[i].ParentID && m.ID != mounts[i].ID && m.ParentID != mounts[i].ID
	})
}

// A filter is the working state of FilterRelated. It holds the paths found so far at which a mount
// could affect a root: the roots themselves, and other paths that show the same directories.
type filter struct {
	paths []relatedPath
	// visibleDirs has, for each filesystem, the directories that are visible at or below the related
	// paths. Each is given by its path within the filesystem.
	visibleDirs map[device][]string
	tooManyDirs bool // set if one filesystem's list in visibleDirs has reached maxFilterSize
}

// A relatedPath selects the mounts at and above path, and with withSubmounts also those below path.
type relatedPath struct {
	path          string
	withSubmounts bool
}

// addPath adds a related path, unless an earlier path selects all the same mounts or the list is full.
func (f *filter) addPath(path string, withSubmounts bool) {
	selectsSameMounts := func(earlier relatedPath) bool {
		return earlier.withSubmounts && Within(path, earlier.path) || !withSubmounts && Within(earlier.path, path)
	}
	if len(f.paths) <= maxFilterSize && !slices.ContainsFunc(f.paths, selectsSameMounts) {
		f.paths = append(f.paths, relatedPath{path, withSubmounts})
	}
}

// addVisibleDir adds a directory of m's filesystem to visibleDirs, unless the directory is at or
// below one that is there already.
func (f *filter) addVisibleDir(m *Mount, pathInFS string) {
	known := f.visibleDirs[m.device()]
	f.tooManyDirs = f.tooManyDirs || len(known) == maxFilterSize
	if !f.tooManyDirs && !slices.ContainsFunc(known, func(dir string) bool { return Within(pathInFS, dir) }) {
		f.visibleDirs[m.device()] = append(known, pathInFS)
	}
}

// addOtherPaths adds every path at which some mount shows one of visibleDirs, or a part of one.
func (f *filter) addOtherPaths(mounts []Mount) {
	for i := range mounts {
		m := &mounts[i]
		for _, dir := range f.visibleDirs[m.device()] {
			switch {
			case Within(m.FSRoot, dir): // m shows dir, or something below dir.
				f.addPath(m.Path, true)
			case Within(dir, m.FSRoot): // m shows a directory above dir.
				f.addPath(Rebase(dir, m.FSRoot, m.Path), true)
			case m.IsNetwork(), m.PeerGroup != 0 && m.Master != 0:
				// m shows an unrelated directory of the filesystem, but m itself matters. MayForce
				// needs every mount of a network filesystem. And a mount that is both shared and a
				// slave passes unmounts on from its master to its own slaves.
				f.addPath(m.Path, false)
			}
		}
	}
}
