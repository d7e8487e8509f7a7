package rootpath

import (
	"cmp"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// An anchor is what a path led to, to be recognised later. A descriptor would be
// simpler, but would keep the mount busy for as long as the caller's guards take.
type anchor struct {
	sys.Identity
	uniqueMount uint64 // mount IDs are reused at once
	born        int64  // and so are inode numbers
	fstype      string
	// mute is set for the root of a mount that is not to be asked, or does not answer.
	mute bool
}

// anchors are those of one Root, and are shared by its copies.
type anchors struct {
	mu sync.Mutex
	// self is nil while a mount that is to go hides the root. Until that has gone, all
	// that is known is the inode number that the parent lists, or 0.
	parent, self *anchor
	beneath      uint64
	fstype       string // of the parent
	keepsMount   bool
	held         []int
	closed       bool
}

func newAnchor(view *sys.View, fd int, fstype string) (*anchor, error) {
	id, err := view.Identify(fd, "")
	if err != nil {
		return nil, err
	}
	taken := &anchor{Identity: id, fstype: fstype}
	if taken.uniqueMount, taken.born, err = sys.Incarnation(fd); !mounttree.IsPlainLocal(fstype) {
		taken.born = 0 // an overlay's changes on copy-up, and a server's is whatever it says
	}
	return taken, err
}

// mountAnchor is newAnchor for the root of a mount, which may be dead.
func mountAnchor(t *worker.Task, pin int) (*anchor, error) {
	fstype, err := kernel.FSType(t, pin)
	if err != nil {
		return nil, err
	}
	if !mounttree.IsNetwork(fstype) {
		if taken, err := newAnchor(t.View, pin, fstype); err != unix.EIO { // a shut-down XFS, or an overlay on one
			return taken, err
		}
	}
	id, err := t.View.MountID(pin)
	return &anchor{Identity: sys.Identity{Mount: id}, uniqueMount: sys.UniqueMountIDByHandle(pin), fstype: fstype, mute: true}, err
}

// take is newAnchor for something on the parent's filesystem.
func (a *anchors) take(view *sys.View, fd int) (*anchor, error) {
	taken, err := newAnchor(view, fd, a.fstype)
	if err != nil || mounttree.IsPlainLocal(a.fstype) || mounttree.IsNetwork(a.fstype) {
		return taken, err
	}
	// Overlay with xino=off, and FAT, number an inode anew once it has left the cache.
	return taken, a.hold(fd)
}

func (a *anchors) hold(fd int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil
	}
	held, err := sys.Dup(fd)
	if err == nil {
		a.held = append(a.held, held)
	}
	return err
}

// Close must be called at the end of a call that changes things.
func (root Root) Close() {
	a := root.anchors
	if a == nil {
		return
	}
	a.mu.Lock()
	held := a.held
	a.held, a.closed = nil, true
	a.mu.Unlock()
	if len(held) == 0 {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		for _, fd := range held {
			sys.Close(fd) // the last one of a detached overlay waits for its flush
		}
	}()
	select {
	case <-done:
	case <-time.After(worker.Patience):
	}
}

func (want *anchor) match(view *sys.View, fd int) error {
	if want.mute {
		id, err := view.MountID(fd)
		unique := sys.UniqueMountIDByHandle(fd)
		return cmp.Or(err, replacedUnless(id == want.Mount && (unique == want.uniqueMount || unique == 0 || want.uniqueMount == 0)))
	}
	if id, err := view.Identify(fd, ""); err != nil || id != want.Identity {
		return cmp.Or(err, ErrReplaced)
	}
	unique, born, err := sys.Incarnation(fd)
	return cmp.Or(err, replacedUnless(unique == want.uniqueMount && (want.born == 0 || born == want.born)))
}

func replacedUnless(same bool) error {
	if same {
		return nil
	}
	return ErrReplaced
}

// Pin opens the root and the directory that it was found in, and no others that its
// path may lead to by now. It fails with ENOENT if the path leads nowhere, and with
// EXDEV if a mount that was not to be kept hides the root.
func (root Root) Pin(t *worker.Task) (parent, self int, err error) {
	if root.Literal {
		if root.Path = root.onDisk; root.Path == "" {
			return -1, -1, unix.ENOENT
		}
	}
	if root.anchors.parent == nil && !root.Missing {
		return -1, -1, sys.ErrNoMountID
	}
	parentPath, name := mounttree.Split(root.Path)
	switch parent, err = sys.PinDir(parentPath); {
	case err == unix.ENOTDIR && root.Missing:
		return -1, -1, unix.ENOENT
	case err == unix.ELOOP, err == unix.ENOTDIR:
		return -1, -1, ErrReplaced
	case err != nil:
		return -1, -1, err
	}
	a := root.anchors
	if self, err = a.pinSelf(t.View, parent, name); err == nil {
		if err = a.recognise(t.View, parent, self); err == nil {
			return parent, self, nil
		}
		sys.Close(self)
	} else if err == unix.EXDEV {
		err = cmp.Or(a.recognise(t.View, parent, -1), err)
	}
	sys.Close(parent)
	return -1, -1, err
}

func (a *anchors) pinSelf(view *sys.View, parent int, name string) (int, error) {
	if !a.keepsMount && a.parent != nil {
		return view.PinInMount(parent, name)
	}
	pin, err := sys.Pin(parent, name)
	if sys.RootRefuses(parent, err) {
		return -1, unix.EXDEV
	}
	return pin, err
}

// recognise checks the parent, and the root itself unless that is -1.
func (a *anchors) recognise(view *sys.View, parent, self int) error {
	if a.parent == nil {
		return ErrReplaced // it was missing
	}
	if err := a.parent.match(view, parent); err != nil || self == -1 {
		return err
	}
	a.mu.Lock()
	known := a.self
	a.mu.Unlock()
	if known != nil {
		return known.match(view, self)
	}
	first, err := a.take(view, self)
	if err != nil {
		return err
	}
	// A btrfs subvolume has a device of its own, and is listed under another number.
	if a.beneath != 0 && first.File.Inode != a.beneath && first.File.Device == a.parent.File.Device {
		return ErrReplaced
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.self = first
	return nil
}

// lookBeneath is for a root that a mount hides. It can be renamed as soon as that has gone.
func (a *anchors) lookBeneath(t *worker.Task, parent int, name string) error {
	if !mounttree.IsPlainLocal(a.fstype) {
		return nil // its listing need not agree with stat
	}
	err := list(t, parent, func(entry sys.Entry) (bool, error) {
		if entry.Name == name {
			a.beneath = entry.Inode
		}
		return a.beneath == 0, nil
	})
	if err == unix.EACCES {
		return nil
	}
	return unlessMissing(err)
}

// Confirm fails with ErrReplaced if the root's path has come to lead to another
// directory. It has nothing against a path that leads nowhere.
func (root Root) Confirm(t *worker.Task) error {
	parent, self, err := root.Pin(t)
	switch err {
	case nil:
		sys.Close(parent)
		sys.Close(self)
	case unix.ENOENT, unix.EXDEV:
	case sys.ErrNoMountID: // only a fake mounter gets this far
	default:
		return err
	}
	return nil
}

// Mount returns the ID of the mount that the root's entries were on. It is 0 for a
// missing root, and where there are no mount IDs.
func (root Root) Mount() uint64 { return root.base().Mount }

// FSType returns the type of that mount, or "".
func (root Root) FSType() string { return root.base().fstype }

func (root Root) base() *anchor {
	switch a := root.anchors; {
	case a.parent == nil:
		return new(anchor)
	case a.keepsMount:
		return a.self
	default:
		return a.parent
	}
}

// Via tells the root from a later one with its path on another mount, for worker.Work.
func (root Root) Via() uint64 {
	if a := root.anchors; a != nil && a.parent != nil {
		return cmp.Or(a.parent.uniqueMount, a.parent.Mount)
	}
	return 0
}
