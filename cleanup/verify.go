package cleanup

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// This file has the checks that decide whether the roots may be deleted. They change nothing on
// disk and nothing in the mount table.

// checkRoots records a failure for each root that unmounting would not make deletable, such as a
// root on NFS. It skips a root that an outer root removes anyway: the filesystem that the inner
// root is on may be about to be unmounted, so verify checks that root after the unmount.
func (c *call) checkRoots() {
	for _, t := range c.targets {
		if !t.removedByOuter {
			c.failures.Check("remove", t.path(), c.checkRoot(t))
		}
	}
}

// checkRoot returns an error if the options do not allow deleting the root as it was resolved, for
// example because it is on a network filesystem. The mount at "/" may be a network filesystem, so
// that a diskless machine can clean up after itself.
func (c *call) checkRoot(t *target) error {
	onSlashMount := t.removal.Root.MountID == c.pool.Namespace.ID.Root.MountID
	return t.removal.CheckRoot(t.removal.Root.FSType, onSlashMount)
}

// verify checks, against the latest listing of each job, that every root can be deleted: no
// remaining mount is on an entry that is to be deleted, or stores its data in one.
//
// A custom mounter may be a fake or may work in another namespace, while the deletion is always
// real. So for the roots of a custom mounter, verify checks the kernel's mounts as well.
func (c *call) verify() {
	c.refuseRemainingMounts()
	var kernelJob *unmount.Job
	for _, job := range c.jobs {
		kernelJob = job
		if job.Mounter == nil || c.failures.Len() > 0 {
			continue
		}
		kernelJob = c.newKernelJob(job.Targets)
		if kernelJob != nil {
			c.requireUnmounted(kernelJob)
		}
		if kernelJob != nil && kernelJob.Tree != nil {
			c.refuseObstacles(kernelJob.Tree)
		}
	}
	if len(c.jobs) > 1 { // No listing covers all the roots.
		kernelJob = nil
	}
	c.runSteps(func() { c.surveyBeforeRemoval(kernelJob) })
}

// relistMounts gives every job a fresh listing, and records a failure for each mount in it that
// should have been unmounted.
func (c *call) relistMounts() {
	for _, job := range c.resetJobs() {
		c.requireUnmounted(job)
	}
}

// requireUnmounted lists the mounts in the job's roots, and records a failure for each mount that
// is neither kept nor on a deferred mount point.
func (c *call) requireUnmounted(job *unmount.Job) {
	if !job.ListTree() {
		return
	}
	for _, n := range job.Tree.UnmountOrder {
		if !c.isDeferred(n.Mount) {
			c.failures.Add("verify", n.Path, c.stillMountedError())
		}
	}
}

// newKernelJob returns a job that lists the kernel's mounts in the roots of the targets, whatever their
// mounter is. It returns nil if none of the roots is on disk.
func (c *call) newKernelJob(targets []*unmount.Target) *unmount.Job {
	// A root has no mount ID if it is missing, or if this system has no mount IDs. In the second
	// case the removal fails with an error that says so.
	onDisk := slices.DeleteFunc(slices.Clone(targets), func(t *unmount.Target) bool { return t.Root.MountID == 0 })
	if len(onDisk) == 0 {
		return nil
	}
	kernelJob := unmount.NewJob(c.ctx, &c.failures, onDisk...)
	kernelJob.Mounter = nil
	return kernelJob
}

// refuseRemainingMounts records a failure for each mount of the latest listings that is not going
// to be unmounted and at which the removal would fail half way. It also checks each root against
// its listing.
func (c *call) refuseRemainingMounts() {
	// Drop the inner roots that were on a mount which has been unmounted. Their paths now lead to
	// the files underneath that mount, and deleting those is the outer root's job.
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return t.removedByOuter && t.unmount.Replaced })
	for _, job := range c.jobs {
		c.refuseObstacles(job.Tree)
		for _, t := range c.targets {
			if t.unmount.Config.Mounter == job.Mounter {
				c.failures.Check("verify", t.path(), c.checkRootInListing(t, job))
			}
		}
		// The removal recognises only real mounts, so tell it not to enter the remaining mounts of a
		// custom mounter, which may be a fake.
		if job.Mounter != nil {
			for _, n := range job.Tree.Staying() {
				c.keepSet.Add(rootpath.NotEntered, c.underRealRoot(n.Path))
			}
		}
	}
}

// checkRootInListing returns an error if the job's latest listing shows that the root may not be
// deleted: its path leads to another directory by now, it is a mount point that stays, or it is on
// a filesystem that the options do not allow.
func (c *call) checkRootInListing(t *target, job *unmount.Job) error {
	containing := job.Tree.Table.MountAt(t.unmount.ListedPath)
	switch {
	case t.unmount.Replaced:
		return rootpath.ErrReplaced
	case containing == nil || containing.ToUnmount():
		// The mount that contains the root is not listed, as in a chroot, or is about to be
		// unmounted. Either way the listing says nothing against the root.
		return nil
	case containing.Path == t.unmount.ListedPath && !t.removal.EmptyMountedRoot:
		return t.removal.MountedRootError()
	case job.Mounter != nil:
		// Check both the filesystem that the custom mounter lists and the real one.
		return cmp.Or(t.removal.CheckRoot(containing.FSType, containing.Path == "/"), c.checkRoot(t))
	default:
		return c.checkRoot(t)
	}
}

// refuseObstacles records one failure for each entry that is to be deleted but has a mount on it
// that cannot be unmounted, because the mount is hidden or belongs to someone else. It skips the
// entries at or below a deferred mount point, whose removal detaches their mounts.
func (c *call) refuseObstacles(tree *mounttree.Tree) {
	reported := map[string]bool{}
	deferred := map[string]bool{}
	for _, point := range c.deferred {
		deferred[point.Path] = true
	}
	for _, obstacle := range tree.Obstacles {
		entry := c.underRealRoot(obstacle.Entry)
		if reported[entry] || mounttree.Nearest(deferred, entry) || !c.removes(entry) {
			continue
		}
		reported[entry] = true
		c.failures.Add("verify", entry, c.obstacleError(obstacle, entry))
	}
}

// obstacleError returns the error for a mount that prevents the deletion of entry. The hint never
// advises unmounting that mount by hand, because the unmount could propagate to the host's mounts.
func (c *call) obstacleError(obstacle mounttree.Obstacle, entry string) error {
	hint := "pass Keep with this path to delete the rest"
	switch {
	case obstacle.HiddenByRootMount:
		text := c.withOutcome("a mount is hidden there beneath the root's own mount, which has to stay")
		hint += ", or unmount the root's own mount first"
		return fault.Wrap(fault.New(syscall.EBUSY, text, hint), mount.ErrMountsRemain)
	case c.entry.mountPointOnly && obstacle.Entry == obstacle.Path:
		// The mount is on an entry of the directory, where RemoveMountPoint never unmounts.
		return c.stillMountedError()
	case c.entry.mountPointOnly:
		hint = "" // RemoveMountPoint takes neither Keep nor KeepDir.
	case c.byPath[entry] != nil:
		hint = "pass KeepDir to delete the rest" // The entry is a root, and Keep is for paths below one.
	}
	text := fmt.Sprintf("it is also the mount point of %q, which is hidden or is not this tree's", obstacle.Path)
	return fault.Wrap(fault.New(syscall.EBUSY, c.withOutcome(text), hint), mount.ErrMountsRemain, ErrMountBoundary)
}

// stillMountedError returns the error for a mount that should have been unmounted by now.
func (c *call) stillMountedError() error {
	return fault.New(mount.ErrMountsRemain, c.withOutcome("it is mounted"),
		"stop whatever mounts it, or check that the mounter unmounts in this namespace, and try again")
}

// withOutcome adds to the text of a problem that stops the teardown what has been deleted so far.
func (c *call) withOutcome(problem string) string {
	if c.removedDeferred {
		return problem + ", so nothing but stacked mount points was deleted"
	}
	return problem + ", so nothing was deleted"
}
