package unmount

import (
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// This file finds out which network or FUSE mount is hung, so that only that mount is forced or
// detached. The result of an unmount cannot tell. A hung mount gives EBUSY at once while some process
// is blocked in it, just like a healthy mount that is in use. And a blocked path lookup may have
// passed through several network mounts.

// probe waits until *task has ended or counts as blocked, and reports whether it has ended. If *task
// is nil, probe first starts it: a check of the mount m that changes nothing, but may block.
//
// If any call to the library is still blocked in the same work, the new task waits for the old task
// instead of blocking another thread. The time blocked then counts from the old task's start.
func (l *loop) probe(task **worker.Task, work worker.Work, check func(*worker.Task, mounttree.Mount) error, m mounttree.Mount) bool {
	if *task == nil {
		*task = l.pool.Start(l.tasksCtx, worker.WithClaim(work, func(t *worker.Task) error { return check(t, m) }))
	}
	l.pool.Wait(l.ctx, l.pool.BlockedThreshold(), *task)
	return (*task).HasEnded()
}

// A ping is a statfs that a filesystem's server has to answer. All mounts of the filesystem share it.
type ping struct {
	task     *worker.Task
	answered bool // if only with an error
	// timedOut is set once the statfs has been blocked for the whole stall timeout. It stays set after
	// a forced unmount has made the statfs return.
	timedOut bool
}

// pingServer returns the state of the ping of r's server, and keeps the loop going while that is open.
func (l *loop) pingServer(r *record) *ping {
	server := [2]uint32{r.node.Major, r.node.Minor}
	if l.pings[server] == nil {
		l.pings[server] = new(ping)
	}
	p := l.pings[server]
	ask, work := kernel.PingServer, worker.Work{Name: "ask", Mount: r.node.Mount}
	if fake := l.Mounter.Fake(); fake.PingServer != nil {
		ask, work.FakeName = fake.PingServer, fake.Name
	}
	if p.answered = l.probe(&p.task, work, ask, r.node.Mount); !p.answered {
		blockedFor := p.task.StalledFor()
		p.timedOut = p.timedOut || blockedFor >= r.policy.StallTimeout
		l.wakeWhileBelow(blockedFor, r.policy.StallTimeout)
	}
	return p
}

// findCulprit returns the network mount in the tree that keeps a path lookup from reaching r's mount,
// or nil if there is none that could be forced or detached on its behalf. If a lookup inside a network
// mount is blocked, findCulprit returns that task too, because the server may only be slow.
//
// The culprit is the innermost network mount that a lookup still reaches. With NFS on /a and FUSE on
// /a/b, and r's mount on /a/b/c, that is /a if the lookup of /a/b blocks or fails, and /a/b otherwise.
// A statfs of each would not do: many FUSE servers answer that themselves while their storage hangs.
func (l *loop) findCulprit(r *record) (culprit *record, blockedLookup *worker.Task) {
	chain := r.node.NetworkAncestors()
	if len(chain) == 0 || r.policy.fallbacks(true) == (mounttree.Mode{}) {
		// Nothing could be done about a hung mount, so do not risk a blocked thread to find it.
		return nil, nil
	}
	if r.node.IsNetwork() {
		chain = append(chain, r.node)
	}
	if l.Mounter.IsMounttestFake() {
		chain = chain[:1] // The paths of an in-memory fake cannot be looked up, so assume the outermost.
	}
	culprit = l.records[chain[0].ID]
	for _, n := range chain[1:] {
		// The work names the mount in which the lookup may block. So that mount blocks one thread,
		// however many mounts it has inside.
		inner := l.records[n.ID]
		if !l.probe(&inner.lookup, worker.Work{Name: "look inside", Mount: culprit.node.Mount}, kernel.CheckPath, n.Mount) {
			blockedLookup = inner.lookup
		}
		if blockedLookup != nil || inner.lookup.Result() != nil {
			break
		}
		culprit = inner
	}
	// The network mount may belong to an outer target with different options. The Force or Detach of
	// an inner target must not be applied to a mount of the outer target.
	if culprit == r || culprit.policy.fallbacks(true) != r.policy.fallbacks(true) {
		return nil, blockedLookup
	}
	return culprit, blockedLookup
}
