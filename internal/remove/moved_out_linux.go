package remove

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// This file notices when a directory is moved out of the tree while a walker is inside it:
//
//	mv /the/root/data /srv/saved
//
// The walker's descriptor follows the directory, so the walker would go on deleting in /srv/saved.
// Linux has no system call that unlinks an entry only if it is still below a given directory. So a
// walker checks where it is before its first change in a directory that it has entered, and again at
// intervals. That limits the loss, but cannot rule it out.

const (
	// changesPerCheck is how many changes a walker makes after one call of isStillInTree. It is
	// therefore the most entries that each walker can delete from a directory that was moved out,
	// down to a depth of maxCheckedDepth.
	changesPerCheck = 16
	// maxCheckedDepth is the greatest depth below the top entry at which isStillInTree follows ".."
	// all the way up.
	maxCheckedDepth = 64
)

// dotDots is "../../../" and so on. A prefix of it is the relative path to an ancestor.
var dotDots = strings.Repeat("../", maxCheckedDepth)

// stopped reports whether the walker must make no more changes: its directory may have been moved out,
// the removal needs Request.InUseElsewhere, or the context has ended.
func (w *walker) stopped() bool {
	return w.movedOut || w.needsScan.Load() || w.task.Ctx.Err() != nil
}

// mayChange reports whether the walker may make one more change to the tree. It must be called, and
// return true, right before each removal or unlock. This is what keeps a destructive system call from
// starting after the context has ended, or long after a directory was moved out.
func (w *walker) mayChange() bool {
	if w.changesUntilCheck == 0 && !w.stopped() {
		w.changesUntilCheck = changesPerCheck
		if !w.isStillInTree() {
			w.stopAsMovedOut()
		}
	}
	w.changesUntilCheck--
	w.task.NoteProgress()
	return !w.stopped()
}

// stopAsMovedOut stops this walker, because it cannot confirm that it is still inside the tree. The
// next round starts again from the top entry and removes whatever is in the tree then.
func (w *walker) stopAsMovedOut() {
	w.movedOut = true
	w.base.stays.Store(true)
	w.treeChanged.Store(true)
}

// isStillInTree reports whether the current directory still appears to be inside the tree. It checks
// that the top entry has not been renamed or replaced, and that following ".." from the current
// directory still arrives at the top entry.
func (w *walker) isStillInTree() bool {
	if w.isAboveTop() {
		return true
	}
	if id, err := sys.FileAt(w.top.parentFD, w.top.name); err != nil || id != w.top.id {
		return false
	}
	// Below maxCheckedDepth the ".." check is skipped, because it is too slow on a bind mount (see
	// climb_linux.go). There only reopenParent notices a move, when the walker climbs back up.
	depth := w.dir.depth - 1
	if depth == 0 || depth > maxCheckedDepth {
		return true
	}
	id, err := sys.FileAt(w.dir.fd, dotDots[:len("../")*depth-1])
	if err == unix.EACCES {
		// Some directory on the way up lacks search permission. If the current directory lacks it, the
		// walker can safely go on, because the kernel refuses to remove entries from it too.
		_, err = sys.FileAt(w.dir.fd, ".")
		return err == unix.EACCES
	}
	return err == nil && id == w.top.id
}
