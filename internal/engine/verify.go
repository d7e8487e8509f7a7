package engine

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
)

// This file has the checks that decide whether the roots may be deleted. They change nothing on
// disk and nothing in the mount table.

// checkRoots refuses each root that unmounting would not make deletable, such as a root on NFS. It
// skips a root that an outer root removes anyway: the filesystem that the inner root is on may be about
// to be unmounted, so verify checks that root after the unmount.
func (c *call) checkRoots() error {
	var failed failures
	for _, t := range c.targets {
		if !t.removedByOuter {
			failed.Check(fault.OpRemove, t.Root.Path, c.checkRoot(t))
		}
	}
	return failed.orNil()
}

// checkRoot returns an error if the options do not allow deleting the root as it was resolved, for
// example because it is on a network filesystem. The mount at "/" may be a network filesystem, so
// that a diskless machine can clean up after itself.
func (c *call) checkRoot(t *target) error {
	return c.removal(t).CheckRoot(t.Root.FSType, t.Root.MountID == c.pool.Namespace.ID.Root.MountID)
}

// verify checks, against the latest listing of each job, that every root can be deleted: no
// remaining mount is on an entry that is to be deleted, or stores its data in one.
func (c *call) verify(left *remains, s *surveyor) (err error) {
	if err := c.checkListings(left); err != nil {
		return err
	}
	if c.dryRun { // The mounts are all still there, so only what can be known ahead counts.
		return s.checkAhead(left, asPredicted)
	}
	var failed failures
	known := unlisted
	for _, job := range left.jobs {
		known = listingOf(job)
		if job.Mounter == nil {
			continue
		}
		// A custom mounter may be a fake or may work in another namespace, while the deletion is always
		// real. So check the kernel's mounts in its roots as well.
		known, err = c.listKernel(func(t *target) bool { return t.Config.Mounter == job.Mounter })
		if err != nil {
			return err
		}
		known.isWalk = known.isWalk && !job.Mounter.IsMounttestFake() // A walk sees no mount of a fake.
		left.refuseMounted(known.Tree, &failed)
		c.refuseObstacles(known.Tree, left, &failed)
		if failed.Len() > 0 {
			return &failed
		}
	}
	if len(left.jobs) > 1 {
		known = unlisted
	}
	failed.add(s.checkBeforeRemoval(left, known, &failed))
	return failed.orNil()
}

// verifyAfresh lists the mounts again, and verifies the roots against that listing.
func (c *call) verifyAfresh(left *remains, s *surveyor) error {
	if err := c.relist(left); err != nil {
		return err
	}
	return c.verify(left, s)
}

// relist gives left a fresh listing for each mounter, and refuses each mount in it that should have
// been unmounted.
func (c *call) relist(left *remains) error {
	var failed failures
	left.jobs = c.newJobs(&failed)
	for _, job := range left.jobs {
		if job.ListTree() {
			left.refuseMounted(job.Tree, &failed)
		}
	}
	return failed.orNil()
}

// refuseMounted adds a failure for each mount in tree that is neither kept nor on a deferred mount point.
func (left *remains) refuseMounted(tree *mounttree.Tree, failed *failures) {
	for _, n := range tree.UnmountOrder {
		if !left.isDeferred(n.Mount) {
			failed.Add(fault.OpVerify, n.Path, left.stillMountedError())
		}
	}
}

// checkListings refuses each mount of the latest listings that is not going to be unmounted and at
// which the removal would fail half way. It also checks each root against its listing.
func (c *call) checkListings(left *remains) error {
	// Drop the inner roots that were on a mount which has been unmounted. Their paths now lead to
	// the files underneath that mount, and deleting those is the outer root's job.
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return t.removedByOuter && t.Replaced })
	var failed failures
	for _, job := range left.jobs {
		c.refuseObstacles(job.Tree, left, &failed)
		for _, t := range c.targets {
			if t.Config.Mounter == job.Mounter {
				failed.Check(fault.OpVerify, t.Root.Path, c.checkRootInListing(t, job))
			}
		}
		// The removal recognises only real mounts, so tell it not to enter the remaining mounts of a
		// custom mounter, which may be a fake.
		if job.Mounter != nil {
			for _, n := range job.Tree.Staying() {
				c.marks.Add(rootpath.NotEntered, c.underRealRoot(n.Path))
			}
		}
	}
	return failed.orNil()
}

// checkRootInListing returns an error if the job's latest listing shows that the root may not be
// deleted: its path leads to another directory by now, it is a mount point that stays, or it is on
// a filesystem that the options do not allow.
func (c *call) checkRootInListing(t *target, job *unmount.Job) error {
	containing := job.Tree.Table.MountAt(t.ListedPath)
	switch {
	case t.Replaced:
		return rootpath.ErrReplaced
	case containing == nil || containing.ToUnmount():
		// The mount that contains the root is not listed, as in a chroot, or is about to be
		// unmounted. Either way the listing says nothing against the root.
		return nil
	case containing.Path == t.ListedPath && !t.has(EmptyMountedRoot):
		return c.removal(t).MountedRootError()
	case job.Mounter != nil:
		// Check both the filesystem that the custom mounter lists and the real one.
		return cmp.Or(c.removal(t).CheckRoot(containing.FSType, containing.Path == "/"), c.checkRoot(t))
	}
	return c.checkRoot(t)
}

// refuseObstacles adds one failure for each entry that is to be deleted but has a mount on it that
// cannot be unmounted, because the mount is hidden or belongs to someone else. It skips the entries at
// or below a deferred mount point, whose removal detaches their mounts.
func (c *call) refuseObstacles(tree *mounttree.Tree, left *remains, failed *failures) {
	reported := map[string]bool{}
	for _, obstacle := range tree.Obstacles {
		entry := c.underRealRoot(obstacle.Entry)
		if !reported[entry] && !mounttree.Nearest(left.deferredPaths, entry) && c.removes(entry) {
			reported[entry] = true
			failed.Add(fault.OpVerify, entry, c.obstacleError(obstacle, entry, left))
		}
	}
}

// obstacleError returns the error for a mount that prevents the deletion of entry. The hint never
// advises unmounting that mount by hand, because the unmount could propagate to the host's mounts.
func (c *call) obstacleError(obstacle mounttree.Obstacle, entry string, left *remains) error {
	offer, remedy := "pass Keep with this path to delete the rest", "Keep"
	switch {
	case obstacle.HiddenByRootMount:
		text := left.withOutcome("a mount is hidden there beneath the root's own mount, which has to stay")
		err := fault.New(syscall.EBUSY, text, "unmount the root's own mount first")
		return fault.Wrap(fault.Offer(err, offer, remedy), fault.ErrMountsRemain)
	case c.MountPointOnly && obstacle.Entry == obstacle.Path:
		// The mount is on an entry of the directory, where such a call never unmounts.
		text := left.withOutcome("it is mounted, and only the mounts on the given path itself are unmounted")
		err := fault.New(fault.ErrMountsRemain, text, "check that path")
		return fault.Offer(err, "use Teardown to unmount and delete everything below it", "Teardown")
	case c.MountPointOnly:
		offer = "" // Such a call takes neither Keep nor KeepDir.
	case c.byPath[entry] != nil:
		offer, remedy = "pass KeepDir to delete the rest", "KeepDir" // The entry is a root, and Keep is for paths below one.
	}
	text := fmt.Sprintf("it is also the mount point of %q, which is hidden or is not this tree's", obstacle.Path)
	err := fault.New(syscall.EBUSY, left.withOutcome(text), "")
	return fault.Wrap(fault.Offer(err, offer, remedy), fault.ErrMountsRemain, fault.ErrMountBoundary)
}

// stillMountedError returns the error for a mount that should have been unmounted by now.
func (left *remains) stillMountedError() error {
	err := fault.New(fault.ErrMountsRemain, left.withOutcome("it is mounted"), "stop whatever mounts it and try again")
	return fault.Offer(err, "check that the mounter unmounts in this namespace")
}
