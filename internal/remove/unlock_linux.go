package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// This file implements Request.Unlock. A lock here is a setting that forbids deletion: a directory
// mode that denies the owner access, the immutable or append-only flag (chattr +i, chattr +a), or the
// read-only flag of a btrfs subvolume. A lock is cleared only after a system call has failed.

// mayBeLocked reports whether err is one of the errors that a lock can cause.
func mayBeLocked(err error) bool { return err == unix.EACCES || err == unix.EPERM || err == unix.EROFS }

// withUnlock calls step, which opens or removes the entry name, and returns the last error of step.
// With Request.Unlock, each time that step fails in a way that a lock can cause, withUnlock clears one
// lock and calls step again.
func (w *walker) withUnlock(name string, step func() error) error {
	// Five locks can apply to one entry: the entry's mode and flags, the mode and flags of the
	// directory that contains the entry, and a read-only subvolume around both.
	const maxLocks = 5
	err := step()
	if !w.Unlock || w.DryRun {
		return err
	}
	for range maxLocks {
		if !mayBeLocked(err) || !w.clearOneLock(name, err) {
			break
		}
		err = step()
	}
	return err
}

// clearOneLock clears one lock that may have caused err for the entry name, and reports whether it
// changed anything.
func (w *walker) clearOneLock(name string, err error) bool {
	if !w.mayChange() {
		return false
	}
	if err == unix.EROFS {
		return w.unlockSnapshot()
	}
	// Try the current directory before the entry, but never change the directory that contains the top
	// entry, because that directory is outside the tree.
	if !w.isAboveTop() && w.unlockInode(w.dir.fd, string(w.path)) {
		return true
	}
	pathFD, err := w.openPath(name)
	if err != nil {
		return false
	}
	defer pathFD.Close()
	return w.unlockInode(pathFD, w.pathOf(name))
}

// unlockInode clears the immutable and append-only flags of fd. If that changes nothing and fd is a
// directory, it gives the owner full access instead. It reports whether it changed anything.
func (w *walker) unlockInode(fd sys.FD, path string) bool {
	changed := w.task.Namespace.ClearLockFlags(fd) || w.task.Namespace.GrantOwnerAccess(fd)
	if changed {
		w.emit(Event{Path: path, Unlocked: true})
	}
	return changed
}

// recordSnapshot records which read-only btrfs subvolume, if any, contains the directory that the
// walker has just entered. A subvolume that begins outside the tree being deleted is never recorded,
// and is therefore never made writable. The read-only flag prevents removals at any depth, but is
// cleared on the subvolume's top directory.
func (w *walker) recordSnapshot() {
	dir := w.dir
	switch {
	case w.Root.FSType != "btrfs":
	case dir.id.Inode != sys.SubvolumeInode: // An ordinary directory is in its parent's subvolume.
		dir.snapshot = dir.parent.snapshot
	case sys.IsReadOnlySubvolume(dir.fd):
		dir.snapshot = dir
	}
}

// unlockSnapshot makes the read-only subvolume that contains the current directory writable, and
// reports whether it changed anything. It reaches the subvolume's top directory through "..", because
// the walker may have closed that directory.
func (w *walker) unlockSnapshot() bool {
	subvolume := w.dir.snapshot
	if subvolume == nil {
		return false
	}
	fd, err := sys.Dup(w.dir.fd)
	for up := w.dir.depth - subvolume.depth; up > 0 && err == nil; up-- {
		err = fd.Replace(w.task.Namespace.OpenPathInMount(fd, ".."))
	}
	fd, id, err := reopen(fd, err)
	if err != nil {
		return false
	}
	defer fd.Close()
	// If a directory has been moved meanwhile, ".." may have led to a subvolume outside the tree.
	if id != subvolume.id {
		return false
	}
	changed := sys.MakeSubvolumeWritable(fd)
	if changed {
		w.emit(Event{Path: string(w.path[:subvolume.pathLen]), Unlocked: true})
	}
	return changed
}
