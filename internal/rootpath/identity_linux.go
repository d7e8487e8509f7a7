package rootpath

import (
	"cmp"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// This file records which directory a root is, and checks later that the root's path still leads to
// that directory. Without the check, either of these commands, run during a call, would make the call
// delete the wrong files:
//
//	mv /the/root /the/old && mv /srv/data /the/root
//	mount --bind /srv /the
//
// Keeping the root open would be simpler, but a descriptor keeps its mount busy. So between its
// steps, when the caller's code such as a guard runs, a call holds no descriptor of the root. For the
// exceptions, see fingerprint.needsDescriptor.

// An identity is what is recorded about a Root and its parent directory. All copies of the Root point
// to the same identity, and so may a worker that was blocked until after the call had ended.
type identity struct {
	path       string // the path at which Open looks for the root
	keepsMount bool   // Rules.KeepsMount was set, so Open may step onto a mount at path

	parent fingerprint
	// self is nil if the root was missing, if the system gives no mount IDs, or under Rules.ReadOnly. If a
	// mount hid the root, Open replaces self when it first reaches the root after the unmount.
	self atomic.Pointer[fingerprint]

	held     atomic.Pointer[os.File] // keeps the root and its parent in the kernel's cache, or is nil
	released atomic.Bool
}

// recordIdentity takes the fingerprints of the root and its parent directory, and fills in the fields
// of the Root that depend on them. The walker is in the parent directory, where the root is the entry
// name. visible is an O_PATH descriptor of what is visible at that entry, or is closed for a mount that
// cannot be opened.
func (root *Root) recordIdentity(w *walker, name string, visible sys.FD, rules Rules) (err error) {
	if rules.ReadOnly || w.mountID == 0 {
		return nil
	}
	known := root.identity
	known.path = root.Path
	if root.FSType, err = kernel.FSType(w.task, w.dir); err != nil {
		return err
	}
	if known.parent, err = known.record(w.task, w.dir, root.FSType, false); err != nil {
		return err
	}
	root.MountID, root.ViaMountID = w.mountID, cmp.Or(known.parent.uniqueMountID, w.mountID)
	if !visible.IsOpen() {
		return known.recordHidden(w, name)
	}
	self, err := known.record(w.task, visible, root.FSType, root.Mounted)
	switch {
	case err != nil:
		return err
	case self.File == w.task.Namespace.ID.Root.File: // "/" under another path, as after "mount --bind / /mnt/host".
		return ErrSlash
	case root.Mounted && !rules.KeepsMount: // The mount is to go, so the root is the directory underneath it.
		return known.recordHidden(w, name)
	}
	known.self.Store(&self)
	known.keepsMount = rules.KeepsMount
	root.MountID, root.FSType, root.File, root.NotDir = self.MountID, self.fstype, self.File, self.notDir
	return nil
}

// recordHidden records a root that is hidden by a mount, so that a directory which replaces the root
// right after the unmount is noticed. A stat would reach the mount, so the inode number is read from the
// entry name in the walker's directory, which describes the inode underneath.
func (known *identity) recordHidden(w *walker, name string) (err error) {
	hidden := known.parent
	hidden.isHidden, hidden.File.Inode = true, 0
	if mounttree.IsPlainLocal(hidden.fstype) { // Elsewhere, getdents and stat may give different numbers.
		err = forEachEntry(w.task, w.dir, func(entry sys.DirEntry) bool {
			if entry.Name == name {
				hidden.File.Inode = entry.Inode
			}
			return hidden.File.Inode == 0
		})
	}
	known.self.Store(&hidden)
	if err == unix.EACCES || err == unix.EIO {
		return nil // The parent cannot be read, so the root's inode number stays unknown.
	}
	return unlessMissing(err)
}

// forEachEntry calls visit for each entry of a directory, given as an O_PATH descriptor, until visit
// returns false or the task's context ends.
func forEachEntry(t *worker.Task, dir sys.FD, visit func(sys.DirEntry) (more bool)) error {
	fd, err := sys.ReopenDir(dir)
	if err != nil {
		return err
	}
	defer fd.Close()
	err = sys.ReadDir(fd, make([]byte, 8<<10), func(entry sys.DirEntry) bool {
		t.NoteProgress()
		return visit(entry) && t.Ctx.Err() == nil
	})
	return cmp.Or(err, t.Ctx.Err())
}

// record returns the fingerprint of fd, and holds the file open if it has to be. fstype is the type of
// the file's filesystem. If isMountRoot is set, that argument is ignored and the type is looked up.
func (known *identity) record(t *worker.Task, fd sys.FD, fstype string, isMountRoot bool) (f fingerprint, err error) {
	if isMountRoot {
		if fstype, err = kernel.FSType(t, fd); err != nil {
			return f, err
		}
	}
	if f, err = takeFingerprint(t.Namespace, fd, fstype, isMountRoot); err != nil {
		return f, err
	}
	return f, known.hold(f, fd)
}

// hold keeps a duplicate of fd open, in place of any earlier one, if the file's fingerprint f needs that.
func (known *identity) hold(f fingerprint, fd sys.FD) error {
	if !f.needsDescriptor() {
		return nil
	}
	duplicate, err := sys.Dup(fd)
	if err != nil {
		return err
	}
	known.held.Swap(os.NewFile(uintptr(duplicate.Int()), known.path)).Close() // Closing a nil *os.File is harmless.
	// This worker may have been blocked until after the call released the root, and nobody else would close.
	if known.released.Load() {
		known.held.Swap(nil).Close()
	}
	return nil
}

// Close closes the descriptor that the Root holds on some filesystems. Unless the Root was resolved
// with Rules.ReadOnly, Close must be called at the end of the call. It must also be called before the
// mount that contains the root is unmounted, because the descriptor keeps that mount busy.
func (root Root) Close() {
	if root.identity != nil {
		root.identity.release()
	}
}

// release closes the held descriptor, if there is one, and prevents another from being held.
func (known *identity) release() {
	known.released.Store(true)
	held := known.held.Swap(nil)
	if held == nil {
		return
	}
	// Close on another goroutine and wait only briefly. Closing the last descriptor of a lazily
	// unmounted overlay blocks until the overlay has been flushed to disk.
	closed := make(chan error, 1)
	go func() { closed <- held.Close() }()
	select {
	case <-closed:
	case <-time.After(worker.BlockedAfter):
	}
}

// Open returns O_PATH descriptors of the root's parent directory and of the root, after checking that
// both are the files that Resolve found. The caller must close both descriptors. Open fails with:
//
//   - ErrReplaced if the path now leads to a different file, or if a missing root has appeared;
//   - ENOENT if nothing exists at the path;
//   - EXDEV if a mount hides the root, or if a mount kept by Rules.KeepsMount cannot be opened;
//   - sys.ErrNoMountID if the system gives no mount IDs.
func (root Root) Open(t *worker.Task) (parent, self sys.FD, err error) {
	known := root.identity
	switch {
	case known == nil: // The root exists only in a fake mounter.
		return parent, self, unix.ENOENT
	case known.self.Load() == nil && !root.Missing:
		return parent, self, sys.ErrNoMountID
	}
	parent, name, err := sys.OpenPathParent(known.path)
	switch {
	case err == unix.ENOTDIR && root.Missing:
		err = unix.ENOENT
	case err == unix.ELOOP, err == unix.ENOTDIR: // A symlink or a file has replaced a directory in the path.
		err = ErrReplaced
	case err == nil:
		self, err = known.openIn(t, parent, name)
	}
	if err != nil {
		parent.Close()
		self.Close()
	}
	return parent, self, err
}

// openIn opens the root, which is the entry name of the directory parent, and checks both. It may return
// an open descriptor together with an error.
func (known *identity) openIn(t *worker.Task, parent sys.FD, name string) (self sys.FD, err error) {
	recorded := known.self.Load()
	// Step onto a mount at the root's path only if that mount is the root, or if it is refused anyway.
	if known.keepsMount || recorded == nil {
		self, err = sys.OpenPath(parent, name)
	} else {
		self, err = t.Namespace.OpenPathInMount(parent, name)
	}
	switch {
	case err == unix.EXDEV, known.keepsMount && sys.IsUnopenableMountRoot(parent, err):
		err = unix.EXDEV
	case err != nil:
		return self, err
	case recorded == nil: // The root was missing when it was resolved, so whatever is there now is new.
		return self, ErrReplaced
	}
	if _, parentErr := known.parent.check(t.Namespace, parent); parentErr != nil || err != nil {
		return self, cmp.Or(parentErr, err)
	}
	now, err := recorded.check(t.Namespace, self)
	if err == nil && recorded.isHidden {
		known.self.Store(&now)
		err = known.hold(now, self)
	}
	return self, err
}

// CheckUnchanged returns ErrReplaced if the root's path now leads to a different directory than the one
// that was resolved. A root that no longer exists, or that has a mount on it, is not an error.
func (root Root) CheckUnchanged(t *worker.Task) error {
	parent, self, err := root.Open(t)
	parent.Close()
	self.Close()
	// Without mount IDs nothing was recorded to compare with. Resolve accepts such a system only for a
	// custom mounter, so that tests with a fake work there.
	if err == unix.ENOENT || err == unix.EXDEV || err == sys.ErrNoMountID {
		return nil
	}
	return err
}
