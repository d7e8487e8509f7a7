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

// This file records which directory a root is, and checks later that the root's path still leads to
// that directory. Without the check, either of these commands, run during a call, would make the call
// delete the wrong files:
//
//	mv /the/root /the/old && mv /srv/data /the/root
//	mount --bind /srv /the
//
// Keeping the root open would be simpler, but a descriptor keeps its mount busy. So between its
// steps, when the caller's code such as a guard runs, a call holds no descriptor of the root. The
// exceptions include FAT, and an overlay before Linux 6.6 or in a user namespace: see identifyAndHold.

// A fileIdentity is what is recorded about a file or directory in order to recognise it later.
type fileIdentity struct {
	// id is the mount ID, device and inode number. id.File is zero for the root directory of a network
	// mount, and on a filesystem that has shut down.
	id sys.Identity
	// uniqueMountID is the mount ID that the kernel never reuses (Linux 6.8), or 0 if it is unknown. An
	// ordinary mount ID can be given to a new mount right after an unmount.
	uniqueMountID uint64
	// birthTime is the file's creation time in nanoseconds, or 0 if it is unknown. It tells the file
	// from a newer file that has been given the same inode number.
	birthTime int64
	// overlayHandle is the file handle of a file on an overlay, or "". It is compared instead of the
	// inode number, which can change on an overlay.
	overlayHandle string
	notDir        bool

	// fstype and isMountRoot are the arguments that identify was given. checkSame passes them again.
	fstype      string
	isMountRoot bool
}

// A rootIdentity is what is recorded about a Root and its parent directory. All copies of the Root
// point to the same rootIdentity.
type rootIdentity struct {
	path       string // the path at which Open looks for the root
	keepsMount bool   // Rules.KeepsMount was set, so Open may step onto a mount at path

	// parent identifies the directory that contains the root. It is nil if the root was missing, if the
	// system gives no mount IDs, or under Rules.ReadOnly.
	parent *fileIdentity
	// hiddenInode is the inode number of a root that was hidden by a mount when it was resolved, as
	// read from the parent's directory entry. It is 0 if it is unknown.
	hiddenInode uint64

	mu sync.Mutex // guards the fields below
	// self identifies the root. For a root that was hidden by a mount, self is nil until Open first
	// reaches the root after the unmount.
	self *fileIdentity
	// held is the descriptor that identifyAndHold keeps open, or nil.
	held *os.File
	// released is set by release. No descriptor is held from then on.
	released bool
}

// identify returns the identity of the file that fd refers to. fstype is the type of the file's
// filesystem, and isMountRoot says whether the file is the root directory of a mount.
//
// In two cases only the mount is identified, without an inode number. The root directory of a network
// mount is never statted, because the stat would block if the server is dead. And an XFS that has shut
// down, or an overlay on one, fails every stat with EIO. The mount is enough there, because nothing on
// such a filesystem can be renamed.
func identify(ns *sys.Namespace, fd sys.FD, fstype string, isMountRoot bool) (_ *fileIdentity, err error) {
	file := &fileIdentity{fstype: fstype, isMountRoot: isMountRoot}
	isNetworkMountRoot := isMountRoot && mounttree.IsNetwork(fstype)
	if !isNetworkMountRoot {
		file.id, err = ns.Identify(fd, "")
	}
	hasShutDown := err == unix.EIO && sys.HasShutDown(fd)
	if isNetworkMountRoot || hasShutDown {
		file.id = sys.Identity{}
		file.uniqueMountID = sys.UniqueMountIDByHandle(fd)
		file.id.MountID, err = ns.MountID(fd)
		return file, err
	}
	if err != nil {
		return nil, err
	}
	file.uniqueMountID, file.birthTime, file.notDir, err = sys.UniqueMountIDAndBirthTime(fd)
	if !mounttree.IsPlainLocal(fstype) {
		// Trust the birth time only on well-known local filesystems. On an overlay it changes when the
		// file is copied to the upper layer, and a server may report any value.
		file.birthTime = 0
	}
	if fstype == "overlay" {
		file.overlayHandle = sys.OverlayHandle(fd)
	}
	return file, err
}

// checkSame returns ErrReplaced unless fd refers to the recorded file, on the recorded mount.
func (recorded *fileIdentity) checkSame(ns *sys.Namespace, fd sys.FD) error {
	now, err := identify(ns, fd, recorded.fstype, recorded.isMountRoot)
	if err != nil {
		return err
	}
	haveUniqueIDs := now.uniqueMountID != 0 && recorded.uniqueMountID != 0
	if now.id.MountID != recorded.id.MountID || haveUniqueIDs && now.uniqueMountID != recorded.uniqueMountID {
		return ErrReplaced
	}
	sameFile := now.id.File == recorded.id.File && now.birthTime == recorded.birthTime
	if recorded.overlayHandle != "" && now.overlayHandle != "" {
		sameFile = now.overlayHandle == recorded.overlayHandle
	}
	// If identify could give only the mount, as after an XFS has shut down, the same mount is enough.
	fileIsKnown := now.id.File != sys.FileID{}
	if fileIsKnown && !sameFile {
		return ErrReplaced
	}
	return nil
}

// recordIdentity records the identities of the root and its parent directory, and fills in the fields
// of the Root that depend on them. The walker is in the parent directory, where the root is the entry
// name. pathFD is an O_PATH descriptor of what is visible at that entry, or closed for a mount that cannot
// be opened.
func (root *Root) recordIdentity(w *walker, name string, pathFD sys.FD, rules Rules) error {
	if rules.ReadOnly || w.mountID == 0 {
		return nil
	}
	identity := root.identity
	fstype, err := kernel.FSType(w.task, w.dirFD)
	if err != nil {
		return err
	}
	identity.parent, err = identity.identifyAndHold(w.task, w.dirFD, fstype, false)
	if err != nil {
		return err
	}
	identity.path = root.Path
	root.MountID = w.mountID
	root.FSType = fstype
	root.ViaMountID = cmp.Or(identity.parent.uniqueMountID, w.mountID)
	if !pathFD.IsOpen() {
		return identity.recordHiddenInode(w, name)
	}
	visible, err := identity.identifyAndHold(w.task, pathFD, fstype, root.Mounted)
	if err != nil {
		return err
	}
	// Refuse "/" under another path, as after "mount --bind / /mnt/host".
	if visible.id.File == w.task.Namespace.ID.Root.File {
		return ErrSlash
	}
	if root.Mounted && !rules.KeepsMount {
		// The visible mount is to be unmounted, so the root is the directory underneath it.
		return identity.recordHiddenInode(w, name)
	}
	identity.self = visible
	identity.keepsMount = rules.KeepsMount
	root.MountID = visible.id.MountID
	root.FSType = visible.fstype
	root.File = visible.id.File
	root.NotDir = visible.notDir
	return nil
}

// identifyAndHold returns the identity of fd, and keeps a duplicate of fd open if that is needed to
// keep the inode number stable. fstype is the type of fd's filesystem. If isMountRoot is set, the
// argument is ignored and the type is looked up.
//
// FAT, and an overlay with xino=off, can give a file a new inode number after the inode has left the
// kernel's cache, and the root would then seem to have been replaced. An open descriptor keeps the root
// and its parent in the cache. One is held on every filesystem other than ext4, XFS, btrfs, tmpfs and
// network mounts, unless an overlay gives a file handle to compare instead. An overlay gives no such
// handle before Linux 6.6 or in a user namespace. None is held for the root directory of a mount.
func (r *rootIdentity) identifyAndHold(t *worker.Task, fd sys.FD, fstype string, isMountRoot bool) (file *fileIdentity, err error) {
	if isMountRoot {
		if fstype, err = kernel.FSType(t, fd); err != nil {
			return nil, err
		}
	}
	file, err = identify(t.Namespace, fd, fstype, isMountRoot)
	if err != nil {
		return file, err
	}
	needsNoDescriptor := isMountRoot || file.overlayHandle != "" || mounttree.IsPlainLocal(fstype) || mounttree.IsNetwork(fstype)
	if needsNoDescriptor {
		return file, nil
	}
	duplicate, err := sys.Dup(fd)
	if err == nil {
		toClose := r.swapHeld(os.NewFile(uintptr(duplicate.Int()), r.path))
		toClose.Close() // Closing a nil *os.File is harmless.
	}
	return file, err
}

// swapHeld makes file the held descriptor, and returns the descriptor that the caller must close, which
// may be nil. Passing nil ends the holding for good: later calls return their own argument, so that a
// worker which was blocked until after the call had ended leaks no descriptor.
func (r *rootIdentity) swapHeld(file *os.File) (toClose *os.File) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.released {
		return file
	}
	toClose = r.held
	r.held = file
	r.released = file == nil
	return toClose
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
func (r *rootIdentity) release() {
	held := r.swapHeld(nil)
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

// recordHiddenInode records the inode number of a root that is hidden by a mount, so that a directory
// which replaces the root right after the unmount is noticed. A stat would reach the mount, so the number
// is read from the entry name in the walker's directory, which describes the inode underneath.
func (r *rootIdentity) recordHiddenInode(w *walker, name string) error {
	if !mounttree.IsPlainLocal(r.parent.fstype) {
		return nil // On other filesystems, getdents and stat may give different inode numbers.
	}
	err := forEachEntry(w.task, w.dirFD, func(entry sys.DirEntry) bool {
		if entry.Name == name {
			r.hiddenInode = entry.Inode
		}
		return r.hiddenInode == 0
	})
	if err == unix.EACCES || err == unix.EIO {
		return nil // The parent cannot be read, so the root's inode number stays unknown.
	}
	return unlessMissing(err)
}

// forEachEntry calls visit for each entry of a directory, given as an O_PATH descriptor, until visit
// returns false or the task's context ends.
func forEachEntry(t *worker.Task, pathFD sys.FD, visit func(sys.DirEntry) (more bool)) error {
	fd, err := sys.ReopenDir(pathFD)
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

// Open returns O_PATH descriptors of the root's parent directory and of the root, after checking that
// both are the files that Resolve found. The caller must close both descriptors. Open fails with:
//
//   - ErrReplaced if the path now leads to a different file, or if a missing root has appeared;
//   - ENOENT if nothing exists at the path;
//   - EXDEV if a mount hides the root, or if a mount kept by Rules.KeepsMount cannot be opened;
//   - sys.ErrNoMountID if the system gives no mount IDs.
func (root Root) Open(t *worker.Task) (parentFD, rootFD sys.FD, err error) {
	identity := root.identity
	switch {
	case identity == nil: // The root exists only in a fake mounter.
		return sys.FD{}, sys.FD{}, unix.ENOENT
	case identity.parent == nil && !root.Missing:
		return sys.FD{}, sys.FD{}, sys.ErrNoMountID
	}
	parentFD, name, err := sys.OpenPathParent(identity.path)
	switch {
	case err == unix.ENOTDIR && root.Missing:
		return sys.FD{}, sys.FD{}, unix.ENOENT
	case err == unix.ELOOP, err == unix.ENOTDIR: // A symlink or a file has replaced a directory in the path.
		return sys.FD{}, sys.FD{}, ErrReplaced
	case err != nil:
		return sys.FD{}, sys.FD{}, err
	}
	// Step onto a mount at the root's path only if that mount is the root, or if the root was missing.
	// In the second case, verify refuses whatever has been opened.
	if identity.keepsMount || identity.parent == nil {
		rootFD, err = sys.OpenPath(parentFD, name)
	} else {
		rootFD, err = t.Namespace.OpenPathInMount(parentFD, name)
	}
	stoppedByMount := err == unix.EXDEV || identity.keepsMount && sys.IsUnopenableMountRoot(parentFD, err)
	if stoppedByMount {
		err = cmp.Or(identity.verify(t, parentFD, sys.FD{}), error(unix.EXDEV))
	} else if err == nil {
		if err = identity.verify(t, parentFD, rootFD); err == nil {
			return parentFD, rootFD, nil
		}
		rootFD.Close()
	}
	parentFD.Close()
	return sys.FD{}, sys.FD{}, err
}

// verify returns ErrReplaced unless parentFD and rootFD refer to the recorded parent directory and
// root. If rootFD is closed, only the parent is checked.
func (r *rootIdentity) verify(t *worker.Task, parentFD, rootFD sys.FD) error {
	if r.parent == nil {
		return ErrReplaced // The root was missing when it was resolved, so whatever is there now is new.
	}
	if err := r.parent.checkSame(t.Namespace, parentFD); err != nil || !rootFD.IsOpen() {
		return err
	}
	r.mu.Lock()
	recorded := r.self
	r.mu.Unlock()
	if recorded != nil {
		return recorded.checkSame(t.Namespace, rootFD)
	}
	return r.recordUncoveredRoot(t, rootFD)
}

// recordUncoveredRoot records the identity of a root that was hidden by a mount when it was resolved
// and has now been opened for the first time. It returns ErrReplaced if the inode number is not the one
// that recordHiddenInode read.
func (r *rootIdentity) recordUncoveredRoot(t *worker.Task, rootFD sys.FD) error {
	self, err := r.identifyAndHold(t, rootFD, r.parent.fstype, false)
	if err != nil {
		return err
	}
	// Compare inode numbers only if the root has the same device number as its parent. A btrfs subvolume
	// has a device number of its own, and its directory entry shows a different inode number than stat.
	canCompare := r.hiddenInode != 0 && self.id.File.Device == r.parent.id.File.Device
	if canCompare && self.id.File.Inode != r.hiddenInode {
		return ErrReplaced
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.self = self
	return nil
}

// CheckUnchanged returns ErrReplaced if the root's path now leads to a different directory than the one
// that was resolved. A root that no longer exists, or that has a mount on it, is not an error.
func (root Root) CheckUnchanged(t *worker.Task) error {
	parentFD, rootFD, err := root.Open(t)
	switch err {
	case nil:
		parentFD.Close()
		rootFD.Close()
	case unix.ENOENT, unix.EXDEV:
	case sys.ErrNoMountID:
		// Nothing was recorded to compare with. Resolve accepts a system without mount IDs only for a
		// custom mounter, so that tests with a fake work there.
	default:
		return err
	}
	return nil
}
