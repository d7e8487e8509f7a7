package unmount

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

func TestEveryTransition(t *testing.T) {
	const ms = time.Millisecond
	type mode = mounttree.Mode
	var (
		now                  = time.Unix(1000, 0)
		lazy, forced, both   = mode{Detach: true}, mode{Force: true}, mode{Detach: true, Force: true}
		outer                = new(mounttree.Node)
		local, share         = situation{retryUntil: now}, situation{retryUntil: now, mayForce: true}
		inBudget, nearItsEnd = situation{retryUntil: now.Add(time.Second)}, situation{retryUntil: now.Add(3 * ms)}
		inShare              = situation{networkMount: &ancestor{node: outer, mayForce: true}}
		enclosed             = situation{outerMount: &ancestor{node: outer}}
		giveUp, plain        = step{}, step{attempt: true}
	)
	policy := func(detach, force When) Policy { return Policy{2 * time.Second, time.Minute, detach, force} }
	strict, detaches, forces, drastic := policy(Never, Never), policy(AsFallback, Never), policy(Never, AsFallback), policy(AsFallback, AsFallback)
	busy := func(h history) history { h.err, h.ended = syscall.EBUSY, now; return h }
	blocked := func(d time.Duration, h history) history { h.err, h.blockedFor = fault.ErrInFlight, d; return h }

	for name, c := range map[string]struct {
		policy    Policy
		history   history
		situation situation
		want      step
	}{
		"new":                         {drastic, history{}, share, plain},
		"new, from the start":         {policy(FromStart, FromStart), history{}, share, step{attempt: true, mode: both}},
		"new, and not to be forced":   {policy(Never, FromStart), history{}, local, plain},
		"gone":                        {drastic, history{unmounted: true}, share, giveUp},
		"not permitted":               {drastic, history{err: syscall.EPERM}, share, giveUp},
		"some other error":            {drastic, history{err: errors.New("no")}, share, giveUp},
		"force is not permitted":      {drastic, history{err: syscall.EPERM, mode: forced, forceCount: 1}, share, step{attempt: true, mode: lazy}},
		"busy":                        {drastic, busy(history{busyCount: 1}), inBudget, step{attempt: true, delay: 5 * ms}},
		"busy again":                  {drastic, busy(history{busyCount: 3}), inBudget, step{attempt: true, delay: 20 * ms}},
		"busy for long":               {drastic, busy(history{busyCount: 99}), inBudget, step{attempt: true, delay: 250 * ms}},
		"busy as the budget ends":     {drastic, busy(history{busyCount: 9}), nearItsEnd, step{attempt: true, delay: 3 * ms}},
		"busy after it":               {strict, busy(history{}), share, giveUp},
		"busy, so forced":             {drastic, busy(history{}), share, step{attempt: true, mode: forced}},
		"busy, so forced again":       {forces, busy(history{mode: forced, forceCount: 3, busyCount: 2}), share, step{attempt: true, mode: forced, delay: 10 * ms}},
		"forced in vain, so detached": {drastic, busy(history{mode: forced, forceCount: 4, busyCount: 1}), share, step{attempt: true, mode: lazy, delay: 5 * ms}},
		"busy and local, so detached": {drastic, busy(history{}), local, step{attempt: true, mode: lazy}},
		"busy and local":              {forces, busy(history{}), local, giveUp},
		"busy though detached":        {detaches, busy(history{mode: lazy, detachTried: true}), local, giveUp},

		"lost a race":                   {strict, history{err: syscall.ENOENT, raceCount: 2}, local, plain},
		"lost three":                    {drastic, history{err: syscall.ENOENT, raceCount: 3}, enclosed, giveUp},
		"locked":                        {strict, history{err: syscall.EINVAL, raceCount: 3}, enclosed, giveUp},
		"locked, with Detach":           {detaches, history{err: syscall.EINVAL, raceCount: 3}, enclosed, step{attempt: true, mode: lazy, ancestor: outer}},
		"locked, with nothing round it": {detaches, history{err: syscall.EINVAL, raceCount: 3}, local, giveUp},
		"locked, and that was tried":    {detaches, history{err: syscall.EINVAL, raceCount: 3}, situation{outerMount: &ancestor{triedForInner: true}}, giveUp},

		"unreachable":                     {strict, history{err: syscall.ENOTCONN}, inShare, giveUp},
		"unreachable, so forced":          {drastic, history{err: syscall.ESTALE}, share, step{attempt: true, mode: forced, bypassBlocked: true}},
		"unreachable in a share":          {drastic, history{err: syscall.EIO}, inShare, step{attempt: true, mode: both, ancestor: outer, bypassBlocked: true}},
		"in a share not to be forced":     {forces, history{err: syscall.EIO}, situation{networkMount: &ancestor{}}, giveUp},
		"in a share that was tried":       {drastic, history{err: syscall.EIO}, situation{networkMount: &ancestor{triedForInner: true}}, giveUp},
		"blocked":                         {drastic, blocked(100*ms, history{}), share, step{attempt: true, delay: 25 * ms}},
		"blocked as its grace ends":       {drastic, blocked(1990*ms, history{}), share, step{attempt: true, delay: 10 * ms}},
		"blocked, so forced":              {drastic, blocked(2000*ms, history{}), share, step{attempt: true, mode: forced, bypassBlocked: true}},
		"blocked though forced":           {drastic, blocked(2000*ms, history{mode: forced, forceCount: 1}), share, step{attempt: true, mode: lazy, bypassBlocked: true}},
		"blocked in a share":              {detaches, blocked(2000*ms, history{}), inShare, step{attempt: true, mode: lazy, ancestor: outer, bypassBlocked: true}},
		"blocked with no way left":        {detaches, blocked(9000*ms, history{mode: lazy, detachTried: true}), local, step{attempt: true, mode: lazy, delay: time.Second}},
		"blocked as the limit nears":      {strict, blocked(time.Minute-ms, history{}), local, step{attempt: true, delay: ms}},
		"blocked past it":                 {strict, blocked(time.Minute, history{}), local, giveUp},
		"blocked past a short limit":      {Policy{time.Hour, 500 * ms, AsFallback, Never}, blocked(500*ms, history{}), local, step{attempt: true, mode: lazy, bypassBlocked: true}},
		"only if blocked, and busy":       {policy(IfBlocked, IfBlocked), busy(history{}), share, giveUp},
		"only if blocked, and refused":    {policy(IfBlocked, IfBlocked), history{err: syscall.EACCES}, inShare, giveUp},
		"only if blocked, and not yet":    {policy(IfBlocked, IfBlocked), blocked(9000*ms, history{}), share, step{attempt: true, delay: time.Second}},
		"only if blocked, and it is":      {policy(IfBlocked, IfBlocked), blocked(time.Minute, history{timedOut: true}), share, step{attempt: true, mode: forced, bypassBlocked: true}},
		"never forced for others' blocks": {drastic, blocked(9000*ms, history{throttled: true}), share, step{attempt: true, delay: time.Second}},
	} {
		if got := c.policy.next(c.history, c.situation, now); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
