package engine

import (
	"slices"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// This file hands the roots to package unmount, which has the unmount loop, and holds what is known
// of the mounts that are left.

// remains is what the unmount has left in the roots.
type remains struct {
	// jobs has one job for each mounter. Each job holds its latest listing of the mounts.
	jobs []*unmount.Job
	// deferred has the mount points whose mounts were not unmounted, and are to be detached by removing
	// the mount point from a copy of the mount namespace. deferredPaths has their paths, and
	// deferredByMount has them by the ID of each mount that is on or inside one.
	deferred        []mounttree.DeferredMountPoint
	deferredPaths   map[string]bool
	deferredByMount map[uint64][]mounttree.DeferredMountPoint
	// deleted says what the call has deleted so far, for withOutcome.
	deleted string
}

func newRemains(jobs []*unmount.Job) *remains {
	return &remains{
		jobs:            jobs,
		deferredPaths:   map[string]bool{},
		deferredByMount: map[uint64][]mounttree.DeferredMountPoint{},
		deleted:         "nothing",
	}
}

// addDeferred adds the mount points that have been deferred in tree.
func (left *remains) addDeferred(tree *mounttree.Tree) {
	for _, point := range tree.Deferred() {
		left.deferred = append(left.deferred, point)
		left.deferredPaths[point.Path] = true
		for id := range point.MountIDs() {
			left.deferredByMount[id] = append(left.deferredByMount[id], point)
		}
	}
}

// isDeferred reports whether m will be detached when one of the deferred mount points is removed.
func (left *remains) isDeferred(m mounttree.Mount) bool {
	return slices.ContainsFunc(left.deferredByMount[m.ID], func(point mounttree.DeferredMountPoint) bool { return point.Detaches(m) })
}

// withOutcome adds to the text of a problem that stops the teardown what has been deleted so far.
func (left *remains) withOutcome(problem string) string {
	return problem + ", so " + left.deleted + " was deleted"
}

// unmountAll unmounts everything at or below the roots that is not kept.
func (c *call) unmountAll(s *surveyor) (*remains, error) {
	var failed failures
	left := newRemains(c.newJobs(&failed))
	c.expectSurvey(true)
	for _, job := range left.jobs {
		// The loop calls refuses after its first listing, and unmounts nothing if the result is true.
		refuses := func() bool {
			if len(job.Tree.UnmountOrder) == 0 {
				return false // Nothing is about to change, so the check can wait until verify.
			}
			err := s.checkAhead(left, beforeUnmount)
			c.expectSurvey(false)
			failed.add(err)
			return err != nil // A root that the listing found replaced must not stop the others' unmounts.
		}
		if c.dryRun {
			c.predictUnmount(job, refuses)
		} else {
			job.Unmount(refuses)
		}
		if job.Tree != nil {
			left.addDeferred(job.Tree)
		}
	}
	// With several mounters, the listing of each job is older than the unmounts of the later jobs.
	if len(left.jobs) > 1 && failed.Len() == 0 && !c.dryRun {
		return left, c.relist(left)
	}
	return left, failed.orNil()
}

// newJobs returns jobs for the current targets, which add their failures to failed. Targets that have
// the same mounter share a job, so there is nearly always just one.
func (c *call) newJobs(failed *failures) (jobs []*unmount.Job) {
	c.expectSurvey(false)
	var groups [][]*unmount.Target
	for _, t := range c.targets {
		i := slices.IndexFunc(groups, func(group []*unmount.Target) bool { return group[0].Config.Mounter.Is(t.Config.Mounter) })
		if i < 0 {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], &t.Target)
		// Give the whole group the same *unmount.Mounter, because that value records whether the
		// mounter has declared itself a fake.
		t.Config.Mounter = groups[i][0].Config.Mounter
	}
	for _, group := range groups {
		jobs = append(jobs, unmount.NewJob(c.ctx, &failed.List, group...))
	}
	return jobs
}

// expectSurvey says whether the first survey follows the next listing. That survey needs the mount table,
// so the listing may as well come from it. Otherwise a walk of a small root will do, unless a mount stays
// on the root: only the table shows what that one hides.
func (c *call) expectSurvey(follows bool) {
	for _, t := range c.targets {
		isSurveyed := follows && !t.has(IgnoreDependentMounts) && !c.MountPointOnly && t.Root.MountID != 0
		t.NeedTable = (isSurveyed || t.has(EmptyMountedRoot) && t.Root.Mounted) && c.pool.Namespace.HasProc()
	}
}

// A listing is what is known of the mounts in the roots at one moment.
type listing struct {
	*mounttree.Tree
	answer kernel.Listing
	// isWalk is set if the listing comes from a walk of the root, which has just found that no entry is a
	// mount point under another path or in another namespace.
	isWalk bool
}

// unlisted stands where there is no fresh listing that covers all roots. It shows no mount, and proves nothing.
var unlisted = listing{Tree: &mounttree.Tree{Table: new(mounttree.Table)}}

func listingOf(job *unmount.Job) listing {
	return listing{job.Tree, job.Listing, job.Listing.All == nil}
}

// listKernel lists the kernel's mounts in the roots that pick chooses, whatever their mounter is.
func (c *call) listKernel(pick func(*target) bool) (listing, error) {
	var onDisk []*unmount.Target
	for _, t := range c.targets {
		// A root has no mount ID if it is missing, or if this system has no mount IDs. In the second
		// case the removal fails with an error that says so.
		if t.Root.MountID != 0 && pick(t) {
			onDisk = append(onDisk, &t.Target)
			// A custom mounter may list the root under another path than the kernel does.
			defer func(listed string) { t.ListedPath = listed }(t.ListedPath)
		}
	}
	if len(onDisk) == 0 {
		return unlisted, nil
	}
	var failed failures
	job := unmount.NewJob(c.ctx, &failed.List, onDisk...)
	job.Mounter = nil
	job.ListTree()
	return listingOf(job), failed.orNil()
}
