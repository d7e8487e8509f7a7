package kernel

// This file finds the mounts under a small root directory by walking the directory, without reading
// the mount table. The comment on List says when such a walk is used.

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A walk gives up when it exceeds one of these limits, and the mount table is read instead. Visiting
// a file costs about as much as reading one line of the table, and a directory or a mount about five
// lines. So a walk that gives up has wasted no more time than reading a table of 300 mounts.
const (
	maxWalkEntries = 128
	maxWalkDirs    = 24
	maxWalkMounts  = 8
)

// walkRoot finds the mounts at and below root by walking the directory, without entering any mount.
// If keepRoot is set, a mount on root itself is to stay, and the walk starts inside that mount. ok
// is false if the walk cannot give a reliable answer.
//
// An empty result proves that no entry of root is a mount point, by this path or any other.
// Otherwise the result holds the visible mounts, followed by the mount that contains them. The
// visible mounts may have child mounts, and may hide other mounts.
func walkRoot(t *worker.Task, root string, keepRoot bool) (mounts []mounttree.Mount, ok bool) {
	parent, name := mounttree.Split(root)
	if keepRoot {
		parent = root
		name = "."
	}
	dir, err := sys.OpenPathAbs(parent)
	if err != nil {
		return nil, false
	}
	defer dir.Close()
	containing, hasStatmount := t.Namespace.StatMount(dir)
	if !hasStatmount {
		containing.FSType, err = FSType(t, dir)
	}
	// Walk only filesystems that never wait for a server and that list every name that can be
	// mounted on.
	if err != nil || !mounttree.IsPlainLocal(containing.FSType) {
		return nil, false
	}
	var start unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &start)
	w := rootWalk{namespace: t.Namespace}
	defer w.close()
	switch {
	case !w.visit(dir, name, true):
		return nil, false
	case len(w.mounts) == 0:
		// A concurrent "mv root/b/d root/a/d" can move a mount from a directory that the walk has
		// yet to read into one that it has read. So trust an empty result only if no directory has
		// changed.
		return nil, !slices.ContainsFunc(w.dirs, func(d walkedDir) bool { return d.mayHaveChanged(start) })
	}
	// A mount whose parent is not the containing mount is stacked on a mount that the walk cannot see.
	stacked := slices.ContainsFunc(w.mounts, func(m mounttree.Mount) bool { return m.ParentID != containing.ID })
	return append(w.mounts, containing), hasStatmount && !stacked
}

// A rootWalk is the state of one call to walkRoot.
type rootWalk struct {
	namespace *sys.Namespace
	entries   int               // the number of directory entries read so far
	mounts    []mounttree.Mount // the mounts met so far
	dirs      []walkedDir       // the directories read so far, kept open to check them for changes
	buffer    [1024]byte        // the buffer for reading directory entries
}

func (w *rootWalk) close() {
	for _, d := range w.dirs {
		d.fd.Close()
	}
}

// visit records the mount on name in dir, or walks name if name is a directory with no mount on it.
// It returns false if the walk must give up.
func (w *rootWalk) visit(dir sys.FD, name string, mayBeDir bool) bool {
	pathFD, err := sys.OpenPathIfNotMountPoint(dir, name)
	switch {
	case err == unix.EXDEV: // A mount is visible on this entry.
		return len(w.mounts) < maxWalkMounts && w.addMount(dir, name)
	case err != nil:
		// A missing root has no mounts, and the root is the only name visited before any entry has
		// been read. Any other error ends the walk, including the EAGAIN for an entry that may be a
		// mount point by another path or in another namespace.
		return err == unix.ENOENT && w.entries == 0
	}
	defer pathFD.Close()
	if !mayBeDir {
		return true
	}
	subdir, err := sys.ReopenDir(pathFD)
	if err != nil {
		return err == unix.ENOTDIR
	}
	st, err := sys.Stat(subdir)
	w.dirs = append(w.dirs, walkedDir{subdir, st.Ctim})
	return err == nil && len(w.dirs) <= maxWalkDirs && w.visitEntries(subdir)
}

// addMount records the mount that is visible on name in dir. It returns false if the walk must give
// up, because statmount cannot describe the mount or because the mount is a network or FUSE mount.
// Unmounting such a mount may block, and the unmount loop needs the mount table to handle that.
func (w *rootWalk) addMount(dir sys.FD, name string) bool {
	fd, err := sys.OpenPath(dir, name)
	if err != nil {
		return false
	}
	defer fd.Close()
	m, ok := w.namespace.StatMount(fd)
	w.mounts = append(w.mounts, m)
	return ok && !m.IsNetwork()
}

// visitEntries visits every entry of dir, and returns false if the walk must give up. It reads all
// the names before it visits any, so that a directory with too many entries ends the walk early.
func (w *rootWalk) visitEntries(dir sys.FD) bool {
	var entries []sys.DirEntry
	err := sys.ReadDir(dir, w.buffer[:], func(entry sys.DirEntry) bool {
		entries = append(entries, entry)
		w.entries++
		return w.entries <= maxWalkEntries
	})
	if err != nil || w.entries > maxWalkEntries {
		return false
	}
	for _, entry := range entries {
		if !w.visit(dir, entry.Name, entry.MayBeDir()) {
			return false
		}
	}
	return true
}

// A walkedDir is an open directory, with the ctime that it had before the walk read its entries.
type walkedDir struct {
	fd    sys.FD
	ctime unix.Timespec
}

// mayHaveChanged reports whether the directory may have changed since the walk read it. start is
// the time at which the walk began.
func (d walkedDir) mayHaveChanged(start unix.Timespec) bool {
	switch st, err := sys.Stat(d.fd); {
	case err != nil || st.Ctim != d.ctime:
		return true
	case d.ctime.Nsec == 0:
		// ext4 with small inodes stores only whole seconds. If the ctime is from the second in which
		// the walk began, a further change in that second would have left the ctime the same.
		return d.ctime.Sec >= start.Sec
	}
	// Before Linux 6.13, all changes within one clock tick get the same ctime. So on those kernels
	// an unchanged ctime proves nothing unless it is older than the walk.
	return d.ctime.Nano() >= start.Nano() && !sys.KernelAtLeast(6, 13)
}
