package kernel

// This file checks that a path still leads to the mount that was listed at that path. The mount's
// filesystem may be dead or its server hung, so the checks avoid asking that filesystem anything.

import (
	"cmp"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// errWrongMount means that a listed mount's path does not lead to that mount any more.
var errWrongMount = fault.New(unix.EINVAL, "its path leads to another mount, or to none",
	"it was mounted over or moved, or its mount point was replaced on a server or in an overlay's layer: undo that and try again")

// errUnopenableMountRoot means that a mount's root directory cannot be opened, even with O_PATH.
// That happens on an NFSv3 mount whose export has been deleted or withdrawn.
var errUnopenableMountRoot = errors.New("its root cannot be opened")

// A target is a listed mount together with the task that is about to act on the mount.
type target struct {
	task  *worker.Task
	mount mounttree.Mount
}

// CheckPath returns nil if m's path leads to m without passing through a symlink. If the path leads
// to another mount or to none, the error matches EINVAL.
func CheckPath(t *worker.Task, m mounttree.Mount) error {
	g := target{t, m}
	dir, name, err := g.openParent()
	if err != nil {
		return err
	}
	defer dir.Close()
	return g.checkName(dir, name)
}

// PingServer calls statfs on the network or FUSE mount m, and so blocks until m's server answers,
// even if the answer is an error. It uses statfs because clients do not answer that from a cache.
// PingServer keeps m busy until it returns.
func PingServer(t *worker.Task, m mounttree.Mount) error {
	fd, err := target{t, m}.openMountRoot()
	if err != nil {
		return err
	}
	defer fd.Close()
	t.NoteProgress()
	return sys.Retry(func() error { return unix.Fstatfs(fd.Int(), new(unix.Statfs_t)) })
}

// openParent opens the directory that contains the mount point, following no symlink. It returns an
// O_PATH descriptor of that directory and the mount point's name in it.
//
// UMOUNT_NOFOLLOW protects only the last element of a path. Suppose that /pod/vol/sub is a mount,
// and a mount made later on /pod contains a symlink vol -> /host. Then umount2("/pod/vol/sub") would
// unmount /host/sub.
func (g target) openParent() (dir sys.FD, name string, err error) {
	if g.mount.Path == "/" {
		// Instead of unmounting the caller's "/", umount2 remounts it read-only and reports success
		// (do_umount in fs/namespace.c).
		return sys.FD{}, "", fault.Invalid("the root directory is never touched")
	}
	dir, name, err = sys.OpenPathParent(g.mount.Path)
	g.task.NoteProgress()
	return dir, name, wrongMountIfPathGone(err)
}

// openMountRoot returns an O_PATH descriptor of the mount's root directory, after checking that the
// descriptor is on the listed mount. The mount is busy until the descriptor is closed.
func (g target) openMountRoot() (sys.FD, error) {
	dir, name, err := g.openParent()
	if err != nil {
		return sys.FD{}, err
	}
	defer dir.Close()
	fd, err := sys.OpenPath(dir, name)
	if sys.IsUnopenableMountRoot(dir, err) {
		return sys.FD{}, fault.Wrap(err, errUnopenableMountRoot)
	} else if err != nil {
		return sys.FD{}, wrongMountIfPathGone(err)
	}
	if err := g.checkFD(fd); err != nil {
		fd.Close()
		return sys.FD{}, err
	}
	return fd, nil
}

// checkName returns nil if name in dir leads to the listed mount, and errWrongMount if it leads to
// another mount or to none. The lookup clears the MNT_EXPIRE mark of the mount that it reaches.
func (g target) checkName(dir sys.FD, name string) error {
	m := g.mount
	// Try the fast check first, which is a single statx call. If statx gives no mount ID, as on an
	// old kernel or a shut-down XFS, open the name and check the descriptor.
	switch {
	case m.IsNetwork():
		// Skip statx, which can block on a network mount whose server is hung.
	case m.UniqueID != 0:
		if unique, err := sys.UniqueMountID(dir, name); err == nil && unique != 0 {
			return wrongMountUnless(unique == m.UniqueID)
		}
	default:
		if id, ok := sys.StatxIdentity(dir, name); ok {
			return wrongMountUnless(id.MountID == m.ID && g.matchesDevice(id.File))
		}
	}
	fd, err := sys.OpenPath(dir, name)
	if sys.IsUnopenableMountRoot(dir, err) {
		// An NFSv3 mount whose export is gone cannot be opened, but umount2 still works on it. Only
		// the mount table can identify such a mount.
		return g.checkByTable(dir)
	} else if err != nil {
		return wrongMountIfPathGone(err)
	}
	defer fd.Close()
	return g.checkFD(fd)
}

// checkFD returns nil if fd is on the listed mount, and errWrongMount if fd is on another mount. It
// works even if the mount's filesystem is dead.
func (g target) checkFD(fd sys.FD) error {
	m := g.mount
	if id, err := g.task.Namespace.MountID(fd); err != nil || id != m.ID {
		return cmp.Or(err, errWrongMount)
	}
	// The mountinfo ID matches, but a newer mount may have reused that ID. Compare the unique ID as
	// well, or the device number if the listing has no unique ID.
	if m.UniqueID == 0 {
		return g.checkDevice(fd)
	}
	unique := sys.UniqueMountIDByHandle(fd)
	if unique == 0 && !m.IsNetwork() {
		unique, _ = sys.UniqueMountID(fd, "")
	}
	if unique != 0 {
		return wrongMountUnless(unique == m.UniqueID)
	}
	return g.checkStillMounted()
}

// checkStillMounted returns errWrongMount if no mount has the listed unique ID any more. Call it
// after the mountinfo ID has matched: while the listed mount exists, no other mount can have its
// mountinfo ID, so the match was with the listed mount. Without a unique ID the check passes.
func (g target) checkStillMounted() error {
	if g.mount.UniqueID == 0 {
		return nil
	}
	_, err := g.task.Namespace.MountinfoID(g.mount.UniqueID)
	if err == unix.ENOSYS {
		// statmount is not available. Trust the mountinfo ID, unless the mount appeared or
		// disappeared while it was being listed.
		return wrongMountUnless(g.mount.UniqueID != staleUniqueID)
	}
	return wrongMountIfPathGone(err)
}

// checkDevice returns errWrongMount if fd is on another device than the listed mount. The check
// passes where device numbers cannot be compared.
func (g target) checkDevice(fd sys.FD) error {
	if !g.hasComparableDevice() {
		return nil
	}
	file, err := sys.FileAt(fd, "")
	if err == unix.EIO {
		// An XFS that has shut down fails every stat with EIO, but must still be unmounted.
		return nil
	}
	return cmp.Or(err, wrongMountUnless(g.matchesDevice(file)))
}

// matchesDevice reports whether file has the listed mount's device number. It also returns true
// where device numbers cannot be compared. Before Linux 6.8 the device number is the only thing
// that tells the listed mount from a newer mount that has reused its mountinfo ID.
func (g target) matchesDevice(file sys.FileID) bool {
	return !g.hasComparableDevice() || file.Device == unix.Mkdev(g.mount.Major, g.mount.Minor)
}

// hasComparableDevice reports whether stat on the mount is known to give the device number that the
// mount table shows. That excludes btrfs, where each subvolume has a device number of its own.
func (g target) hasComparableDevice() bool {
	return mounttree.IsPlainLocal(g.mount.FSType) && g.mount.FSType != "btrfs"
}

// checkByTable reads the mount table, and returns errWrongMount unless the listed mount is the top
// mount at its path. dir is the descriptor from openParent. checkByTable does not touch the mount,
// so it cannot block on the mount and does not clear the mount's MNT_EXPIRE mark.
func (g target) checkByTable(dir sys.FD) error {
	m := g.mount
	mounts, err := Table(g.task, map[string]bool{m.Path: true})
	if err != nil {
		return err
	}
	dirMountID, err := g.task.Namespace.MountID(dir)
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	parent, _ := mounttree.Split(m.Path)
	top := table.MountAt(m.Path)
	isOnTop := top != nil && top.ID == m.ID && top.ShowsSameDir(&m)
	// The table describes paths, but umount2 will start from dir. So dir must be on the mount that
	// contains the parent's path. In a chroot the table may not list that containing mount.
	containing := table.MountAt(parent)
	dirIsOnOtherMount := containing != nil && containing.ID != dirMountID
	if !isOnTop || dirIsOnOtherMount {
		return errWrongMount
	}
	return g.checkStillMounted()
}

// wrongMountIfPathGone returns errWrongMount if err says that the mount or an element of its path
// is missing, or that a directory on the path has become a file or a symlink. Otherwise it
// returns err.
func wrongMountIfPathGone(err error) error {
	if err == unix.ENOENT || err == unix.ENOTDIR || err == unix.ELOOP {
		return errWrongMount
	}
	return err
}

func wrongMountUnless(same bool) error {
	if same {
		return nil
	}
	return errWrongMount
}
