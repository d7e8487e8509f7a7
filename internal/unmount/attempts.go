package unmount

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// parallelAttempts is how many unmounts run at once when there is no custom mounter. Each umount2
// waits for an RCU grace period (namespace_unlock in fs/namespace.c), and concurrent calls can wait
// for the same grace period.
const parallelAttempts = 4

// A blocked system call cannot be stopped, and occupies a thread until it returns. Package worker
// remembers blocked tasks across calls, so these limits hold however often the library is called:
//
//	Blocked threads                                    At most
//	for one mount                                      1 for each set of flags; see conflictingTask
//	for the mounts inside one network or FUSE mount    4
//	to find out whether one network mount is hung      2: a statfs and a lookup; see network.go
//	for one root                                       40, of which ordinary unmounts on or inside
//	                                                   network mounts may use 24
//	for a root whose own path lookup hangs             1; with a custom mounter, 1 for each call
//	                                                   that overlaps the first; see Target.Resolve
//
// The three constants below count only attempts that are already known to be blocked. The attempts
// that are running when a limit is reached can therefore exceed it by parallelAttempts-1, which is 3.
//
// A mount beyond a limit is throttled: it waits for its turn, and is never forced or detached because
// of that wait. If its turn does not come, it fails with ErrInFlight.
const (
	// maxBlockedInNetworkMount is how many attempts may be blocked inside one network mount before no
	// more are started there. It is more than 1 because a single blocked unmount may be a slow flush.
	maxBlockedInNetworkMount = parallelAttempts
	// maxBlockedForNetworkTries is how many attempts may be blocked under one root before no more
	// ordinary unmounts are started on or inside network mounts. It is below maxBlockedPerRoot to
	// leave threads for local mounts, for make-rslave, and for forcing or detaching the hung mounts.
	maxBlockedForNetworkTries = 24
	// maxBlockedPerRoot is how many attempts may be blocked under one root before no more attempts of
	// any kind are started there.
	maxBlockedPerRoot = 40
)

// An attempt is one call to the mounter for the record's mount: an unmount, or a make-rslave.
type attempt struct {
	*record
	mode mounttree.Mode // the flags of an unmount
	// overtakes lets a force or detach start while an unmount with other flags is blocked.
	overtakes bool
	forInner  bool // whether the purpose is to get rid of a mount inside this one
	afterPing bool // whether this is the retry after the server has answered a ping

	waiting   []*attempt // if not nil, this is a make-rslave, and these unmounts wait for it
	succeeded bool       // set only for a make-rslave
}

// start runs an attempt on a worker, and returns without waiting for it. If a blocked task of any call
// in this process is in the way, that task becomes the attempt's outcome instead.
func (p *pass) start(a *attempt) {
	work := worker.Work{
		Name: "unmount", FakeName: p.Mounter.Fake().Name, Mount: a.node.Mount, Mode: a.mode,
		Dentry: a.node.PropagationDentry(), Root: a.node.Root.Path, CallsMounter: p.Mounter != nil,
	}
	if a.waiting != nil {
		work.Name = "make-rslave"
	}
	if via := a.node.NearestNetworkAncestor(); via != nil {
		work.ViaMountID = via.ID
	}
	var throttled bool
	inTheWay := func(others []*worker.Task) *worker.Task {
		conflicting := a.conflictingTask(&work, p.Tree.Table, others)
		if throttled = conflicting == nil; throttled {
			return a.throttlingTask(&work, p.Tree.Table, others)
		}
		return conflicting
	}
	mounter := p.Mounter
	call := func(t *worker.Task) error { return mounter.call(t, a.waiting != nil) }
	for p.ctx.Err() == nil {
		task, started := a.target.Pool.StartUnless(p.tasksCtx, work, inTheWay, call)
		if started {
			a.isRunning = true
			p.attempts[task] = a
			p.running = append(p.running, task)
			return
		}
		if p.pool.Wait(p.ctx, p.pool.BlockedThreshold(), task) != nil && !task.HasEnded() {
			p.finish(a, outcome{err: fault.ErrInFlight, blocker: task, throttled: throttled})
			return
		}
	}
}

// call makes the unmount or the make-rslave that is t's work, through package kernel if m is nil and
// through the custom mounter otherwise. It runs on a worker, and is the only place where this package
// changes a mount.
func (m *Mounter) call(t *worker.Task, makeRslave bool) error {
	mount, mode := t.Work.Mount, t.Work.Mode
	switch {
	case t.Ctx.Err() != nil:
		return t.Ctx.Err()
	case m == nil && makeRslave:
		return kernel.MakeRslave(t, mount)
	case m == nil:
		return kernel.Unmount(t, mount, mode)
	case makeRslave:
		return m.Calls.MakeSlave(t.Ctx, mount)
	case m.IsMounttestFake():
		m.Fake().AwaitLookup(mount) // As in kernel.Unmount, a blocked lookup is no unmount in flight.
	}
	// BeginUnmount registers the unmount as in flight, or fails if the task has been canceled.
	// kernel.Unmount calls it before each umount2, but a custom mounter cannot.
	if err := t.BeginUnmount(); err != nil {
		return err
	}
	return m.Calls.Unmount(t.Ctx, mount, mode)
}

// collect takes the result of an attempt whose task has ended.
func (l *loop) collect(task *worker.Task) {
	a := l.attempts[task]
	delete(l.attempts, task)
	// If the loop has canceled the attempt, the earlier error, such as "blocked", is the more useful one.
	if err := task.Result(); task.Ctx.Err() == nil || !isCancellation(err) {
		l.finish(a, outcome{err: err})
	}
	task.Abandon()
}

// cancelObsoleteAttempts cancels each blocked attempt whose mount has left the mount table, so that
// the attempt starts no further system call if it wakes.
//
// A custom mounter may still be flushing such a mount, and must be allowed to finish. So its attempt
// is canceled only if the network mount around the mount has left the table too, which suggests that
// the attempt is blocked in a path lookup.
func (l *loop) cancelObsoleteAttempts() {
	table := l.Tree.Table
	for task, a := range l.attempts {
		via := a.node.NearestNetworkAncestor()
		switch {
		case task.Ctx.Err() != nil, table.Contains(task.Work.Mount):
		case l.Mounter == nil:
			task.Abandon()
		case via != nil && !table.Contains(via.Mount):
			task.Abandon()
			l.wokenAt = time.Now()
			l.wakeIn(0)
		}
	}
}

// conflictingTask returns a task among others that makes the same kind of attempt on the same mount
// point, or nil. The attempt must wait for that task. So a repeated call waits for a blocked unmount
// instead of blocking another thread, and a mount has at most one blocked thread for each set of
// flags.
//
// The wait is also a safety check. A plain unmount is two umount2 calls with MNT_EXPIRE: the first
// marks the mount, and the second unmounts a marked mount (see umount2(2)). If /a and /b are peers,
// then overlapping attempts on /a/v and /b/v could do this:
//
//	umount2("/a/v", MNT_EXPIRE)   // attempt 1, call 2: unmounts /a/v, and /b/v by propagation
//	umount2("/b/v", MNT_EXPIRE)   // attempt 2, call 1: marks the mount that was underneath /b/v
//	umount2("/b/v", MNT_EXPIRE)   // the next such call: unmounts that mount, unchecked
func (a *attempt) conflictingTask(work *worker.Work, table *mounttree.Table, others []*worker.Task) (conflicting *worker.Task) {
	for _, t := range others {
		other := &t.Work
		// A direct call to mount.System has no Dentry, so compare the mounts as well.
		sameMountPoint := other.Dentry == work.Dentry || other.Mount.Is(&work.Mount)
		switch {
		case other.Name != work.Name, !sameMountPoint:
		case !table.Contains(other.Mount): // That task is only flushing.
		case other.Mode == work.Mode:
			return t
		case !a.overtakes:
			conflicting = t
		}
	}
	return conflicting
}

// throttlingTask enforces the limits on blocked threads. It returns nil if the attempt may start. If
// a limit has been reached, it returns the task to wait for: the longest blocked of the tasks that
// count against that limit.
func (a *attempt) throttlingTask(work *worker.Work, table *mounttree.Table, others []*worker.Task) *worker.Task {
	// A custom mounter that wraps mount.System has two tasks for one system call. Keying the tasks by
	// mount and flags counts the two as one.
	type call struct {
		mount mounttree.Mount
		mode  mounttree.Mode
	}
	inNetworkMount, inRoot := map[call]*worker.Task{}, map[call]*worker.Task{}
	for _, t := range others {
		other := &t.Work
		// Count only blocked attempts. Other tasks, such as listings, have no Root.
		if other.Root == "" || t.StalledFor() < worker.BlockedAfter {
			continue
		}
		if work.ViaMountID != 0 && other.ViaMountID == work.ViaMountID && table.Contains(other.Mount) {
			inNetworkMount[call{other.Mount, other.Mode}] = t
		}
		if mounttree.Within(other.Mount.Path, work.Root) {
			inRoot[call{other.Mount, other.Mode}] = t
		}
	}
	counted, limit := inRoot, maxBlockedPerRoot
	if len(inNetworkMount) >= maxBlockedInNetworkMount {
		counted, limit = inNetworkMount, maxBlockedInNetworkMount
	} else if needsServer := work.ViaMountID != 0 || work.Mount.IsNetwork(); needsServer && !a.overtakes && a.waiting == nil {
		limit = maxBlockedForNetworkTries
	}
	if len(counted) < limit {
		return nil
	}
	return slices.MaxFunc(slices.Collect(maps.Values(counted)), func(a, b *worker.Task) int { return cmp.Compare(a.StalledFor(), b.StalledFor()) })
}
