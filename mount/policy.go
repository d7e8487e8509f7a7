package mount

import (
	"errors"
	"io/fs"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// doubtfulTries is for EINVAL and ENOENT, which a race with another mount can cause.
	doubtfulTries = 3
	// forcedTries gives the users of a forced mount time to fail and let go.
	forcedTries = 4
)

// decide returns the next try for a mount that has no children and is not hidden.
// That may be on a mount further out, through which it cannot be reached.
func (l *ledger) decide(tree *mounttree.Tree, n *mounttree.Node) (try, bool) {
	t, ok := l.nextTryOf(tree, n)
	if ok && t.node != n {
		l.entries[keyOf(t.node)].rescued = true
	}
	return t, ok
}

func (l *ledger) nextTryOf(tree *mounttree.Tree, n *mounttree.Node) (try, bool) {
	e := l.entries[keyOf(n)]
	first := Mode{Detach: l.cfg.detach == FromStart, Force: l.cfg.force == FromStart && tree.MayForce(n)}
	switch {
	case e.flight != nil:
		if time.Since(e.flight.started) < l.blockedAfter() {
			return try{}, false
		}
		return l.rescue(tree, n, e)
	case e.gone:
		return try{}, false
	case e.err == nil:
		return try{node: n, mode: first}, true
	case isUnreachable(e.err):
		return l.rescue(tree, n, e)
	case errors.Is(e.err, syscall.EBUSY) && e.ended.Before(l.retryUntil):
		return try{node: n, mode: e.mode}, true
	case errors.Is(e.err, syscall.EBUSY):
		return l.escalate(tree, n, e, forcedTries)
	case e.mode.Force && errors.Is(e.err, syscall.EPERM): // a user namespace may detach but not force
		return l.escalate(tree, n, e, 0)
	case isDoubtful(e.err) && e.doubts < doubtfulTries:
		return try{node: n, mode: e.mode}, true
	case errors.Is(e.err, syscall.EINVAL):
		return l.unlock(n)
	}
	return try{}, false
}

// unlock is for a mount that came into a user namespace inside another. The kernel
// lets it go only with a lazy unmount of the outermost of them.
func (l *ledger) unlock(n *mounttree.Node) (try, bool) {
	for outer := n.Enclosure; l.cfg.detach != Never && outer != nil && outer.Taken(); outer = outer.Enclosure {
		switch e := l.entries[keyOf(outer)]; {
		case !e.rescued:
			return try{node: outer, mode: Mode{Detach: true}}, true
		case !errors.Is(e.err, syscall.EINVAL):
			return try{}, false
		}
	}
	return try{}, false
}

func (l *ledger) blockedAfter() time.Duration { return max(l.cfg.retryBusy, worker.Patience) }

// escalate moves on to force and then to detach, as far as they are allowed.
func (l *ledger) escalate(tree *mounttree.Tree, n *mounttree.Node, e *entry, forces int) (try, bool) {
	if l.cfg.force != Never && e.forced < forces && tree.MayForce(n) {
		return try{node: n, mode: Mode{Force: true}}, true
	}
	return try{node: n, mode: Mode{Detach: true}}, l.cfg.detach != Never && !e.detached
}

// rescue is for a mount that is blocked or cannot be reached. Inside a dead network
// mount no call gets through to it, so that mount has to take it along.
func (l *ledger) rescue(tree *mounttree.Tree, n *mounttree.Node, e *entry) (try, bool) {
	if outer := n.NetworkAncestor(); outer != nil {
		mode := Mode{Detach: l.cfg.detach != Never, Force: l.cfg.force != Never && tree.MayForce(outer)}
		return try{node: outer, mode: mode}, mode != Mode{} && !l.entries[keyOf(outer)].rescued
	}
	t, ok := l.escalate(tree, n, e, 1)
	t.overtakes = e.flight != nil || errors.Is(e.err, ErrInFlight)
	return t, ok && (e.flight == nil || e.flight.cut == nil)
}

// nextTry returns how long to wait before something is worth trying again.
func (l *ledger) nextTry(tree *mounttree.Tree, pause time.Duration) (delay time.Duration, due bool) {
	if left := time.Until(l.retryUntil); left > 0 {
		pause = min(pause, left)
	}
	for _, n := range tree.Leaves() {
		e := l.entries[keyOf(n)]
		_, ok := l.nextTryOf(tree, n)
		// A blocked mount can leave the table at any time, and free its parent.
		if ok || e.flight != nil && time.Since(e.flight.started) < l.blockedAfter() {
			return pause, true
		}
	}
	return pause, false
}

func isDoubtful(err error) bool {
	return errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENOENT) || errors.Is(err, fs.ErrNotExist)
}

func isUnreachable(err error) bool {
	for _, kind := range []error{
		ErrInFlight, syscall.ENOTCONN, syscall.ECONNABORTED, syscall.ESTALE, syscall.EIO,
		syscall.EACCES, syscall.ETIMEDOUT, syscall.EHOSTDOWN, syscall.EHOSTUNREACH,
	} {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}
