package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

var (
	errIsFile   = fault.New(unix.ENOTEMPTY, "it is a file, and only empty directories are to be removed", "")
	errHasFiles = fault.New(unix.ENOTEMPTY, unix.ENOTEMPTY.Error(),
		"check the path; if it is right, its files were written while nothing was mounted there, and may be the only copy")
)

// isInUseElsewhere must be false before an entry is removed. Where it is a mount point only in other
// namespaces, rmdir and unlink succeed and detach those mounts, busy or not: see mount_namespaces(7).
func (w *walker) isInUseElsewhere(name string) bool {
	if w.DryRun || w.InUse != nil && len(w.InUse) == 0 {
		return false
	}
	if w.InUse == nil {
		if sys.MayBeMountedElsewhere(w.fd(), name) {
			w.needsInUse.Store(true)
		}
		return w.needsInUse.Load()
	}
	err := w.InUse[w.pathOf(name)]
	if err == nil || w.isMountPoint(name) {
		return false
	}
	w.fail(w.pathOf(name), err)
	w.at.stays.Store(true)
	return true
}

// removedIfEmpty spares an empty directory its listing. It needs no boundary
// check, since the kernel refuses to remove a mount point.
func (w *walker) removedIfEmpty(name string) bool {
	if w.DryRun || !w.mayChange() {
		return w.stopped()
	}
	if sys.Rmdir(w.fd(), name) != nil {
		return false
	}
	w.removed(name)
	return true
}

func (w *walker) removeEmptied(name string) {
	if err := w.apply(name, sys.Rmdir); err == unix.ENOTEMPTY || err == unix.EEXIST || err == unix.ENOTDIR {
		w.changed()
	} else if err != nil {
		w.failed(name, err)
	}
}

func (w *walker) removeFile(name string) {
	var err error
	switch {
	case w.keeping(name)&(rootpath.OnKeptPath|rootpath.KeptWhole) != 0: // a symlink that a kept path runs through
		w.at.stays.Store(true)
	case (w.DryRun || w.EmptyDirsOnly) && w.isMountPoint(name):
		err = unix.EXDEV
	case w.EmptyDirsOnly:
		err = errIsFile
	default:
		err = w.apply(name, sys.Unlink)
	}
	if err == unix.EISDIR {
		w.changed()
	} else if err != nil {
		w.failed(name, err)
	}
}

// removeAlone removes an entry that holds no data: an empty directory or file, a device node or the like.
func (w *walker) removeAlone(name string) {
	switch err := w.apply(name, sys.Rmdir); err {
	case nil:
	case unix.ENOTDIR:
		if err := refuseData(w.rootPin); err != nil {
			w.failed(name, err)
		} else {
			w.removeFile(name)
		}
	case unix.ENOTEMPTY, unix.EEXIST:
		w.failed(name, errHasFiles)
	default:
		w.failed(name, err)
	}
}

// refuseData does for a regular file what rmdir does for a directory, since unlink does not.
func refuseData(pin int) error {
	st, err := sys.Stat(pin)
	if err == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size > 0 {
		return ErrHasData
	}
	return err
}

// apply makes the system call that removes name, unless the walk has stopped.
func (w *walker) apply(name string, remove func(dir int, name string) error) error {
	return w.unlocking(name, func() (err error) {
		if w.isInUseElsewhere(name) || !w.mayChange() {
			return nil
		}
		if !w.DryRun {
			err = remove(w.fd(), name)
		}
		if err == nil {
			w.removed(name)
		}
		return err
	})
}

func (w *walker) removed(name string) {
	if !w.progress.Load() {
		w.progress.Store(true)
	}
	if w.OnEvent != nil {
		w.emit(Event{Path: w.pathOf(name)})
	}
}

// changed leaves the current directory to the next round.
func (w *walker) changed() {
	w.at.stays.Store(true)
	w.unsettled.Store(true)
}

func (w *walker) isMountPoint(name string) bool {
	mounted, _ := w.task.Namespace.IsMountPoint(w.fd(), name)
	return mounted
}

func (w *walker) failed(name string, err error) {
	if err == unix.ENOENT {
		w.unsettled.Store(true) // someone else was faster, or the filesystem is wrong
		return
	}
	isRoot := w.at.parent == nil
	switch {
	case err != unix.EXDEV && (isRoot && w.EmptyMountedRoot || !w.isMountPoint(name)):
		w.fail(w.describe(name).Explain(err))
	case w.keeping(name) != 0 && !isRoot: // a mount that holds a kept path stays whole
	case w.Unmounted[w.pathOf(name)]:
		w.removed(name)
		return
	default:
		w.fail(w.pathOf(name), w.BoundaryError())
	}
	w.at.stays.Store(true)
}

func (w *walker) describe(name string) diagnose.Entry {
	e := diagnose.Entry{
		Task: w.task, Root: w.Root.Path, FSType: w.Root.FSType, Path: w.pathOf(name), Dir: w.fd(), InTree: w.at.parent != nil,
		OpenPath: func() (int, error) { return w.pinEntry(name) }, KeepDir: w.KeepDir, Unlock: w.Unlock, AfterUnmount: w.AfterUnmount,
	}
	if w.at.snapshot != nil {
		e.Snapshot = w.at.snapshot.path
	}
	return e
}
