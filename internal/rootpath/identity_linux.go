package rootpath

import (
	"cmp"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// unopened stands for the descriptor of a root that a mount hides.
const unopened = -1

// An anchor is what a path led to, to be recognised later. A descriptor would be
// simpler, but would keep the mount busy for as long as the caller's guards take.
type anchor struct {
	id          sys.Identity // without a File if the filesystem was not asked, or has shut down
	uniqueMount uint64       // mount IDs are reused at once
	born        int64        // and so are inode numbers
	handle      string       // takes the place of the inode number on an overlay
	notDir      bool

	fstype      string
	isMountRoot bool
}

// anchors are those of one Root, and are shared by its copies.
type anchors struct {
	path       string // where the root was looked for
	keepsMount bool

	mu sync.Mutex
	// self is nil while a mount that is to go hides the root. Until that has gone, all
	// that is known is the inode number that the parent lists, or 0.
	parent, self *anchor
	beneath      uint64
	held         *os.File
	released     bool
}

// identify never asks a share about its root, since it may be dead. A shut-down XFS, and an
// overlay on one, fail every stat with EIO. Nothing can be renamed there either, so the mount says enough.
func identify(view *sys.Namespace, fd int, fstype string, isMountRoot bool) (_ *anchor, err error) {
	a := &anchor{fstype: fstype, isMountRoot: isMountRoot}
	isShare := isMountRoot && mounttree.IsNetwork(fstype)
	if !isShare {
		a.id, err = view.Identify(fd, "")
	}
	if isShare || err == unix.EIO && sys.HasShutDown(fd) {
		a.id, a.uniqueMount = sys.Identity{}, sys.UniqueMountIDByHandle(fd)
		a.id.MountID, err = view.MountID(fd)
		return a, err
	}
	if err != nil {
		return nil, err
	}
	a.uniqueMount, a.born, a.notDir, err = sys.UniqueMountIDAndBirthTime(fd)
	if !mounttree.IsPlainLocal(fstype) {
		a.born = 0 // an overlay's changes on copy-up, and a server's is whatever it says
	}
	if fstype == "overlay" {
		a.handle = sys.OverlayHandle(fd)
	}
	return a, err
}

// match fails with ErrReplaced unless fd is what the anchor was taken of.
func (a *anchor) match(view *sys.Namespace, fd int) error {
	now, err := identify(view, fd, a.fstype, a.isMountRoot)
	if err != nil {
		return err
	}
	sameMount := now.id.MountID == a.id.MountID && (now.uniqueMount == a.uniqueMount || now.uniqueMount == 0 || a.uniqueMount == 0)
	sameFile := now.id.File == a.id.File && now.born == a.born
	if a.handle != "" && now.handle != "" {
		sameFile = now.handle == a.handle
	}
	if !sameMount || !sameFile && now.id.File != (sys.FileID{}) {
		return ErrReplaced
	}
	return nil
}

// anchor notes what the root and its parent are, so that they can be told from successors.
func (root *Root) anchor(w *walker, name string, pin int, rules Rules) error {
	if rules.ReadOnly || w.mount == 0 {
		return nil
	}
	a := root.anchors
	fstype, err := kernel.FSType(w.task, w.dir)
	if err != nil {
		return err
	}
	if a.parent, err = a.take(w.task, w.dir, fstype, false); err != nil {
		return err
	}
	a.path, root.MountID, root.FSType, root.ViaMountID = root.Path, w.mount, fstype, cmp.Or(a.parent.uniqueMount, w.mount)
	if pin != unopened {
		switch self, err := a.take(w.task, pin, fstype, root.Mounted); {
		case err != nil:
			return err
		case self.id.File == w.task.Namespace.ID.Root.File: // under another name, such as a bind of it
			return ErrSlash
		case !root.Mounted || rules.KeepsMount:
			a.self, a.keepsMount = self, rules.KeepsMount
			root.MountID, root.FSType, root.File, root.NotDir = self.id.MountID, self.fstype, self.id.File, self.notDir
			return nil
		}
	}
	return a.lookBeneath(w, name)
}

// take identifies a directory on a filesystem of that type, or the root of a mount on one.
//
// FAT, and an overlay with xino=off, number an inode anew once it has left the cache. Where
// there is no handle to go by, one descriptor keeps the root there, and with it its parent.
func (a *anchors) take(t *worker.Task, fd int, fstype string, isMountRoot bool) (taken *anchor, err error) {
	if isMountRoot {
		if fstype, err = kernel.FSType(t, fd); err != nil {
			return nil, err
		}
	}
	taken, err = identify(t.Namespace, fd, fstype, isMountRoot)
	if err != nil || isMountRoot || taken.handle != "" || mounttree.IsPlainLocal(fstype) || mounttree.IsNetwork(fstype) {
		return taken, err
	}
	copied, err := sys.Dup(fd)
	if err == nil {
		a.hold(os.NewFile(uintptr(copied), a.path)).Close()
	}
	return taken, err
}

// hold replaces the descriptor that is held, and returns the one to close, which may be nil.
// Nothing is held after a nil.
func (a *anchors) hold(file *os.File) (unwanted *os.File) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.released {
		return file
	}
	unwanted, a.held, a.released = a.held, file, file == nil
	return unwanted
}

// Close must be called at the end of a call that changes things, and before the mount
// that the root is on is unmounted.
func (root Root) Close() {
	if root.anchors != nil {
		root.anchors.release()
	}
}

func (a *anchors) release() {
	held := a.hold(nil)
	if held == nil {
		return
	}
	// The last descriptor of a detached overlay waits for its flush.
	closed := make(chan error, 1)
	go func() { closed <- held.Close() }()
	select {
	case <-closed:
	case <-time.After(worker.BlockedAfter):
	}
}

// lookBeneath is for a root that a mount hides. It can be renamed as soon as that has gone.
func (a *anchors) lookBeneath(w *walker, name string) error {
	if !mounttree.IsPlainLocal(a.parent.fstype) {
		return nil // its listing need not agree with stat
	}
	err := list(w.task, w.dir, func(entry sys.DirEntry) bool {
		if entry.Name == name {
			a.beneath = entry.Inode
		}
		return a.beneath == 0
	})
	if err == unix.EACCES || err == unix.EIO {
		return nil
	}
	return unlessMissing(err)
}

// list visits the entries of a pinned directory for as long as visit wants more.
func list(t *worker.Task, pin int, visit func(sys.DirEntry) (more bool)) error {
	dir, err := sys.ReopenDir(pin)
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	err = sys.ReadDir(dir, make([]byte, 8<<10), func(entry sys.DirEntry) bool {
		t.NoteProgress()
		return visit(entry) && t.Ctx.Err() == nil
	})
	return cmp.Or(err, t.Ctx.Err())
}

// Open opens the root and the directory that it was found in, and no others that its
// path may lead to by now. It fails with ENOENT if the path leads nowhere, and with
// EXDEV if a mount that was not to be kept hides the root.
func (root Root) Open(t *worker.Task) (parent, self int, err error) {
	a := root.anchors
	switch {
	case a == nil: // a name that only a fake knows
		return unopened, unopened, unix.ENOENT
	case a.parent == nil && !root.Missing:
		return unopened, unopened, sys.ErrNoMountID
	}
	parent, name, err := sys.OpenPathParent(a.path)
	switch {
	case err == unix.ENOTDIR && root.Missing:
		return unopened, unopened, unix.ENOENT
	case err == unix.ELOOP, err == unix.ENOTDIR:
		return unopened, unopened, ErrReplaced
	case err != nil:
		return unopened, unopened, err
	}
	if a.keepsMount || a.parent == nil {
		self, err = sys.OpenPath(parent, name)
	} else {
		self, err = t.Namespace.OpenPathInMount(parent, name)
	}
	if err == unix.EXDEV || a.keepsMount && sys.IsUnopenableMountRoot(parent, err) {
		err = cmp.Or(a.recognise(t, parent, unopened), error(unix.EXDEV))
	} else if err == nil {
		if err = a.recognise(t, parent, self); err == nil {
			return parent, self, nil
		}
		sys.Close(self)
	}
	sys.Close(parent)
	return unopened, unopened, err
}

// recognise checks the parent, and the root itself unless that is unopened.
func (a *anchors) recognise(t *worker.Task, parent, self int) error {
	if a.parent == nil {
		return ErrReplaced // it was missing
	}
	if err := a.parent.match(t.Namespace, parent); err != nil || self == unopened {
		return err
	}
	a.mu.Lock()
	known := a.self
	a.mu.Unlock()
	if known != nil {
		return known.match(t.Namespace, self)
	}
	first, err := a.take(t, self, a.parent.fstype, false)
	if err != nil {
		return err
	}
	// A btrfs subvolume has a device of its own, and is listed under another number.
	if file := first.id.File; a.beneath != 0 && file.Inode != a.beneath && file.Device == a.parent.id.File.Device {
		return ErrReplaced
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.self = first
	return nil
}

// CheckUnchanged fails with ErrReplaced if the root's path has come to lead to another
// directory. It has nothing against a path that leads nowhere.
func (root Root) CheckUnchanged(t *worker.Task) error {
	parent, self, err := root.Open(t)
	switch err {
	case nil:
		sys.Close(parent)
		sys.Close(self)
	case unix.ENOENT, unix.EXDEV, sys.ErrNoMountID: // only a fake mounter gets this far without IDs
	default:
		return err
	}
	return nil
}
