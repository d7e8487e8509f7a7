package unmount

import (
	"cmp"
	"context"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// shares finds out which network or FUSE mount does not answer, so that force and detach reach
// that one and no other. An unmount's result cannot tell: a hung share gives EBUSY at once while
// a call is stuck in it, and a blocked lookup may have passed through several shares.
type shares struct {
	ctx       context.Context
	questions map[topic]*question
}

// A topic is one of these.
type topic struct {
	server  [2]uint32 // whether the server of this device answers
	reached key       // whether a lookup gets to this mount
	stuckIn key       // the last lookup in this share, which speaks for all that would follow it
}

// A question is a system call that changes nothing, and may block.
type question struct {
	pool    *worker.Pool
	task    *worker.Task
	ended   time.Time
	overdue bool // it has been blocked for the stall timeout
}

// An answer says when and how a question ended, or else for how long it has been blocked.
type answer struct {
	ended   time.Time
	err     error
	blocked time.Duration
}

// put asks unless that has been done. A later call that asks the same waits for this question,
// so the time adds up and the threads do not.
func (s *shares) put(about topic, pool *worker.Pool, work worker.Work, call func(*worker.Task, mounttree.Mount) error) *question {
	if s.questions[about] == nil {
		task := pool.Start(s.ctx, worker.WithClaim(work, func(t *worker.Task) error { return call(t, work.Mount) }))
		s.questions[about] = &question{pool: pool, task: task}
	}
	return s.questions[about]
}

// poll does not wait for a question that is blocked.
func (s *shares) poll(q *question) answer {
	q.pool.Wait(s.ctx, q.pool.BlockedThreshold, q.task)
	if q.task.HasEnded() {
		q.ended = cmp.Or(q.ended, time.Now())
		return answer{ended: q.ended, err: q.task.Result()}
	}
	blocked := max(q.task.StalledFor(), q.pool.BlockedThreshold(q.task))
	q.overdue = q.overdue || blocked >= q.pool.StallTimeout
	return answer{blocked: blocked}
}

func serverOf(n *mounttree.Node) topic { return topic{server: [2]uint32{n.Major, n.Minor}} }

// ask puts a question to the server of n, once for all mounts of its filesystem.
func (s *shares) ask(pool *worker.Pool, n *mounttree.Node) answer {
	return s.poll(s.put(serverOf(n), pool, worker.Work{Name: "ask", Mount: n.Mount}, kernel.PingServer))
}

// isHung stays true after a forced unmount has ended the question with an error.
func (s *shares) isHung(n *mounttree.Node) bool {
	q := s.questions[serverOf(n)]
	return q != nil && q.overdue
}

// blame returns the share in which a lookup of n ends up: the innermost one that can still be
// reached. That is nil if it is n itself. While the lookup of the next one is blocked, and so
// may only be slow, it also says for how long.
func (s *shares) blame(pool *worker.Pool, n *mounttree.Node, around []*mounttree.Node) (share *mounttree.Node, blocked time.Duration) {
	if n.IsNetwork() {
		around = append(around, n)
	}
	share = around[0]
	for _, inner := range around[1:] {
		reached, stuckIn := topic{reached: keyOf(&inner.Mount)}, topic{stuckIn: keyOf(&share.Mount)}
		if last := s.questions[stuckIn]; last != nil && s.questions[reached] == nil {
			if a := s.poll(last); a.blocked > 0 {
				return share, a.blocked
			}
		}
		s.questions[stuckIn] = s.put(reached, pool, worker.Work{Name: "reach", Mount: inner.Mount}, kernel.CheckPath)
		if a := s.poll(s.questions[stuckIn]); a.err != nil || a.blocked > 0 {
			return share, a.blocked
		}
		share = inner
	}
	if share == n {
		return nil, 0
	}
	return share, 0
}
