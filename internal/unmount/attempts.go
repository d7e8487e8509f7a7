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

const (
	// parallelAttempts is how many unmounts run at once. Each waits for an RCU grace period,
	// which concurrent ones share.
	parallelAttempts = 4

	// Each blocked attempt keeps a thread. These bound them, however often the call is made.
	// After blockedPerShare hang inside one share, no more are tried there: one hang may be
	// just a slow flush. blockedOnShares leaves room for local mounts, and for force and detach.
	maxBlockedInNetworkMount  = parallelAttempts
	maxBlockedForNetworkTries = 24
	maxBlockedPerRoot         = 40

	// A caller's mounter may pass an attempt on to the system's, which must not take it for a rival.
	customMounterSuffix = " by a mounter"
)

// An attempt is one call to the mounter: an unmount, or the cut that some unmounts wait for.
type attempt struct {
	node          *mounttree.Node
	makeRslave    bool
	mode          mounttree.Mode
	bypassBlocked bool
	record        *record

	target     *Target
	leaveAfter time.Duration // how long it may be silent before it is left behind
	leftBehind bool
	throttled  atomic.Bool // it waits because too many others are blocked
}

// A result is how an attempt ended, or that it has not.
type result struct {
	attempt *attempt
	err     error
	// blockedFor is how long the system call has been running that the attempt made or yielded to.
	blockedFor time.Duration
	// skipped is set if it was not made, and queued if that was for another mount's sake.
	skipped, throttled bool
	// late is set on the second result of an attempt whose first said that it was blocked.
	late bool
}

func (e *unmountLoop) start(a *attempt) {
	if a.makeRslave {
		a.record = &record{target: e.job.targetOf(a.node)}
	}
	a.target, a.leaveAfter = a.record.target, worker.BlockedAfter+a.record.extraWait
	mounter, table, n := e.job.Mounter, e.job.Tree.Table, a.node
	work := worker.Work{Name: "unmount", FakeName: mounter.Fake().Name, Mount: n.Mount, Mode: a.mode, Dentry: n.PropagationDentry(), Root: n.Root.Path, LocalPath: true}
	if a.makeRslave {
		work.Name = "make-rslave"
	}
	if mounter != nil {
		work.Name += customMounterSuffix
	}
	if via := n.NearestNetworkAncestor(); via != nil {
		work.ViaMountID, work.LocalPath = via.ID, false
	}
	task := a.target.Pool.Start(e.tasksCtx, func(t *worker.Task) error {
		err := t.ClaimAfter(&work, func(others []*worker.Task) *worker.Task {
			rival, crowd := a.conflictingTask(&work, table, others), a.throttlingTask(&work, table, others)
			a.throttled.Store(rival == nil && crowd != nil)
			return cmp.Or(rival, crowd)
		})
		if err != nil {
			return err
		}
		return a.call(t, mounter)
	})
	e.tasks, e.attempts[task] = append(e.tasks, task), a
	e.pending++
}

func (a *attempt) call(t *worker.Task, mounter *Mounter) error {
	switch {
	case mounter == nil && a.makeRslave:
		return kernel.MakeRslave(t, a.node.Mount)
	case mounter == nil:
		return kernel.Unmount(t, a.node.Mount, a.mode)
	case a.makeRslave:
		return mounter.Calls.MakeSlave(t.Ctx, a.node.Mount)
	}
	if err := t.BeginUnmount(); err != nil {
		return err
	}
	return mounter.Calls.Unmount(t.Ctx, a.node.Mount, a.mode)
}

// nextResult returns the result of an attempt that has ended, or of a pending one that is blocked.
// That is then left behind, and holds up no other. The result is false if ctx ends first.
func (e *unmountLoop) nextResult(ctx context.Context) (result, bool) {
	t := e.pool.Wait(ctx, e.waitLimit, e.tasks...)
	if t == nil {
		return result{}, false
	}
	a := e.attempts[t]
	r := result{attempt: a, late: a.leftBehind}
	if !r.late {
		e.pending--
	}
	ended := t.HasEnded()
	if !ended { // if it has just woken, a time of 0 would read as a mounter's word that it has given up
		r.err, r.blockedFor = t.InFlightError(nil), max(t.StalledFor(), a.target.Pool.BlockedThreshold(t))
	}
	switch other := t.WaitsFor(); {
	case ended:
		r.err = t.Result()
	case other == nil:
		a.leftBehind = true
		return r, true
	case a.throttled.Load():
		r.err = fault.Prefix("it was not tried, since too many others are blocked; at "+fault.Quote(other.Work.Mount.Path), r.err)
		r.skipped, r.throttled = true, true
	default:
		r.skipped = true
	}
	// In a slow share each attempt would be left behind, and the next one's "blocked" would
	// replace every real result.
	if r.late {
		a.record.extraWait += a.leaveAfter
	}
	t.Abandon()
	e.tasks = slices.DeleteFunc(e.tasks, func(other *worker.Task) bool { return other == t })
	delete(e.attempts, t)
	return r, true
}

func (e *unmountLoop) waitLimit(t *worker.Task) time.Duration {
	switch a := e.attempts[t]; {
	case a.leftBehind:
		return math.MaxInt64
	case t.WaitsFor() != nil:
		return a.target.Pool.BlockedThreshold(t)
	default:
		return min(a.leaveAfter, a.target.Config.Policy.StallTimeout)
	}
}

// isLiveFallback reports whether t is a share's force or detach, made for a mount inside it, and is
// still worth waiting for. The way to it may lead through a slow share.
func (e *unmountLoop) isLiveFallback(t *worker.Task) bool {
	a := e.attempts[t]
	return a.bypassBlocked && t.Ctx.Err() == nil && t.StalledFor() < a.target.Config.Policy.StallTimeout
}

// cancelObsoleteAttempts ends the context of each blocked attempt that has nothing left to do.
// The kernel's needs its mount. Another mounter's may be flushing one that has left the
// table, and is only taken to be stuck in a lookup if the share around that has gone too.
func (e *unmountLoop) cancelObsoleteAttempts() {
	for t, a := range e.attempts {
		table, via := e.job.Tree.Table, a.node.NearestNetworkAncestor()
		if !table.Contains(a.node.Mount) && (e.job.Mounter == nil || via != nil && !table.Contains(via.Mount)) {
			t.Abandon()
		}
	}
}

// conflictingTask returns the attempt at the same site, if there is one. Two must not overlap. The first
// umount2 removes both copies. The second's MNT_EXPIRE then marks the mount underneath, and the
// nextResult MNT_EXPIRE removes that unchecked. An attempt whose mount has left the table is only flushing.
func (a *attempt) conflictingTask(work *worker.Work, table *mounttree.Table, others []*worker.Task) (rival *worker.Task) {
	for _, t := range others {
		other := &t.Work
		sameSite := other.Dentry == work.Dentry || other.Mount.Is(&work.Mount) // System() knows no sites
		if strings.TrimSuffix(work.Name, customMounterSuffix) != strings.TrimSuffix(other.Name, customMounterSuffix) || !sameSite || !table.Contains(other.Mount) {
			continue
		}
		if other.Mode == work.Mode {
			return t
		} else if !a.bypassBlocked {
			rival = t
		}
	}
	return rival
}

// throttlingTask returns the oldest of the blocked attempts, if they are too many to risk another.
func (a *attempt) throttlingTask(work *worker.Work, table *mounttree.Table, others []*worker.Task) *worker.Task {
	// A wrapper's attempt and the system's inside it count once.
	type call struct {
		mount mountKey
		mode  mounttree.Mode
	}
	inShare, inRoot := map[call]*worker.Task{}, map[call]*worker.Task{}
	for _, t := range others {
		other := &t.Work
		if other.Root == "" || t.StalledFor() < worker.BlockedAfter {
			continue
		}
		if work.ViaMountID != 0 && other.ViaMountID == work.ViaMountID && table.Contains(other.Mount) {
			inShare[call{keyOf(&other.Mount), other.Mode}] = t
		}
		if mounttree.Within(other.Mount.Path, work.Root) {
			inRoot[call{keyOf(&other.Mount), other.Mode}] = t
		}
	}
	limit := maxBlockedPerRoot
	if (work.ViaMountID != 0 || work.Mount.IsNetwork()) && !a.bypassBlocked && !a.makeRslave {
		limit = maxBlockedForNetworkTries
	}
	bySilence := func(a, b *worker.Task) int { return cmp.Compare(a.StalledFor(), b.StalledFor()) }
	switch {
	case len(inShare) >= maxBlockedInNetworkMount:
		return slices.MaxFunc(slices.Collect(maps.Values(inShare)), bySilence)
	case len(inRoot) >= limit:
		return slices.MaxFunc(slices.Collect(maps.Values(inRoot)), bySilence)
	}
	return nil
}
