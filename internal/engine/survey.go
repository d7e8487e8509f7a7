package engine

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
)

// This file asks package survey who else uses the roots, in any mount namespace. dependents.go deals
// with the mounts that store their data in a root, and this file with the mounts on its entries.
//
// rmdir and unlink fail with EBUSY only for a mount point of the caller's own mount namespace. If
// the entry is a mount point only in other namespaces, they succeed and lazily unmount those
// mounts, even while the mounts are in use: see vfs_rmdir in fs/namei.c and __detach_mounts in
// fs/namespace.c. Since the kernel makes no check, the survey has to.

// A surveyor makes the surveys of one call, and remembers what the removal has to know of them.
type surveyor struct {
	*call
	// retryFrom is when the RetryBusy budget starts. If it is zero, no survey waits for a mount to fall
	// out of use.
	retryFrom time.Time
	last      *survey.Report // the latest result, from which the next survey takes what cannot have changed

	// sawEntries is set once a survey has looked for other namespaces' mounts on the entries. inUse has
	// an error for each entry whose mount is in use. It is nil until a survey has found any mount on one.
	sawEntries bool
	inUse      map[string]error
}

// checkBeforeRemoval marks the entries in which other mounts store their data, and sets s.inUse. It
// adds a failure to refused for each entry that it marks against the caller's wish. If the call
// unmounts, it also adds one for each entry that is in use, so that nothing is deleted. known has the
// kernel's mounts. If the result is an error, the survey could not look, and nothing may be deleted.
func (s *surveyor) checkBeforeRemoval(left *remains, known listing, refused *failures) error {
	request := survey.Request{Dependents: s.needsDependents(known), Deferred: left.deferred}
	// Without a survey here, the removal asks each entry whether it is a mount point elsewhere. A teardown
	// of more than one entry cannot wait for that, unless a walk of the root has just asked them all.
	mustKnowFirst := !s.neverUnmounts && !s.MountPointOnly && !known.isWalk
	refusesBusy := slices.ContainsFunc(s.targets, func(t *target) bool { return !t.mayDetach() })
	request.Entries = request.Dependents || refusesBusy && (mustKnowFirst || len(left.deferred) > 0)
	if !request.Entries {
		return nil
	}
	report, err := s.surveyUntilIdle(request, known)
	if err == nil {
		err = s.protectDependents(report, left, known, afterUnmount, refused)
	}
	if err != nil {
		return err
	}
	s.sawEntries, s.inUse = true, nil
	if len(report.Entries) > 0 {
		s.inUse = s.errorsByEntry(report)
	}
	for _, entry := range slices.Sorted(maps.Keys(s.inUse)) {
		op := fault.OpVerify
		if left.deferredPaths[entry] {
			op = fault.OpUnmount
		}
		if !s.neverUnmounts && s.removes(entry) {
			refused.Add(op, entry, fault.Wrap(s.inUse[entry], fault.ErrMountsRemain))
		}
	}
	return nil
}

// surveyUntilIdle repeats the survey while the RetryBusy budget lasts and something is in the way that
// may let go by itself.
func (s *surveyor) surveyUntilIdle(request survey.Request, known listing) (*survey.Report, error) {
	for tries := 1; ; tries++ {
		report, err := s.survey(request, known)
		if err == nil {
			err = s.addEntriesOfFakes(report)
		}
		if err != nil {
			return nil, err
		}
		var pause time.Duration // stays 0 if nothing is worth waiting for
		waitFor := func(entry string) {
			budget := s.targetOf(entry).Config.Policy.RetryBusy
			pause = max(pause, min(unmount.Backoff(tries), time.Until(s.retryFrom.Add(budget))))
		}
		inUse := s.errorsByEntry(report)
		for entry := range inUse {
			if s.removes(entry) {
				waitFor(entry)
			}
		}
		// A loop device that goes with its last mount stays attached while udev still has it open.
		for _, d := range report.Dependents {
			if d.Mount == nil && !s.isSpared(d.Entry) {
				waitFor(d.Entry)
			}
		}
		if pause == 0 {
			return report, nil
		}
		select {
		case <-time.After(pause):
			known = unlisted // The listing is no longer fresh.
		case <-s.ctx.Done():
			var failed failures
			for _, entry := range slices.Sorted(maps.Keys(inUse)) {
				failed.Add(fault.OpRemove, entry, fault.Wrap(inUse[entry], s.ctx.Err()))
			}
			return nil, cmp.Or(failed.orNil(), failure(fault.OpVerify, s.errorPath, s.ctx.Err()))
		}
	}
}

// survey makes one survey of the roots.
func (s *surveyor) survey(request survey.Request, known listing) (_ *survey.Report, err error) {
	request.Earlier, request.Listing, request.Walk = s.last, known.answer, s.walkRoots
	for _, t := range s.targets {
		// A root has no mount ID if it is missing. Nothing is deleted on a mount that is to be unmounted.
		id := t.Root.MountID
		containing := known.Table.Node(id)
		// A bind of an inner root is no bind of a whole root if an outer root deletes that directory too.
		isInOuter := t.removedByOuter && t.outer.Root.MountID == id
		if id != 0 && (containing == nil || !containing.ToUnmount()) && !isInOuter {
			request.Roots = append(request.Roots, survey.Root{Path: t.Root.Path, MountID: id})
		}
	}
	if len(request.Roots) == 0 || !s.pool.Namespace.HasProc() {
		return &survey.Report{Entries: map[string]survey.Finding{}}, nil
	}
	s.last, err = survey.ForRemoval(s.ctx, s.pool, request)
	switch {
	case err == nil:
		return s.last, nil
	case request.Dependents:
		return nil, failure(fault.OpVerify, s.errorPath, fault.Prefix("cannot tell whether a mount uses it", err))
	}
	return nil, failure(fault.OpRemove, s.errorPath, fault.Prefix("cannot tell whether a mount on it is in use", err))
}

// walkRoots calls visit for each entry that a removal of the roots can reach, by a dry run of one.
func (c *call) walkRoots(visit func(path string)) error {
	for _, t := range c.targets {
		if err := remove.List(c.ctx, t.Pool, t.Root, visit); err != nil {
			return err
		}
	}
	return nil
}

// mayDetach reports whether the target's options allow detaching a mount that is in use, which
// Detach(AsFallback) and Detach(FromStart) do.
func (t *target) mayDetach() bool { return t.Config.Policy.DetachesBusy() }

// errorsByEntry returns the EBUSY error for each entry that has a mount on it which must not be detached.
func (c *call) errorsByEntry(report *survey.Report) map[string]error {
	kinds := []error{fault.ErrMountBoundary}
	// Callers take ErrMountsRemain to mean that their files are still there. During the removal that is
	// certain only if there is no other entry to delete.
	if c.MountPointOnly {
		kinds = append(kinds, fault.ErrMountsRemain)
	}
	inUse := map[string]error{}
	for entry, found := range report.Entries {
		if t := c.targetOf(entry); len(found.Holders) > 0 && !t.mayDetach() {
			inUse[entry] = fault.Wrap(diagnose.ExplainEntryInUse(found, t.Config.Policy.DetachHint()), kinds...)
		}
	}
	return inUse
}
