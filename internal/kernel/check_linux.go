package kernel

import (
	"cmp"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

var errWrongMount = fault.New(unix.EINVAL, "its path leads to another mount, or to none",
	"it was covered or moved, or its mount point was replaced on a server or in an overlay's layer: undo that and try again")

// A target is the one mount that a task is about to act on.
type target struct {
	task  *worker.Task
	mount mounttree.Mount
}

// CheckPath reports whether m's path leads to m, through no symlink.
func CheckPath(t *worker.Task, m mounttree.Mount) error {
	g := target{t, m}
	dir, name, err := g.openParent()
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	return g.checkName(dir, name)
}

// PingServer returns when the server of a network or FUSE mount has answered, if only with an
// error. No client answers statfs from its cache. The mount is busy until then.
func PingServer(t *worker.Task, m mounttree.Mount) error {
	pin, err := target{t, m}.openMountRoot()
	if err != nil {
		return err
	}
	defer sys.Close(pin)
	t.NoteProgress()
	return sys.Retry(func() error { return unix.Fstatfs(pin, new(unix.Statfs_t)) })
}

// openParent exists because UMOUNT_NOFOLLOW guards only the last element: a cover
// may hold a symlink where the path of a hidden mount ran.
func (g target) openParent() (dir int, name string, err error) {
	if g.mount.Path == "/" {
		// umount2 on the caller's root remounts it read-only and reports success.
		return -1, "", fault.Invalid("the root directory is never touched")
	}
	dir, name, err = sys.OpenPathParent(g.mount.Path)
	g.task.NoteProgress()
	return dir, name, wrongMountIfPathGone(err)
}

func wrongMountIfPathGone(err error) error {
	if err == unix.ENOENT || err == unix.ENOTDIR || err == unix.ELOOP {
		return errWrongMount
	}
	return err
}

// checkName looks name up, and reports whether it leads to the mount.
func (g target) checkName(dir int, name string) error {
	m := g.mount
	switch { // one statx will do, where it can neither block nor fail
	case m.IsNetwork():
	case m.UniqueID != 0:
		if unique, err := sys.UniqueMountID(dir, name); err == nil && unique != 0 {
			return wrongMountUnless(unique == m.UniqueID)
		}
	default:
		if id, ok := sys.StatxIdentity(dir, name); ok {
			return wrongMountUnless(id.MountID == m.ID && g.matchesDevice(id.File))
		}
	}
	pin, err := sys.OpenPath(dir, name)
	if sys.IsUnopenableMountRoot(dir, err) { // it cannot even be pinned, but umount2 still takes it
		return g.checkByTable(dir)
	} else if err != nil {
		return wrongMountIfPathGone(err)
	}
	defer sys.Close(pin)
	return g.checkFD(pin)
}

func wrongMountUnless(same bool) error {
	if same {
		return nil
	}
	return errWrongMount
}

// checkFD does not need an answer from the filesystem, which may be dead.
func (g target) checkFD(pin int) error {
	m := g.mount
	if id, err := g.task.Namespace.MountID(pin); err != nil || id != m.ID {
		return cmp.Or(err, errWrongMount)
	}
	if m.UniqueID == 0 {
		return g.checkDevice(pin)
	}
	unique := sys.UniqueMountIDByHandle(pin)
	if unique == 0 && !m.IsNetwork() {
		unique, _ = sys.UniqueMountID(pin, "")
	}
	if unique != 0 {
		return wrongMountUnless(unique == m.UniqueID)
	}
	return g.checkStillMounted()
}

// checkStillMounted completes a check of the reusable ID, which no other mount can
// have for as long as this one is there.
func (g target) checkStillMounted() error {
	if g.mount.UniqueID == 0 {
		return nil
	}
	_, err := g.task.Namespace.MountinfoID(g.mount.UniqueID)
	if err == unix.ENOSYS {
		return wrongMountUnless(g.mount.UniqueID != staleUniqueID)
	}
	return wrongMountIfPathGone(err)
}

func (g target) checkDevice(pin int) error {
	if !g.hasComparableDevice() {
		return nil
	}
	file, err := sys.FileAt(pin, "")
	if err == unix.EIO { // a shut-down XFS
		return nil
	}
	return cmp.Or(err, wrongMountUnless(g.matchesDevice(file)))
}

// matchesDevice compares the device, which is all there is beside the ID before Linux 6.8.
func (g target) matchesDevice(file sys.FileID) bool {
	return !g.hasComparableDevice() || file.Device == unix.Mkdev(g.mount.Major, g.mount.Minor)
}

// hasComparableDevice reports whether stat gives the table's device. Subvolumes have their own.
func (g target) hasComparableDevice() bool {
	return mounttree.IsPlainLocal(g.mount.FSType) && g.mount.FSType != "btrfs"
}

// checkByTable does not touch the mount, so it cannot block on it or clear its expiry mark.
func (g target) checkByTable(dir int) error {
	m := g.mount
	mounts, err := Table(g.task, map[string]bool{m.Path: true})
	if err != nil {
		return err
	}
	dirMount, err := g.task.Namespace.MountID(dir)
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	parent, _ := mounttree.Split(m.Path)
	top, around := table.MountAt(m.Path), table.MountAt(parent)
	if top == nil || top.ID != m.ID || !top.ShowsSameDir(&m) || around != nil && around.ID != dirMount {
		return errWrongMount
	}
	return g.checkStillMounted()
}

// errUnopenableMountRoot is how pin fails on NFSv3 whose export has been deleted or withdrawn.
var errUnopenableMountRoot = errors.New("its root cannot be opened")

// openMountRoot returns a descriptor of the mount's root, which keeps it busy.
func (g target) openMountRoot() (int, error) {
	dir, name, err := g.openParent()
	if err != nil {
		return -1, err
	}
	defer sys.Close(dir)
	pin, err := sys.OpenPath(dir, name)
	if sys.IsUnopenableMountRoot(dir, err) {
		return -1, fault.Wrap(err, errUnopenableMountRoot)
	} else if err != nil {
		return -1, wrongMountIfPathGone(err)
	}
	if err := g.checkFD(pin); err != nil {
		sys.Close(pin)
		return -1, err
	}
	return pin, nil
}
