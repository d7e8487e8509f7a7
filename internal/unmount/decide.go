package unmount

import (
	"context"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// raceTries is how often an unmount is tried if it fails with EINVAL or ENOENT. Both errors can
	// come from a mount or unmount that happened after the listing, so a retry may succeed.
	raceTries = 3
	// forcedTries is how often a busy mount is tried with MNT_FORCE. The flag aborts pending
	// requests, but umount2 keeps failing with EBUSY until the processes that made them have let go
	// of the mount.
	forcedTries = 4

	// firstPause and longestPause are the shortest and the longest result of Backoff.
	firstPause   = 5 * time.Millisecond
	longestPause = 250 * time.Millisecond
	// longestBlockedPause is the longest wait between two listings while an attempt is blocked. It
	// bounds how late the loop notices that the attempt's mount has left the mount table.
	longestBlockedPause = time.Second
)

// A history is what has happened to one mount during one call to Job.Unmount.
type history struct {
	// mode, err and ended are the flags, the error and the time of the last attempt's result.
	mode  mounttree.Mode
	err   error
	ended time.Time
	// blockedFor is 0 unless the last attempt was blocked, or was skipped because another attempt
	// was. It is then how long the blocked system call had been running.
	blockedFor time.Duration
	// throttled is set if the last attempt was skipped because too many attempts on other mounts were
	// blocked. This mount may be perfectly healthy.
	throttled bool
	// unmounted is set if the mounter has reported success. Only the next listing proves it.
	unmounted bool

	// timedOut is set once a system call on the mount has been blocked for the whole stall timeout.
	timedOut    bool
	busyCount   int  // how many attempts failed with EBUSY
	raceCount   int  // how many attempts failed with EINVAL or ENOENT
	forceCount  int  // how many attempts used MNT_FORCE
	detachTried bool // whether an attempt has used MNT_DETACH
	// triedForInner is set once the mount has been chosen for a forced or lazy unmount in order to
	// get rid of a mount inside it.
	triedForInner bool
}

// A situation is what Policy.next needs to know about a mount, apart from the mount's history.
type situation struct {
	retryUntil time.Time // when the RetryBusy budget ends
	mayForce   bool      // whether MNT_FORCE is allowed and safe for this mount
	// networkMount, if set, is the network mount in the tree where a lookup of this mount's path
	// blocks or fails.
	networkMount *ancestor
	// pingServer, if set, checks whether the server of this mount answers a statfs.
	pingServer func() checkStatus
	// outerMount, if set, is the nearest mount around this mount that may be detached and has not
	// turned out to be locked in a user namespace.
	outerMount *ancestor
}

// An ancestor is a mount that can be forced or detached in order to get rid of a mount inside it.
type ancestor struct {
	node          *mounttree.Node
	mayForce      bool // whether MNT_FORCE is safe for the ancestor
	triedForInner bool // whether the ancestor has already been tried for a mount inside it
}

// A step is what to do next for a mount. The zero step means to try nothing more.
type step struct {
	attempt bool           // whether to make an attempt
	mode    mounttree.Mode // the flags of the attempt
	// ancestor, if set, is the mount to unmount instead of the mount that the step is for.
	ancestor *mounttree.Node
	// bypassBlocked lets the attempt start although an attempt with other flags is blocked on the
	// same mount point.
	bypassBlocked bool
	// delay is how long the loop should wait before this step, if it has nothing else to do.
	delay time.Duration
}

// next returns what to try next on a mount that has no children and is not hidden. Every choice of
// MNT_FORCE or MNT_DETACH, and every decision to retry a mount, is made here or in a function that
// next calls.
func (p Policy) next(h history, s situation, now time.Time) step {
	p.Detach = p.Detach.effective(h)
	p.Force = p.Force.effective(h)
	retry := step{attempt: true, mode: h.mode}
	switch {
	case h.unmounted:
		return step{}

	case h.err == nil:
		// No failure is on record, so this is a first try.
		mode := mounttree.Mode{Detach: p.Detach == FromStart, Force: p.Force == FromStart && s.mayForce}
		return step{attempt: true, mode: mode}

	case h.blockedFor > 0:
		return p.whileBlocked(h, s)

	case diagnose.IsUnreachable(h.err):
		// The path lookup failed with an error such as ESTALE from NFS or ENOTCONN from dead FUSE.
		return p.whenUnreachable(h, s)

	case errors.Is(h.err, syscall.EBUSY) && h.ended.Before(s.retryUntil):
		// Retry a busy mount with backoff. The delay is capped so that the last retry comes just as
		// the RetryBusy budget ends.
		retry.delay = min(Backoff(h.busyCount), max(s.retryUntil.Sub(now), 0))
		return retry

	case errors.Is(h.err, syscall.EBUSY):
		return p.whenStillBusy(h, s)

	case errors.Is(h.err, syscall.EPERM) && h.mode.Force:
		// A process in a user namespace may be allowed MNT_DETACH but not MNT_FORCE. Skip the force.
		return p.escalate(h, s, 0)

	case mayBeRace(h.err) && h.raceCount < raceTries:
		return retry

	case errors.Is(h.err, syscall.EINVAL):
		// Repeated EINVAL for a mount that is still listed suggests a mount locked in a user
		// namespace.
		return p.whenLocked(s)
	}
	return step{}
}

// effective returns what w means for a mount with history h. IfBlocked acts as AsFallback once the
// mount has timed out, and as Never until then. The other values are returned unchanged.
func (w When) effective(h history) When {
	switch {
	case w != IfBlocked:
		return w
	case h.timedOut:
		return AsFallback
	}
	return Never
}

// whenStillBusy returns the step for a mount that is still busy after the RetryBusy budget has ended.
func (p Policy) whenStillBusy(h history, s situation) step {
	fallback := p.escalate(h, s, forcedTries)
	if !fallback.attempt && s.pingServer != nil {
		// IfBlocked allows a force or detach only if the server is hung, so find out whether it is.
		return p.whilePinging(h, s.pingServer())
	}
	if h.mode.Force {
		// Give the processes whose requests MNT_FORCE has aborted time to let go of the mount.
		fallback.delay = Backoff(h.busyCount)
	}
	return fallback
}

// needsPing reports whether a busy network mount would be forced or detached if its server turned out
// to be hung. Only then is the server pinged, because a blocked ping keeps the mount busy.
func (p Policy) needsPing(h history, s situation) bool {
	wouldForce := p.Force == IfBlocked && s.mayForce
	wouldDetach := p.Detach == IfBlocked
	return !h.timedOut && (wouldForce || wouldDetach)
}

// whilePinging returns the step for a busy network mount whose server has been pinged. The unmount
// is retried while the ping is blocked. It is retried once more after the ping has ended, because the
// ping holds a descriptor of the mount and may have caused the last EBUSY.
func (p Policy) whilePinging(h history, ping checkStatus) step {
	triedAfterPing := ping.blockedFor == 0 && !h.ended.Before(ping.ended)
	if triedAfterPing {
		return step{}
	}
	delay := min(ping.blockedFor/4, longestBlockedPause, p.StallTimeout-ping.blockedFor)
	return step{attempt: true, mode: h.mode, delay: max(delay, 0)}
}

// whileBlocked returns the step for a mount whose last attempt was blocked. A healthy filesystem may
// just be flushing, so the mount gets as much time as a busy mount before it is forced or detached.
// If neither is possible, the loop waits for the blocked system call until the stall timeout.
func (p Policy) whileBlocked(h history, s situation) step {
	grace := min(max(p.RetryBusy, worker.BlockedAfter), p.StallTimeout)
	// A throttled mount was not tried, and is never forced or detached because other mounts are hung.
	if fallback := p.whenUnreachable(h, s); fallback.attempt && h.blockedFor >= grace && !h.throttled {
		return fallback
	}
	if h.blockedFor >= p.StallTimeout {
		return step{}
	}
	// While the system call stays blocked, a retry is skipped and only updates blockedFor. So a retry
	// does not block another thread.
	delay := min(h.blockedFor/4, longestBlockedPause, p.StallTimeout-h.blockedFor)
	if h.blockedFor < grace {
		delay = min(delay, grace-h.blockedFor)
	}
	return step{attempt: true, mode: h.mode, delay: delay}
}

// escalate returns the next fallback that the policy allows: MNT_FORCE until it has been tried
// maxForces times, and then MNT_DETACH once. It returns the zero step if no fallback is left.
func (p Policy) escalate(h history, s situation, maxForces int) step {
	switch {
	case p.Force != Never && s.mayForce && h.forceCount < maxForces:
		return step{attempt: true, mode: mounttree.Mode{Force: true}}
	case p.Detach != Never && !h.detachTried:
		return step{attempt: true, mode: mounttree.Mode{Detach: true}}
	}
	return step{}
}

// whenUnreachable returns the fallback for a mount whose unmount blocks, or whose path cannot be
// looked up. It returns the zero step if the policy allows no fallback.
//
// If the mount lies inside a hung network mount, the fallback is applied to the network mount:
//
//	umount /nfs/vol      # blocks in the lookup of "vol", whatever the flags
//	umount -l /nfs       # needs no lookup inside /nfs, and detaches /nfs/vol too
func (p Policy) whenUnreachable(h history, s situation) step {
	if s.networkMount == nil {
		fallback := p.escalate(h, s, 1)
		fallback.bypassBlocked = fallback.attempt
		return fallback
	}
	mode := mounttree.Mode{Detach: p.Detach != Never, Force: p.Force != Never && s.networkMount.mayForce}
	if mode == (mounttree.Mode{}) || s.networkMount.triedForInner {
		return step{}
	}
	return step{attempt: true, mode: mode, ancestor: s.networkMount.node, bypassBlocked: true}
}

// whenLocked returns the step for a locked mount, which is to detach the mount around it if the
// policy allows that. Mounts that enter a less privileged mount namespace as one unit are locked
// together, and umount2 fails with EINVAL for the inner ones. Only a lazy unmount of the outermost
// mount removes them. See "locked together" in mount_namespaces(7), and MNT_LOCKED in do_umount in
// fs/namespace.c.
func (p Policy) whenLocked(s situation) step {
	if p.Detach == Never || s.outerMount == nil || s.outerMount.triedForInner {
		return step{}
	}
	return step{attempt: true, mode: mounttree.Mode{Detach: true}, ancestor: s.outerMount.node}
}

// Backoff returns the pause after the nth failure. The pause starts at 5 ms and doubles up to 250 ms.
func Backoff(nth int) time.Duration {
	doublings := min(max(nth-1, 0), 8)
	return min(firstPause<<doublings, longestPause)
}

// mayBeRace reports whether an unmount can fail with err just because the mounts have changed since
// they were listed.
func mayBeRace(err error) bool {
	return fault.IsAny(err, syscall.EINVAL, syscall.ENOENT, fs.ErrNotExist)
}

func isCancellation(err error) bool {
	return fault.IsAny(err, context.Canceled, context.DeadlineExceeded)
}
