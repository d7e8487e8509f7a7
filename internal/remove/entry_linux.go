package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

// This file removes single entries. Only walker.delete makes the system call that deletes.

// skipIfInUseElsewhere reports whether name must be skipped because another mount namespace has, or
// may have, a mount on it that is in use. It must return false before any entry is removed.
//
// The kernel refuses to remove only the mount points of the calling thread's own namespace. If an
// entry is a mount point only in other namespaces, such as a container's, then rmdir and unlink
// succeed and detach the mounts there, even busy ones. See mount_namespaces(7), and vfs_rmdir in
// fs/namei.c.
func (w *walker) skipIfInUseElsewhere(name string, mayBeDir bool) bool {
	inUse := w.InUseElsewhere
	nothingInUse := inUse != nil && len(inUse) == 0
	if w.DryRun || nothingInUse {
		return false
	}
	if inUse == nil {
		// The caller has not searched the other namespaces yet. If this entry may be a mount point
		// there, stop the whole removal, so that Run asks the caller to search.
		if (mayBeDir || !w.Surveyed) && sys.MayBeMountedElsewhere(w.dir.fd, name) {
			w.needsScan.Store(true)
		}
		return w.needsScan.Load()
	}
	// An entry that is also a mount point in this namespace need not be skipped. The kernel refuses to
	// remove that entry, and settle then treats it like any other mount point.
	err := inUse[w.pathOf(name)]
	if err == nil || w.isMountPoint(name) {
		return false
	}
	w.addFailure(w.pathOf(name), err)
	w.dir.stays.Store(true)
	return true
}

// removeFile unlinks name, which is not a directory, unless name is kept or the request forbids
// deleting files.
func (w *walker) removeFile(name string) {
	switch {
	case w.markOf(name)&(rootpath.OnKeptPath|rootpath.KeptWhole) != 0:
		// The entry is kept itself, or is a symlink that a kept path leads through.
		w.keep(name)
	case (w.DryRun || w.EmptyDirsOnly) && w.isMountPoint(name):
		// These two modes never call unlink, so no EBUSY would reveal that the file is a mount point.
		w.fail(name, unix.EXDEV)
	case w.EmptyDirsOnly:
		w.fail(name, errIsFile)
	default:
		w.settle(name, w.removeEntry(name, false))
	}
}

// removeIfNoData removes the top entry, name, only if no data is lost by that: the entry must be an
// empty directory, an empty regular file, or a special file such as a device node.
func (w *walker) removeIfNoData(name string) {
	err := w.removeEntry(name, true)
	switch err {
	case unix.ENOTEMPTY, unix.EEXIST:
		err = errHasFiles
	case unix.ENOTDIR:
		if err = checkNoData(w.top.pathFD); err == nil {
			w.removeFile(name)
		}
	}
	w.settle(name, err)
}

// checkNoData returns ErrHasData if pathFD is a regular file that is not empty. rmdir refuses a
// directory that is not empty, but unlink has no such check for a file.
func checkNoData(pathFD sys.FD) error {
	st, err := sys.Stat(pathFD)
	if err == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size > 0 {
		return ErrHasData
	}
	return err
}

// removeEntry deletes name unless it is in use in another mount namespace, unlocking it if need be.
func (w *walker) removeEntry(name string, isDir bool) error {
	return w.withUnlock(name, func() error {
		if w.skipIfInUseElsewhere(name, isDir) {
			return nil
		}
		return w.delete(name, isDir)
	})
}

// delete calls rmdir, or else unlink, on name, and returns the error of that call. It returns nil
// without removing anything if the walker has stopped. A dry run only reports the removal.
func (w *walker) delete(name string, isDir bool) (err error) {
	switch {
	case !w.mayChange():
		return nil
	case w.DryRun:
	case isDir:
		err = sys.Rmdir(w.dir.fd, name)
	default:
		err = sys.Unlink(w.dir.fd, name)
	}
	if err == nil {
		w.noteRemoved(name)
	}
	return err
}

// noteRemoved records that the round has removed an entry, and sends the event for name.
func (w *walker) noteRemoved(name string) {
	if !w.removedAny.Load() {
		w.removedAny.Store(true)
	}
	w.Gone.add(w.dir.id, name)
	if w.OnEvent != nil {
		w.emit(Event{Path: w.pathOf(name)})
	}
}

// isMountPoint reports whether a mount is visible on name. It returns false if the check fails.
func (w *walker) isMountPoint(name string) bool {
	mounted, _ := w.task.Namespace.IsMountPoint(w.dir.fd, name)
	return mounted
}

// settle deals with the result of opening or removing name.
func (w *walker) settle(name string, err error) {
	switch err {
	case nil:
	case unix.ENOENT:
		// Either another process removed the entry first, or the filesystem lists an entry that it
		// cannot look up. Another round shows whether the entry is really gone.
		w.treeChanged.Store(true)
	case unix.ENOTEMPTY, unix.EEXIST, unix.ENOTDIR, unix.EISDIR:
		// The directory has entries that the walk did not see, or a file and a directory have changed
		// places. Leave it to the next round.
		w.dir.stays.Store(true)
		w.treeChanged.Store(true)
	default:
		w.fail(name, err)
	}
}

// fail records that name could not be removed, unless it is a mount point that was expected. The current
// directory then stays.
func (w *walker) fail(name string, err error) {
	isTop := w.isAboveTop()
	// With EmptyMountedRoot the root is allowed to be a mount point, so that does not explain err.
	mountIsAllowed := isTop && w.EmptyMountedRoot
	stoppedByMount := err == unix.EXDEV || !mountIsAllowed && w.isMountPoint(name)
	switch {
	case !stoppedByMount:
		w.addFailure(w.explain(name, err))
	case w.markOf(name) != 0 && !isTop:
		// A mount that contains a kept path stays with all its contents, and that is not a failure.
		w.keep(name)
	case w.Unmounted[w.pathOf(name)]:
		// This is a dry run, and a real run would have unmounted and removed this mount point.
		w.noteRemoved(name)
		return
	default:
		w.addFailure(w.pathOf(name), w.BoundaryError())
	}
	w.dir.stays.Store(true)
}
