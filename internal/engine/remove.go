package engine

import (
	"errors"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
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
func (c *call) removeDeferred(left *remains, s *surveyor) error {
	if len(left.deferred) == 0 || c.dryRun {
		return nil
	}
	points := map[*target][]mounttree.DeferredMountPoint{}
	for _, point := range left.deferred {
		// Skip the inner roots that an outer root removes anyway, because an inner root may be on the very
		// mount that is to be detached.
		t := c.targetOf(point.Path)
		for t.removedByOuter {
			t = t.outer
		}
		points[t] = append(points[t], point)
	}
	var failed failures
	for _, t := range slices.SortedFunc(maps.Keys(points), comparePaths) {
		remove.RunOnDeferred(c.ctx, t.Pool, *c.removal(t), points[t], &failed.List)
	}
	for _, job := range left.jobs {
		job.NoteDetached()
	}
	if failed.Len() > 0 {
		return &failed
	}
	return c.verifyAfresh(&remains{deleted: "nothing but stacked mount points"}, s)
}

// removeRoots deletes all roots. Inner roots are deleted first, so that the files of each root are
// deleted with that root's options.
func (c *call) removeRoots(s *surveyor) error {
	// A mount leaves the mount table before umount2 returns, while its filesystem may still be
	// writing. So wait for every unmount that is still running at, below or above a root, whichever
	// call in this process began it. Delete nothing if one of those unmounts does not return.
	var failed failures
	for _, job := range c.newJobs(&failed) {
		if !c.dryRun {
			job.AwaitUnmounts()
		}
	}
	if failed.Len() > 0 {
		return &failed
	}
	for _, t := range slices.SortedStableFunc(slices.Values(c.targets), func(a, b *target) int { return b.depth - a.depth }) {
		// Once a failure says that the context has ended, do not repeat that for every other root.
		if c.ctx.Err() != nil && errors.Is(&failed, c.ctx.Err()) {
			break
		}
		c.removeRoot(t, s, &failed)
	}
	return failed.orNil()
}

// removeRoot deletes one root, except for the entries on which another mount namespace has a mount
// that is in use (see survey.go). Unless a survey has found such mounts already, the removal stops at
// the first entry that may be a mount point in any namespace. removeRoot then surveys, once for all
// roots, and runs the removal again.
func (c *call) removeRoot(t *target, s *surveyor, failed *failures) {
	request := *c.removal(t)
	request.InUseElsewhere, request.Surveyed = s.inUse, s.sawEntries
	// A root that allows detaching needs no survey, which an empty map tells the removal. But if an
	// inner root has caused a survey already, the result still counts: the inner root may forbid
	// detaching, and this removal will meet the entries that were left there.
	if t.mayDetach() && s.inUse == nil {
		request.InUseElsewhere = map[string]error{}
	}
	// The removal cannot ask the kernel about a fake's mounts in other namespaces.
	needsSurvey := t.Config.Mounter.IsMounttestFake() && request.InUseElsewhere == nil && !s.sawEntries && !c.dryRun
	if !needsSurvey && !remove.Run(c.ctx, t.Pool, request, &failed.List) {
		return
	}
	report, err := s.surveyUntilIdle(survey.Request{Entries: true}, unlisted)
	if err != nil {
		failed.add(err)
		return
	}
	s.inUse = c.errorsByEntry(report)
	c.removeRoot(t, s, failed)
}

// removeAroundMounts deletes the only root of a call that unmounts nothing, and goes on after the entries
// that have to stay. The removal stops at real mounts by itself. It cannot recognise the mounts that only a
// custom mounter lists, or the files in which a mount stores its data, so these are marked first.
func (c *call) removeAroundMounts() error {
	if len(c.targets) == 0 {
		return nil // A kept path leads to the root itself.
	}
	t := c.targets[0]
	// Nothing is unmounted, so a listing has to treat every mount as one that stays.
	t.Config.Keep = append(t.Config.Keep, func(mounttree.Mount) bool { return true })
	var failed failures
	left := newRemains(c.newJobs(&failed))
	job, known := left.jobs[0], unlisted
	switch {
	case job.Mounter != nil:
		if !job.ListTree() || !failed.Check(fault.OpRemove, c.errorPath, c.checkRootInListing(t, job)) {
			return &failed
		}
		// Treat the listed mounts like real ones: enter none, and report each that is visible and not kept.
		for _, n := range job.Tree.Staying() {
			if n.HiddenBy == nil && !c.keeps(n.Path) {
				failed.Add(fault.OpRemove, c.underRealRoot(n.Path), c.removal(t).BoundaryError())
			}
			c.marks.Add(rootpath.NotEntered, c.underRealRoot(n.Path))
		}
	case len(c.keptPaths) > 0 && t.has(IgnoreDependentMounts) && c.pool.Namespace.HasProc():
		// A walk of a small root may show that no mount is kept, which saves the survey.
		if !job.ListTree() {
			return &failed
		}
		known = listingOf(job)
	}
	s := &surveyor{call: c}
	err := s.checkBeforeRemoval(left, known, &failed)
	if err == nil {
		err = c.removeRoots(s)
	}
	failed.add(err)
	return failed.orNil()
}
