package unmount

import (
	"cmp"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// This file makes every choice of MNT_FORCE or MNT_DETACH, and every decision to retry a mount.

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
)

// nextAttempt returns what to try next for r's mount, which has no children and is not hidden. It
// returns nil if there is nothing to try, at least for now.
func (l *loop) nextAttempt(r *record) *attempt {
	switch err := r.err; {
	case err == nil:
		force := r.policy.Force == FromStart && l.Tree.MayForce(r.node)
		return &attempt{record: r, mode: mounttree.Mode{Detach: r.policy.Detach == FromStart, Force: force}}

	case r.throttled, r.retriesBusy, mayBeRace(err) && r.raceCount < raceTries:
		// A throttled mount was not tried, and is never forced or detached because other mounts are hung.
		return &attempt{record: r, mode: r.last.mode}

	case diagnose.IsUnreachable(err):
		// The attempt is blocked, or the path lookup failed, as with ESTALE from NFS or ENOTCONN from FUSE.
		return l.whenUnreachable(r)

	case errors.Is(err, syscall.EBUSY):
		return l.whenStillBusy(r)

	case errors.Is(err, syscall.EPERM) && r.last.mode.Force:
		// A process in a user namespace may be allowed MNT_DETACH but not MNT_FORCE. Skip the force.
		return l.escalate(r, r.timedOut, 0)

	case errors.Is(err, syscall.EINVAL):
		return l.whenLocked(r)
	}
	return nil
}

// fallbacks returns the flags that the policy allows once a plain unmount has failed. timedOut says
// that a system call on the mount has been blocked for the whole stall timeout, which IfBlocked requires.
func (p *Policy) fallbacks(timedOut bool) mounttree.Mode {
	allows := func(w When) bool { return w != Never && (w != IfBlocked || timedOut) }
	return mounttree.Mode{Detach: allows(p.Detach), Force: allows(p.Force)}
}

// fallbacksFor is Policy.fallbacks for one mount, without MNT_FORCE where that is not safe.
func (l *loop) fallbacksFor(r *record, policy *Policy, timedOut bool) mounttree.Mode {
	mode := policy.fallbacks(timedOut)
	mode.Force = mode.Force && l.Tree.MayForce(r.node)
	return mode
}

// escalate returns the next fallback for r's mount: MNT_FORCE until it has been tried maxForces
// times, and then MNT_DETACH once. It returns nil if the policy allows no further fallback.
func (l *loop) escalate(r *record, timedOut bool, maxForces int) *attempt {
	switch allowed := l.fallbacksFor(r, r.policy, timedOut); {
	case allowed.Force && r.forceCount < maxForces:
		return &attempt{record: r, mode: mounttree.Mode{Force: true}}
	case allowed.Detach && !r.detachTried:
		return &attempt{record: r, mode: mounttree.Mode{Detach: true}}
	}
	return nil
}

// whenStillBusy decides for a mount that is still busy after the RetryBusy budget has ended.
func (l *loop) whenStillBusy(r *record) *attempt {
	fallback := l.escalate(r, r.timedOut, forcedTries)
	// IfBlocked allows a force or detach only if the server is hung. Ask the server only if its
	// silence would allow more, because a blocked ping keeps the mount busy.
	silenceMatters := l.fallbacksFor(r, r.policy, true) != l.fallbacksFor(r, r.policy, r.timedOut)
	if fallback != nil || !silenceMatters || !r.node.IsNetwork() {
		return fallback
	}
	switch ping := l.pingServer(r); {
	case ping.timedOut:
		r.timedOut = true
		return l.escalate(r, true, forcedTries)
	case ping.answered && !r.last.afterPing:
		// The ping held a descriptor of the mount, and may have caused the last EBUSY.
		return &attempt{record: r, mode: r.last.mode, afterPing: true}
	}
	return nil
}

// whenUnreachable decides for a mount whose unmount is blocked, or whose path cannot be looked up.
//
// If the mount lies inside a hung network mount, the fallback is applied to the network mount:
//
//	umount /nfs/vol      # blocks in the lookup of "vol", whatever the flags
//	umount -l /nfs       # needs no lookup inside /nfs, and detaches /nfs/vol too
func (l *loop) whenUnreachable(r *record) *attempt {
	policy := r.policy
	if r.blocker != nil {
		r.blockedFor = r.blocker.StalledFor()
		r.timedOut = r.timedOut || r.blockedFor >= policy.StallTimeout
	}
	blockedFor, timedOut := r.blockedFor, r.timedOut
	culprit, lookup := l.findCulprit(r)
	if lookup != nil {
		// Judge the network mount by how long the lookup inside it has been blocked. The attempt on
		// r's mount may have spent its time in a different network mount.
		blockedFor = lookup.StalledFor()
		timedOut = blockedFor >= policy.StallTimeout
	}
	if cmp.Or(lookup, r.blocker) != nil {
		// A healthy filesystem may just be flushing, so the mount gets as much time as a busy mount
		// before it is forced or detached. Without a fallback it gets the whole stall timeout.
		grace := min(max(policy.RetryBusy, worker.BlockedAfter), policy.StallTimeout)
		l.wakeWhileBelow(blockedFor, policy.StallTimeout)
		if l.wakeWhileBelow(blockedFor, grace); blockedFor < grace {
			return nil
		}
	}
	if culprit == nil {
		fallback := l.escalate(r, timedOut, 1)
		if fallback != nil {
			fallback.overtakes = true
		}
		return fallback
	}
	mode := l.fallbacksFor(culprit, policy, timedOut)
	if mode == (mounttree.Mode{}) || culprit.triedForInner {
		return nil
	}
	// The system calls that MNT_FORCE aborts keep the network mount busy for a moment, so it may have
	// to be forced again. IfBlocked allows that only if that mount counts as timed out too.
	culprit.timedOut = culprit.timedOut || r.timedOut
	return &attempt{record: culprit, mode: mode, overtakes: true, forInner: true}
}

// whenLocked decides for a mount that keeps giving EINVAL although it is still listed, which suggests
// that it is locked. Mounts that enter a less privileged mount namespace as one unit are locked
// together, and only a lazy unmount of the outermost mount removes them. See "locked together" in
// mount_namespaces(7), and MNT_LOCKED in do_umount in fs/namespace.c.
func (l *loop) whenLocked(r *record) *attempt {
	mayDetach := r.policy.fallbacks(r.timedOut).Detach
	for n := r.node.OuterMount; mayDetach && n != nil && n.ToUnmount(); n = n.OuterMount {
		switch outer := l.records[n.ID]; {
		case outer.policy.Detach == Never:
		case !outer.triedForInner:
			return &attempt{record: outer, mode: mounttree.Mode{Detach: true}, forInner: true}
		case !errors.Is(outer.err, syscall.EINVAL): // With EINVAL, the outer mount is locked too.
			return nil
		}
	}
	return nil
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
