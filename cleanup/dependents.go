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

// This file protects the files in the roots that some mount depends on: a bind's source, an
// overlay's layer, a loop device's image.

// A phase says how far the call has got when it looks for such mounts.
type phase int

const (
	beforeUnmount phase = iota // a mount that may yet go is judged later
	foreseen                   // the same, and no unmount follows
	beforeRemoval
)

// mindsDependents is also true with IgnoreDependentMounts, if a mount may be kept.
func (c *call) mindsDependents() bool {
	return len(c.kept) > 0 && c.pool.Namespace.HasProc() || slices.ContainsFunc(c.targets, func(t *target) bool { return t.unmount.NeedDependents })
}

// spareDependents asks the job's last look, and the kernel too if that was a mounter's. It reports
// whether it could tell.
func (c *call) spareDependents(job *unmount.Job, when phase) bool {
	if !c.mindsDependents() {
		return true
	}
	if !c.spareDependentsIn(job, when) {
		return false
	}
	kernels := c.kernelsJob(job)
	return kernels == nil || kernels.ListTree() && c.spareDependentsIn(kernels, when)
}

// spareDependentsIn keeps what a kept mount depends on, and fails for what any other mount does.
func (c *call) spareDependentsIn(job *unmount.Job, when phase) bool {
	if job.Listing.All == nil && len(job.Tree.Staying()) > 0 && !job.ListTree() {
		return false
	}
	if job.Listing.All == nil { // no mount is new since the table was read, or only kept ones matter
		return true
	}
	result, err := job.Dependents()
	if !c.failures.Check("verify", c.name, err) {
		return false
	}
	found := slices.DeleteFunc(slices.Clone(result.Found), c.isHarmless)
	if len(found) == 0 && !result.Provisional {
		job.Targets[0].CheckedUpToID = job.Listing.NewestID
	}
	spared := map[string]bool{}
	for _, d := range found {
		if c.keepsMount(d.Mount) {
			spared[c.respell(d.Entry)] = true
		}
	}
	needed := map[string][]dependents.Dependent{}
	for _, d := range found {
		entry := c.respell(d.Entry)
		ignored := c.route.InKept(entry) || mounttree.Nearest(c.byPath, entry).ignoresDependents
		if !ignored && !mounttree.Nearest(spared, entry) && (!d.MayGo || when == beforeRemoval) {
			needed[entry] = append(needed[entry], d)
		}
	}
	for _, entry := range slices.Sorted(maps.Keys(needed)) {
		c.refuseDependents(entry, needed[entry])
		spared[entry] = true
	}
	if when != beforeUnmount {
		c.route.Add(rootpath.KeptWhole, slices.Collect(maps.Keys(spared))...)
		c.targets = slices.DeleteFunc(c.targets, func(t *target) bool { return mounttree.Nearest(spared, t.path()) })
	}
	return true
}

// isHarmless reports whether the entry may be deleted although the mount shows it.
func (c *call) isHarmless(d dependents.Dependent) bool {
	switch {
	case slices.ContainsFunc(c.leftovers, func(l mounttree.DeferredMountPoint) bool { return l.Has(d.Mount) }):
		return true
	case d.Role != dependents.Source && d.Role != dependents.SourceFile:
		return false
	case c.byPath[d.Entry] != nil: // the mount is just another name of a root
		return true
	}
	// A file outlives its name, and every container has some, such as its /etc/hosts.
	return d.Role == dependents.SourceFile && !c.keepsMount(d.Mount) && (d.MayGo || mounttree.Nearest(c.byPath, d.Mount.Path) == nil)
}

// keepsMount reports whether m is kept, or a kept path leads through it.
func (c *call) keepsMount(m mounttree.Mount) bool { return m.Path != "/" && c.keeps(m.Path) }

func (c *call) refuseDependents(entry string, found []dependents.Dependent) {
	op, text, kinds := "remove", fmt.Sprintf("it is %s of a mount that stays", found[0].Role), []error{ErrMountBoundary}
	if !c.entry.neverUnmounts {
		op, text, kinds = "verify", text+", so nothing was deleted", append(kinds, mount.ErrMountsRemain)
	}
	hint := "pass IgnoreDependentMounts to delete it anyway"
	if c.byPath[entry] == nil {
		hint = "pass Keep with this path to delete the rest, or IgnoreDependentMounts to delete it too"
	}
	var points []string
	for _, d := range found {
		points = append(points, d.Mount.Path)
	}
	c.failures.Add(op, entry, fault.Wrap(fault.New(diagnose.HeldByMounts(points), text, hint), kinds...))
}
