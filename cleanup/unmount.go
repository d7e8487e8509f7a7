package cleanup

import (
	"slices"
	"time"

	"github.com/teardown/teardown/internal/unmount"
)

// This file hands the roots to package unmount, which has the unmount loop.

// unmountAll unmounts everything at or below the roots that is not kept. The mount points whose
// mounts the unmount loop leaves to the removal are added to c.deferred.
func (c *call) unmountAll() {
	c.unmountBegan = time.Now()
	for _, job := range c.resetJobs() {
		job.Unmount(func() bool { return c.refuseBeforeUnmount(job) })
		if job.Tree != nil {
			c.setDeferred(append(c.deferred, job.Tree.Deferred()...))
		}
	}
	// With several mounters, the listing of each job is older than the unmounts of the later jobs.
	if len(c.jobs) > 1 {
		c.runSteps(c.relistMounts)
	}
}

// refuseBeforeUnmount records a failure if a mount that will remain stores its data in a root, and
// reports whether it recorded one. The unmount loop calls it after the first listing, and unmounts
// nothing if the result is true.
func (c *call) refuseBeforeUnmount(job *unmount.Job) bool {
	before := c.failures.Len()
	// With several mounters, another job may unmount a mount that this job leaves, so the check has
	// to wait until verify. So can the check of a tree that has nothing to unmount.
	if len(c.jobs) == 1 && len(job.Tree.UnmountOrder) > 0 {
		c.surveyBeforeUnmount(job, beforeUnmount)
	}
	return c.failures.Len() > before
}

// resetJobs replaces c.jobs with new jobs for the current targets, and returns the new jobs.
// Targets that have the same mounter share a job, so there is nearly always just one.
func (c *call) resetJobs() []*unmount.Job {
	var groups [][]*unmount.Target
	for _, t := range c.targets {
		i := slices.IndexFunc(groups, func(group []*unmount.Target) bool {
			return group[0].Config.Mounter.Is(t.unmount.Config.Mounter)
		})
		if i < 0 {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], t.unmount)
		// Give the whole group the same *unmount.Mounter, because that value records whether the
		// mounter has declared itself a fake.
		t.unmount.Config.Mounter = groups[i][0].Config.Mounter
	}
	c.jobs = nil
	for _, group := range groups {
		c.jobs = append(c.jobs, unmount.NewJob(c.ctx, &c.failures, group...))
	}
	return c.jobs
}
