package remove

import (
	"bytes"
	"io"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// A descriptor follows its directory when that is moved out of the tree, and no
// system call unlinks only "if still below". So a walker checks its place on
// entering a directory and again every few removals.
const (
	checkEvery  = 16
	checkLevels = 64
)

var upward = strings.Repeat("../", checkLevels)

func (w *walker) stopped() bool { return w.lost || w.needsInUse.Load() || w.task.Ctx.Err() != nil }

// mayChange must be true right before each change to the tree.
func (w *walker) mayChange() bool {
	if w.unchecked == 0 && !w.stopped() {
		if w.unchecked = checkEvery; !w.inPlace() {
			w.loseWay()
		}
	}
	w.unchecked--
	w.task.NoteProgress()
	return !w.stopped()
}

func (w *walker) loseWay() {
	w.lost = true
	w.base.stays.Store(true)
	w.unsettled.Store(true)
}

// inPlace reports whether the root still has its name, and going up still leads
// where the walk came from.
func (w *walker) inPlace() bool {
	if w.at.parent == nil {
		return true
	}
	if id, err := sys.FileAt(w.rootParent, w.rootName); err != nil || id != w.rootID {
		return false
	}
	ancestor, levels := w.at, 0
	for ; ancestor.parent.parent != nil && levels < checkLevels; levels++ {
		ancestor = ancestor.parent
	}
	// On a bind mount each ".." costs the kernel a step for every level above it, so
	// deeper than this only the climb checks.
	if levels == 0 || ancestor.parent.parent != nil {
		return true
	}
	id, err := sys.FileAt(w.fd(), upward[:3*levels-1])
	if err == unix.EACCES {
		// In a directory that cannot be searched, nothing can be removed either.
		_, err = sys.FileAt(w.fd(), ".")
		return err == unix.EACCES
	}
	return err == nil && id == ancestor.id
}

// reopenParent climbs one level, and checks that it arrives where it left.
func (w *walker) reopenParent() bool {
	parent := w.at.parent
	fd, err := w.openParent()
	if err != nil {
		return false
	}
	if id, err := sys.FileAt(fd, ""); err != nil || id != parent.id {
		sys.Close(fd)
		return false
	}
	// Where removals shift the offsets this skips entries; the next round gets them.
	if _, err := unix.Seek(fd, parent.resume, io.SeekStart); err != nil {
		parent.listed = true
	}
	parent.fd = fd
	return true
}

const (
	// On a bind mount ".." costs the kernel a step for every level above it, which
	// makes climbing 100,000 levels take minutes. Below a path of this many bytes a
	// walker comes down again from a directory that it holds instead.
	deepBytes = 4096
	// shortcutBytes is how far above the walker that directory is chosen.
	shortcutBytes = 1024
)

// A shortcut is an open ancestor. Its path is the first end bytes of the walker's.
type shortcut struct{ fd, end int }

// openParent opens what should be the parent of the current directory.
func (w *walker) openParent() (int, error) {
	if end := len(w.path) - len(w.at.name) - 1; end-w.baseEnd > deepBytes && w.placeShortcut(end) {
		if pin, err := sys.OpenPathBelow(w.shortcut.fd, string(w.path[w.shortcut.end+1:end])); err == nil {
			defer sys.Close(pin)
			return sys.ReopenDir(pin)
		}
	}
	return w.task.Namespace.OpenDirInMount(w.at.fd, "..")
}

// placeShortcut makes sure that the shortcut is a little above the path that ends at end.
func (w *walker) placeShortcut(end int) bool {
	if s := w.shortcut; s != nil && s.end < end && end-s.end <= 2*shortcutBytes {
		return true
	}
	if w.dropShortcut(); w.noShortcuts {
		return false
	}
	end = bytes.LastIndexByte(w.path[:end-shortcutBytes], '/')
	fd, err := sys.OpenPathBelow(w.baseFD, string(w.path[w.baseEnd+1:end]))
	if w.noShortcuts = err != nil; err == nil {
		w.shortcut = &shortcut{fd, end}
	}
	return err == nil
}

func (w *walker) dropShortcut() {
	if w.shortcut != nil {
		sys.Close(w.shortcut.fd)
		w.shortcut = nil
	}
}
