package unmount

import (
	"cmp"
	"context"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// networkChecker finds out which network or FUSE mount does not answer, so that force and detach reach
// that one and no other. An unmount's result cannot tell: a hung share gives EBUSY at once while
// a call is stuck in it, and a blocked lookup may have passed through several shares.
type networkChecker struct {
	ctx    context.Context
	checks map[checkKey]*check
}

// A checkKey is one of these.
type checkKey struct {
	server       [2]uint32 // whether the server of this device answers
	lookupOf     mountKey  // whether a lookup gets to this mount
	lastLookupIn mountKey  // the last lookup in this share, which speaks for all that would follow it
}

// A check is a system call that changes nothing, and may block.
type check struct {
	pool     *worker.Pool
	task     *worker.Task
	ended    time.Time
	timedOut bool // it has been blocked for the stall timeout
}

// An checkStatus says when and how a question ended, or else for how long it has been blocked.
type checkStatus struct {
	ended      time.Time
	err        error
	blockedFor time.Duration
}

// startOnce asks unless that has been done. A later call that asks the same waits for this question,
// so the time adds up and the threads do not.
func (s *networkChecker) startOnce(about checkKey, pool *worker.Pool, work worker.Work, call func(*worker.Task, mounttree.Mount) error) *check {
	if s.checks[about] == nil {
		task := pool.Start(s.ctx, worker.WithClaim(work, func(t *worker.Task) error { return call(t, work.Mount) }))
		s.checks[about] = &check{pool: pool, task: task}
	}
	return s.checks[about]
}

// poll does not wait for a question that is blocked.
func (s *networkChecker) poll(q *check) checkStatus {
	q.pool.Wait(s.ctx, q.pool.BlockedThreshold, q.task)
	if q.task.HasEnded() {
		q.ended = cmp.Or(q.ended, time.Now())
		return checkStatus{ended: q.ended, err: q.task.Result()}
	}
	blocked := max(q.task.StalledFor(), q.pool.BlockedThreshold(q.task))
	q.timedOut = q.timedOut || blocked >= q.pool.StallTimeout
	return checkStatus{blockedFor: blocked}
}

func serverKey(n *mounttree.Node) checkKey { return checkKey{server: [2]uint32{n.Major, n.Minor}} }

// pingServer puts a question to the server of n, once for all mounts of its filesystem.
func (s *networkChecker) pingServer(pool *worker.Pool, n *mounttree.Node) checkStatus {
	return s.poll(s.startOnce(serverKey(n), pool, worker.Work{Name: "ask", Mount: n.Mount}, kernel.PingServer))
}

// isHung stays true after a forced unmount has ended the question with an error.
func (s *networkChecker) isHung(n *mounttree.Node) bool {
	q := s.checks[serverKey(n)]
	return q != nil && q.timedOut
}

// findBlocking returns the share in which a lookup of n ends up: the innermost one that can still be
// lookupOf. That is nil if it is n itself. While the lookup of the next one is blocked, and so
// may only be slow, it also says for how long.
func (s *networkChecker) findBlocking(pool *worker.Pool, n *mounttree.Node, around []*mounttree.Node) (share *mounttree.Node, blocked time.Duration) {
	if n.IsNetwork() {
		around = append(around, n)
	}
	share = around[0]
	for _, inner := range around[1:] {
		reached, stuckIn := checkKey{lookupOf: keyOf(&inner.Mount)}, checkKey{lastLookupIn: keyOf(&share.Mount)}
		if last := s.checks[stuckIn]; last != nil && s.checks[reached] == nil {
			if a := s.poll(last); a.blockedFor > 0 {
				return share, a.blockedFor
			}
		}
		s.checks[stuckIn] = s.startOnce(reached, pool, worker.Work{Name: "reach", Mount: inner.Mount}, kernel.CheckPath)
		if a := s.poll(s.checks[stuckIn]); a.err != nil || a.blockedFor > 0 {
			return share, a.blockedFor
		}
		share = inner
	}
	if share == n {
		return nil, 0
	}
	return share, 0
}
