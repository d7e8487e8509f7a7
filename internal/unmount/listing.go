package unmount

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/teardown/teardown/internal/dependents"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Target is one root, with the options for its mounts.
type Target struct {
	Config Config
	Root   rootpath.Root
	Pool   *worker.Pool // with its stall timeout
	// InOuterTree is set if its mounts are in the tree of another target, so that only its options count.
	InOuterTree bool
	// NeedDependents and Cleared are as in kernel.Scope.
	NeedDependents bool
	CheckedUpToID  uint64

	// Each look sets these: the root's path as the mounter spells it, and whether that has come
	// to lead to another directory.
	ListedPath string
	Replaced   bool
}

// Resolve sets the target's root, which is to be closed, and its pool.
func (t *Target) Resolve(ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules) (err error) {
	if err := rootpath.Validate(given, rules); err != nil {
		return err
	}
	if t.Config.Mounter == nil && !kernel.Supported {
		return errors.ErrUnsupported
	}
	t.Pool = pool.WithStallTimeout(t.Config.Policy.StallTimeout)
	t.Pool.HasCustomMounter = t.Config.Mounter != nil
	t.Root, err = rootpath.Resolve(ctx, t.Pool, given, rules)
	// To spell a relative path takes a stat of the working directory, which may be hung.
	if t.Config.Mounter == nil || err == nil && !t.Root.IsSymlink && filepath.IsAbs(given) && t.Root.Path == rootpath.CleanAbs(given) {
		return err
	}
	// The disk disagrees with the spelling, so it matters already whether the mounter is a fake.
	if !t.Config.Mounter.listed {
		_, _ = NewJob(ctx, nil, &Target{Config: t.Config, Pool: t.Pool, Root: rootpath.Root{Path: cmp.Or(t.Root.Path, "/")}}).Table()
	}
	if t.Config.Mounter.InMemory() {
		t.Root, err = t.Config.Mounter.Fake().ResolveRoot(ctx, t.Pool, given, rules, t.Root, err)
	}
	return err
}

// A Job is the work on any number of targets that have one mounter.
type Job struct {
	Mounter *Mounter
	Targets []*Target // outer roots first
	// These are as the last look saw them.
	Tree    *mounttree.Tree
	Listing kernel.Listing

	ctx      context.Context
	failures *fault.List
	first    *Target // has the settings that are the same for all
	byPath   map[string]*Target

	dependents   dependents.Result
	dependentsOf *mounttree.Tree
}

// NewJob returns a job that adds what goes wrong to failures.
func NewJob(ctx context.Context, failures *fault.List, targets ...*Target) *Job {
	j := &Job{Mounter: targets[0].Config.Mounter, Targets: targets, ctx: ctx, failures: failures, first: targets[0], byPath: map[string]*Target{}}
	for _, t := range targets {
		j.byPath[t.Root.Path] = t
	}
	return j
}

// ListTree finds the tree that Unmount would set out to take, and reports whether it could.
func (j *Job) ListTree() bool {
	before := j.failures.Len()
	j.failures.Check("list mounts", j.first.Root.Path, j.loadTree(kernel.RelatedMounts))
	return j.failures.Len() == before
}

// PredictRefusals adds a failure for each mount of the last look that Unmount would refuse.
func (j *Job) PredictRefusals() {
	refused := map[string]bool{} // the top layer speaks for its stack
	for _, n := range j.Tree.UnmountOrder {
		if _, ok := n.RslaveTarget(mounttree.Mode{}); !ok && !refused[n.Path] && !j.Tree.DeferToRemoval(n) {
			refused[n.Path] = true
			j.failures.Add("unmount", n.Path, fault.Wrap(j.propagationError(n), fault.ErrMountsRemain))
		}
	}
}

// NeedDependents returns the mounts of the last look that are not to go, and have data in the roots.
func (j *Job) Dependents() (dependents.Result, error) {
	tree, listing := j.Tree, j.Listing
	if j.dependentsOf == tree {
		return j.dependents, nil
	}
	for _, t := range j.Targets {
		if t.InOuterTree && !t.Replaced {
			tree.AddInnerRoot(t.ListedPath)
		}
	}
	var found dependents.Result
	work := worker.Work{Name: "find dependents of " + j.first.Root.Path, ViaMountID: j.first.Root.ViaMountID}
	err := j.first.Pool.RunExclusive(j.ctx, work, func(t *worker.Task) (err error) {
		found, err = dependents.Find(t, tree, listing)
		return err
	})
	if err != nil {
		return dependents.Result{}, fault.Prefix("cannot tell whether a mount is stored in it", err)
	}
	j.dependents, j.dependentsOf = found, tree
	return found, nil
}

// Table returns the whole table, and sets each target's Listed.
func (j *Job) Table() (*mounttree.Table, error) {
	return j.list(kernel.WholeTable, func(*worker.Task) error { return nil })
}

// loadTree finds the tree, to that depth at least. The predicates of Keep run here, on the calling goroutine.
func (j *Job) loadTree(depth kernel.Depth) error {
	var replaced []*Target
	standing := slices.DeleteFunc(slices.Clone(j.Targets), func(t *Target) bool { return t.Replaced })
	table, err := j.list(depth, func(t *worker.Task) error {
		// The table lists only paths. Check that ours still lead to the directories we resolved.
		for _, target := range standing {
			t.NoteProgress()
			if err := cmp.Or(t.Ctx.Err(), target.Root.CheckUnchanged(t)); errors.Is(err, rootpath.ErrReplaced) {
				replaced = append(replaced, target)
			} else if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, target := range replaced {
		target.Replaced = true
	}
	if len(replaced) > 0 { // only a whole table that is read afterwards tells why
		return j.loadTree(kernel.WholeTable)
	}
	for _, target := range j.Targets {
		// If somebody has unmounted what held the root, its mounts have gone with that.
		if target.Replaced && (table.Node(target.Root.MountID) != nil || !target.InOuterTree && table.HasMountWithin(target.ListedPath)) {
			j.failures.Add("verify", target.Root.Path, rootpath.ErrReplaced)
		}
	}
	s := mounttree.Selection{Roots: j.roots(), MountPointOnly: j.first.Config.MountPointOnly, Keep: func(m mounttree.Mount) bool {
		return slices.ContainsFunc(j.first.Config.Keep, func(keep func(mounttree.Mount) bool) bool { return keep(m) })
	}}
	s.Allows = func(n *mounttree.Node) mounttree.Mode { return j.targetOf(n).allowedModes() }
	if !j.Mounter.InMemory() { // a fake's mounts outlive the removal of their mount points
		s.Removes = j.first.Config.Removes
	}
	j.Tree = table.Select(s, j.Tree)
	return nil
}

// roots returns those that have a tree of their own.
func (j *Job) roots() (roots []*mounttree.Root) {
	for _, t := range j.Targets {
		if !t.InOuterTree && !t.Replaced {
			roots = append(roots, &mounttree.Root{Path: cmp.Or(t.ListedPath, t.Root.Path), KeepRoot: t.Config.KeepRoot, Strict: t.Config.Strict})
		}
	}
	return roots
}

// list asks the mounter once for all targets, and then calls after on the same worker.
func (j *Job) list(depth kernel.Depth, after func(*worker.Task) error) (*mounttree.Table, error) {
	scope, around, mode := kernel.Scope{Roots: j.roots(), Depth: depth, CheckedUpToID: j.first.CheckedUpToID}, j.first.Root.Path, mounttree.Mode{}
	for _, t := range j.Targets {
		scope.NeedSources = scope.NeedSources || len(t.Config.Keep)+len(t.Config.Listeners) > 0
		scope.NeedDependents = scope.NeedDependents || t.NeedDependents
		mode.Detach, mode.Force = mode.Detach || t.allowedModes().Detach, mode.Force || t.allowedModes().Force
		for !mounttree.Within(t.Root.Path, around) {
			around, _ = mounttree.Split(around)
		}
	}
	var listing kernel.Listing
	mounter := j.Mounter
	work := worker.Work{Name: "list " + j.first.Root.Path, FakeName: mounter.Fake().Name, ViaMountID: j.first.Root.ViaMountID}
	err := j.first.Pool.RunExclusive(j.ctx, work, func(t *worker.Task) (err error) {
		if mounter == nil {
			listing, err = kernel.List(t, scope)
		} else {
			listing.All, err = mounter.Calls.List(context.WithValue(t.Ctx, listingKey{}, mounter), around, mode)
			listing.Mounts = listing.All
		}
		if err != nil {
			return err
		}
		return after(t)
	})
	if err != nil {
		return nil, err
	}
	j.Listing = listing
	return j.buildTable(listing.Mounts)
}

func (j *Job) buildTable(mounts []mounttree.Mount) (*mounttree.Table, error) {
	if j.Mounter != nil {
		j.Mounter.listed = true
		if i := slices.IndexFunc(mounts, func(m mounttree.Mount) bool { return !mounttree.IsClean(m.Path) }); i >= 0 {
			return nil, fault.Invalid("the mounter listed a path that is not absolute and clean: " + fault.Quote(mounts[i].Path))
		}
	}
	table := mounttree.NewTable(mounts)
	if j.Mounter != nil && !table.HasDistinctIDs() {
		return nil, fault.Invalid("the mounter listed two mounts with the same ID")
	}
	for _, t := range j.Targets {
		t.ListedPath = j.listedPath(table, t.Root)
		j.byPath[t.ListedPath] = t
	}
	return table, nil
}

// listedPath is for a fake that was told of /var/folders/x where that is /private/var/folders/x.
func (j *Job) listedPath(table *mounttree.Table, root rootpath.Root) string {
	if j.Mounter == nil || root.GivenPath == "" || root.GivenPath == root.Path || table.HasMountWithin(root.Path) {
		return root.Path
	}
	holdsAlone := func(path, other string) bool {
		holder := table.MountAt(path)
		return holder != nil && !mounttree.Within(other, holder.Path)
	}
	// In the kernel's table, a mount above the spelled path alone is just where the symlink lies.
	if table.HasMountWithin(root.GivenPath) || j.Mounter.InMemory() && holdsAlone(root.GivenPath, root.Path) && !holdsAlone(root.Path, root.GivenPath) {
		return root.GivenPath
	}
	return root.Path
}

// targetOf returns the innermost target that a mount of the tree lies in.
func (j *Job) targetOf(n *mounttree.Node) *Target {
	if len(j.Targets) == 1 {
		return j.first
	}
	return cmp.Or(mounttree.Nearest(j.byPath, cmp.Or(n.PathInRoot, n.Path)), j.byPath[n.Root.Path], j.first)
}

// inFlight returns the unmounts in the targets that any call has begun.
func (j *Job) inFlight() []*worker.Task {
	return j.first.Pool.InFlight(j.Mounter.Fake().Name, slices.Collect(maps.Keys(j.byPath))...)
}

// AwaitUnmounts adds a failure for each unmount in the targets that stays in flight. Such a mount
// may have left the table, while its filesystem is still being written.
func (j *Job) AwaitUnmounts() {
	for _, unmount := range j.inFlight() {
		j.failures.Check("remove", unmount.Work.Mount.Path, j.await(unmount))
	}
}

func (j *Job) await(unmount *worker.Task) error {
	return cmp.Or(mounttree.Nearest(j.byPath, unmount.Work.Mount.Path), j.first).Pool.Await(j.ctx, unmount)
}

func (t *Target) allowedModes() mounttree.Mode {
	return mounttree.Mode{Detach: t.Config.Policy.Detach != Never, Force: t.Config.Policy.Force != Never}
}

func (j *Job) hasListeners() bool {
	return slices.ContainsFunc(j.Targets, func(t *Target) bool { return len(t.Config.Listeners) > 0 })
}

func (t *Target) emit(kind string, m mounttree.Mount, err error) {
	for _, listen := range t.Config.Listeners {
		listen(kind, m, err)
	}
}
