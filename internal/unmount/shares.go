package unmount

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// shares finds out which network or FUSE mount does not answer, so that force and detach reach
// that one and no other. An unmount's result cannot tell: a hung share gives EBUSY at once while
// a call is stuck in it, and a blocked lookup may have passed through several shares.
type shares struct {
	ctx  context.Context
	pool *worker.Pool

	byDevice map[[2]uint32]*question // whether its server answers
	reached  map[key]*question       // whether a lookup gets to it
	// stuckIn has the lookup that is blocked in a share. It speaks for all that would follow it.
	stuckIn map[key]*question
}

func newShares(ctx context.Context, pool *worker.Pool) *shares {
	return &shares{ctx, pool, map[[2]uint32]*question{}, map[key]*question{}, map[key]*question{}}
}

// A question is a system call that changes nothing, and may block.
type question struct {
	work worker.Work
	call func(*worker.Task, mounttree.Mount) error

	result  atomic.Pointer[answer] // stored by the worker, however late
	overdue bool                   // it has been blocked for the stall timeout
}

// An answer says when and how a question ended, or else for how long it has been blocked.
type answer struct {
	ended   time.Time
	err     error
	blocked time.Duration
}

// poll makes the call unless it has been made, and does not wait for one that is blocked. A
// later Run that asks the same finds that one, so the wait adds up and the threads do not.
func (s *shares) poll(q *question) answer {
	if q.result.Load() == nil {
		err := s.pool.WithLimit(s.pool.Patience()).Do(s.ctx, q.work, func(t *worker.Task) error {
			err := q.call(t, q.work.Mount)
			q.result.Store(&answer{ended: time.Now(), err: err})
			return nil
		})
		if err != nil && !errors.Is(err, fault.ErrInFlight) {
			q.result.Store(&answer{ended: time.Now(), err: err})
		}
	}
	if result := q.result.Load(); result != nil {
		return *result
	}
	blocked, _ := s.pool.Blocked(q.work)
	q.overdue = q.overdue || blocked >= s.pool.Limit
	return answer{blocked: max(blocked, s.pool.Patience())}
}

// ask puts a question to the server of n, once for all mounts of its filesystem.
func (s *shares) ask(n *mounttree.Node) answer {
	device := [2]uint32{n.Major, n.Minor}
	if s.byDevice[device] == nil {
		s.byDevice[device] = &question{work: worker.Work{Name: "ask", Mount: n.Mount}, call: kernel.AskServer}
	}
	return s.poll(s.byDevice[device])
}

// isHung stays true after a forced unmount has ended the question with an error.
func (s *shares) isHung(n *mounttree.Node) bool {
	q := s.byDevice[[2]uint32{n.Major, n.Minor}]
	return q != nil && q.overdue
}

// blame returns the share in which a lookup of n ends up: the innermost one that can still be
// reached. That is nil if it is n itself. While the lookup of the next one is blocked, and so
// may only be slow, it also says for how long.
func (s *shares) blame(n *mounttree.Node, around []*mounttree.Node) (share *mounttree.Node, blocked time.Duration) {
	if n.IsNetwork() {
		around = append(around, n)
	}
	share = around[0]
	for _, inner := range around[1:] {
		if a := s.reach(inner, share); a.err != nil || a.blocked > 0 {
			return share, a.blocked
		}
		share = inner
	}
	if share == n {
		return nil, 0
	}
	return share, 0
}

func (s *shares) reach(inner, outer *mounttree.Node) answer {
	q := s.reached[keyOf(&inner.Mount)]
	if stuck := s.stuckIn[keyOf(&outer.Mount)]; q == nil && stuck != nil {
		if a := s.poll(stuck); a.blocked > 0 {
			return a
		}
	}
	if q == nil {
		q = &question{work: worker.Work{Name: "reach", Mount: inner.Mount}, call: kernel.Check}
		s.reached[keyOf(&inner.Mount)], s.stuckIn[keyOf(&outer.Mount)] = q, q
	}
	return s.poll(q)
}
