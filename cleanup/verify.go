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

var errStillMounted = fault.New(mount.ErrMountsRemain, "it is mounted, so nothing was deleted",
	"stop whatever mounts it, or check that the mounter unmounts in this namespace, and try again")

// lookAgain fails if there is a mount to take.
func (c *call) lookAgain() {
	for _, job := range c.newJobs() {
		c.requireNone(job)
	}
}

func (c *call) requireNone(job *unmount.Job) {
	if !job.ListTree() {
		return
	}
	for _, n := range job.Tree.UnmountOrder {
		if !slices.ContainsFunc(c.leftovers, func(l mounttree.DeferredMountPoint) bool { return l.Has(n.Mount) }) {
			c.failures.Add("verify", n.Path, errStillMounted)
		}
	}
}

// verify checks that the last look allows the removal of every root. After a caller's mounter,
// the kernel has to allow it too.
func (c *call) verify() {
	c.refuseStaying()
	for _, job := range c.jobs {
		looks := []*unmount.Job{job}
		if kernels := c.kernelsJob(job); kernels != nil {
			if c.requireNone(kernels); kernels.Tree != nil {
				c.refuseObstacles(kernels.Tree)
			}
			looks = append(looks, kernels)
		}
		for _, look := range looks {
			if c.failures.Len() == 0 && c.mindsDependents() {
				c.spareDependentsIn(look, beforeRemoval)
			}
		}
	}
}

// kernelsJob returns a job that asks the kernel about the roots of a caller's mounter. It returns
// nil if there is nothing to ask.
func (c *call) kernelsJob(job *unmount.Job) *unmount.Job {
	// Without a mount ID a root was missing, or the removal will say that this system cannot do it.
	onDisk := slices.DeleteFunc(slices.Clone(job.Targets), func(t *unmount.Target) bool { return t.Root.MountID == 0 })
	if job.Mounter == nil || len(onDisk) == 0 || c.failures.Len() > 0 && !c.entry.neverUnmounts {
		return nil
	}
	kernels := unmount.NewJob(c.ctx, &c.failures, onDisk...)
	kernels.Mounter = nil
	return kernels
}

// refuseStaying names the mounts of the last look that stay, and on which the removal would fail half way.
func (c *call) refuseStaying() {
	// The path of such a root now shows what lay beneath its mount, which is the outer root's to delete.
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return t.covered && t.unmount.Replaced })
	for _, job := range c.jobs {
		c.refuseObstacles(job.Tree)
		for _, t := range c.targets {
			if t.unmount.Config.Mounter == job.Mounter {
				c.failures.Check("verify", t.path(), c.refusalAfter(t, job))
			}
		}
		if job.Mounter != nil { // the walk cannot see a fake's mounts
			for _, n := range job.Tree.Staying() {
				c.route.Add(rootpath.NotEntered, c.respell(n.Path))
			}
		}
	}
}

// refusalAfter returns what a look has against one root.
func (c *call) refusalAfter(t *target, job *unmount.Job) error {
	holder := job.Tree.Table.MountAt(t.unmount.ListedPath)
	switch {
	case t.unmount.Replaced:
		return rootpath.ErrReplaced
	case holder == nil || holder.ToUnmount():
	case holder.Path == t.unmount.ListedPath && !t.removal.EmptyMountedRoot:
		return t.removal.MountedRootError()
	case job.Mounter != nil:
		return cmp.Or(t.removal.CheckRoot(holder.FSType, holder.Path == "/"), c.refusal(t))
	default:
		return c.refusal(t)
	}
	return nil
}

// refuseObstacles never advises unmounting one, which can take the host's own mounts along.
func (c *call) refuseObstacles(tree *mounttree.Tree) {
	named := map[string]bool{}
	for _, o := range tree.Obstacles {
		name := c.respell(o.Entry)
		inLeftover := slices.ContainsFunc(c.leftovers, func(l mounttree.DeferredMountPoint) bool { return mounttree.Within(name, l.Path) })
		if named[name] || inLeftover || !c.removes(name) {
			continue
		}
		named[name] = true
		hint := "pass Keep with this path to delete the rest"
		switch {
		case o.HiddenByRootMount:
			text := "a mount is hidden there beneath the root's own mount, which has to stay, so nothing was deleted"
			c.failures.Add("verify", name, fault.Wrap(fault.New(syscall.EBUSY, text, hint+", or unmount the root's own mount first"), mount.ErrMountsRemain))
			continue
		case c.entry.layersOnly && o.Entry == o.Path:
			c.failures.Add("verify", name, errStillMounted)
			continue
		case c.entry.layersOnly:
			hint = ""
		case c.byPath[name] != nil:
			hint = "pass KeepDir to delete the rest"
		}
		text := fmt.Sprintf("it is also the mount point of %q, which is hidden or is not this tree's, so nothing was deleted", o.Path)
		c.failures.Add("verify", name, fault.Wrap(fault.New(syscall.EBUSY, text, hint), mount.ErrMountsRemain, ErrMountBoundary))
	}
}

// removeAround stops at what other mounts depend on, and at the mounts that a caller's mounter
// lists, as the walk does at real ones.
func (c *call) removeAround() {
	t := c.targets[0]
	if t.unmount.Config.Mounter != nil || c.mindsDependents() {
		t.unmount.Config.Keep = []func(mounttree.Mount) bool{func(mounttree.Mount) bool { return true }}
		job := c.newJobs()[0]
		if !job.ListTree() || job.Mounter != nil && !c.stopAtListed(t, job) || !c.spareDependents(job, beforeRemoval) {
			return
		}
	}
	c.remove()
}

// stopAtListed reports whether any of the root may be removed.
func (c *call) stopAtListed(t *target, job *unmount.Job) bool {
	if !c.failures.Check("remove", c.name, c.refusalAfter(t, job)) {
		return false
	}
	for _, n := range job.Tree.Staying() {
		if n.HiddenBy == nil && !c.keeps(n.Path) {
			c.failures.Add("remove", c.respell(n.Path), t.removal.BoundaryError())
		}
		c.route.Add(rootpath.NotEntered, c.respell(n.Path))
	}
	return true
}
