package remove

import (
	"bytes"
	"io"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// This file reopens the directories that a walker closed on its way down to save descriptors.
//
// The usual way is to open "..". On a bind mount of a subdirectory, however, the kernel checks after
// each ".." that the result is still inside the mount, which takes one step for every level above
// (path_connected in fs/namei.c). Climbing 100,000 levels would take minutes. So in a very deep tree
// the walker keeps a nearby ancestor open, and opens each parent downward from that ancestor.

const (
	// deepPathBytes is the length of path, counted from the walker's base, beyond which the walker
	// opens a parent from a shortcut instead of through "..".
	deepPathBytes = 4096
	// shortcutBytes is roughly how far above the wanted directory a new shortcut is opened, in bytes
	// of path.
	shortcutBytes = 1024
)

// A shortcut is an ancestor of the current directory that the walker keeps open, in order to open the
// directories below that ancestor by a short relative path.
type shortcut struct {
	fd      sys.FD // an O_PATH descriptor of the ancestor
	pathLen int    // walker.path[:pathLen] is the ancestor's path
}

// reopenParent reopens the parent of the current directory, and reports whether that succeeded. It
// fails if the directory that it opens is not the one that the walker came down through, as happens
// when the current directory has been moved elsewhere.
func (w *walker) reopenParent() bool {
	parent := w.current.parent
	fd, err := w.openParent()
	if err != nil {
		return false
	}
	if id, err := sys.FileAt(fd, ""); err != nil || id != parent.id {
		fd.Close()
		return false
	}
	// Continue reading where the walker left off. On some filesystems deleting entries shifts the
	// offsets, so this seek skips entries. The next round removes the entries that were skipped.
	if _, err := unix.Seek(fd.Int(), parent.resumeOffset, io.SeekStart); err != nil {
		parent.fullyRead = true
	}
	parent.fd = fd
	return true
}

// openParent opens the parent of the current directory for reading, from a shortcut if the tree is
// very deep and otherwise through "..". The caller must check that the result is the expected directory.
func (w *walker) openParent() (sys.FD, error) {
	parentPathLen := len(w.path) - len(w.current.name) - 1
	isDeep := parentPathLen-w.basePathLen > deepPathBytes
	if isDeep && w.ensureShortcut(parentPathLen) {
		relative := string(w.path[w.shortcut.pathLen+1 : parentPathLen])
		if pathFD, err := sys.OpenPathBelow(w.shortcut.fd, relative); err == nil {
			defer pathFD.Close()
			return sys.ReopenDir(pathFD)
		}
	}
	return w.task.Namespace.OpenDirInMount(w.current.fd, "..")
}

// ensureShortcut makes w.shortcut an ancestor that is a little above the directory
// w.path[:targetPathLen], and reports whether it succeeded. It always fails on kernels without openat2.
func (w *walker) ensureShortcut(targetPathLen int) bool {
	if s := w.shortcut; s != nil && s.pathLen < targetPathLen && targetPathLen-s.pathLen <= 2*shortcutBytes {
		return true
	}
	w.closeShortcut()
	if w.shortcutFailed {
		return false
	}
	pathLen := bytes.LastIndexByte(w.path[:targetPathLen-shortcutBytes], '/')
	fd, err := sys.OpenPathBelow(w.baseFD, string(w.path[w.basePathLen+1:pathLen]))
	if err != nil {
		w.shortcutFailed = true
		return false
	}
	w.shortcut = &shortcut{fd: fd, pathLen: pathLen}
	return true
}

func (w *walker) closeShortcut() {
	if w.shortcut != nil {
		w.shortcut.fd.Close()
		w.shortcut = nil
	}
}
