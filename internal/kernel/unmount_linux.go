package kernel

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// maxChecksByName is how often a check is repeated before the table is read instead. Most
	// changes that spoil one are our own unmounts, and it costs as much as two lines.
	maxChecksByName = 32
	// minBusyTries tells a mount that is held from one that a statfs or a lookup is passing through.
	minBusyTries = 4
	// spinTime is how long an idle mount is tried while somebody keeps clearing its mark.
	spinTime = 50 * time.Millisecond
)

// MakeRslave makes m and all below it slaves, so that no unmount there spreads.
func MakeRslave(t *worker.Task, m mounttree.Mount) error {
	g := target{t, m}
	pin, err := g.openMountRoot()
	if err != nil {
		return err
	}
	defer sys.Close(pin)
	return explainDenial(t, g.makeRslave(pin), false)
}

func (g target) makeRslave(pin int) error {
	path, err := g.task.Namespace.ProcFDPath(pin)
	if err = cmp.Or(err, g.task.Ctx.Err()); err != nil {
		return err
	}
	return sys.MakeRslave(path)
}

// Unmount unmounts m and no other mount that its path may lead to.
func Unmount(t *worker.Task, m mounttree.Mount, mode mounttree.Mode) error {
	u := unmount{target: target{t, m}}
	if mode.Force {
		u.flags = unix.MNT_FORCE
	}
	if mode.Detach {
		u.flags |= unix.MNT_DETACH
		if err := u.detachByFD(); !errors.Is(err, errUnopenableMountRoot) {
			return explainDenial(t, err, mode.Force)
		}
	}
	return explainDenial(t, u.byName(), mode.Force)
}

type unmount struct {
	target
	flags int
}

// detachByFD is for a lazy unmount, which does not mind a descriptor and needs no lookup
// with one. It takes every descendant with its twins, also one that has just arrived,
// or that mountinfo omits since it was renamed out of a bind. So it always cuts first.
func (u unmount) detachByFD() error {
	pin, err := u.openMountRoot()
	if err != nil {
		return err
	}
	defer sys.Close(pin)
	// A sandbox may forbid mount(2) alone. A mount that is not shared can do without it.
	if err := u.makeRslave(pin); err != nil && (u.mount.PeerGroup != 0 || err != unix.EPERM && err != unix.EACCES && err != unix.ENOSYS) {
		return err
	}
	path, err := u.task.Namespace.ProcFDPath(pin)
	if err != nil {
		return err
	}
	return u.umount2(path, 0)
}

// byName repeats the whole sequence while the mount is only brushed by others. Any use of it
// clears its mark, so a monitor that calls statfs in a tight loop leaves few gaps. A plain
// umount2 would need none, but would give up all that the mark proves. Trying hard finds
// one, at the latest when the monitor is interrupted.
func (u unmount) byName() error {
	var spinUntil time.Time
	for tries := 1; ; tries++ {
		err := u.tryByName()
		if err != unix.EAGAIN && (err != unix.EBUSY || u.flags != 0) {
			return wrongMountIfPathGone(err)
		}
		if err == unix.EAGAIN && spinUntil.IsZero() {
			spinUntil = time.Now().Add(spinTime)
		}
		if tries >= minBusyTries && time.Now().After(spinUntil) {
			return unix.EBUSY
		}
	}
}

// tryByName fails with EAGAIN if the mount was idle, but was used or replaced in the meantime.
func (u unmount) tryByName() error {
	dir, name, err := u.openParent()
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	parent, err := u.task.Namespace.ProcFDPath(dir)
	if err != nil {
		return err
	}
	path := parent + "/" + name
	flags, gone, err := u.checkAndMark(dir, name, path)
	if gone || err != nil {
		return err
	}
	// An unmount can block for minutes after its mount has gone, and dir would keep the
	// parent busy all that time.
	err = u.task.ReleaseIfBlocked(func() error { return u.umount2(path, flags) }, func() { sys.CloseKeepingNumber(dir) })
	if err == unix.ENOTDIR {
		return unix.EAGAIN // the thread did not get to run before that
	}
	return err
}

// checkAndMark makes sure that the mark is on the mount that was checked. If that goes
// between the two, the mark lands on the layer beneath or on a newcomer, and a check
// after the mark would clear it. So the proof is that no mount changed meanwhile.
func (u unmount) checkAndMark(dir int, name, path string) (flags int, gone bool, err error) {
	w, err := u.task.Namespace.Watch()
	if err != nil {
		return 0, false, err
	}
	defer u.task.Namespace.Unwatch(w)
	for tries := 1; ; tries++ {
		u.task.NoteProgress()
		if err := cmp.Or(u.task.Ctx.Err(), u.checkName(dir, name)); err != nil {
			return 0, false, err
		}
		if flags, gone, err = u.markExpired(path); gone || err != nil || !w.Changed() {
			return flags, gone, err
		}
		// Any change in the namespace gets here, so a lookup that may ask a server is not repeated.
		if tries == maxChecksByName || !u.task.Work.LocalPath {
			return flags, false, u.checkByTable(dir)
		}
	}
}

// markExpired returns the flags for the call that takes the mount, unless somebody else
// had marked it and it is gone already.
//
// A plain umount2 can take what nobody has checked. It looks the name up again, and
// in a hung parent that can wake much later to find a newer mount. It also takes
// automounted children and binds of them, with their twins. MNT_EXPIRE prevents both:
// the first call only marks a mount, and the second takes only a marked, childless one.
func (u unmount) markExpired(path string) (flags int, gone bool, err error) {
	const plain, expiring = unix.UMOUNT_NOFOLLOW, unix.UMOUNT_NOFOLLOW | unix.MNT_EXPIRE
	if u.flags != 0 {
		return plain, false, nil
	}
	switch err := u.umount2(path, expiring); err {
	case unix.EAGAIN:
		return expiring, false, nil
	case unix.EINVAL, unix.ENOSYS: // gVisor has no MNT_EXPIRE
		return plain, false, nil
	default:
		return 0, err == nil, err
	}
}

func (u unmount) umount2(path string, flags int) error {
	return sys.Retry(func() error {
		if err := u.task.BeginUnmount(); err != nil {
			return err
		}
		return sys.Unmount(path, u.flags|flags)
	})
}

// explainDenial tells apart the causes of EPERM from umount2 and mount. For a caller without
// the capability it gives no hint, since the engine has the same one for every mounter.
func explainDenial(t *worker.Task, err error, forced bool) error {
	const despite = "operation not permitted, though this process has CAP_SYS_ADMIN"
	switch {
	case err != unix.EPERM:
		return err
	case !t.Namespace.Capable(unix.CAP_SYS_ADMIN):
	case forced:
		err = fault.New(err, despite, "forcing needs that in the machine's own user namespace, and outside any sandbox that forbids it; do without Force")
	default:
		err = fault.New(err, despite, "allow umount2 and mount in its seccomp filter or security profile; in a user namespace, work in a mount namespace made there")
	}
	return fault.Wrap(err, fault.ErrNotPermitted)
}
