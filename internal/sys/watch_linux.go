package sys

import "golang.org/x/sys/unix"

// A Watch detects that a mount was added, removed or moved anywhere in a mount namespace, without
// reading the mount table or accessing any mount. It is an open descriptor of the mountinfo file, on
// which poll(2) reports POLLPRI after each change (mounts_poll in fs/proc_namespace.c).
type Watch struct{ FD }

// Changed reports whether the mount table has changed since the previous call to Changed, or since
// the Watch was started if this is the first call. It also returns true if poll fails, even with EINTR.
func (w Watch) Changed() bool {
	events, err := unix.Poll([]unix.PollFd{{Fd: int32(w.Int()), Events: unix.POLLPRI}}, 0)
	return events != 0 || err != nil
}

// Watch starts watching the mount table. The caller must pass the result to Unwatch when it is done.
//
// Descriptors are reused, because opening mountinfo costs as much as checking a mount's ID and
// setting its MNT_EXPIRE mark together, and every plain unmount needs a Watch.
func (ns *Namespace) Watch() (Watch, error) {
	select {
	case w := <-ns.idleWatches:
		w.Changed() // discard the changes that happened while the Watch was idle
		return w, nil
	default:
		fd, err := ns.OpenThreadFile("mountinfo", unix.O_RDONLY)
		return Watch{fd}, err
	}
}

// Unwatch keeps w for reuse by a later call to Watch, or closes w if enough are kept already.
func (ns *Namespace) Unwatch(w Watch) {
	select {
	case ns.idleWatches <- w:
	default:
		w.Close()
	}
}
