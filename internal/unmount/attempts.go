package unmount

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"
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
//	to find out whether one network mount is hung      2; see networkChecker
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

// customMounterSuffix is added to the worker.Work name of an attempt that calls a custom mounter.
// The custom mounter may wrap mount.System, which starts a second task for the same mount. If both
// tasks had the same name, the inner task would wait for the outer task that is calling it.
const customMounterSuffix = " by a mounter"

// An attempt is one call to the mounter: an unmount, or a make-rslave that some unmounts wait for.
type attempt struct {
	node          *mounttree.Node
	makeRslave    bool           // whether this is a make-rslave rather than an unmount
	mode          mounttree.Mode // the flags of an unmount
	bypassBlocked bool           // whether it may start while an attempt with other flags is blocked
	record        *record

	target *Target // the target whose options apply to the mount
	// leaveAfter is how long the attempt may make no progress before the pass goes on without it.
	leaveAfter time.Duration
	// leftBehind is set once the attempt has been reported as blocked. Its task keeps running.
	leftBehind bool
	// throttled is set by the worker while the attempt waits because too many others are blocked.
	throttled atomic.Bool
}

// A result says how an attempt ended, or that the attempt is blocked.
type result struct {
	attempt *attempt
	err     error
	// blockedFor is how long the attempt's system call, or the system call that the attempt was
	// waiting for, has been blocked. It is 0 if the attempt has ended.
	blockedFor time.Duration
	// skipped is set if the attempt was dropped while it waited for another, blocked attempt.
	skipped bool
	// throttled is set if the attempt was skipped because of a limit on blocked threads.
	throttled bool
	// late is set on the second result of an attempt, whose first result said that it was blocked.
	late bool
}

// start runs an attempt on a worker, and returns without waiting. nextResult collects the result.
func (l *unmountLoop) start(a *attempt) {
	if a.makeRslave {
		// A make-rslave is no part of its mount's unmount history, so it gets a temporary record.
		a.record = &record{target: l.job.targetOf(a.node)}
	}
	a.target = a.record.target
	a.leaveAfter = worker.BlockedAfter + a.record.extraWait

	// The worker uses these copies, because the calling goroutine replaces the tree at each listing.
	mounter := l.job.Mounter
	table := l.job.Tree.Table
	work := a.describe(mounter)
	task := a.target.Pool.Start(l.tasksCtx, func(t *worker.Task) error {
		// Wait until no other attempt in this process conflicts with this attempt, and until the
		// limits on blocked threads allow one more.
		err := t.ClaimAfter(&work, func(others []*worker.Task) *worker.Task {
			conflicting := a.conflictingTask(&work, table, others)
			throttling := a.throttlingTask(&work, table, others)
			a.throttled.Store(conflicting == nil && throttling != nil)
			return cmp.Or(conflicting, throttling)
		})
		if err != nil {
			return err
		}
		return a.call(t, mounter)
	})
	l.tasks = append(l.tasks, task)
	l.attempts[task] = a
	l.pending++
}

// call makes the unmount or the make-rslave, through package kernel if mounter is nil and through
// the custom mounter otherwise. It runs on a worker, and is the only place where this package
// changes a mount.
func (a *attempt) call(t *worker.Task, mounter *Mounter) error {
	switch {
	case mounter == nil && a.makeRslave:
		return kernel.MakeRslave(t, a.node.Mount)
	case mounter == nil:
		return kernel.Unmount(t, a.node.Mount, a.mode)
	case a.makeRslave:
		return mounter.Calls.MakeSlave(t.Ctx, a.node.Mount)
	}
	// BeginUnmount registers the unmount as in flight, or fails if the task has been canceled.
	// kernel.Unmount calls it before each umount2, but a custom mounter cannot.
	if err := t.BeginUnmount(); err != nil {
		return err
	}
	return mounter.Calls.Unmount(t.Ctx, a.node.Mount, a.mode)
}

// describe returns the description of the attempt that other tasks in this process get to see.
func (a *attempt) describe(mounter *Mounter) worker.Work {
	work := worker.Work{
		Name:        "unmount",
		FakeName:    mounter.Fake().Name,
		Mount:       a.node.Mount,
		Mode:        a.mode,
		Dentry:      a.node.PropagationDentry(),
		Root:        a.node.Root.Path,
		PathIsLocal: true,
	}
	if a.makeRslave {
		work.Name = "make-rslave"
	}
	if mounter != nil {
		work.Name += customMounterSuffix
	}
	if via := a.node.NearestNetworkAncestor(); via != nil {
		work.ViaMountID = via.ID
		work.PathIsLocal = false
	}
	return work
}

// nextResult waits until an attempt ends or a pending attempt turns out to be blocked, and returns
// that attempt's result. It returns false if ctx ends first.
func (l *unmountLoop) nextResult(ctx context.Context) (result, bool) {
	t := l.pool.Wait(ctx, l.waitLimit, l.tasks...)
	if t == nil {
		return result{}, false
	}
	a := l.attempts[t]
	res := result{attempt: a, late: a.leftBehind}
	if !res.late {
		l.pending--
	}
	ended := t.HasEnded()
	if !ended {
		res.err = t.InFlightError(nil)
		// StalledFor is 0 if the task has made progress just now. Keep blockedFor above 0, because
		// updateHistory takes ErrInFlight with a time of 0 to mean that a custom mounter has timed
		// out.
		res.blockedFor = max(t.StalledFor(), a.target.Pool.BlockedThreshold(t))
	}

	switch other := t.WaitsFor(); {
	case ended:
		res.err = t.Result()
	case other == nil:
		// The attempt is blocked in its own system call. Leave its task running so that the other
		// mounts can go on. The attempt gives a second, late result if it ends.
		a.leftBehind = true
		return res, true
	case a.throttled.Load():
		// The attempt is waiting because a limit on blocked threads has been reached.
		prefix := "it was not tried, since too many others are blocked; at " + fault.Quote(other.Work.Mount.Path)
		res.err = fault.Prefix(prefix, res.err)
		res.skipped = true
		res.throttled = true
	default:
		// The attempt is waiting for a blocked attempt on the same mount point.
		res.skipped = true
	}

	if res.late {
		// The mount is slow but not hung, so wait about twice as long for its next attempt. Otherwise
		// every attempt on a slow network mount would count as blocked, and that would overwrite the
		// real result of the attempt before, such as EBUSY.
		a.record.extraWait += a.leaveAfter
	}
	t.Abandon()
	l.tasks = slices.DeleteFunc(l.tasks, func(other *worker.Task) bool { return other == t })
	delete(l.attempts, t)
	return res, true
}

// waitLimit returns how long t may make no progress before nextResult reports its attempt as blocked.
func (l *unmountLoop) waitLimit(t *worker.Task) time.Duration {
	switch a := l.attempts[t]; {
	case a.leftBehind:
		return math.MaxInt64 // An attempt is reported as blocked only once.
	case t.WaitsFor() != nil:
		return a.target.Pool.BlockedThreshold(t)
	default:
		return min(a.leaveAfter, a.target.Config.Policy.StallTimeout)
	}
}

// isLiveFallback reports whether t is a forced or lazy unmount that was started because a mount is
// blocked or unreachable, and has been neither canceled nor blocked for the stall timeout. Such a
// task is worth waiting for, because its path lookup may only be passing through a slow network
// mount.
func (l *unmountLoop) isLiveFallback(t *worker.Task) bool {
	a := l.attempts[t]
	return a.bypassBlocked && t.Ctx.Err() == nil && t.StalledFor() < a.target.Config.Policy.StallTimeout
}

// cancelObsoleteAttempts cancels each blocked attempt whose mount has left the mount table, so that
// the attempt starts no further system call if it wakes.
//
// A custom mounter may still be flushing such a mount, and must be allowed to finish. So its attempt
// is canceled only if the network mount around the mount has left the table too, which suggests that
// the attempt is blocked in a path lookup.
func (l *unmountLoop) cancelObsoleteAttempts() {
	table := l.job.Tree.Table
	for t, a := range l.attempts {
		if table.Contains(a.node.Mount) {
			continue
		}
		via := a.node.NearestNetworkAncestor()
		if l.job.Mounter == nil || via != nil && !table.Contains(via.Mount) {
			t.Abandon()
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
		sameKind := strings.TrimSuffix(work.Name, customMounterSuffix) == strings.TrimSuffix(other.Name, customMounterSuffix)
		// If the other task's mount has left the table, that task is only flushing and cannot
		// conflict.
		if !sameKind || !sameMountPoint || !table.Contains(other.Mount) {
			continue
		}
		if other.Mode == work.Mode {
			return t
		}
		// A force or detach that is meant to get past a blocked unmount must not wait for that
		// unmount.
		if !a.bypassBlocked {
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
		mount mountKey
		mode  mounttree.Mode
	}
	inNetworkMount := map[call]*worker.Task{}
	inRoot := map[call]*worker.Task{}
	for _, t := range others {
		other := &t.Work
		// Count only blocked attempts. Other tasks, such as listings, have no Root.
		if other.Root == "" || t.StalledFor() < worker.BlockedAfter {
			continue
		}
		if work.ViaMountID != 0 && other.ViaMountID == work.ViaMountID && table.Contains(other.Mount) {
			inNetworkMount[call{keyOf(&other.Mount), other.Mode}] = t
		}
		if mounttree.Within(other.Mount.Path, work.Root) {
			inRoot[call{keyOf(&other.Mount), other.Mode}] = t
		}
	}

	rootLimit := maxBlockedPerRoot
	needsServer := work.ViaMountID != 0 || work.Mount.IsNetwork()
	if needsServer && !a.bypassBlocked && !a.makeRslave {
		rootLimit = maxBlockedForNetworkTries
	}
	byTimeBlocked := func(a, b *worker.Task) int { return cmp.Compare(a.StalledFor(), b.StalledFor()) }
	switch {
	case len(inNetworkMount) >= maxBlockedInNetworkMount:
		return slices.MaxFunc(slices.Collect(maps.Values(inNetworkMount)), byTimeBlocked)
	case len(inRoot) >= rootLimit:
		return slices.MaxFunc(slices.Collect(maps.Values(inRoot)), byTimeBlocked)
	}
	return nil
}
