package cleanup

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
)

// This file has the steps that delete. Package remove makes the system calls.

// removeDeferred removes the deferred mount points, which detaches the mounts that are still on
// them. A mount point is deferred if unmounting it would propagate to a mount outside the roots:
//
//	mount --bind /staging /pod/target
//	mount /dev/sdc /staging            # propagates to /pod/target
//	umount /pod/target                 # would unmount /dev/sdc from /staging too
//
// Afterwards removeDeferred lists the mounts and verifies the roots again, so that the other files
// are deleted only if these mounts have really gone.
func (c *call) removeDeferred() {
	if len(c.deferred) == 0 {
		return
	}
	points := map[*target][]mounttree.DeferredMountPoint{}
	for _, point := range c.deferred {
		t := c.targetToRemove(point)
		points[t] = append(points[t], point)
	}
	byPath := func(a, b *target) int { return cmp.Compare(a.path(), b.path()) }
	for _, t := range slices.SortedFunc(maps.Keys(points), byPath) {
		remove.RunOnDeferred(c.ctx, t.unmount.Pool, t.removal, points[t], &c.failures)
	}
	for _, job := range c.jobs {
		job.AnnounceDetached()
	}
	c.setDeferred(nil)
	c.removedDeferred = true
	c.runSteps(c.relistMounts, c.verify)
}

// targetToRemove returns the target whose root and options are used to remove a deferred mount
// point. It skips the inner roots that an outer root removes anyway, because an inner root may be
// on the very mount that is to be detached.
func (c *call) targetToRemove(point mounttree.DeferredMountPoint) *target {
	t := mounttree.Nearest(c.byPath, point.Path)
	for t.removedByOuter {
		t = t.outer
	}
	return t
}

// setDeferred sets c.deferred and its index.
func (c *call) setDeferred(points []mounttree.DeferredMountPoint) {
	c.deferred = points
	c.deferredByMount = map[uint64][]mounttree.DeferredMountPoint{}
	for _, point := range points {
		for id := range point.MountIDs() {
			c.deferredByMount[id] = append(c.deferredByMount[id], point)
		}
	}
}

// isDeferred reports whether m will be detached when one of the deferred mount points is removed.
func (c *call) isDeferred(m mounttree.Mount) bool {
	return slices.ContainsFunc(c.deferredByMount[m.ID], func(point mounttree.DeferredMountPoint) bool { return point.Detaches(m) })
}

// removeRoots deletes all roots. Inner roots are deleted first, so that the files of each root are
// deleted with that root's options.
func (c *call) removeRoots() {
	// A mount leaves the mount table before umount2 returns, while its filesystem may still be
	// writing. So wait for every unmount that is still running at, below or above a root, whichever
	// call in this process began it. Delete nothing if one of those unmounts does not return.
	before := c.failures.Len()
	for _, job := range c.resetJobs() {
		job.AwaitUnmounts()
	}
	if c.failures.Len() > before {
		return
	}
	innerFirst := slices.SortedStableFunc(slices.Values(c.targets), func(a, b *target) int { return b.depth - a.depth })
	for _, t := range innerFirst {
		// Once a failure says that the context has ended, do not repeat that for every other root.
		if c.ctx.Err() != nil && errors.Is(c.failures.Err(c.errorPath, newError), c.ctx.Err()) {
			return
		}
		c.removeRoot(t)
	}
}

// removeRoot deletes one root, except for the entries on which another mount namespace has a mount
// that is in use (see survey.go). Unless a survey has found such mounts already, the removal stops at
// the first entry that may be a mount point in any namespace. removeRoot then surveys, once for all
// roots, and runs the removal again.
func (c *call) removeRoot(t *target) {
	t.removal.InUseElsewhere = c.inUse
	t.removal.Surveyed = c.surveyed
	// A root that allows detaching needs no survey, which an empty map tells the removal. But if an
	// inner root has caused a survey already, the result still counts: the inner root may forbid
	// detaching, and this removal will meet the entries that were left there.
	if t.mayDetach() && c.inUse == nil {
		t.removal.InUseElsewhere = map[string]error{}
	}
	needsScan := remove.Run(c.ctx, t.unmount.Pool, t.removal, &c.failures)
	if !needsScan {
		return
	}
	if report := c.surveyUntilIdle(survey.Request{Entries: true}, nil); report != nil {
		c.inUse = c.errorsByEntry(report)
		c.removeRoot(t)
	}
}

// removeAroundMounts deletes the root of SafeRemoveAll. The removal stops at real mounts by
// itself. It cannot recognise the mounts that only a custom mounter lists, or the files in which a
// mount stores its data, so these are first added to the keep set.
func (c *call) removeAroundMounts() {
	t := c.targets[0]
	// Nothing is unmounted, so a listing has to treat every mount as one that stays.
	t.unmount.Config.Keep = []func(mounttree.Mount) bool{func(mounttree.Mount) bool { return true }}
	job := c.resetJobs()[0]
	var kernelJob *unmount.Job
	switch {
	case job.Mounter != nil:
		if !job.ListTree() || !c.protectListedMounts(t, job) {
			return
		}
	case len(c.keptPaths) > 0 && t.ignoresDependents && c.pool.Namespace.HasProc():
		// A walk of a small root may show that no mount is kept, which saves the survey.
		if !job.ListTree() {
			return
		}
		kernelJob = job
	}
	if c.surveyBeforeRemoval(kernelJob) {
		c.removeRoots()
	}
}

// protectListedMounts makes the removal treat the mounts that a custom mounter lists like real
// ones: it does not enter them, and each visible mount that is not kept is reported with
// ErrMountBoundary. The result is false if the root itself is refused, so nothing may be deleted.
func (c *call) protectListedMounts(t *target, job *unmount.Job) bool {
	if !c.failures.Check("remove", c.errorPath, c.checkRootInListing(t, job)) {
		return false
	}
	for _, n := range job.Tree.Staying() {
		if n.HiddenBy == nil && !c.keeps(n.Path) {
			c.failures.Add("remove", c.underRealRoot(n.Path), t.removal.BoundaryError())
		}
		c.keepSet.Add(rootpath.NotEntered, c.underRealRoot(n.Path))
	}
	return true
}
