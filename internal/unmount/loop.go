package unmount

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// forever is the pause after a pass that has found no reason for another.
	forever = time.Duration(math.MaxInt64)
	// longestBlockedPause is the longest pause while a system call is blocked. It bounds how late
	// the loop notices that the call's mount has left the mount table.
	longestBlockedPause = time.Second
)

// A loop is the state of one call to Job.Unmount. It belongs to the calling goroutine.
type loop struct {
	*Job
	pool *worker.Pool
	// tasksCtx is the context of all attempts, and is canceled before Job.Unmount returns. An
	// attempt whose blocked system call returns later therefore starts no further unmount.
	tasksCtx context.Context

	records  map[uint64]*record        // by mount ID, for the mounts of the last listing's UnmountOrder
	attempts map[*worker.Task]*attempt // the attempts whose results have not been collected
	pings    map[[2]uint32]*ping       // by major and minor device number
	twins    twinPairs

	pause      time.Duration // how long to wait before the next listing; see wakeIn
	arrivals   int           // how many listings showed unexpected new mounts
	anyFailed  bool          // whether any attempt has failed or blocked
	retryStart time.Time     // when the RetryBusy budget began to run, or zero if it has not
	wokenAt    time.Time     // see awaitWoken
}

// Unmount unmounts the tree, and adds what goes wrong to the job's failures.
//
// Unmount succeeds only if the last listing shows nothing left to unmount, and no unmount is in
// flight after that listing. The exception is the mounts on the mount points in Tree.Deferred, which
// the caller is going to detach by removing those mount points.
//
// If refuses is not nil, Unmount calls it after the first listing. If refuses returns true, Unmount
// returns without changing anything and adds no failure.
func (j *Job) Unmount(refuses func() bool) {
	ctx, cancel := context.WithCancel(j.ctx)
	defer cancel()
	l := &loop{
		Job: j, pool: j.first.Pool, tasksCtx: ctx,
		attempts: map[*worker.Task]*attempt{}, pings: map[[2]uint32]*ping{}, twins: twinPairs{},
	}
	err := l.refresh()
	done := err == nil && refuses != nil && refuses()
	if err == nil && !done {
		done, err = l.run()
	}
	if l.records == nil {
		// The first listing failed, or refresh refused the whole tree. Report that error alone.
		j.failures.Add(fault.OpUnmount, j.first.Root.Path, err)
		return
	}
	// Cancel the attempts that are still running, and collect the results of those that end now.
	cancel()
	l.pool.WaitBriefly(l.tasks()...)
	l.wait(0)
	l.twins.announceRemaining(j.Tree.Table)
	if !done {
		l.report(err)
	}
	j.forgetInUtab(j.Tree.Table)
}

// run makes a pass over the mounts and lists them anew, again and again. It returns done if there is
// no failure to report. Otherwise interruption is the error of the listing or the context that stopped
// the loop, or nil if the loop ran out of things to try.
//
// A successful umount2 never counts as proof, because the mount may have had another underneath, or
// may have been mounted again. Only a fresh listing can show that the tree is empty.
func (l *loop) run() (done bool, interruption error) {
	for interruption == nil {
		l.makePass()
		l.wakeForBlocked()
		if l.Listing.VisibleOnly {
			// The listing leaves out child mounts, and a kept mount may have children to unmount.
			l.wakeIn(0)
		}
		isEmpty := len(l.Tree.UnmountOrder) == 0
		if !isEmpty && l.ctx.Err() != nil {
			return false, l.ctx.Err()
		}
		if l.pause == forever {
			// The listing is complete, and there is nothing to try. That is not yet proof: umount2
			// takes a mount out of the table first and flushes the filesystem afterwards. So check
			// for unmounts in flight, including those of other calls in this process.
			unmounts := l.inFlight()
			if len(unmounts) == 0 && !l.wait(0) {
				return isEmpty, nil
			}
			for _, task := range unmounts {
				if l.await(task) != nil {
					// The unmount outlasted the stall timeout or the context. report names it.
					return false, l.ctx.Err()
				}
			}
			l.wakeIn(0) // An unmount has ended since the listing was made.
		}
		l.wait(l.pause)
		l.awaitWoken()
		interruption = l.refresh()
	}
	return false, interruption
}

// wakeIn asks for another listing and pass, after at most the given pause. Every reason to go on
// calls it. A pass that leaves l.pause at forever is the last, unless an unmount is in flight.
func (l *loop) wakeIn(pause time.Duration) { l.pause = min(l.pause, pause) }

// wakeWhileBelow keeps the loop going until a blocked task has been blocked for as long as limit. The
// pauses grow with the time blocked.
func (l *loop) wakeWhileBelow(blockedFor, limit time.Duration) {
	if blockedFor < limit {
		l.wakeIn(min(max(blockedFor/4, firstPause), longestBlockedPause, limit-blockedFor))
	}
}

// wakeForBlocked keeps the loop going for its own attempts that are blocked and may yet succeed.
func (l *loop) wakeForBlocked() {
	for task, a := range l.attempts {
		if l.Tree.Table.Contains(task.Work.Mount) {
			l.wakeWhileBelow(task.StalledFor(), a.policy.StallTimeout)
		}
	}
}

// awaitWoken gives the blocked attempts up to longestBlockedPause to return after they have been woken,
// by MNT_FORCE or by canceling a custom mounter's context. Under IfBlocked they have used up the stall
// timeout, so they would otherwise be reported as in flight, or keep an outer mount busy.
func (l *loop) awaitWoken() {
	until := l.wokenAt.Add(longestBlockedPause)
	for len(l.attempts) > 0 && time.Now().Before(until) && l.ctx.Err() == nil {
		l.wait(time.Until(until))
	}
}

func (l *loop) tasks() []*worker.Task { return slices.Collect(maps.Keys(l.attempts)) }

// wait sleeps until the pause is over, a blocked attempt ends, or the context ends. It collects the
// results of all attempts that have ended, and reports whether there were any. So wait(0) collects
// results without sleeping.
func (l *loop) wait(pause time.Duration) (ended bool) {
	ctx, cancel := context.WithTimeout(l.ctx, pause)
	defer cancel()
	for {
		task := l.pool.Wait(ctx, forever, l.tasks()...)
		if task == nil {
			return ended
		}
		l.collect(task)
		ended = true
		cancel() // From here on, Wait returns only the tasks that have ended already.
	}
}

// refresh lists the mounts again, and brings the loop's state up to date with the new listing.
func (l *loop) refresh() error {
	l.pause = forever
	var earlier []*mounttree.Node
	if l.records != nil {
		earlier = l.Tree.UnmountOrder
	}
	// New mounts are to be expected in the first listing, and after a listing that left some out.
	expectsMore := l.records == nil || l.Listing.VisibleOnly
	if err := l.loadTree(l.depthNeeded()); err != nil {
		return err
	}

	isInner := func(n *mounttree.Node) bool { return n.OuterMount != nil }
	if i := slices.IndexFunc(l.Tree.UnmountOrder, isInner); i >= 0 && l.first.Config.RefuseInnerMounts {
		l.records = nil // This makes Job.Unmount report the error below and nothing else.
		return diagnose.MountInsideError(l.Tree.UnmountOrder[i])
	}

	// A root may hold a descriptor of its directory. If the root lies on a mount that is about to be
	// unmounted, close the descriptor, or umount2 would fail with EBUSY.
	for _, t := range l.Targets {
		if containing := l.Tree.Table.Node(t.Root.MountID); containing != nil && containing.ToUnmount() {
			t.Root.Close()
		}
	}
	l.twins.remember(l.Job, earlier)
	l.updateRecords(expectsMore)
	l.cancelObsoleteAttempts()
	return nil
}

// depthNeeded returns how much the next listing has to show. It asks for as little as is safe,
// because package kernel can then often avoid reading the whole mount table.
func (l *loop) depthNeeded() kernel.Depth {
	config := &l.first.Config
	switch {
	case len(l.twins) > 0:
		// CopyLeft events name the twins that are still mounted, which may be anywhere in the table.
		return kernel.WholeTable
	case l.anyFailed:
		// The cause of a failure, and whether MNT_FORCE is safe, can depend on mounts outside the
		// root.
		return kernel.RelatedMounts
	case l.records != nil, config.Policy.Detach == FromStart, config.Policy.Force == FromStart, len(l.Targets) > 1:
		// A listing without child mounts is used only for the first pass over a single root, and only
		// for plain unmounts. MNT_DETACH, for example, would unmount the children that it omits.
		return kernel.Subtree
	case len(config.Keep) > 0, config.Strict:
		// An unmount must not propagate to a mount under the root that the listing omits, because
		// Keep or StrictIsolation may protect that mount.
		return kernel.IndependentMounts
	}
	return kernel.VisibleMounts
}
