package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

func isLocked(err error) bool { return err == unix.EACCES || err == unix.EPERM || err == unix.EROFS }

// unlocking runs a step on name and, if the caller asked for it, lifts one lock
// after another for as long as a lock is what stops the step.
func (w *walker) unlocking(name string, step func() error) error {
	const locks = 5 // the mode and the flags, of the directory and of the entry, and a snapshot around them
	err := step()
	for n := 0; n < locks && isLocked(err) && w.Unlock && !w.DryRun && w.unlockOne(name, err); n++ {
		err = step()
	}
	return err
}

func (w *walker) unlockOne(name string, err error) bool {
	if !w.mayChange() {
		return false
	}
	if err == unix.EROFS {
		return w.unlockSnapshot()
	}
	if inTree := w.at.parent != nil; inTree && w.unlock(w.fd(), string(w.path)) {
		return true
	}
	pin, err := w.pinEntry(name)
	if err != nil {
		return false
	}
	defer sys.Close(pin)
	return w.unlock(pin, w.pathOf(name))
}

func (w *walker) pinEntry(name string) (int, error) {
	if w.at.parent == nil {
		return sys.Dup(w.rootPin)
	}
	return w.task.Namespace.OpenPathInMount(w.fd(), name)
}

func (w *walker) unlock(fd int, path string) bool {
	return w.unlocked(path, w.task.Namespace.ClearLockFlags(fd) || w.task.Namespace.GrantOwnerAccess(fd))
}

func (w *walker) unlocked(path string, changed bool) bool {
	if changed && w.OnEvent != nil {
		w.emit(Event{Path: path, Unlocked: true})
	}
	return changed
}

// A snapshot is a btrfs subvolume of the tree that was read-only when the walk entered it.
// The lock is on its top directory, and stops removals at any depth.
type snapshot struct {
	top  *directory
	path string
}

// noteSnapshot is called on entering a directory.
func (w *walker) noteSnapshot() {
	switch d := w.at; {
	case w.Root.FSType != "btrfs":
	case d.id.Inode != sys.SubvolumeInode:
		d.snapshot = d.parent.snapshot
	case sys.IsReadOnlySubvolume(d.fd):
		d.snapshot = &snapshot{d, string(w.path)}
	}
}

// unlockSnapshot climbs to the top, since the walk keeps only a few levels open.
func (w *walker) unlockSnapshot() bool {
	s := w.at.snapshot
	if s == nil {
		return false
	}
	fd, err := sys.Dup(w.fd())
	for d := w.at; d != s.top && err == nil; d = d.parent {
		below := fd
		fd, err = w.task.Namespace.OpenDirInMount(below, "..")
		sys.Close(below)
	}
	if err != nil {
		return false
	}
	defer sys.Close(fd)
	if id, err := sys.FileAt(fd, ""); err != nil || id != s.top.id { // moved out since
		return false
	}
	return w.unlocked(s.path, sys.MakeSubvolumeWritable(fd))
}
