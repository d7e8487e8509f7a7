package engine

import (
	"fmt"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
)

// This file protects dependent mounts: the mounts whose data is stored in a root. Deleting /r
// would destroy the data of each of these mounts, although none of them is mounted below /r:
//
//	mount --bind /r/dir /elsewhere
//	mount -t overlay -o upperdir=/r/upper,... overlay /elsewhere
//	mount -o loop /r/disk.img /elsewhere
//
// Package survey finds them. This file knows which of them the call is going to unmount or keep.

// A moment says when the dependent mounts are judged.
type moment int

const (
	// beforeUnmount refuses no mount that may yet be unmounted, directly or by propagation.
	beforeUnmount moment = iota
	afterUnmount
	// asPredicted is a preview's afterUnmount. The mounts that are expected to go count as gone.
	asPredicted
)

// needsDependents reports whether the call has to look for dependent mounts. The data of a kept mount
// stays even under IgnoreDependentMounts, so it has to unless a walk has shown that no mount is kept.
func (c *call) needsDependents(known listing) bool {
	mayKeepMounts := len(c.keptPaths) > 0 && (!known.isWalk || len(known.Staying()) > 0)
	return !c.MountPointOnly && (mayKeepMounts || slices.ContainsFunc(c.targets, func(t *target) bool { return !t.has(IgnoreDependentMounts) }))
}

// isIntact picks the roots that have not been replaced. The listing that found a root replaced has
// reported that, and it must not stop the work on the other roots.
func isIntact(t *target) bool { return !t.Replaced }

// checkAhead refuses the entries in which other mounts store their data, as far as that can be known
// before the unmount.
func (s *surveyor) checkAhead(left *remains, at moment) (err error) {
	if len(left.jobs) != 1 {
		return nil // With several mounters, one job may unmount a mount that another leaves.
	}
	known := listingOf(left.jobs[0])
	if !s.needsDependents(known) {
		return nil
	}
	if left.jobs[0].Mounter != nil {
		if known, err = s.listKernel(isIntact); err != nil {
			return err
		}
	}
	report, err := s.survey(survey.Request{Dependents: true}, known)
	if err != nil {
		return err
	}
	var refused failures
	refused.add(s.protectDependents(report, left, known, at, &refused))
	return refused.orNil()
}

// protectDependents marks each entry in which a dependent mount stores its data, for the mounts in the
// report and in the listings of custom mounters. If the mount is kept, that is all. Otherwise it also adds
// a failure to refused, unless isSpared says so. It returns an error if the mounts could not be judged.
func (c *call) protectDependents(report *survey.Report, left *remains, known listing, at moment, refused *failures) (err error) {
	found := slices.DeleteFunc(slices.Clone(report.Dependents), known.unmountsUnderRoot)
	// Only the mount table shows which mounts outside the root an unmount can take with it.
	if len(found) > 0 && known.answer.All == nil {
		if known, err = c.listKernel(isIntact); err != nil {
			return err
		}
	}
	kept, atRisk := c.judge(found, known, left, at)
	for _, job := range left.jobs {
		if job.Mounter == nil || !c.needsDependents(listingOf(job)) {
			continue
		}
		ask := survey.InListing
		if job.Mounter.IsMounttestFake() {
			ask = job.Mounter.Fake().Survey
		}
		listed, err := ask(c.ctx, c.pool, listingRequest(job))
		if err != nil {
			return failure(fault.OpVerify, c.errorPath, err)
		}
		moreKept, moreAtRisk := c.judge(listed.Dependents, listingOf(job), left, at)
		kept, atRisk = append(kept, moreKept...), append(atRisk, moreAtRisk...)
	}

	marks := &c.marks
	if at == beforeUnmount {
		// The marks are thrown away, or they would keep the mounts in a marked directory from being unmounted.
		marks = new(rootpath.Marks)
	}
	c.markDependents(marks, kept)
	byEntry := map[string][]survey.Dependent{}
	for _, d := range atRisk {
		if entry := c.underRealRoot(d.Entry); !c.isSpared(entry) && !marks.InKept(entry) {
			byEntry[entry] = append(byEntry[entry], d)
		}
	}
	for _, entry := range slices.Sorted(maps.Keys(byEntry)) {
		c.refuseDependents(entry, byEntry[entry], left, refused)
		c.markDependents(marks, byEntry[entry])
	}
	c.dropKeptRoots()
	return nil
}

// markDependents marks the entries that hold the dependents' data, and the symlinks that name them.
func (c *call) markDependents(marks *rootpath.Marks, dependents []survey.Dependent) {
	for _, d := range dependents {
		for _, path := range append(slices.Clip(d.Links), d.Entry) {
			marks.Add(rootpath.KeptWhole, c.underRealRoot(path))
		}
	}
}

// listingRequest returns the request for the dependent mounts in the listing of a custom mounter.
func listingRequest(job *unmount.Job) survey.Request {
	request := survey.Request{Dependents: true, Listing: job.Listing}
	for _, t := range job.Targets {
		// Some mounters list no device numbers, and so do not tell which directory a bind shows.
		if n := job.Tree.Table.ContainingMount(t.ListedPath, t.Config.KeepRoot); n != nil && !n.ToUnmount() && n.Major|n.Minor != 0 {
			request.Roots = append(request.Roots, survey.Root{Path: t.ListedPath, MountID: n.ID})
		} else if n == nil && job.Mounter.IsMounttestFake() { // It was given only some lines of a table.
			request.Roots = append(request.Roots, survey.Root{Path: t.ListedPath})
		}
	}
	return request
}

// unmountsUnderRoot reports whether d's mount is sure to be gone before anything is deleted.
func (known listing) unmountsUnderRoot(d survey.Dependent) bool {
	return d.IsOwn && known.Table.Contains(d.Mount.Mount) && known.Table.Node(d.Mount.ID).IsUnmountedUnderRoot()
}

// mayUnmount reports whether the unmount may take d's mount, which is in the caller's own table.
func (known listing) mayUnmount(d survey.Dependent, at moment) bool {
	if !known.Table.Contains(d.Mount.Mount) {
		return false
	} else if at == asPredicted {
		return known.Table.Node(d.Mount.ID).WillBeUnmounted()
	}
	return known.Table.Node(d.Mount.ID).MayBeUnmounted()
}

// judge returns those of the dependents that can lose data, given what is to be done to the known mounts:
// the ones that the caller keeps, and the others.
func (c *call) judge(found []survey.Dependent, known listing, left *remains, at moment) (kept, atRisk []survey.Dependent) {
	if len(found) == 0 {
		return nil, nil // The table may be long.
	}
	// An unmount takes the copies in other namespaces along, which are on the same directory entry.
	unmountedAt := map[mounttree.Dentry]bool{}
	for n := range known.Table.Nodes() {
		if n.MayBeUnmounted() {
			unmountedAt[n.PropagationDentry()] = true
		}
	}
	for _, d := range found {
		var isKept, mayBeUnmounted bool
		switch {
		case d.IsOwn:
			isKept = d.Mount.Path != "/" && c.keeps(d.Mount.Path) // Every kept path leads through "/".
			mayBeUnmounted = known.mayUnmount(d, at)
		case d.On != "" && c.keeps(d.On):
			isKept = true
		case d.Mount != nil:
			mayBeUnmounted = d.On != "" || unmountedAt[d.Mount.PropagationDentry()]
		}
		switch {
		case c.losesNothing(d, known, left, at):
		case isKept:
			kept = append(kept, d)
		case mayBeUnmounted && at != afterUnmount:
		case c.survivesUnlink(d, mayBeUnmounted):
		default:
			atRisk = append(atRisk, d)
		}
	}
	return kept, atRisk
}

// losesNothing reports whether d's mount is gone by the time that its entry is deleted, or the removal
// never reaches that entry.
func (c *call) losesNothing(d survey.Dependent, known listing, left *remains, at moment) bool {
	// The removal stops at a mount that stays, and so never reaches an entry that such a mount hides.
	if over := known.Table.MountAt(d.Entry); d.IsHidden && over != nil && over.Stays {
		return true
	}
	if d.IsOwn { // A deferred mount is still there, but removeDeferred detaches it first.
		return known.unmountsUnderRoot(d) || left.isDeferred(d.Mount.Mount) || at == asPredicted && known.mayUnmount(d, at)
	}
	// Another namespace's mount is detached when its mount point is deleted.
	return d.On != "" && c.removes(d.On) && (d.IsIdle || c.targetOf(d.On).mayDetach())
}

// survivesUnlink reports whether d's entry may be deleted because d's mount is a bind of a single file,
// which keeps the file's data after the source is unlinked. That does not go for a bind that stays mounted
// inside a root, or that is another namespace's mount on an entry.
func (c *call) survivesUnlink(d survey.Dependent, mayBeUnmounted bool) bool {
	return d.Role == survey.SourceFile && (d.IsOwn || d.On == "") &&
		(mayBeUnmounted || c.targetOf(d.Mount.Path) == nil || c.byPath[d.Entry] != nil)
}

// isSpared reports whether a mount that depends on the entry is no reason to fail, because the entry is
// kept anyway or its root has IgnoreDependentMounts.
func (c *call) isSpared(entry string) bool {
	return c.marks.InKept(entry) || c.targetOf(entry).has(IgnoreDependentMounts)
}

// refuseDependents adds the failure for one entry, naming what stores data in it.
func (c *call) refuseDependents(entry string, found []survey.Dependent, left *remains, refused *failures) {
	var users survey.Finding
	for _, d := range found {
		users.Add(d.Users)
	}
	text := fmt.Sprintf("it is %s of a mount that stays", found[0].Role)
	var hint string
	if found[0].Mount == nil {
		text = "it is the file of a loop device that is still attached"
		hint = "release the loop device with losetup -d"
	}
	op, kinds := fault.OpRemove, []error{fault.ErrMountBoundary}
	if !c.neverUnmounts { // Such a call stops here. Any other goes on to delete the other entries.
		op, kinds, text = fault.OpVerify, append(kinds, fault.ErrMountsRemain), left.withOutcome(text)
	}
	err := fault.Wrap(diagnose.Held(users, text, hint), kinds...)
	if c.byPath[entry] == nil { // The entry is not itself a root, so Keep would accept it.
		err = fault.Offer(err, "pass Keep with this path to delete the rest, or IgnoreDependentMounts to delete it too", "Keep", "IgnoreDependentMounts")
	} else {
		err = fault.Offer(err, "pass IgnoreDependentMounts to delete it anyway", "IgnoreDependentMounts")
	}
	refused.Add(op, entry, err)
}
