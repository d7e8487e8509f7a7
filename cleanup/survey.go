package cleanup

import (
	"maps"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// This file asks package survey who else uses the roots, in any mount namespace. dependents.go deals
// with the mounts that store their data in a root, and this file with the mounts on its entries.
//
// rmdir and unlink fail with EBUSY only for a mount point of the caller's own mount namespace. If
// the entry is a mount point only in other namespaces, they succeed and lazily unmount those
// mounts, even while the mounts are in use: see vfs_rmdir in fs/namei.c and __detach_mounts in
// fs/namespace.c. Since the kernel makes no check, the survey has to.

// surveyBeforeRemoval protects the entries in which other mounts store their data, and sets c.inUse.
// Unless the call is SafeRemoveAll, it records a failure for each entry that is in use, so that nothing
// is deleted. job has the latest listing of the kernel's mounts, or is nil. The result is false if the
// survey failed, in which case a failure has been recorded.
func (c *call) surveyBeforeRemoval(job *unmount.Job) bool {
	request := survey.Request{Dependents: c.needsDependents(job), Deferred: c.deferred}
	// Without a survey here, the removal asks each entry whether it is a mount point elsewhere. A teardown
	// of more than one entry cannot wait for that, unless a walk of the root has just asked them all.
	mustKnowFirst := !c.entry.neverUnmounts && !c.entry.mountPointOnly && (job == nil || job.Listing.All != nil)
	refusesBusy := slices.ContainsFunc(c.targets, func(t *target) bool { return !t.mayDetach() })
	request.Entries = request.Dependents || refusesBusy && (mustKnowFirst || len(c.deferred) > 0)
	if !request.Entries {
		return true
	}
	report := c.surveyUntilIdle(request, job)
	if report == nil || !c.protectDependents(report, job, beforeRemoval) {
		return false
	}
	c.surveyed = true
	c.inUse = nil
	if len(report.Entries) > 0 {
		c.inUse = c.errorsByEntry(report)
	}
	if !c.entry.neverUnmounts {
		c.refuseEntriesInUse(report)
	}
	return true
}

// refuseEntriesInUse records a failure for each entry that is to be deleted and has a mount in use on it.
func (c *call) refuseEntriesInUse(report *survey.Report) {
	for _, entry := range slices.Sorted(maps.Keys(report.Entries)) {
		if !c.isInTheWay(entry, report.Entries[entry]) {
			continue
		}
		op := "verify"
		if slices.ContainsFunc(c.deferred, func(point mounttree.DeferredMountPoint) bool { return point.Path == entry }) {
			op = "unmount"
		}
		c.failures.Add(op, entry, fault.Wrap(c.inUse[entry], mount.ErrMountsRemain))
	}
}

// surveyUntilIdle repeats the survey while the RetryBusy budget lasts and something is in the way that
// may let go by itself. If the survey fails or the context ends, it records a failure and returns nil.
func (c *call) surveyUntilIdle(request survey.Request, job *unmount.Job) *survey.Report {
	for tries := 1; ; tries++ {
		report := c.survey(request, job)
		if report == nil {
			return nil
		}
		var pause time.Duration // stays 0 if nothing is worth waiting for
		waitFor := func(entry string) {
			budget := mounttree.Nearest(c.byPath, entry).unmount.Config.Policy.RetryBusy
			pause = max(pause, min(unmount.Backoff(tries), time.Until(c.unmountBegan.Add(budget))))
		}
		for entry, found := range report.Entries {
			if c.isInTheWay(entry, found) {
				waitFor(entry)
			}
		}
		// A loop device that goes with its last mount stays attached while udev still has it open.
		for _, d := range report.Dependents {
			if d.Mount == nil && !c.isSpared(d.Entry) {
				waitFor(d.Entry)
			}
		}
		if pause == 0 {
			return report
		}
		select {
		case <-time.After(pause):
			job = nil // Its listing is no longer fresh.
		case <-c.ctx.Done():
			inUse := c.errorsByEntry(report)
			for _, entry := range slices.Sorted(maps.Keys(inUse)) {
				c.failures.Add("remove", entry, fault.Wrap(inUse[entry], c.ctx.Err()))
			}
			if len(inUse) == 0 {
				c.failures.Add("verify", c.errorPath, c.ctx.Err())
			}
			return nil
		}
	}
}

// survey makes one survey of the roots. job is as for surveyBeforeRemoval. If the survey fails, it
// records a failure and returns nil.
func (c *call) survey(request survey.Request, job *unmount.Job) *survey.Report {
	request.Earlier = c.lastReport
	request.Walk = c.walkRoots
	if job != nil {
		request.Listing = job.Listing
	}
	for _, t := range c.targets {
		// A root has no mount ID if it is missing. Nothing is deleted on a mount that is to be unmounted.
		id := t.removal.Root.MountID
		toUnmount := job != nil && job.Tree.Table.Node(id) != nil && job.Tree.Table.Node(id).ToUnmount()
		// A bind of an inner root is no bind of a whole root if an outer root deletes that directory too.
		isCovered := t.removedByOuter && t.outer.removal.Root.MountID == id
		if id != 0 && !toUnmount && !isCovered {
			request.Roots = append(request.Roots, survey.Root{Path: t.path(), MountID: id})
		}
	}
	if len(request.Roots) == 0 || !c.pool.Namespace.HasProc() {
		return new(survey.Report)
	}
	report, err := survey.ForRemoval(c.ctx, c.pool, request)
	switch {
	case err == nil:
		c.lastReport = report
		for _, t := range c.targets {
			t.unmount.NeedTable = t.keepsDisk()
		}
	case request.Dependents:
		c.failures.Add("verify", c.errorPath, fault.Prefix("cannot tell whether a mount uses it", err))
	default:
		c.failures.Add("remove", c.errorPath, fault.Prefix("cannot tell whether a mount on it is in use", err))
	}
	return report
}

// walkRoots calls visit for each entry that a removal of the roots can reach, by a dry run of one.
func (c *call) walkRoots(visit func(path string)) error {
	for _, t := range c.targets {
		if err := remove.List(c.ctx, t.unmount.Pool, t.removal.Root, visit); err != nil {
			return err
		}
	}
	return nil
}

// isInTheWay reports whether the entry is to be deleted, and has a mount on it that must not be detached.
func (c *call) isInTheWay(entry string, found survey.Finding) bool {
	return len(found.Holders) > 0 && c.removes(entry) && !mounttree.Nearest(c.byPath, entry).mayDetach()
}

// mayDetach reports whether the target's options allow detaching a mount that is in use, which
// Detach(AsFallback) and Detach(FromStart) do.
func (t *target) mayDetach() bool { return t.unmount.Config.Policy.DetachesBusy() }

// errorsByEntry returns the EBUSY error for each entry that has a mount on it which must not be detached.
func (c *call) errorsByEntry(report *survey.Report) map[string]error {
	inUse := map[string]error{}
	for entry, found := range report.Entries {
		t := mounttree.Nearest(c.byPath, entry)
		if len(found.Holders) == 0 || t.mayDetach() {
			continue
		}
		inUse[entry] = fault.Wrap(diagnose.ExplainEntryInUse(found, t.unmount.Config.Policy.DetachHint()), ErrMountBoundary)
		// Callers take ErrMountsRemain to mean that their files are still there. During the removal that
		// is certain only for RemoveMountPoint, which has no other entry to delete.
		if c.entry.mountPointOnly {
			inUse[entry] = fault.Wrap(inUse[entry], mount.ErrMountsRemain)
		}
	}
	return inUse
}
