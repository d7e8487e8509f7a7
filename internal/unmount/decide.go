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
	// doubtfulTries is for EINVAL and ENOENT, which a race with another mount can cause.
	doubtfulTries = 3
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
	// blocked is how long the system call that it made or yielded to had been running, or 0.
	blocked time.Duration
	// queued is set if that was another mount's, so nothing is known against this one.
	queued bool
	gone   bool // if the mounter is to be believed

	unanswered           bool // an attempt has been blocked for as long as the policy waits
	busy, doubts, forced int  // attempts that gave EBUSY, gave EINVAL or ENOENT, or used force
	detached             bool // a detach has been attempted
	rescuer              bool // it was forced or detached for the sake of a mount inside it
}

// A situation is what bears on a mount that has no children and is not hidden, beside its history.
type situation struct {
	retryUntil time.Time // the end of the call's budget
	mayForce   bool
	// share is the network mount of the tree that stops its lookup.
	share *surrounding
	// ask, if set, says whether its own server answers.
	ask func() answer
	// enclosure is the nearest mount around it that has not turned out to be locked.
	enclosure *surrounding
}

// A surrounding is a mount that can take those inside it along.
type surrounding struct {
	node              *mounttree.Node
	mayForce, rescuer bool
}

// A step is what to do next for a mount. The zero step gives up.
type step struct {
	attempt bool
	mode    mounttree.Mode
	// through, if set, is unmounted in its place.
	through *mounttree.Node
	// overtakes lets the attempt begin though one in another mode is blocked.
	overtakes bool
	// after is how long the step is worth waiting for, if there is nothing else to do.
	after time.Duration
}

// next decides everything that is tried on a mount, and when that ends.
func (p Policy) next(h history, s situation, now time.Time) step {
	p.Detach, p.Force = p.Detach.given(h), p.Force.given(h)
	again := step{attempt: true, mode: h.mode}
	switch {
	case h.gone:
		return step{}

	case h.err == nil:
		return step{attempt: true, mode: mounttree.Mode{Detach: p.Detach == FromStart, Force: p.Force == FromStart && s.mayForce}}

	case h.blocked > 0:
		return p.whileBlocked(h, s)

	case diagnose.IsUnreachable(h.err):
		return p.rescue(h, s)

	case errors.Is(h.err, syscall.EBUSY) && h.ended.Before(s.retryUntil):
		// The last retry comes as the budget ends.
		again.after = min(Backoff(h.busy), max(s.retryUntil.Sub(now), 0))
		return again

	case errors.Is(h.err, syscall.EBUSY):
		drastic := p.escalate(h, s, forcedTries)
		if !drastic.attempt && s.ask != nil {
			return p.whileAsking(h, s.ask())
		}
		if h.mode.Force {
			drastic.after = Backoff(h.busy)
		}
		return drastic

	case errors.Is(h.err, syscall.EPERM) && h.mode.Force: // a user namespace may detach but not force
		return p.escalate(h, s, 0)

	case isDoubtful(h.err) && h.doubts < doubtfulTries:
		return again

	case errors.Is(h.err, syscall.EINVAL):
		return p.unlock(s)
	}
	return step{}
}

// given turns IfBlocked into what it means for one mount.
func (w When) given(h history) When {
	switch {
	case w != IfBlocked:
		return w
	case h.unanswered:
		return AsFallback
	}
	return Never
}

// wantsAnswer reports whether a busy share would be forced or detached if it turned out to be hung.
// No other is asked, since a question that is blocked keeps it busy.
func (p Policy) wantsAnswer(h history, s situation) bool {
	return !h.unanswered && (p.Force == IfBlocked && s.mayForce || p.Detach == IfBlocked)
}

// whileAsking goes on trying a busy share until its server has answered, and then once more,
// since the question itself has made it busy.
func (p Policy) whileAsking(h history, a answer) step {
	if a.blocked == 0 && !h.ended.Before(a.ended) {
		return step{}
	}
	return step{attempt: true, mode: h.mode, after: max(min(a.blocked/4, longestBlockedPause, p.StallTimeout-a.blocked), 0)}
}

// whileBlocked gives a blocked mount the time that a busy one gets, since it may be a healthy flush.
func (p Policy) whileBlocked(h history, s situation) step {
	grace := min(max(p.RetryBusy, worker.BlockedAfter), p.StallTimeout)
	if rescue := p.rescue(h, s); rescue.attempt && h.blocked >= grace && !h.queued {
		return rescue
	}
	if h.blocked >= p.StallTimeout {
		return step{}
	}
	// While the system call is blocked this only yields to it again, and costs no thread.
	again := step{attempt: true, mode: h.mode, after: min(h.blocked/4, longestBlockedPause, p.StallTimeout-h.blocked)}
	if h.blocked < grace {
		again.after = min(again.after, grace-h.blocked)
	}
	return again
}

// escalate moves on to force and then to detach, as far as they are allowed.
func (p Policy) escalate(h history, s situation, forces int) step {
	switch {
	case p.Force != Never && s.mayForce && h.forced < forces:
		return step{attempt: true, mode: mounttree.Mode{Force: true}}
	case p.Detach != Never && !h.detached:
		return step{attempt: true, mode: mounttree.Mode{Detach: true}}
	}
	return step{}
}

// rescue is for a mount that is blocked or cannot be reached. Inside a dead network
// mount no call gets through to it, so that mount has to take it along.
func (p Policy) rescue(h history, s situation) step {
	if s.share == nil {
		drastic := p.escalate(h, s, 1)
		drastic.overtakes = drastic.attempt
		return drastic
	}
	mode := mounttree.Mode{Detach: p.Detach != Never, Force: p.Force != Never && s.share.mayForce}
	if mode == (mounttree.Mode{}) || s.share.rescuer {
		return step{}
	}
	return step{attempt: true, mode: mode, through: s.share.node, overtakes: true}
}

// unlock is for a mount that came into a user namespace inside another. The kernel
// lets it go only with a lazy unmount of the outermost of them.
func (p Policy) unlock(s situation) step {
	if p.Detach == Never || s.enclosure == nil || s.enclosure.rescuer {
		return step{}
	}
	return step{attempt: true, mode: mounttree.Mode{Detach: true}, through: s.enclosure.node}
}

// Backoff returns the pause after the nth failure.
func Backoff(nth int) time.Duration { return min(firstPause<<min(max(nth-1, 0), 8), longestPause) }

func isDoubtful(err error) bool {
	return fault.IsAny(err, syscall.EINVAL, syscall.ENOENT, fs.ErrNotExist)
}

func isCancellation(err error) bool {
	return fault.IsAny(err, context.Canceled, context.DeadlineExceeded)
}
