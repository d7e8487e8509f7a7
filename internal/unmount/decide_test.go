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
		inShare              = situation{share: &surrounding{node: outer, mayForce: true}}
		enclosed             = situation{enclosure: &surrounding{node: outer}}
		giveUp, plain        = step{}, step{attempt: true}
	)
	policy := func(detach, force When) Policy { return Policy{2 * time.Second, time.Minute, detach, force} }
	strict, detaches, forces, drastic := policy(Never, Never), policy(AsFallback, Never), policy(Never, AsFallback), policy(AsFallback, AsFallback)
	busy := func(h history) history { h.err, h.ended = syscall.EBUSY, now; return h }
	blocked := func(d time.Duration, h history) history { h.err, h.blocked = fault.ErrInFlight, d; return h }

	for name, c := range map[string]struct {
		policy    Policy
		history   history
		situation situation
		want      step
	}{
		"new":                         {drastic, history{}, share, plain},
		"new, from the start":         {policy(FromStart, FromStart), history{}, share, step{attempt: true, mode: both}},
		"new, and not to be forced":   {policy(Never, FromStart), history{}, local, plain},
		"gone":                        {drastic, history{gone: true}, share, giveUp},
		"not permitted":               {drastic, history{err: syscall.EPERM}, share, giveUp},
		"some other error":            {drastic, history{err: errors.New("no")}, share, giveUp},
		"force is not permitted":      {drastic, history{err: syscall.EPERM, mode: forced, forced: 1}, share, step{attempt: true, mode: lazy}},
		"busy":                        {drastic, busy(history{busy: 1}), inBudget, step{attempt: true, after: 5 * ms}},
		"busy again":                  {drastic, busy(history{busy: 3}), inBudget, step{attempt: true, after: 20 * ms}},
		"busy for long":               {drastic, busy(history{busy: 99}), inBudget, step{attempt: true, after: 250 * ms}},
		"busy as the budget ends":     {drastic, busy(history{busy: 9}), nearItsEnd, step{attempt: true, after: 3 * ms}},
		"busy after it":               {strict, busy(history{}), share, giveUp},
		"busy, so forced":             {drastic, busy(history{}), share, step{attempt: true, mode: forced}},
		"busy, so forced again":       {forces, busy(history{mode: forced, forced: 3, busy: 2}), share, step{attempt: true, mode: forced, after: 10 * ms}},
		"forced in vain, so detached": {drastic, busy(history{mode: forced, forced: 4, busy: 1}), share, step{attempt: true, mode: lazy, after: 5 * ms}},
		"busy and local, so detached": {drastic, busy(history{}), local, step{attempt: true, mode: lazy}},
		"busy and local":              {forces, busy(history{}), local, giveUp},
		"busy though detached":        {detaches, busy(history{mode: lazy, detached: true}), local, giveUp},

		"lost a race":                   {strict, history{err: syscall.ENOENT, doubts: 2}, local, plain},
		"lost three":                    {drastic, history{err: syscall.ENOENT, doubts: 3}, enclosed, giveUp},
		"locked":                        {strict, history{err: syscall.EINVAL, doubts: 3}, enclosed, giveUp},
		"locked, with Detach":           {detaches, history{err: syscall.EINVAL, doubts: 3}, enclosed, step{attempt: true, mode: lazy, through: outer}},
		"locked, with nothing round it": {detaches, history{err: syscall.EINVAL, doubts: 3}, local, giveUp},
		"locked, and that was tried":    {detaches, history{err: syscall.EINVAL, doubts: 3}, situation{enclosure: &surrounding{rescuer: true}}, giveUp},

		"unreachable":                     {strict, history{err: syscall.ENOTCONN}, inShare, giveUp},
		"unreachable, so forced":          {drastic, history{err: syscall.ESTALE}, share, step{attempt: true, mode: forced, overtakes: true}},
		"unreachable in a share":          {drastic, history{err: syscall.EIO}, inShare, step{attempt: true, mode: both, through: outer, overtakes: true}},
		"in a share not to be forced":     {forces, history{err: syscall.EIO}, situation{share: &surrounding{}}, giveUp},
		"in a share that was tried":       {drastic, history{err: syscall.EIO}, situation{share: &surrounding{rescuer: true}}, giveUp},
		"blocked":                         {drastic, blocked(100*ms, history{}), share, step{attempt: true, after: 25 * ms}},
		"blocked as its grace ends":       {drastic, blocked(1990*ms, history{}), share, step{attempt: true, after: 10 * ms}},
		"blocked, so forced":              {drastic, blocked(2000*ms, history{}), share, step{attempt: true, mode: forced, overtakes: true}},
		"blocked though forced":           {drastic, blocked(2000*ms, history{mode: forced, forced: 1}), share, step{attempt: true, mode: lazy, overtakes: true}},
		"blocked in a share":              {detaches, blocked(2000*ms, history{}), inShare, step{attempt: true, mode: lazy, through: outer, overtakes: true}},
		"blocked with no way left":        {detaches, blocked(9000*ms, history{mode: lazy, detached: true}), local, step{attempt: true, mode: lazy, after: time.Second}},
		"blocked as the limit nears":      {strict, blocked(time.Minute-ms, history{}), local, step{attempt: true, after: ms}},
		"blocked past it":                 {strict, blocked(time.Minute, history{}), local, giveUp},
		"blocked past a short limit":      {Policy{time.Hour, 500 * ms, AsFallback, Never}, blocked(500*ms, history{}), local, step{attempt: true, mode: lazy, overtakes: true}},
		"only if blocked, and busy":       {policy(IfBlocked, IfBlocked), busy(history{}), share, giveUp},
		"only if blocked, and refused":    {policy(IfBlocked, IfBlocked), history{err: syscall.EACCES}, inShare, giveUp},
		"only if blocked, and not yet":    {policy(IfBlocked, IfBlocked), blocked(9000*ms, history{}), share, step{attempt: true, after: time.Second}},
		"only if blocked, and it is":      {policy(IfBlocked, IfBlocked), blocked(time.Minute, history{unanswered: true}), share, step{attempt: true, mode: forced, overtakes: true}},
		"never forced for others' blocks": {drastic, blocked(9000*ms, history{queued: true}), share, step{attempt: true, after: time.Second}},
	} {
		if got := c.policy.next(c.history, c.situation, now); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
