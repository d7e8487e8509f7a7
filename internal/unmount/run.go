package unmount

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// An unmountLoop holds the state of one call to Job.Unmount.
type unmountLoop struct {
	job     *Job
	pool    *worker.Pool
	network *networkChecker
	// tasksCtx is the context of all attempts, and is canceled before Job.Unmount returns. An
	// attempt whose blocked system call returns later therefore starts no further unmount.
	tasksCtx context.Context

	// tasks has the worker task of each attempt whose final result has not been collected, and
	// attempts maps each of those tasks to its attempt.
	tasks    []*worker.Task
	attempts map[*worker.Task]*attempt
	// pending counts the tasks that the current pass is waiting for. The remaining tasks are
	// blocked, and the loop has gone on without them.
	pending int

	records map[mountKey]*record
	// twins has the mounts outside the tree that an unmount could reach by propagation. It is
	// filled only if the caller listens for events.
	twins map[mountKey]twinPair

	listings   int       // how many times the mounts have been listed
	arrivals   int       // how many listings showed unexpected new mounts
	anyFailed  bool      // whether any attempt has failed or blocked
	retryStart time.Time // when the RetryBusy budget began to run, or zero if it has not
	// lastForce is when an unmount with MNT_FORCE last returned, so that awaitAfterForce can wait for
	// the calls that it has aborted. It is set only with the option Force(IfBlocked).
	lastForce time.Time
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
	l := &unmountLoop{
		job:      j,
		pool:     j.first.Pool,
		tasksCtx: ctx,
		network:  &networkChecker{ctx: ctx, checks: map[checkKey]*check{}},
		attempts: map[*worker.Task]*attempt{},
		twins:    map[mountKey]twinPair{},
	}
	done, interruption := l.run(refuses)
	if l.listings == 0 {
		// The first listing failed, or refresh refused the whole tree. Report that error alone.
		j.failures.Add("unmount", j.first.Root.Path, interruption)
		return
	}
	// Cancel the attempts that are still running, and collect the results of those that end now.
	cancel()
	l.pool.WaitBriefly(l.tasks...)
	l.wait(0)
	l.announceRemainingTwins(j.Tree.Table)
	if !done {
		l.report(interruption)
	}
}

// run lists the mounts and makes a pass over them, again and again. It returns done if there is no
// failure to report. Otherwise interruption is the error of the listing or the context that stopped
// the loop, or nil if the loop ran out of things to try.
//
// A successful umount2 never counts as proof, because the mount may have had another underneath, or
// may have been mounted again. Only a fresh listing can show that the tree is empty.
func (l *unmountLoop) run(refuses func() bool) (done bool, interruption error) {
	ctx := l.job.ctx
	for {
		if err := l.refresh(); err != nil {
			return false, err
		}
		if l.listings == 1 && refuses != nil && refuses() {
			// The caller has vetoed the unmount, and reports the reason itself.
			return true, nil
		}

		tried, changed := l.runPass()
		if l.awaitAfterForce() {
			changed = true
		}
		if tried && ctx.Err() != nil {
			return false, ctx.Err()
		}

		pause, worthRetrying := l.nextPass()
		switch {
		case changed:
			// The mount table may have changed, so list it again. There is a pause only if another
			// process keeps mounting in the tree.
			l.wait(l.pauseForArrivals())

		case worthRetrying:
			// The pass changed nothing, but some mount has a retry, a force or a detach still to
			// come. Wait until the earliest of those is due.
			l.wait(pause)

		case slices.ContainsFunc(l.tasks, l.isLiveFallback):
			// There is nothing new to try, but a forced or lazy unmount is still running and may
			// yet succeed. Wait for its result.
			l.wait(min(longestBlockedPause, l.pool.StallTimeout))

		case tried:
			// Every attempt gave EBUSY or was skipped, and none will be retried. List once more
			// before giving up: a mount may have been busy because of a child that was mounted after
			// the listing.

		case l.job.Listing.VisibleOnly:
			// Nothing was tried, but this listing leaves out child mounts, and a kept mount may
			// have children that must be unmounted. The next listing includes children.

		default:
			// The listing is complete, and there is nothing to try. That is not yet proof: umount2
			// takes a mount out of the table first and flushes the filesystem afterwards. So check
			// for unmounts in flight, including those of other calls in this process.
			unmounts := l.job.inFlight()
			if len(unmounts) == 0 && !l.wait(0) {
				// No unmount is in flight, and none of this loop's attempts has just ended, so the
				// listing is final. The loop has succeeded if the listing shows nothing to unmount.
				return len(l.job.Tree.UnmountOrder) == 0, nil
			}
			for _, task := range unmounts {
				if l.job.await(task) != nil {
					// The unmount outlasted the stall timeout or the context. report names it.
					return false, ctx.Err()
				}
			}
			// An unmount has ended since the listing was made. Collect the results and list again.
			l.wait(0)
		}
	}
}

// runPass unmounts as much of the last listing's tree as it can. It tries each mount as soon as the
// mount's children, and any mount that hides it, have been unmounted. It reports whether it started
// any attempt, and whether the mount table may now differ from the listing.
func (l *unmountLoop) runPass() (tried, changed bool) {
	tree := l.job.Tree
	visibleOnly := l.job.Listing.VisibleOnly
	order := newSchedule(tree)
	l.enqueue(order, tree.Leaves())

	// mount.Mounter promises a custom mounter one call at a time. Attempts also run one at a time if
	// an unmount in one branch can affect another branch, so that timing cannot change the outcome.
	atOnce := parallelAttempts
	if l.job.Mounter != nil || tree.OrderMatters() {
		atOnce = 1
	}

	for {
		// Start as many attempts as may run at once. None starts after the context has ended.
		for l.job.ctx.Err() == nil && l.pending < atOnce {
			a := order.next(l.pending)
			if a == nil {
				break
			}
			l.start(a)
		}
		if l.pending == 0 {
			return tried, changed
		}

		// This wait needs no deadline, because every pending attempt soon ends or counts as blocked.
		res, _ := l.nextResult(context.Background())
		tried = true
		// A skipped attempt changes nothing, and neither does an EBUSY. But if the listing leaves out
		// child mounts, an EBUSY may mean that the table has a child which the listing lacks.
		if !res.skipped && (visibleOnly || !errors.Is(res.err, syscall.EBUSY)) {
			changed = true
		}

		node := res.attempt.node
		switch {
		case res.late:
			// An attempt that was reported as blocked earlier has ended.
			l.recordLate(res)

		case res.attempt.makeRslave:
			// If the make-rslave succeeded, the unmounts that waited for it become ready. If not,
			// they are never started, and they get its error.
			stopped := order.rslaveEnded(node, res.err == nil)
			l.recordRslave(res, stopped)

		default:
			// An unmount has succeeded, failed or blocked. After a success, the mount's parent and
			// the mounts that it was hiding may be next.
			l.recordUnmount(res, visibleOnly)
			if res.err == nil {
				l.enqueue(order, order.noteUnmounted(node))
			}
		}
	}
}

// enqueue adds the next attempt for each of the leaves to the schedule. If the schedule refuses an
// unmount because it would propagate to a foreign mount, enqueue records that as the mount's error.
func (l *unmountLoop) enqueue(order *schedule, leaves []*mounttree.Node) {
	refused := order.add(l.attemptsOn(leaves))
	for _, a := range refused {
		a.record.history.err = l.job.propagationError(a.node)
		a.record.history.blockedFor = 0
		a.record.refused = true
	}
}

// refresh lists the mounts again, and brings the loop's state up to date with the new listing.
func (l *unmountLoop) refresh() error {
	job := l.job
	var earlier []*mounttree.Node
	if l.listings > 0 {
		earlier = job.Tree.UnmountOrder
	}
	// New mounts are to be expected in the first listing, and after a listing that left some out.
	expectsMore := l.listings == 0 || job.Listing.VisibleOnly
	if err := job.loadTree(l.depthNeeded()); err != nil {
		return err
	}

	// k8s.io/mount-utils fails on a target that has another mount inside, so AsMountUtils does too.
	isInner := func(n *mounttree.Node) bool { return n.OuterMount != nil }
	if i := slices.IndexFunc(job.Tree.UnmountOrder, isInner); i >= 0 && job.first.Config.AsMountUtils {
		l.listings = 0 // This makes Job.Unmount report the error below and nothing else.
		return diagnose.MountInsideError(job.Tree.UnmountOrder[i])
	}

	// A root may hold a descriptor of its directory. If the root lies on a mount that is about to be
	// unmounted, close the descriptor, or umount2 would fail with EBUSY.
	for _, t := range job.Targets {
		if containing := job.Tree.Table.Node(t.Root.MountID); containing != nil && containing.ToUnmount() {
			t.Root.Close()
		}
	}
	l.rememberTwins(earlier)
	l.updateRecords(expectsMore)
	l.cancelObsoleteAttempts()
	return nil
}

// depthNeeded returns how much the next listing has to show. It asks for as little as is safe,
// because package kernel can then often avoid reading the whole mount table.
func (l *unmountLoop) depthNeeded() kernel.Depth {
	config := &l.job.first.Config
	startsWithFlags := config.Policy.Detach == FromStart || config.Policy.Force == FromStart
	switch {
	case len(l.twins) > 0:
		// CopyLeft events name the twins that are still mounted, which may be anywhere in the table.
		return kernel.WholeTable
	case l.anyFailed:
		// The cause of a failure, and whether MNT_FORCE is safe, can depend on mounts outside the
		// root.
		return kernel.RelatedMounts
	case l.listings > 0, startsWithFlags, len(l.job.Targets) > 1:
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

// awaitAfterForce waits for the blocked attempts to return after a forced unmount, for at most
// longestBlockedPause. It reports whether any attempt has ended.
//
// MNT_FORCE aborts the requests that those attempts are blocked in, but the attempts need a moment
// to return. If Force is IfBlocked they have already used up the stall timeout, so without this wait
// they would be reported as still in flight.
func (l *unmountLoop) awaitAfterForce() (ended bool) {
	until := l.lastForce.Add(longestBlockedPause)
	for len(l.tasks) > 0 && time.Now().Before(until) && l.job.ctx.Err() == nil {
		if l.wait(time.Until(until)) {
			ended = true
		}
	}
	return ended
}

// wait sleeps until the pause is over, a blocked attempt ends, or the context ends. It records the
// results of all attempts that have ended, and reports whether there were any. So wait(0) collects
// results without sleeping.
func (l *unmountLoop) wait(pause time.Duration) (ended bool) {
	ctx, cancel := context.WithTimeout(l.job.ctx, pause)
	defer cancel()
	for {
		res, ok := l.nextResult(ctx)
		if !ok {
			return ended
		}
		l.recordLate(res)
		ended = true
		cancel() // From here on, nextResult returns only the results that are ready.
	}
}
