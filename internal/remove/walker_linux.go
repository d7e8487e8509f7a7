package remove

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

const (
	// openLevels is how many of its innermost directories a walker keeps open. The walker closes the
	// directories above those and reopens them on the way back up, so that a tree of any depth needs
	// only a fixed number of descriptors.
	openLevels = 3
	// batchBytes is the size of the buffer for one getdents call.
	batchBytes = 32 << 10
)

// A directory is a directory that a walker has entered and not yet left. The parent links form the
// walker's stack. Only that walker changes the directory's own fields, so they need no lock.
type directory struct {
	parent  *directory // the walker never goes above its base
	pathLen int        // walker.path[:pathLen] is the directory's path
	// depth is 1 for the top entry, and 0 for the directory that contains the top entry. That directory
	// is outside the tree being removed, and the walker touches no other entry in it.
	depth        int
	id           sys.FileID // the device and inode number that the directory had when it was entered
	containsKept bool       // paths below this directory may be marked
	snapshot     *directory // the top of the read-only btrfs subvolume that the directory is in, or nil

	fd           sys.FD // open for reading, unless the walker is far below
	resumeOffset int64  // where to continue reading entries after the directory is reopened
	fullyRead    bool   // there are no more entries to read in this round

	*work
}

// work is the part of a directory that its walker shares with the helpers that it starts there.
type work struct {
	mu      sync.Mutex
	subdirs []string // the queue of possible subdirectories that are still to be removed, guarded by mu

	helpers sync.WaitGroup // counts the helpers that take work from subdirs
	// stays is set if this round must not try to remove the directory, for example because an entry in
	// it is kept or could not be removed. A failure deep in the tree is then reported once, and not
	// again as ENOTEMPTY for every directory above it.
	stays atomic.Bool
}

// setSubdirs replaces the queue of subdirectories.
func (d *work) setSubdirs(names []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.subdirs = names
}

// takeSubdir takes the next name from the queue of subdirectories, or returns "" if the queue is empty.
// more reports whether other names are left.
func (d *work) takeSubdir() (name string, more bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.subdirs) > 0 {
		name, d.subdirs = d.subdirs[0], d.subdirs[1:]
	}
	if len(d.subdirs) == 0 {
		d.subdirs = nil // Let the garbage collector free the queue's array.
	}
	return name, d.subdirs != nil
}

// A walker removes entries of one directory, called its base, together with everything below those
// entries. It works depth first and without recursion. Only one goroutine uses each walker.
//
// In the methods of a walker, name is an entry of the current directory.
type walker struct {
	*removal
	base   *directory // its descriptor stays open
	dir    *directory // the current directory: base, or a directory below base
	path   []byte     // the path of dir, without a trailing slash
	buffer []byte     // the buffer for getdents, allocated on first use

	shortcut shortcut // for climbing out of a very deep tree

	changesUntilCheck int  // how many more changes mayChange allows before it calls isStillInTree
	movedOut          bool // dir may have been moved out of the tree, so the walker has stopped
}

func (r *removal) newWalker(base directory, path []byte) *walker {
	return &walker{removal: r, base: &base, dir: &base, path: path}
}

// isAboveTop reports whether the current directory is the one that contains the top entry.
func (w *walker) isAboveTop() bool { return w.dir.depth == 0 }

// pathOf returns the path of the entry name in the current directory.
func (w *walker) pathOf(name string) string { return string(w.path) + "/" + name }

// markOf returns why the entry name in the current directory must stay, or 0 if it may be removed.
//
// The entry is looked up in two ways. The lookup by the directory's device and inode number works
// through whichever path the directory was reached. The lookup by path also finds a kept entry that
// was created after the kept paths were resolved.
func (w *walker) markOf(name string) rootpath.Mark {
	reason := w.Keep.OnEntry(w.dir.id, name)
	if w.dir.containsKept {
		reason |= w.Keep.OnPath(w.pathOf(name))
	}
	return reason
}

// removeTree removes the entry name of the base directory, with all its contents if it is a directory.
//
// This is the main loop of the walk. In each directory it alternates between reading a batch of entries
// and removing the subdirectories of that batch, and leaves the directory when no entries remain.
func (w *walker) removeTree(name string) {
	w.removeOrEnter(name)
	for w.dir != w.base {
		if w.stopped() {
			w.abandon()
		} else if name, more := w.dir.takeSubdir(); name != "" {
			if more {
				w.maybeStartHelper()
			}
			w.removeOrEnter(name)
		} else if !w.dir.fullyRead {
			w.processBatch()
		} else {
			w.leave()
		}
	}
}

// removeOrEnter removes the entry name if it is a file or an empty directory. If it is any other
// directory, removeOrEnter makes it the current directory, for removeTree to empty.
func (w *walker) removeOrEnter(name string) {
	mark := w.markOf(name)
	onlyEmptied := w.isAboveTop() && w.top.stays
	if mark == 0 && !onlyEmptied {
		// Check before entering, so that a directory which stays for another namespace keeps its contents.
		if w.skipIfInUseElsewhere(name, true) {
			return
		}
		// Try rmdir first, which saves opening and reading an empty directory, and fails on a mount point.
		// But if some directories are kept by inode number, this one could be the empty source of a kept
		// bind mount, and only a descriptor tells its number.
		if !w.DryRun && !w.Keep.HasFiles() && w.delete(name, true) == nil {
			return
		}
	}
	dir := &directory{
		parent: w.dir, pathLen: len(w.path) + 1 + len(name), depth: w.dir.depth + 1,
		containsKept: mark&rootpath.OnKeptPath != 0, work: new(work),
	}
	dir.stays.Store(onlyEmptied)
	err := w.withUnlock(name, func() (err error) {
		dir.fd, dir.id, err = reopen(w.openPath(name))
		return err
	})
	switch {
	case err == unix.ENOTDIR && onlyEmptied:
		w.fail(name, err)
	case err == unix.ENOTDIR:
		w.removeFile(name)
	case err != nil:
		w.settle(name, err)
	case w.Keep.OnFile(dir.id) != 0 && !w.isAboveTop():
		// Do not enter a kept directory that appears here under another name, because it was renamed or is
		// the source of a kept bind mount. The top entry is exempt: a root that is to be emptied can be
		// marked by inode to protect it from the removal of other roots.
		dir.fd.Close()
		w.keep(name)
	default:
		w.enter(name, dir)
	}
}

// openPath returns a new O_PATH descriptor of the entry name. This is what keeps the walk out of other
// mounts: it fails with EXDEV if name is a mount point, even for a bind mount from the same disk. Only
// the top entry may be a mount point, and that has been opened and checked already.
func (w *walker) openPath(name string) (sys.FD, error) {
	if w.isAboveTop() {
		return sys.Dup(w.top.pathFD)
	}
	return w.task.Namespace.OpenPathInMount(w.dir.fd, name)
}

// reopen takes the two results of a call that opens a directory with O_PATH. It closes that descriptor,
// and returns one for reading the directory's entries, and the directory's device and inode number. It
// fails with ENOTDIR for a symlink or any other non-directory.
//
// Opening for reading in one step is not enough, because with O_DIRECTORY older kernels trigger an
// automount before RESOLVE_NO_XDEV refuses to enter it.
func reopen(fd sys.FD, err error) (_ sys.FD, id sys.FileID, _ error) {
	if err == nil {
		err = fd.Replace(sys.ReopenDir(fd))
	}
	if err == nil {
		id, err = sys.FileAt(fd, "")
	}
	if err != nil {
		fd.Close()
	}
	return fd, id, err
}

// enter makes dir, the subdirectory name, the current directory.
func (w *walker) enter(name string, dir *directory) {
	w.dir = dir
	w.path = append(append(w.path, '/'), name...)
	w.changesUntilCheck = 0
	w.recordSnapshot()
	// Close the directory that is openLevels levels above.
	for level := 0; level < openLevels && dir != w.base; level++ {
		dir = dir.parent
	}
	if dir != w.base {
		dir.fd.Close()
	}
}

// processBatch reads the next batch of entries from the current directory. It removes the files at
// once and queues the entries that may be directories. Working in batches bounds the memory that a
// huge directory needs.
func (w *walker) processBatch() {
	if w.buffer == nil {
		w.buffer = make([]byte, batchBytes)
	}
	dir := w.dir
	batch, err := sys.ReadBatch(dir.fd, w.buffer)
	w.task.NoteProgress()
	dir.fullyRead = len(batch) == 0
	if err != nil && err != unix.ENOENT { // ENOENT means that the directory has already been removed.
		dir.stays.Store(true)
		w.addFailure(string(w.path), err)
	}
	var subdirs []string
	for entry := range batch.Entries() {
		dir.resumeOffset = entry.Next
		switch {
		case w.Gone.has(dir.id, entry.Name):
		case w.markOf(entry.Name)&(rootpath.KeptWhole|rootpath.NotEntered) != 0:
			// This case must come before IsDot. A kept path can mark the entry "." of a directory
			// that may be emptied but must itself stay.
			w.keep(entry.Name)
		case entry.IsDot():
		case entry.MayBeDir():
			subdirs = append(subdirs, entry.Name)
		default:
			w.removeFile(entry.Name)
		}
	}
	dir.setSubdirs(subdirs)
}

// leave waits for the helpers in the current directory, moves up to the parent, and removes the
// directory that it has left, unless that directory is marked as staying.
func (w *walker) leave() {
	left := w.dir
	left.helpers.Wait()
	if !left.parent.fd.IsOpen() && !w.reopenParent() {
		w.stopAsMovedOut()
		return
	}
	// Close the directory only after the rmdir. The kernel then frees the inode during the close, and
	// not during the rmdir, which holds the lock on the parent that other walkers need.
	defer left.fd.Close()
	name := string(w.path[left.parent.pathLen+1:])
	if w.pop(); left.stays.Load() {
		w.dir.stays.Store(true)
	} else {
		w.settle(name, w.removeEntry(name, true))
		w.Gone.addAll(left.id)
	}
}

// pop makes the parent the current directory. The caller must close the directory that pop leaves.
func (w *walker) pop() {
	w.dir = w.dir.parent
	w.path = w.path[:w.dir.pathLen]
	if len(w.path) <= w.shortcut.pathLen {
		w.shortcut.fd.Close()
	}
}

// abandon moves up to the parent without removing anything more. A walker that has stopped calls it
// for each level, in order to close its descriptors.
func (w *walker) abandon() {
	w.dir.setSubdirs(nil) // The helpers in this directory then run out of work.
	w.dir.helpers.Wait()
	w.dir.fd.Close()
	w.pop()
	w.dir.stays.Store(true)
}
