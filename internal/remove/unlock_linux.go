package remove

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

func isLocked(err error) bool { return err == unix.EACCES || err == unix.EPERM }

// unlocking runs a step on name and, if the caller asked for it, lifts one lock
// after another for as long as a lock is what stops the step.
func (w *walker) unlocking(name string, step func() error) error {
	const locks = 4 // the mode and the flags, of the directory and of the entry
	err := step()
	for n := 0; n < locks && isLocked(err) && w.Unlock && !w.DryRun && w.unlockOne(name); n++ {
		err = step()
	}
	return err
}

func (w *walker) unlockOne(name string) bool {
	if !w.mayChange() {
		return false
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
	changed := w.task.View.ClearLockFlags(fd) || w.task.View.GrantOwnerAccess(fd)
	if changed && w.OnEvent != nil {
		w.emit(Event{Path: path, Unlocked: true})
	}
	return changed
}
