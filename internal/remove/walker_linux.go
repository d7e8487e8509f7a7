package remove

import (
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

const (
	// openLevels is how many directories a walker keeps open. It climbs back to the
	// others through "..", so depth costs no descriptors.
	openLevels = 3
	batchBytes = 32 << 10
	closed     = -1
)

// A directory is one level of the walk. Helpers share those above their own.
type directory struct {
	parent    *directory
	name      string
	id        sys.FileID
	holdsKept bool
	snapshot  *snapshot // the one that it lies in, or nil

	// These belong to the walker that entered the directory.
	fd     int
	resume int64
	listed bool

	mu      sync.Mutex
	subdirs []string // of the last batch, still to be removed
	helpers sync.WaitGroup
	stays   atomic.Bool // something in it is kept, or has failed and been reported
}

func (d *directory) next() (name string, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ok = len(d.subdirs) > 0; ok {
		name, d.subdirs = d.subdirs[0], d.subdirs[1:]
	}
	if len(d.subdirs) == 0 {
		d.subdirs = nil
	}
	return name, ok
}

// A walker removes entries of one directory, its base, depth first.
type walker struct {
	*round
	base   *directory
	baseFD int
	at     *directory
	path   []byte // of at, without a trailing slash
	buffer []byte

	baseEnd     int // the length of the base's path
	shortcut    *shortcut
	noShortcuts bool // one could not be opened

	unchecked int  // removals that may be made before at's place is checked again
	lost      bool // at is no longer where it was entered
}

// newRootWalker starts in the root's parent, the only directory without a parent of its own.
func (r *round) newRootWalker() *walker {
	base := &directory{holdsKept: len(r.Keep.Paths) > 0}
	path, _ := mounttree.Split(r.rootPath)
	return r.newWalker(base, r.rootParent, []byte(strings.TrimSuffix(path, "/")))
}

func (r *round) newWalker(base *directory, fd int, path []byte) *walker {
	return &walker{round: r, base: base, baseFD: fd, baseEnd: len(path), at: base, path: path}
}

func (w *walker) fd() int {
	if w.at == w.base {
		return w.baseFD
	}
	return w.at.fd
}

func (w *walker) pathOf(name string) string { return string(w.path) + "/" + name }

// keeping looks up an entry of the current directory: by its path, which also covers
// one that was made after the kept paths were traced, and by the directory's identity.
func (w *walker) keeping(name string) rootpath.KeepReason {
	need := w.Keep.Entries[rootpath.Entry{Dir: w.at.id, Name: name}]
	if w.at.holdsKept {
		need |= w.Keep.Paths[w.pathOf(name)]
	}
	return need
}

// removeTree removes an entry of the base, whatever it is.
func (w *walker) removeTree(name string) {
	w.enter(name)
	w.finish()
}

// empty removes all that the pinned directory holds.
func (w *walker) empty(name string, pin int) {
	var fd int
	err := w.unlocking(name, func() (err error) {
		fd, err = sys.ReopenDir(pin)
		return err
	})
	if err != nil {
		w.failed(name, err)
	} else if w.descend(name, fd) {
		w.at.stays.Store(true)
		w.finish()
	}
}

// finish works until the walker is back at its base.
func (w *walker) finish() {
	for w.at != w.base {
		if w.stopped() {
			w.abandon()
		} else if name, ok := w.at.next(); ok {
			w.recruit()
			w.enter(name)
		} else if !w.at.listed {
			w.readBatch()
		} else {
			w.leave()
		}
	}
}

// enter removes name if that takes one step, and otherwise descends into it.
func (w *walker) enter(name string) {
	mayGo := w.keeping(name) == 0
	if mayGo && w.isInUseElsewhere(name) {
		return
	}
	// An empty directory may be the source of a kept bind, and only descend tells that.
	if mayGo && len(w.Keep.Files) == 0 && w.removedIfEmpty(name) {
		return
	}
	var fd int
	err := w.unlocking(name, func() (err error) {
		fd, err = w.task.Namespace.OpenDirInMount(w.fd(), name)
		return err
	})
	switch err {
	case nil:
		w.descend(name, fd)
	case unix.ENOTDIR:
		w.removeFile(name)
	default:
		w.failed(name, err)
	}
}

func (w *walker) descend(name string, fd int) bool {
	id, err := sys.FileAt(fd, "")
	if err != nil {
		sys.Close(fd)
		w.failed(name, err)
		return false
	}
	if w.Keep.Files[id] != 0 && w.at.parent != nil { // a kept directory under another name
		sys.Close(fd)
		w.at.stays.Store(true)
		return false
	}
	w.at = &directory{parent: w.at, name: name, id: id, fd: fd, holdsKept: w.keeping(name)&rootpath.OnKeptPath != 0}
	w.path = append(append(w.path, '/'), name...)
	w.unchecked = 0
	w.noteSnapshot()

	above := w.at
	for level := 0; level < openLevels && above != w.base; level++ {
		above = above.parent
	}
	if above != w.base && above.fd != closed {
		sys.Close(above.fd)
		above.fd = closed
	}
	return true
}

func (w *walker) readBatch() {
	if w.buffer == nil {
		w.buffer = make([]byte, batchBytes)
	}
	batch, err := sys.ReadBatch(w.at.fd, w.buffer)
	w.task.NoteProgress()
	if w.at.listed = len(batch) == 0; err != nil && err != unix.ENOENT {
		w.at.stays.Store(true)
		w.fail(string(w.path), err)
	}
	var subdirs []string
	for entry := range batch.Entries() {
		switch w.at.resume = entry.Next; {
		case w.keeping(entry.Name)&(rootpath.KeptWhole|rootpath.NotEntered) != 0:
			w.at.stays.Store(true)
		case entry.IsDot():
		case entry.MayBeDir():
			subdirs = append(subdirs, entry.Name)
		default:
			w.removeFile(entry.Name)
		}
	}
	w.at.mu.Lock()
	defer w.at.mu.Unlock()
	w.at.subdirs = subdirs
}

// leave climbs out of a finished directory, and removes it unless it stays.
func (w *walker) leave() {
	left := w.at
	left.helpers.Wait()
	if left.parent != w.base && left.parent.fd == closed && !w.reopenParent() {
		w.loseWay()
		return
	}
	w.pop()
	// The descriptor outlasts the rmdir, so that the inode is freed by the close,
	// outside the parent's lock.
	defer sys.Close(left.fd)
	if left.stays.Load() {
		w.at.stays.Store(true)
	} else {
		w.removeEmptied(left.name)
	}
}

func (w *walker) pop() {
	w.path = w.path[:len(w.path)-len(w.at.name)-1]
	w.at = w.at.parent
	if w.shortcut != nil && len(w.path) <= w.shortcut.end {
		w.dropShortcut()
	}
}

// abandon gives up the current directory without touching it.
func (w *walker) abandon() {
	for ok := true; ok; {
		_, ok = w.at.next()
	}
	w.at.helpers.Wait()
	if w.at.fd != closed {
		sys.Close(w.at.fd)
	}
	w.pop()
	w.at.stays.Store(true)
}
