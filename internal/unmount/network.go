package unmount

import (
	"cmp"
	"context"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A networkChecker finds out which network or FUSE mount is hung, so that only that mount is forced
// or detached. The result of an unmount cannot tell. A hung mount gives EBUSY at once while some
// process is blocked in it, just like a healthy mount that is in use. And a blocked path lookup may
// have passed through several network mounts.
//
// Finding out whether one network mount is hung blocks at most 2 threads, however often the library
// is called: one in a statfs of the mount (pingServer), and one in a path lookup inside the mount
// (findBlocking).
type networkChecker struct {
	ctx    context.Context
	checks map[checkKey]*check
}

// A checkKey identifies a check. Only one of its fields is set.
type checkKey struct {
	server       [2]uint32 // the statfs of the filesystem with this major and minor device number
	lookupOf     mountKey  // the lookup of this mount's path
	lastLookupIn mountKey  // the most recent lookup of any mount inside this network mount
}

// A check is a statfs or a path lookup that runs on a worker. It changes nothing, but may block.
type check struct {
	pool     *worker.Pool
	task     *worker.Task
	ended    time.Time // when poll first saw that the task had ended
	timedOut bool      // whether the task has been blocked for the whole stall timeout
}

// A checkStatus says either when and how a check ended, or for how long the check has been blocked.
type checkStatus struct {
	ended      time.Time
	err        error
	blockedFor time.Duration
}

// startOnce returns the check with the given key, and starts it first if there is none yet.
//
// If an earlier call to the library is still blocked in the same work, the new task waits for the old
// task instead of blocking another thread. The time blocked then counts from the old task's start.
func (c *networkChecker) startOnce(
	key checkKey, pool *worker.Pool, work worker.Work, call func(*worker.Task, mounttree.Mount) error,
) *check {
	if c.checks[key] == nil {
		task := pool.Start(c.ctx, worker.WithClaim(work, func(t *worker.Task) error { return call(t, work.Mount) }))
		c.checks[key] = &check{pool: pool, task: task}
	}
	return c.checks[key]
}

// poll returns the status of a check. It waits only until the check has ended or counts as blocked.
func (c *networkChecker) poll(ch *check) checkStatus {
	ch.pool.Wait(c.ctx, ch.pool.BlockedThreshold, ch.task)
	if ch.task.HasEnded() {
		ch.ended = cmp.Or(ch.ended, time.Now())
		return checkStatus{ended: ch.ended, err: ch.task.Result()}
	}
	blockedFor := max(ch.task.StalledFor(), ch.pool.BlockedThreshold(ch.task))
	ch.timedOut = ch.timedOut || blockedFor >= ch.pool.StallTimeout
	return checkStatus{blockedFor: blockedFor}
}

func serverKey(n *mounttree.Node) checkKey { return checkKey{server: [2]uint32{n.Major, n.Minor}} }

// pingServer returns the status of a statfs of n, which n's server has to answer. Only one statfs is
// started for all the mounts of a filesystem.
func (c *networkChecker) pingServer(pool *worker.Pool, n *mounttree.Node) checkStatus {
	ping := c.startOnce(serverKey(n), pool, worker.Work{Name: "ask", Mount: n.Mount}, kernel.PingServer)
	return c.poll(ping)
}

// isHung reports whether a ping of n's server has been blocked for the whole stall timeout. The
// result stays true even after a forced unmount has made the ping return with an error.
func (c *networkChecker) isHung(n *mounttree.Node) bool {
	ping := c.checks[serverKey(n)]
	return ping != nil && ping.timedOut
}

// findBlocking returns the network mount that keeps a path lookup from reaching n. ancestors has the
// network mounts on n's path, outermost first, and must not be empty.
//
// The result is the innermost network mount that a lookup still reaches. With NFS on /a and FUSE on
// /a/b, and n on /a/b/c, that is /a if the lookup of /a/b blocks or fails, and /a/b otherwise. If n
// is a network mount and a lookup reaches n, no ancestor is at fault and the result is nil.
//
// If a lookup is blocked, blockedFor says for how long, because the server may only be slow.
func (c *networkChecker) findBlocking(
	pool *worker.Pool, n *mounttree.Node, ancestors []*mounttree.Node,
) (reached *mounttree.Node, blockedFor time.Duration) {
	chain := ancestors
	if n.IsNetwork() {
		chain = append(chain, n)
	}
	reached = chain[0]
	for _, inner := range chain[1:] {
		lookupKey := checkKey{lookupOf: keyOf(&inner.Mount)}
		lastKey := checkKey{lastLookupIn: keyOf(&reached.Mount)}
		// If a lookup of another mount is already blocked inside this network mount, start no second
		// lookup there. Otherwise every mount inside a hung network mount could block a thread.
		if last := c.checks[lastKey]; last != nil && c.checks[lookupKey] == nil {
			if status := c.poll(last); status.blockedFor > 0 {
				return reached, status.blockedFor
			}
		}
		lookup := c.startOnce(lookupKey, pool, worker.Work{Name: "reach", Mount: inner.Mount}, kernel.CheckPath)
		c.checks[lastKey] = lookup
		if status := c.poll(lookup); status.err != nil || status.blockedFor > 0 {
			return reached, status.blockedFor
		}
		reached = inner
	}
	if reached == n {
		return nil, 0
	}
	return reached, 0
}
