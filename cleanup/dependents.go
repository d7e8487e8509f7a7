package cleanup

import (
	"fmt"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/dependents"
	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// This file protects dependent mounts: the mounts whose data is stored in a root. Deleting /r
// would destroy the data of each of these mounts, although none of them is mounted below /r:
//
//	mount --bind /r/dir /elsewhere
//	mount -t overlay -o upperdir=/r/upper,... overlay /elsewhere
//	mount -o loop /r/disk.img /elsewhere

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

// checksDependents reports whether the call has to look for dependent mounts. With kept paths it
// has to do so even under IgnoreDependentMounts, because the data of a kept mount always stays.
func (c *call) checksDependents() bool {
	if len(c.keptPaths) > 0 && c.pool.Namespace.HasProc() {
		return true
	}
	return slices.ContainsFunc(c.targets, func(t *target) bool { return t.unmount.NeedDependents })
}

// protectDependents calls protectDependentsInListing for the job and, if the job has a custom
// mounter, for the kernel's mounts too. It returns false if the dependent mounts could not be
// determined, in which case it has recorded a failure and nothing may be deleted.
func (c *call) protectDependents(job *unmount.Job, when phase) bool {
	if !c.checksDependents() {
		return true
	}
	if !c.protectDependentsInListing(job, when) {
		return false
	}
	kernelJob := c.newKernelJob(job)
	if kernelJob == nil {
		return true
	}
	return kernelJob.ListTree() && c.protectDependentsInListing(kernelJob, when)
}

// protectDependentsInListing finds the dependent mounts in the job's latest listing and protects
// the entries in which they store their data, which may record failures (see protectEntries). The
// result is false only if the search for dependent mounts itself failed.
func (c *call) protectDependentsInListing(job *unmount.Job, when phase) bool {
	// Listing.All is nil if the listing came from a walk of the root and not from the mount table.
	// Only the table tells where the mounts that stay in the root store their data, so list again.
	if job.Listing.All == nil && len(job.Tree.Staying()) > 0 && !job.ListTree() {
		return false
	}
	// If there is still no table, there is nothing to check. Either no mount has been made since an
	// earlier table was checked, or only kept mounts matter and the root has none.
	if job.Listing.All == nil {
		return true
	}
	result, err := job.Dependents()
	if !c.failures.Check("verify", c.errorPath, err) {
		return false
	}
	found := slices.DeleteFunc(slices.Clone(result.Found), c.isHarmless)
	if len(found) == 0 && !result.Provisional {
		// No existing mount depends on the roots, and the unmounts cannot change that. Later listings
		// may therefore skip the mount table, as long as no newer mount appears.
		job.Targets[0].CheckedUpToID = job.Listing.NewestID
	}
	c.protectEntries(found, when)
	return true
}

// protectEntries decides what happens to each entry in which a dependent mount stores its data. If
// the mount is kept, the entry stays without an error. Otherwise the entry stays and a failure is
// recorded, unless the entry is kept anyway or its root has IgnoreDependentMounts.
func (c *call) protectEntries(found []dependents.Dependent, when phase) {
	protected := map[string]bool{}
	for _, d := range found {
		if c.keepsMount(d.Mount) {
			protected[c.underRealRoot(d.Entry)] = true
		}
	}
	refused := map[string][]dependents.Dependent{}
	for _, d := range found {
		entry := c.underRealRoot(d.Entry)
		keptOrIgnored := c.keepSet.InKept(entry) || mounttree.Nearest(c.byPath, entry).ignoresDependents
		mayYetBeUnmounted := d.MayBeUnmounted && when != beforeRemoval
		if !keptOrIgnored && !mounttree.Nearest(protected, entry) && !mayYetBeUnmounted {
			refused[entry] = append(refused[entry], d)
		}
	}
	for _, entry := range slices.Sorted(maps.Keys(refused)) {
		c.refuseDependents(entry, refused[entry])
		protected[entry] = true
	}
	if when != beforeUnmount {
		// Make the removal skip the protected entries, and drop the roots at or below one of them.
		c.keepSet.Add(rootpath.KeptWhole, slices.Collect(maps.Keys(protected))...)
		c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return mounttree.Nearest(protected, t.path()) })
	}
}

// isHarmless reports whether d.Entry may be deleted although the mount d.Mount depends on it.
func (c *call) isHarmless(d dependents.Dependent) bool {
	switch {
	case c.isDeferred(d.Mount):
		// The mount is still there, but removeDeferred detaches it before d.Entry is deleted.
		return true
	case d.Role != dependents.Source && d.Role != dependents.SourceFile:
		// The entry is an overlay's layer or a backing file. The cases below are for bind mounts.
		return false
	case c.byPath[d.Entry] != nil:
		// The mount is a bind of a whole root, and so is just another path to what is to be deleted.
		return true
	}
	// A bind of a single file keeps the file's data after the source is unlinked, and every container
	// has such binds, for example on /etc/hosts. So the source file may be deleted, unless the bind
	// is kept or stays mounted inside a root.
	if d.Role != dependents.SourceFile || c.keepsMount(d.Mount) {
		return false
	}
	return d.MayBeUnmounted || mounttree.Nearest(c.byPath, d.Mount.Path) == nil
}

// keepsMount reports whether m is kept, or a kept path leads through m. The mount at "/" does not
// count, since every path leads through it.
func (c *call) keepsMount(m mounttree.Mount) bool { return m.Path != "/" && c.keeps(m.Path) }

// refuseDependents records the failure for one entry, naming the mounts that store data in it.
func (c *call) refuseDependents(entry string, found []dependents.Dependent) {
	op := "remove"
	text := fmt.Sprintf("it is %s of a mount that stays", found[0].Role)
	kinds := []error{ErrMountBoundary}
	// SafeRemoveAll goes on to delete the other entries. The other functions stop here.
	if !c.entry.neverUnmounts {
		op = "verify"
		text = c.withOutcome(text)
		kinds = append(kinds, mount.ErrMountsRemain)
	}
	hint := "pass IgnoreDependentMounts to delete it anyway"
	if c.byPath[entry] == nil { // The entry is not itself a root, so Keep would accept it.
		hint = "pass Keep with this path to delete the rest, or IgnoreDependentMounts to delete it too"
	}
	var mountPoints []string
	for _, d := range found {
		mountPoints = append(mountPoints, d.Mount.Path)
	}
	c.failures.Add(op, entry, fault.Wrap(fault.New(diagnose.HeldByMounts(mountPoints), text, hint), kinds...))
}
