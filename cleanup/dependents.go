package cleanup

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
	"github.com/teardown/teardown/mount"
)

// This file protects dependent mounts: the mounts whose data is stored in a root. Deleting /r
// would destroy the data of each of these mounts, although none of them is mounted below /r:
//
//	mount --bind /r/dir /elsewhere
//	mount -t overlay -o upperdir=/r/upper,... overlay /elsewhere
//	mount -o loop /r/disk.img /elsewhere
//
// Package survey finds them. This file knows which of them the call is going to unmount or keep.

// A phase says at which point of the call the dependent mounts are checked.
type phase int

const (
	// beforeUnmount is the check before the first unmount. A dependent mount that may yet be
	// unmounted, directly or by propagation, is not refused until the beforeRemoval check.
	beforeUnmount phase = iota
	// inPreview is the only check of Preview. It refuses the same mounts as beforeUnmount, and also
	// updates the keep set for the dry run of the removal.
	inPreview
	// beforeRemoval is the check just before deleting, when no more unmounts will follow.
	beforeRemoval
)

// A dependent is a survey.Dependent, with what the call is going to do to its mount.
type dependent struct {
	found          survey.Dependent
	isKept         bool
	mayBeUnmounted bool
}

// needsDependents reports whether the call has to look for dependent mounts. The data of a kept mount
// stays even under IgnoreDependentMounts, so it has to unless a walk has shown that no mount is kept.
// job is as for surveyBeforeRemoval.
func (c *call) needsDependents(job *unmount.Job) bool {
	mayKeepMounts := len(c.keptPaths) > 0 && (job == nil || job.Listing.All != nil || len(job.Tree.Staying()) > 0)
	return !c.entry.mountPointOnly && (mayKeepMounts || slices.ContainsFunc(c.targets, func(t *target) bool { return !t.ignoresDependents }))
}

// surveyBeforeUnmount protects the entries in which other mounts store their data, as far as that can be
// known before the unmount. job is the call's only job.
func (c *call) surveyBeforeUnmount(job *unmount.Job, when phase) {
	if !c.needsDependents(job) {
		return
	}
	if job.Mounter != nil {
		job = c.newKernelJob(job.Targets)
		if job != nil && !job.ListTree() {
			return
		}
	}
	if report := c.survey(survey.Request{Dependents: true}, job); report != nil {
		c.protectDependents(report, job, when)
	}
}

// protectDependents protects the entries of the dependent mounts in the report and in the listings of
// custom mounters, which may record failures (see protectEntries). job is as for surveyBeforeRemoval.
// The result is false only if the mounts could not be judged, in which case nothing may be deleted.
func (c *call) protectDependents(report *survey.Report, job *unmount.Job, when phase) bool {
	found := report.Dependents
	if job != nil {
		found = slices.DeleteFunc(slices.Clone(found), func(d survey.Dependent) bool { return isUnmountedUnderRoot(d, job.Tree) })
	}
	// Only the mount table shows which mounts outside the root an unmount can take with it.
	if len(found) > 0 && (job == nil || job.Listing.All == nil) {
		var targets []*unmount.Target
		for _, t := range c.targets {
			targets = append(targets, t.unmount)
		}
		job = c.newKernelJob(targets)
		if !job.ListTree() {
			return false
		}
	}
	var all []dependent
	if len(found) > 0 {
		all = c.classify(found, job.Tree)
	}
	for _, custom := range c.jobs {
		if custom.Mounter == nil || !c.needsDependents(custom) {
			continue
		}
		listed, err := survey.InListing(c.ctx, c.pool, listingRequest(custom))
		if !c.failures.Check("verify", c.errorPath, err) {
			return false
		}
		all = append(all, c.classify(listed.Dependents, custom.Tree)...)
	}
	c.protectEntries(all, when)
	return true
}

// listingRequest returns the request for the dependent mounts in the listing of a custom mounter.
func listingRequest(job *unmount.Job) survey.Request {
	request := survey.Request{Dependents: true, Listing: job.Listing}
	for _, t := range job.Targets {
		dir := t.ListedPath
		if !t.Config.KeepRoot {
			dir, _ = mounttree.Split(dir)
		}
		// Some mounters list no device numbers, and so do not tell which directory a bind shows.
		if n := job.Tree.Table.MountAt(dir); n != nil && !n.ToUnmount() && n.Major|n.Minor != 0 {
			request.Roots = append(request.Roots, survey.Root{Path: t.ListedPath, MountID: n.ID})
		}
	}
	return request
}

// isUnmountedUnderRoot reports whether d's mount is sure to be gone before anything is deleted.
func isUnmountedUnderRoot(d survey.Dependent, tree *mounttree.Tree) bool {
	return d.IsOwn && tree.Table.Contains(d.Mount.Mount) && tree.Table.Node(d.Mount.ID).IsUnmountedUnderRoot()
}

// classify returns those of the dependents that can lose data, given what is to be done to the mounts in tree.
func (c *call) classify(found []survey.Dependent, tree *mounttree.Tree) (all []dependent) {
	// An unmount takes the copies in other namespaces along, which are on the same directory entry.
	unmountedAt := map[mounttree.Dentry]bool{}
	for n := range tree.Table.Nodes() {
		if n.MayBeUnmounted() {
			unmountedAt[n.PropagationDentry()] = true
		}
	}
	for _, f := range found {
		d := dependent{found: f}
		switch {
		case f.IsOwn:
			d.isKept = f.Mount.Path != "/" && c.keeps(f.Mount.Path) // Every kept path leads through "/".
			d.mayBeUnmounted = tree.Table.Contains(f.Mount.Mount) && tree.Table.Node(f.Mount.ID).MayBeUnmounted()
		case f.On != "" && c.keeps(f.On):
			d.isKept = true
		case f.Mount != nil:
			d.mayBeUnmounted = f.On != "" || unmountedAt[f.Mount.PropagationDentry()]
		}
		// The removal stops at a mount that stays, and so never reaches an entry that such a mount hides.
		over := tree.Table.MountAt(f.Entry)
		isOutOfReach := f.IsHidden && over != nil && over.Stays
		if !isOutOfReach && !isUnmountedUnderRoot(f, tree) && !c.isHarmless(d) {
			all = append(all, d)
		}
	}
	return all
}

// isHarmless reports whether d's entry may be deleted although d's mount depends on it.
func (c *call) isHarmless(d dependent) bool {
	f := d.found
	switch {
	case f.IsOwn && c.isDeferred(f.Mount.Mount):
		// The mount is still there, but removeDeferred detaches it before the entry is deleted.
		return true
	case !f.IsOwn && f.On != "":
		// The mount is another namespace's, and is detached when its mount point is deleted.
		return c.removes(f.On) && (f.IsIdle || mounttree.Nearest(c.byPath, f.On).mayDetach())
	case f.Role != survey.SourceFile || d.isKept:
		return false
	}
	// A bind of a single file keeps the file's data after the source is unlinked. So the source file may
	// be deleted, unless the bind stays mounted inside a root.
	return d.mayBeUnmounted || mounttree.Nearest(c.byPath, f.Mount.Path) == nil || c.byPath[f.Entry] != nil
}

// isSpared reports whether a mount that depends on the entry is no reason to fail, because the entry is
// kept anyway or its root has IgnoreDependentMounts.
func (c *call) isSpared(entry string) bool {
	return c.keepSet.InKept(entry) || mounttree.Nearest(c.byPath, entry).ignoresDependents
}

// protectEntries decides what happens to each entry in which a dependent mount stores its data. If
// the mount is kept, the entry stays without an error. Otherwise the entry stays and a failure is
// recorded, unless isSpared says so.
func (c *call) protectEntries(all []dependent, when phase) {
	protected := map[string]bool{}
	protect := func(d survey.Dependent) {
		for _, path := range append(slices.Clip(d.Links), d.Entry) {
			protected[c.underRealRoot(path)] = true
		}
	}
	for _, d := range all {
		if d.isKept {
			protect(d.found)
		}
	}
	refused := map[string][]survey.Dependent{}
	for _, d := range all {
		entry := c.underRealRoot(d.found.Entry)
		mayYetBeUnmounted := d.mayBeUnmounted && when != beforeRemoval
		if !c.isSpared(entry) && !mounttree.Nearest(protected, entry) && !mayYetBeUnmounted {
			refused[entry] = append(refused[entry], d.found)
		}
	}
	for _, entry := range slices.Sorted(maps.Keys(refused)) {
		c.refuseDependents(entry, refused[entry])
		for _, d := range refused[entry] {
			protect(d)
		}
	}
	if when != beforeUnmount {
		// Make the removal skip the protected entries, and drop the roots at or below one of them.
		c.keepSet.Add(rootpath.KeptWhole, slices.Collect(maps.Keys(protected))...)
		c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return mounttree.Nearest(protected, t.path()) })
	}
}

// refuseDependents records the failure for one entry, naming what stores data in it.
func (c *call) refuseDependents(entry string, found []survey.Dependent) {
	var users survey.Finding
	for _, d := range found {
		users.Add(d.Users)
	}
	op := "remove"
	text := fmt.Sprintf("it is %s of a mount that stays", found[0].Role)
	hint := "pass IgnoreDependentMounts to delete it anyway"
	if c.byPath[entry] == nil { // The entry is not itself a root, so Keep would accept it.
		hint = "pass Keep with this path to delete the rest, or IgnoreDependentMounts to delete it too"
	}
	if found[0].Mount == nil {
		text = "it is the file of a loop device that is still attached"
		hint = "release the loop device with losetup -d; " + hint
	}
	kinds := []error{ErrMountBoundary}
	// SafeRemoveAll goes on to delete the other entries. The other functions stop here.
	if !c.entry.neverUnmounts {
		op = "verify"
		text = c.withOutcome(text)
		kinds = append(kinds, mount.ErrMountsRemain)
	}
	c.failures.Add(op, entry, fault.Wrap(diagnose.Held(users, text, hint), kinds...))
}
