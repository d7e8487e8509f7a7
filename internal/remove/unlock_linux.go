package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

func isLocked(err error) bool { return isDenial(err) || err == unix.EROFS }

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
	return w.task.View.PinInMount(w.fd(), name)
}

func (w *walker) unlock(fd int, path string) bool {
	return w.unlocked(path, w.task.View.ClearLockFlags(fd) || w.task.View.GrantOwnerAccess(fd))
}

func (w *walker) unlocked(path string, changed bool) bool {
	if changed && w.OnEvent != nil {
		w.emit(Event{Path: path, Unlocked: true})
	}
	return changed
}
