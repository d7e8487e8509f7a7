package remove

import (
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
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
// walker's stack. A helper's stack continues into the stack of the walker that started the helper.
type directory struct {
	parent       *directory // nil only for the directory that contains the round's top entry
	name         string     // the directory's name in parent
	id           sys.FileID // the device and inode number that the directory had when it was entered
	containsKept bool       // paths below this directory may be marked
	snapshot     *snapshot  // the read-only btrfs subvolume that the directory is in, or nil

	// Only the walker that entered the directory uses these three fields, so they need no lock.
	fd           sys.FD // open for reading, or closed
	resumeOffset int64  // where to continue reading entries after the directory is reopened
	fullyRead    bool   // there are no more entries to read in this round

	mu      sync.Mutex
	subdirs []string // the queue of possible subdirectories that are still to be removed, guarded by mu

	helpers sync.WaitGroup // counts the helpers that take work from subdirs
	// stays is set if this round must not try to remove the directory, for example because an entry in
	// it is kept or could not be removed. A failure deep in the tree is then reported once, and not
	// again as ENOTEMPTY for every directory above it.
	stays atomic.Bool
}

// takeSubdir takes the next name from the queue of subdirectories. ok is false if the queue is empty.
func (d *directory) takeSubdir() (name string, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	ok = len(d.subdirs) > 0
	if ok {
		name = d.subdirs[0]
		d.subdirs = d.subdirs[1:]
	}
	if len(d.subdirs) == 0 {
		d.subdirs = nil // Let the garbage collector free the queue's array.
	}
	return name, ok
}

// A walker removes entries of one directory, called its base, together with everything below those
// entries. It works depth first and without recursion. Only one goroutine uses each walker.
type walker struct {
	// These four fields are the same for all walkers of a round.
	request *Request
	task    *worker.Task
	removal *removal
	round   *round

	base        *directory
	baseFD      sys.FD // this walker's descriptor of base
	basePathLen int    // path[:basePathLen] is the path of base

	current *directory // the directory that the walker is in: base, or a directory below base
	path    []byte     // the path of current, without a trailing slash
	buffer  []byte     // the buffer for getdents, allocated on first use

	shortcut       *shortcut // an open ancestor for climbing out of a very deep tree, or nil
	shortcutFailed bool      // opening a shortcut has failed, so the walker does not try again

	changesUntilCheck int  // how many more changes mayChange allows before it calls isStillInTree
	movedOut          bool // current may have been moved out of the tree, so the walker has stopped
}

// newTopWalker returns the first walker of a round. Its base is the directory that contains the top
// entry.
func (r *round) newTopWalker() *walker {
	base := &directory{containsKept: true}
	path, _ := mounttree.Split(r.top.path)
	return r.newWalker(base, r.top.parentFD, []byte(strings.TrimSuffix(path, "/")))
}

func (r *round) newWalker(base *directory, baseFD sys.FD, path []byte) *walker {
	return &walker{
		request:     r.request,
		task:        r.task,
		removal:     r.removal,
		round:       r,
		base:        base,
		baseFD:      baseFD,
		basePathLen: len(path),
		current:     base,
		path:        path,
	}
}

// currentFD returns this walker's descriptor of the current directory.
func (w *walker) currentFD() sys.FD {
	if w.current == w.base {
		return w.baseFD
	}
	return w.current.fd
}

// isAboveTop reports whether the current directory is the one that contains the round's top entry.
// That directory is outside the tree being removed, and the walker touches no other entry in it.
func (w *walker) isAboveTop() bool { return w.current.parent == nil }

// pathOf returns the path of the entry name in the current directory.
func (w *walker) pathOf(name string) string { return string(w.path) + "/" + name }

// keepReason returns why the entry name in the current directory must stay, or 0 if it may be removed.
//
// The entry is looked up in two ways. The lookup by the directory's device and inode number works
// through whichever path the directory was reached. The lookup by path also finds a kept entry that
// was created after the kept paths were resolved.
func (w *walker) keepReason(name string) rootpath.Mark {
	reason := w.request.Keep.OnEntry(w.current.id, name)
	if w.current.containsKept {
		reason |= w.request.Keep.OnPath(w.pathOf(name))
	}
	return reason
}

// removeTree removes the entry name of the base directory, with all its contents if it is a directory.
func (w *walker) removeTree(name string) {
	w.removeOrEnter(name)
	w.walkUntilBase()
}

// removeContents removes everything in the directory name, but leaves that directory in place. pathFD
// is an O_PATH descriptor of the directory.
func (w *walker) removeContents(name string, pathFD sys.FD) {
	var fd sys.FD
	err := w.withUnlock(name, func() (err error) {
		fd, err = sys.ReopenDir(pathFD)
		return err
	})
	if err != nil {
		w.handleFailure(name, err)
	} else if w.descend(name, fd) {
		w.current.stays.Store(true)
		w.walkUntilBase()
	}
}

// walkUntilBase is the main loop of the walk. In each directory it alternates between reading a batch
// of entries and removing the subdirectories of that batch, and leaves the directory when no entries
// remain. It returns when the walker is back in its base directory.
func (w *walker) walkUntilBase() {
	for w.current != w.base {
		if w.stopped() {
			w.abandon()
		} else if name, ok := w.current.takeSubdir(); ok {
			w.maybeStartHelper()
			w.removeOrEnter(name)
		} else if !w.current.fullyRead {
			w.processBatch()
		} else {
			w.leave()
		}
	}
}

// removeOrEnter removes the entry name if it is a file or an empty directory. If it is any other
// directory, removeOrEnter makes it the current directory, for walkUntilBase to empty.
func (w *walker) removeOrEnter(name string) {
	removable := w.keepReason(name) == 0
	// Check before entering, so that a directory which stays for another namespace keeps its contents.
	if removable && w.skipIfInUseElsewhere(name, true) {
		return
	}
	// Try rmdir first, unless some directories are kept by inode number. This directory could then be
	// the empty source of a kept bind mount, and only descend compares inode numbers.
	if removable && !w.request.Keep.HasFiles() && w.tryRmdir(name) {
		return
	}
	// This open is what keeps the walk out of other mounts. It fails with EXDEV if name is a mount
	// point, even for a bind mount from the same disk, and with ENOTDIR if name is a symlink.
	var fd sys.FD
	err := w.withUnlock(name, func() (err error) {
		fd, err = w.task.Namespace.OpenDirInMount(w.currentFD(), name)
		return err
	})
	switch err {
	case nil:
		w.descend(name, fd)
	case unix.ENOTDIR:
		w.removeFile(name)
	default:
		w.handleFailure(name, err)
	}
}

// descend makes the subdirectory name, which is open as fd, the current directory, and reports whether
// it did. It takes ownership of fd in either case.
func (w *walker) descend(name string, fd sys.FD) bool {
	id, err := sys.FileAt(fd, "")
	if err != nil {
		fd.Close()
		w.handleFailure(name, err)
		return false
	}
	// Do not enter a kept directory that appears here under another name, because it was renamed or is
	// the source of a kept bind mount. The top entry is exempt: a root that is to be emptied can be
	// marked by inode to protect it from the removal of other roots.
	if w.request.Keep.OnFile(id) != 0 && !w.isAboveTop() {
		fd.Close()
		w.current.stays.Store(true)
		return false
	}
	containsKept := w.keepReason(name)&rootpath.OnKeptPath != 0
	w.current = &directory{parent: w.current, name: name, id: id, fd: fd, containsKept: containsKept}
	w.path = append(append(w.path, '/'), name...)
	w.changesUntilCheck = 0
	w.recordSnapshot()
	w.closeDistantAncestor()
	return true
}

// closeDistantAncestor closes the directory that is openLevels levels above the current directory. The
// base directory always stays open.
func (w *walker) closeDistantAncestor() {
	ancestor := w.current
	for level := 0; level < openLevels && ancestor != w.base; level++ {
		ancestor = ancestor.parent
	}
	if ancestor != w.base && ancestor.fd.IsOpen() {
		ancestor.fd.Close()
	}
}

// processBatch reads the next batch of entries from the current directory. It removes the files at
// once and queues the entries that may be directories. Working in batches bounds the memory that a
// huge directory needs.
func (w *walker) processBatch() {
	if w.buffer == nil {
		w.buffer = make([]byte, batchBytes)
	}
	dir := w.current
	batch, err := sys.ReadBatch(dir.fd, w.buffer)
	w.task.NoteProgress()
	dir.fullyRead = len(batch) == 0
	if err != nil && err != unix.ENOENT { // ENOENT means that the directory has already been removed.
		dir.stays.Store(true)
		w.removal.addFailure(string(w.path), err)
	}
	var subdirs []string
	for entry := range batch.Entries() {
		dir.resumeOffset = entry.Next
		switch {
		case w.keepReason(entry.Name)&(rootpath.KeptWhole|rootpath.NotEntered) != 0:
			// This case must come before IsDot. A kept path can mark the entry "." of a directory
			// that may be emptied but must itself stay.
			dir.stays.Store(true)
		case entry.IsDot():
		case entry.MayBeDir():
			subdirs = append(subdirs, entry.Name)
		default:
			w.removeFile(entry.Name)
		}
	}
	dir.mu.Lock()
	defer dir.mu.Unlock()
	dir.subdirs = subdirs
}

// leave waits for the helpers in the current directory, moves up to the parent, and removes the
// directory that it has left, unless that directory is marked as staying.
func (w *walker) leave() {
	left := w.current
	left.helpers.Wait()
	parentIsClosed := left.parent != w.base && !left.parent.fd.IsOpen()
	if parentIsClosed && !w.reopenParent() {
		w.stopAsMovedOut()
		return
	}
	w.pop()
	// Close the directory only after the rmdir. The kernel then frees the inode during the close, and
	// not during the rmdir, which holds the lock on the parent that other walkers need.
	defer left.fd.Close()
	if left.stays.Load() {
		w.current.stays.Store(true)
	} else {
		w.removeEmptiedDir(left.name)
	}
}

// pop makes the parent the current directory. The caller must close the directory that pop leaves.
func (w *walker) pop() {
	w.path = w.path[:len(w.path)-len(w.current.name)-1]
	w.current = w.current.parent
	if w.shortcut != nil && len(w.path) <= w.shortcut.pathLen {
		w.closeShortcut()
	}
}

// abandon moves up to the parent without removing anything more. A walker that has stopped calls it
// for each level, in order to close its descriptors.
func (w *walker) abandon() {
	// Empty the queue first, so that the helpers in this directory run out of work.
	for ok := true; ok; {
		_, ok = w.current.takeSubdir()
	}
	w.current.helpers.Wait()
	w.current.fd.Close()
	w.pop()
	w.current.stays.Store(true)
}
