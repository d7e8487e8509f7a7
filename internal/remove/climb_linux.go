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
	fd      sys.FD // an O_PATH descriptor of the ancestor, if the walker has a shortcut
	pathLen int    // walker.path[:pathLen] is the ancestor's path
	failed  bool   // opening a shortcut has failed, as it does without openat2, so do not try again
}

// reopenParent reopens the parent of the current directory, and reports whether that succeeded. It
// fails if the directory that it opens is not the one that the walker came down through, as happens
// when the current directory has been moved elsewhere.
func (w *walker) reopenParent() bool {
	parent := w.dir.parent
	fd, id, err := reopen(w.openParent())
	if err != nil || id != parent.id {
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

// openParent returns an O_PATH descriptor of the current directory's parent, from a shortcut if the tree
// is very deep and otherwise through "..". The caller must check that it is the expected directory.
func (w *walker) openParent() (sys.FD, error) {
	end, s := w.dir.parent.pathLen, &w.shortcut
	if end-w.base.pathLen > deepPathBytes && !s.failed {
		if !s.fd.IsOpen() || s.pathLen >= end || end-s.pathLen > 2*shortcutBytes {
			s.pathLen = bytes.LastIndexByte(w.path[:end-shortcutBytes], '/')
			s.failed = s.fd.Replace(sys.OpenPathBelow(w.base.fd, string(w.path[w.base.pathLen+1:s.pathLen]))) != nil
		}
		if fd, err := sys.OpenPathBelow(s.fd, string(w.path[s.pathLen+1:end])); err == nil {
			return fd, nil
		}
	}
	return w.task.Namespace.OpenPathInMount(w.dir.fd, "..")
}
