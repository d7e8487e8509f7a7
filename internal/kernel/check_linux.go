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

// A site is a listed mount whose parent directory is open. Every operation on the mount starts from
// that descriptor, and looks up only the last element of the path.
//
// UMOUNT_NOFOLLOW protects only that last element. Suppose that /pod/vol/sub is a mount, and a mount
// made later on /pod contains a symlink vol -> /host. Then umount2("/pod/vol/sub") would unmount
// /host/sub.
type site struct {
	mounttree.Mount
	*worker.Task        // the task that acts on the mount
	dir          sys.FD // an O_PATH descriptor of the parent directory
	name         string // the mount point's name in dir
}

// at opens the directory that contains m's mount point, following no symlink, and calls f.
func at(t *worker.Task, m mounttree.Mount, f func(*site) error) error {
	if m.Path == "/" {
		// Instead of unmounting the caller's "/", umount2 remounts it read-only and reports success
		// (do_umount in fs/namespace.c).
		return fault.Invalid("the root directory is never touched")
	}
	dir, name, err := sys.OpenPathParent(m.Path)
	if err != nil {
		return wrongMountIfPathGone(err)
	}
	t.NoteProgress()
	s := site{m, t, dir, name}
	defer s.dir.Close()
	return f(&s)
}

// CheckPath returns nil if m's path leads to m without passing through a symlink. If the path leads
// to another mount or to none, the error matches EINVAL.
func CheckPath(t *worker.Task, m mounttree.Mount) error { return at(t, m, (*site).checkName) }

// PingServer calls statfs on the network or FUSE mount m, and so blocks until m's server answers,
// even if the answer is an error. It uses statfs because clients do not answer that from a cache.
// PingServer keeps m busy until it returns.
func PingServer(t *worker.Task, m mounttree.Mount) error {
	return atRoot(t, m, func(_ *site, root sys.FD) error {
		t.NoteProgress()
		return sys.Retry(func() error { return unix.Fstatfs(root.Int(), new(unix.Statfs_t)) })
	})
}

// atRoot calls f with an O_PATH descriptor of m's root directory, after checking that the descriptor is
// on m. The mount is busy until f returns.
func atRoot(t *worker.Task, m mounttree.Mount, f func(s *site, root sys.FD) error) error {
	return at(t, m, func(s *site) error {
		root, err := s.openRoot()
		if err != nil {
			return err
		}
		defer root.Close()
		s.dir.Close() // If f blocks, dir would keep the parent mount busy.
		return f(s, root)
	})
}

// openRoot returns an O_PATH descriptor of the mount's root directory, which is checked to be on the
// listed mount.
func (s *site) openRoot() (sys.FD, error) {
	root, err := sys.OpenPath(s.dir, s.name)
	switch {
	case sys.IsUnopenableMountRoot(s.dir, err):
		err = fault.Wrap(err, errUnopenableMountRoot)
	case err != nil:
		err = wrongMountIfPathGone(err)
	default:
		if err = s.checkFD(root); err != nil {
			root.Close()
		}
	}
	return root, err
}

// checkName returns nil if the name leads to the listed mount, and errWrongMount if it leads to
// another mount or to none. The lookup clears the MNT_EXPIRE mark of the mount that it reaches.
func (s *site) checkName() error {
	// Try the fast check first, which is a single statx call. If statx gives no mount ID, as on an
	// old kernel or a shut-down XFS, open the name and check the descriptor.
	switch {
	case s.IsNetwork():
		// Skip statx, which can block on a network mount whose server is hung.
	case s.UniqueID != 0:
		if unique, err := sys.UniqueMountID(s.dir, s.name); err == nil && unique != 0 {
			return wrongMountUnless(unique == s.UniqueID)
		}
	default:
		if id, ok := sys.StatxIdentity(s.dir, s.name); ok {
			return wrongMountUnless(id.MountID == s.ID && (!s.hasComparableDevice() || id.File.Device == unix.Mkdev(s.Major, s.Minor)))
		}
	}
	root, err := s.openRoot()
	root.Close()
	if errors.Is(err, errUnopenableMountRoot) {
		// An NFSv3 mount whose export is gone cannot be opened, but umount2 still works on it. Only
		// the mount table can identify such a mount.
		return s.checkByTable()
	}
	return err
}

// checkFD returns nil if fd is on the listed mount, and errWrongMount if fd is on another mount. It
// works even if the mount's filesystem is dead.
func (s *site) checkFD(fd sys.FD) error {
	if id, err := s.Namespace.MountID(fd); err != nil || id != s.ID {
		return cmp.Or(err, errWrongMount)
	}
	// The mountinfo ID matches, but a newer mount may have reused that ID. Compare the unique ID as
	// well, or the device number if the listing has no unique ID.
	if s.UniqueID == 0 {
		return s.checkDevice(fd)
	}
	unique := sys.UniqueMountIDByHandle(fd)
	if unique == 0 && !s.IsNetwork() {
		unique, _ = sys.UniqueMountID(fd, "")
	}
	if unique != 0 {
		return wrongMountUnless(unique == s.UniqueID)
	}
	return s.checkStillMounted()
}

// checkStillMounted returns errWrongMount if no mount has the listed unique ID any more. Call it
// after the mountinfo ID has matched: while the listed mount exists, no other mount can have its
// mountinfo ID, so the match was with the listed mount. Without a unique ID the check passes.
func (s *site) checkStillMounted() error {
	if s.UniqueID == 0 {
		return nil
	}
	_, err := s.Namespace.MountinfoID(s.UniqueID)
	if err == unix.ENOSYS {
		// statmount is not available. Trust the mountinfo ID, unless the mount appeared or
		// disappeared while it was being listed.
		return wrongMountUnless(s.UniqueID != staleUniqueID)
	}
	return wrongMountIfPathGone(err)
}

// checkDevice returns errWrongMount if fd is on another device than the listed mount. Before Linux 6.8
// the device number is the only thing that tells the listed mount from a newer mount that has reused
// its mountinfo ID.
func (s *site) checkDevice(fd sys.FD) error {
	if !s.hasComparableDevice() {
		return nil
	}
	file, err := sys.FileAt(fd, "")
	if err == unix.EIO {
		// An XFS that has shut down fails every stat with EIO, but must still be unmounted.
		return nil
	}
	return cmp.Or(err, wrongMountUnless(file.Device == unix.Mkdev(s.Major, s.Minor)))
}

// hasComparableDevice reports whether stat on the mount is known to give the device number that the
// mount table shows. That excludes btrfs, where each subvolume has a device number of its own.
func (s *site) hasComparableDevice() bool {
	return mounttree.IsPlainLocal(s.FSType) && s.FSType != "btrfs"
}

// checkByTable reads the mount table, and returns errWrongMount unless the listed mount is the top
// mount at its path. It does not touch the mount,
// so it cannot block on the mount and does not clear the mount's MNT_EXPIRE mark.
func (s *site) checkByTable() error {
	mounts, err := Table(s.Task, map[string]bool{s.Path: true})
	if err != nil {
		return err
	}
	dirMountID, err := s.Namespace.MountID(s.dir)
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	parent, _ := mounttree.Split(s.Path)
	top := table.MountAt(s.Path)
	isOnTop := top != nil && top.ID == s.ID && top.ShowsSameDir(&s.Mount)
	// The table describes paths, but umount2 will start from dir. So dir must be on the mount that
	// contains the parent's path. In a chroot the table may not list that containing mount.
	containing := table.MountAt(parent)
	dirIsOnOtherMount := containing != nil && containing.ID != dirMountID
	if !isOnTop || dirIsOnOtherMount {
		return errWrongMount
	}
	return s.checkStillMounted()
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
