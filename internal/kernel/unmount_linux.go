package kernel

// This file unmounts one listed mount.
//
// # Why a mount that has just replaced the listed mount is not unmounted in its place
//
// umount2 takes a path, and Linux has no call that means "unmount this path only if it is still
// mount 42". Between the listing and the unmount, another process may run
//
//	umount /pod/vol; mount /dev/sdc /pod/vol
//
// and a bare umount2("/pod/vol") would then unmount the new volume. Checking the mount's ID first
// is not enough, because umount2 looks the path up again. If the parent directory is on a hung
// server, that lookup can finish minutes after the check.
//
// A plain unmount (neither lazy nor forced) closes the gap with MNT_EXPIRE; see umount2(2) and
// do_umount in fs/namespace.c. A call with that flag fails with EBUSY if the mount is in use or has
// a child mount. Otherwise, if the mount has no expiry mark, the call sets the mark and fails with
// EAGAIN. Only a mount that already has the mark is unmounted. The mark is stored in the mount and
// not in the path, and a new mount starts without a mark. tryByName runs these steps:
//
//  1. Open the parent directory, following no symlink (at). The later steps look up only
//     the last path element, starting from that descriptor. So replacing /pod with a symlink cannot
//     redirect the unmount. UMOUNT_NOFOLLOW alone would protect only the last element.
//
//  2. Start watching the mount table, then check that the name leads to a mount with the listed ID
//     (checkName). This catches a mount that was replaced or overmounted since the listing.
//
//  3. Call umount2 with MNT_EXPIRE for the first time (checkAndMark). This only marks the mount that
//     is on the path. If the listed mount was replaced just after step 2, the wrong mount is marked,
//     but it is still mounted.
//
//  4. Confirm that the mount table has not changed since step 2. That proves that
//     the marked mount is the checked mount. Checking the ID again would not work: the lookup takes
//     a reference to the mount, and dropping a reference clears the mark (mntput in
//     fs/namespace.c). Polling an open mountinfo file touches no mount, and reports any mount,
//     unmount or move in the namespace (mounts_poll in fs/proc_namespace.c). If the table has
//     changed, repeat steps 2 to 4, or read the table to see that the listed mount is still on top.
//
//  5. Call umount2 with MNT_EXPIRE for the second time, which unmounts the marked mount. If the
//     mount was replaced after step 4, the new mount has no mark, so this call only marks it and
//     fails with EAGAIN. The sequence then starts over, and step 2 rejects the new mount.
//
// The new mount is not spared for good. The next listing shows it, and it is judged like any other
// mount: it may be kept, need a make-rslave first, or be unmounted. The steps ensure only that no
// mount is unmounted without that judgement.
//
// MNT_EXPIRE has a second benefit. Without the flag, do_umount first unmounts any automounted child
// mounts and binds of them (shrink_submounts), and those unmounts propagate. With the flag, any
// child mount gives EBUSY.
//
// # What is not protected
//
//   - The kernel rejects MNT_EXPIRE together with MNT_FORCE or MNT_DETACH, and gVisor lacks the
//     flag. A forced unmount, or any unmount by name without the flag, can therefore remove a mount
//     that arrives after the last check. A lazy unmount goes through a descriptor of the checked
//     mount (site.detach), but also removes whatever has just been mounted on or inside that mount.
//   - If the listed mount disappears after step 2, and another process has just marked the mount
//     underneath with MNT_EXPIRE, the next MNT_EXPIRE call here unmounts the mount underneath. So
//     that the library does not do this to itself, the unmount loop does not let two plain unmounts
//     race on one mount point.
//   - Without a unique mount ID, step 2 relies on the mountinfo ID, which the kernel reuses. That
//     happens before Linux 6.8, and for some mounts under a seccomp filter. A new mount with the same
//     path and ID can then pass for the listed mount. On ext4, XFS and tmpfs the device number must
//     match too.
//   - A custom mounter that runs umount, and the deletion of a stacked mount point (package remove),
//     do not use this file at all.
//   - If the parent directory is moved elsewhere after step 1, the listed mount is still unmounted,
//     at its new path.
//
// docs/guarantees.md lists all such race windows.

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
	// maxChecksByName is how many times checkAndMark checks and marks a mount, while the mount table
	// keeps changing, before it reads the table instead. Repeating is usually cheaper: most changes
	// are the library's own concurrent unmounts, and a check costs about as much as two table lines.
	maxChecksByName = 32
	// minBusyTries is how many times a plain unmount is tried before it fails with EBUSY. Another
	// process's statfs or path lookup makes a mount busy only for an instant, so a few tries tell
	// that apart from a process that keeps the mount open.
	minBusyTries = 4
	// spinTime is how long byName keeps retrying an idle mount whose MNT_EXPIRE mark is cleared
	// again and again by another process.
	spinTime = 50 * time.Millisecond
)

// Unmount unmounts m, lazily or by force if mode says so. If m's path leads to another mount or to
// none, Unmount fails with EINVAL. The comment at the top of this file gives the steps and limits.
func Unmount(t *worker.Task, m mounttree.Mount, mode mounttree.Mode) error {
	var flags int
	if mode.Force {
		flags = unix.MNT_FORCE
	}
	if mode.Detach {
		flags |= unix.MNT_DETACH
		err := atRoot(t, m, func(s *site, root sys.FD) error { return s.detach(root, flags) })
		if !errors.Is(err, errUnopenableMountRoot) {
			return explainDenial(t, err, mode.Force)
		}
		// The mount's root directory cannot be opened, so detach the mount by name.
	}
	return explainDenial(t, byName(t, m, flags), mode.Force)
}

// byName unmounts the mount through its name in the parent directory. It calls tryByName again
// while the failure may be caused by another process that uses the mount only for an instant.
//
// Any use of a mount clears its MNT_EXPIRE mark. A monitor that calls statfs in a tight loop
// therefore leaves few chances to make both MNT_EXPIRE calls in a row. An idle mount that a monitor
// keeps touching is tried over and over, for 50 ms at a time (spinTime), which usually succeeds at
// the latest when the monitor is preempted. After that byName returns EBUSY, and the unmount loop
// may call Unmount again. Falling back to umount2 without MNT_EXPIRE would succeed sooner, but could
// unmount a mount that nobody has checked.
func byName(t *worker.Task, m mounttree.Mount, flags int) error {
	var spinUntil time.Time
	for tries := 1; ; tries++ {
		err := at(t, m, func(s *site) error { return s.tryByName(flags) })
		markWasLost := err == unix.EAGAIN
		mayBeBrieflyBusy := err == unix.EBUSY && flags == 0
		if !markWasLost && !mayBeBrieflyBusy {
			return wrongMountIfPathGone(err)
		}
		if markWasLost && spinUntil.IsZero() {
			spinUntil = time.Now().Add(spinTime)
		}
		if tries >= minBusyTries && time.Now().After(spinUntil) {
			return unix.EBUSY
		}
	}
}

// tryByName makes one attempt to unmount the mount, by steps 2 to 5 at the top of this file. flags
// holds MNT_FORCE, MNT_DETACH, both or neither. EAGAIN means that the attempt should be repeated: the
// mount was idle, but was used or replaced between the two MNT_EXPIRE calls.
func (s *site) tryByName(flags int) error {
	// umount2 takes no descriptor, so name the mount as /proc/self/fd/<dir>/<name>.
	parent, err := s.Namespace.ProcFDPath(s.dir)
	if err != nil {
		return err
	}
	path := parent + "/" + s.name

	// Steps 2 to 4: check the mount's ID, mark the mount, and confirm that the table is unchanged.
	// umount2(2) rejects MNT_EXPIRE together with MNT_FORCE or MNT_DETACH.
	switch marked, err := s.checkAndMark(path, flags == 0); {
	case err == errUnmountedByMark:
		return nil
	case err != nil:
		return err
	case marked:
		flags = unix.MNT_EXPIRE
	}

	// Step 5: unmount. umount2 can block for minutes after the mount has left the table, as for the
	// last mount of a dead NFSv4 server. dir would keep the parent mount busy for all that time, so
	// dir is released if the call blocks.
	err = s.ReleaseIfBlocked(
		func() error { return s.umount2(path, flags|unix.UMOUNT_NOFOLLOW) },
		func() { sys.CloseKeepingNumber(s.dir) },
	)
	if err == unix.ENOTDIR {
		// This thread was delayed for so long that dir was released before umount2 had looked up
		// the path. Nothing was unmounted, so ask for another attempt.
		return unix.EAGAIN
	}
	return err
}

// errUnmountedByMark means that the mount already had an expiry mark, set by another process, so
// that the first MNT_EXPIRE call has unmounted it.
var errUnmountedByMark = errors.New("unmounted")

// checkAndMark checks that the name leads to the listed mount, sets the mount's MNT_EXPIRE mark if
// mayMark is set and the system has that flag, and confirms that the checked mount is still on top. path
// is the mount point as a /proc path.
//
// If the listed mount is unmounted between the check and the mark, the mark is set on the mount
// underneath or on a new mount. A second check would clear the mark, so the confirmation is that no
// mount in the namespace changed between the check and the mark.
func (s *site) checkAndMark(path string, mayMark bool) (marked bool, err error) {
	watch, err := s.Namespace.Watch()
	if err != nil {
		return false, err
	}
	defer s.Namespace.Unwatch(watch)
	for tries := 1; ; tries++ {
		s.NoteProgress()
		// Step 2: check the mount's ID.
		if err := cmp.Or(s.Ctx.Err(), s.checkName()); err != nil {
			return false, err
		}
		// Step 3: make the first MNT_EXPIRE call, which reports with EAGAIN that it has set the mark.
		// gVisor lacks the flag, and gives EINVAL or ENOSYS. If EINVAL has another cause, such as a mount
		// that is locked in a user namespace, the call without the flag fails in the same way.
		if mayMark {
			err := s.umount2(path, unix.MNT_EXPIRE|unix.UMOUNT_NOFOLLOW)
			if marked = err == unix.EAGAIN; !marked && err != unix.EINVAL && err != unix.ENOSYS {
				return false, cmp.Or(err, errUnmountedByMark)
			}
		}
		// Step 4: confirm that the mount table has not changed since before the check.
		if !watch.Changed() {
			return marked, nil
		}
		// Some mount has changed, most likely an unrelated one. Repeat the check if that is cheap.
		// Inside a network mount each lookup may wait for the server, so confirm the mount by
		// reading the table instead, which leaves the MNT_EXPIRE mark in place.
		if tries == maxChecksByName || !s.Work.PathIsLocal() {
			return marked, s.checkByTable()
		}
	}
}

// umount2 calls umount2(2), and retries after EINTR. Before each try it records the unmount as in
// flight, and gives up if the task has been abandoned.
func (s *site) umount2(path string, flags int) error {
	return sys.Retry(func() error {
		if err := s.BeginUnmount(); err != nil {
			return err
		}
		return sys.Unmount(path, flags)
	})
}

// detach unmounts the mount lazily, through root, an O_PATH descriptor of the mount's root directory.
// The descriptor would make a plain unmount fail with EBUSY, but MNT_DETACH ignores that, and the
// mount's path need not be looked up again after the check.
//
// MNT_DETACH also unmounts every mount below, and each of those unmounts propagates to peers. The
// listing may lack some of these mounts. One may have just arrived. Or, after
// `mount --rbind /data/sub /v; mv /data/sub/dir /data/dir`, a mount that was on /v/dir/m is still a
// child of /v but has no path, so mountinfo omits it. So detach always makes the mount a recursive
// slave first.
func (s *site) detach(root sys.FD, flags int) error {
	// A sandbox may forbid mount(2) but allow umount2. Go on without make-rslave in that case, unless
	// the mount is shared.
	err := s.makeRslave(root)
	if forbidden := err == unix.EPERM || err == unix.EACCES || err == unix.ENOSYS; err != nil && (!forbidden || s.PeerGroup != 0) {
		return err
	}
	path, err := s.Namespace.ProcFDPath(root)
	if err != nil {
		return err
	}
	return s.umount2(path, flags)
}

// MakeRslave makes m a recursive slave, like mount --make-rslave, so that unmounts below m do not
// propagate to m's former peers; see mount_namespaces(7). If m's path leads to another mount or to
// none, MakeRslave fails with EINVAL.
func MakeRslave(t *worker.Task, m mounttree.Mount) error {
	return explainDenial(t, atRoot(t, m, (*site).makeRslave), false)
}

// makeRslave makes the mount a recursive slave, unless the task has been abandoned. Naming the mount
// by the descriptor of its root directory ensures that the checked mount is changed.
func (s *site) makeRslave(root sys.FD) error {
	path, err := s.Namespace.ProcFDPath(root)
	if err = cmp.Or(err, s.Ctx.Err()); err != nil {
		return err
	}
	return sys.MakeRslave(path)
}

// explainDenial makes an EPERM from umount2 or mount match fault.ErrNotPermitted, and adds a hint
// if the process was refused although it has CAP_SYS_ADMIN. Other errors are returned unchanged.
func explainDenial(t *worker.Task, err error, forced bool) error {
	const despite = "operation not permitted, though this process has CAP_SYS_ADMIN"
	switch {
	case err != unix.EPERM:
		return err
	case !t.Namespace.Capable(unix.CAP_SYS_ADMIN):
		// The unmount loop adds the hint for a missing capability, the same for every mounter.
	case forced:
		// MNT_FORCE needs CAP_SYS_ADMIN in the initial user namespace (can_umount in fs/namespace.c).
		err = fault.New(err, despite,
			"to force an unmount, run in the machine's own user namespace and outside any sandbox that forbids it")
		err = fault.Offer(err, "do without Force", "Force(Never)")
	default:
		err = fault.New(err, despite,
			"allow umount2 and mount in its seccomp filter or security profile; "+
				"in a user namespace, work in a mount namespace made there")
	}
	return fault.Wrap(err, fault.ErrNotPermitted)
}
