package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

// This file removes single entries. Throughout, name is an entry of the walker's current directory.
// Only tryRmdir and removeEntry make the system call that deletes.

var errIsFile = fault.New(unix.ENOTEMPTY, "it is a file, and only empty directories are to be removed", "")

// skipIfInUseElsewhere reports whether name must be skipped because another mount namespace has, or
// may have, a mount on it that is in use. It must return false before any entry is removed.
//
// The kernel refuses to remove only the mount points of the calling thread's own namespace. If an
// entry is a mount point only in other namespaces, such as a container's, then rmdir and unlink
// succeed and detach the mounts there, even busy ones. See mount_namespaces(7), and vfs_rmdir in
// fs/namei.c.
func (w *walker) skipIfInUseElsewhere(name string, mayBeDir bool) bool {
	inUse := w.request.InUseElsewhere
	nothingInUse := inUse != nil && len(inUse) == 0
	if w.request.DryRun || nothingInUse {
		return false
	}
	if inUse == nil {
		// The caller has not searched the other namespaces yet. If this entry may be a mount point
		// there, stop the whole removal, so that Run asks the caller to search.
		if (mayBeDir || !w.request.Surveyed) && sys.MayBeMountedElsewhere(w.currentFD(), name) {
			w.removal.needsScan.Store(true)
		}
		return w.removal.needsScan.Load()
	}
	// An entry that is also a mount point in this namespace need not be skipped. The kernel refuses to
	// remove that entry, and handleFailure then treats it like any other mount point.
	err := inUse[w.pathOf(name)]
	if err == nil || w.isMountPoint(name) {
		return false
	}
	w.removal.addFailure(w.pathOf(name), err)
	w.current.stays.Store(true)
	return true
}

// tryRmdir tries to remove name as an empty directory, which saves opening and reading it. It returns
// true if the caller has nothing more to do, because name was removed or the walker has stopped.
//
// No check for a mount is needed here, because rmdir(2) fails with EBUSY on a mount point.
func (w *walker) tryRmdir(name string) bool {
	if w.request.DryRun || !w.mayChange() {
		return w.stopped()
	}
	if sys.Rmdir(w.currentFD(), name) != nil {
		return false
	}
	w.noteRemoved(name)
	return true
}

// removeEmptiedDir removes the directory name after the walker has removed its contents.
func (w *walker) removeEmptiedDir(name string) {
	switch err := w.removeEntry(name, true); err {
	case nil:
	case unix.ENOTEMPTY, unix.EEXIST, unix.ENOTDIR:
		// The directory has entries that the walk did not see, or a file has replaced the directory.
		w.retryNextRound()
	default:
		w.handleFailure(name, err)
	}
}

// removeFile unlinks name, which is not a directory, unless name is kept or the request forbids
// deleting files.
func (w *walker) removeFile(name string) {
	var err error
	switch {
	case w.keepReason(name)&(rootpath.OnKeptPath|rootpath.KeptWhole) != 0:
		// The entry is kept itself, or is a symlink that a kept path leads through.
		w.current.stays.Store(true)
	case (w.request.DryRun || w.request.EmptyDirsOnly) && w.isMountPoint(name):
		// These two modes never call unlink, so no EBUSY would reveal that the file is a mount point.
		err = unix.EXDEV
	case w.request.EmptyDirsOnly:
		err = errIsFile
	default:
		err = w.removeEntry(name, false)
	}
	if err == unix.EISDIR { // A directory has replaced the file.
		w.retryNextRound()
	} else if err != nil {
		w.handleFailure(name, err)
	}
}

// removeIfNoData removes the top entry, name, only if no data is lost by that: the entry must be an
// empty directory, an empty regular file, or a special file such as a device node.
func (w *walker) removeIfNoData(name string) {
	switch err := w.removeEntry(name, true); err {
	case nil:
	case unix.ENOTDIR:
		if err := checkNoData(w.round.top.pathFD); err != nil {
			w.handleFailure(name, err)
		} else {
			w.removeFile(name)
		}
	case unix.ENOTEMPTY, unix.EEXIST:
		w.handleFailure(name, errHasFiles)
	default:
		w.handleFailure(name, err)
	}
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

// removeEntry makes the last safety checks and then calls rmdir, or else unlink, on
// name. It returns the error of that call. It returns nil without removing anything if name is in
// use in another mount namespace or the walker has stopped. A dry run only reports the removal.
func (w *walker) removeEntry(name string, isDir bool) error {
	remove := sys.Unlink
	if isDir {
		remove = sys.Rmdir
	}
	return w.withUnlock(name, func() (err error) {
		if w.skipIfInUseElsewhere(name, isDir) || !w.mayChange() {
			return nil
		}
		if !w.request.DryRun {
			err = remove(w.currentFD(), name)
		}
		if err == nil {
			w.noteRemoved(name)
		}
		return err
	})
}

// noteRemoved records that the round has removed an entry, and sends the event for name.
func (w *walker) noteRemoved(name string) {
	if !w.round.removedAny.Load() {
		w.round.removedAny.Store(true)
	}
	if w.request.OnEvent != nil {
		w.round.emit(Event{Path: w.pathOf(name)})
	}
}

// retryNextRound leaves the current directory in place for now, and makes sure that another round
// follows. It is called when the directory's contents are not what the walker had read.
func (w *walker) retryNextRound() {
	w.current.stays.Store(true)
	w.round.treeChanged.Store(true)
}

// isMountPoint reports whether a mount is visible on name. It returns false if the check fails.
func (w *walker) isMountPoint(name string) bool {
	mounted, _ := w.task.Namespace.IsMountPoint(w.currentFD(), name)
	return mounted
}

// handleFailure deals with an error from opening or removing name. In most cases it records a failure
// and marks the current directory as staying.
func (w *walker) handleFailure(name string, err error) {
	if err == unix.ENOENT {
		// Either another process removed the entry first, or the filesystem lists an entry that it
		// cannot look up. Another round shows whether the entry is really gone.
		w.round.treeChanged.Store(true)
		return
	}
	isTop := w.isAboveTop()
	// With EmptyMountedRoot the root is allowed to be a mount point, so that does not explain err.
	mountIsAllowed := isTop && w.request.EmptyMountedRoot
	stoppedByMount := err == unix.EXDEV || !mountIsAllowed && w.isMountPoint(name)
	switch {
	case !stoppedByMount:
		w.removal.addFailure(w.diagnoseEntry(name).Explain(err))
	case w.keepReason(name) != 0 && !isTop:
		// A mount that contains a kept path stays with all its contents, and that is not a failure.
	case w.request.Unmounted[w.pathOf(name)]:
		// This is a dry run, and a real run would have unmounted and removed this mount point.
		w.noteRemoved(name)
		return
	default:
		w.removal.addFailure(w.pathOf(name), w.request.BoundaryError())
	}
	w.current.stays.Store(true)
}

// diagnoseEntry collects what package diagnose needs to explain why name could not be removed.
func (w *walker) diagnoseEntry(name string) diagnose.Entry {
	entry := diagnose.Entry{
		Task:         w.task,
		Root:         w.request.Root.Path,
		FSType:       w.request.Root.FSType,
		Path:         w.pathOf(name),
		ParentFD:     w.currentFD(),
		InTree:       !w.isAboveTop(),
		OpenPath:     func() (sys.FD, error) { return w.openEntryPath(name) },
		KeepDir:      w.request.KeepDir,
		Unlock:       w.request.Unlock,
		AfterUnmount: w.request.AfterUnmount,
	}
	if w.current.snapshot != nil {
		entry.Snapshot = w.current.snapshot.path
	}
	return entry
}
