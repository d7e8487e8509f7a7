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
	// raceTries is for EINVAL and ENOENT, which a race with another mount can cause.
	raceTries = 3
	// forcedTries gives the users of a forced mount time to fail and let go.
	forcedTries = 4

	firstPause   = 5 * time.Millisecond
	longestPause = 250 * time.Millisecond
	// longestBlockedPause bounds how late it is noticed that a blocked mount has left the table.
	longestBlockedPause = time.Second
)

// A history is what has happened to one mount in this call.
type history struct {
	// Of the last attempt.
	mode  mounttree.Mode
	err   error
	ended time.Time
	// blockedFor is how long the system call that it made or yielded to had been running, or 0.
	blockedFor time.Duration
	// throttled is set if that was another mount's, so nothing is known against this one.
	throttled bool
	unmounted bool // if the mounter is to be believed

	timedOut                         bool // an attempt has been blocked for as long as the policy waits
	busyCount, raceCount, forceCount int  // attempts that gave EBUSY, gave EINVAL or ENOENT, or used force
	detachTried                      bool // a detach has been attempted
	triedForInner                    bool // it was forced or detached for the sake of a mount inside it
}

// A situation is what bears on a mount that has no children and is not hidden, beside its history.
type situation struct {
	retryUntil time.Time // the end of the call's budget
	mayForce   bool
	// networkMount is the network mount of the tree that stops its lookup.
	networkMount *ancestor
	// pingServer, if set, says whether its own server answers.
	pingServer func() checkStatus
	// outerMount is the nearest mount around it that has not turned out to be locked.
	outerMount *ancestor
}

// A ancestor is a mount that can take those inside it along.
type ancestor struct {
	node                    *mounttree.Node
	mayForce, triedForInner bool
}

// A step is what to do next for a mount. The zero step gives up.
type step struct {
	attempt bool
	mode    mounttree.Mode
	// ancestor, if set, is unmounted in its place.
	ancestor *mounttree.Node
	// bypassBlocked lets the attempt begin though one in another mode is blocked.
	bypassBlocked bool
	// delay is how long the step is worth waiting for, if there is nothing else to do.
	delay time.Duration
}

// next decides everything that is tried on a mount, and when that ends.
func (p Policy) next(h history, s situation, now time.Time) step {
	p.Detach, p.Force = p.Detach.effective(h), p.Force.effective(h)
	again := step{attempt: true, mode: h.mode}
	switch {
	case h.unmounted:
		return step{}

	case h.err == nil:
		return step{attempt: true, mode: mounttree.Mode{Detach: p.Detach == FromStart, Force: p.Force == FromStart && s.mayForce}}

	case h.blockedFor > 0:
		return p.whileBlocked(h, s)

	case diagnose.IsUnreachable(h.err):
		return p.whenUnreachable(h, s)

	case errors.Is(h.err, syscall.EBUSY) && h.ended.Before(s.retryUntil):
		// The last retry comes as the budget ends.
		again.delay = min(Backoff(h.busyCount), max(s.retryUntil.Sub(now), 0))
		return again

	case errors.Is(h.err, syscall.EBUSY):
		drastic := p.escalate(h, s, forcedTries)
		if !drastic.attempt && s.pingServer != nil {
			return p.whilePinging(h, s.pingServer())
		}
		if h.mode.Force {
			drastic.delay = Backoff(h.busyCount)
		}
		return drastic

	case errors.Is(h.err, syscall.EPERM) && h.mode.Force: // a user namespace may detach but not force
		return p.escalate(h, s, 0)

	case mayBeRace(h.err) && h.raceCount < raceTries:
		return again

	case errors.Is(h.err, syscall.EINVAL):
		return p.whenLocked(s)
	}
	return step{}
}

// effective turns IfBlocked into what it means for one mount.
func (w When) effective(h history) When {
	switch {
	case w != IfBlocked:
		return w
	case h.timedOut:
		return AsFallback
	}
	return Never
}

// needsPing reports whether a busy share would be forced or detached if it turned out to be hung.
// No other is asked, since a question that is blocked keeps it busy.
func (p Policy) needsPing(h history, s situation) bool {
	return !h.timedOut && (p.Force == IfBlocked && s.mayForce || p.Detach == IfBlocked)
}

// whilePinging goes on trying a busy share until its server has answered, and then once more,
// since the question itself has made it busy.
func (p Policy) whilePinging(h history, a checkStatus) step {
	if a.blockedFor == 0 && !h.ended.Before(a.ended) {
		return step{}
	}
	return step{attempt: true, mode: h.mode, delay: max(min(a.blockedFor/4, longestBlockedPause, p.StallTimeout-a.blockedFor), 0)}
}

// whileBlocked gives a blocked mount the time that a busy one gets, since it may be a healthy flush.
func (p Policy) whileBlocked(h history, s situation) step {
	grace := min(max(p.RetryBusy, worker.BlockedAfter), p.StallTimeout)
	if rescue := p.whenUnreachable(h, s); rescue.attempt && h.blockedFor >= grace && !h.throttled {
		return rescue
	}
	if h.blockedFor >= p.StallTimeout {
		return step{}
	}
	// While the system call is blocked this only yields to it again, and costs no thread.
	again := step{attempt: true, mode: h.mode, delay: min(h.blockedFor/4, longestBlockedPause, p.StallTimeout-h.blockedFor)}
	if h.blockedFor < grace {
		again.delay = min(again.delay, grace-h.blockedFor)
	}
	return again
}

// escalate moves on to force and then to detach, as far as they are allowed.
func (p Policy) escalate(h history, s situation, forces int) step {
	switch {
	case p.Force != Never && s.mayForce && h.forceCount < forces:
		return step{attempt: true, mode: mounttree.Mode{Force: true}}
	case p.Detach != Never && !h.detachTried:
		return step{attempt: true, mode: mounttree.Mode{Detach: true}}
	}
	return step{}
}

// whenUnreachable is for a mount that is blocked or cannot be reached. Inside a dead network
// mount no call gets through to it, so that mount has to take it along.
func (p Policy) whenUnreachable(h history, s situation) step {
	if s.networkMount == nil {
		drastic := p.escalate(h, s, 1)
		drastic.bypassBlocked = drastic.attempt
		return drastic
	}
	mode := mounttree.Mode{Detach: p.Detach != Never, Force: p.Force != Never && s.networkMount.mayForce}
	if mode == (mounttree.Mode{}) || s.networkMount.triedForInner {
		return step{}
	}
	return step{attempt: true, mode: mode, ancestor: s.networkMount.node, bypassBlocked: true}
}

// whenLocked is for a mount that came into a user namespace inside another. The kernel
// lets it go only with a lazy unmount of the outermost of them.
func (p Policy) whenLocked(s situation) step {
	if p.Detach == Never || s.outerMount == nil || s.outerMount.triedForInner {
		return step{}
	}
	return step{attempt: true, mode: mounttree.Mode{Detach: true}, ancestor: s.outerMount.node}
}

// Backoff returns the pause after the nth failure.
func Backoff(nth int) time.Duration { return min(firstPause<<min(max(nth-1, 0), 8), longestPause) }

func mayBeRace(err error) bool {
	return fault.IsAny(err, syscall.EINVAL, syscall.ENOENT, fs.ErrNotExist)
}

func isCancellation(err error) bool {
	return fault.IsAny(err, context.Canceled, context.DeadlineExceeded)
}
