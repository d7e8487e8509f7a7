package unmount

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/worker"
)

// ListTree lists the mounts, and sets j.Tree to the mounts that Unmount would try to unmount. It
// changes no mount. It reports whether it succeeded; if not, it has added a failure.
func (j *Job) ListTree() bool {
	before := j.failures.Len()
	j.failures.Check(fault.OpListMounts, j.first.Root.Path, j.loadTree(kernel.RelatedMounts))
	return j.failures.Len() == before
}

// ReadTable returns the whole mount table. It sets j.Listing and each target's ListedPath, but not
// j.Tree.
func (j *Job) ReadTable() (*mounttree.Table, error) {
	return j.list(kernel.WholeTable, func(*worker.Task) error { return nil })
}

// loadTree lists the mounts to at least the given depth, checks that no root has been replaced, and
// sets j.Tree. A target whose root has been replaced is marked, and its root is left out of the tree.
func (j *Job) loadTree(depth kernel.Depth) error {
	var replaced []*Target
	toCheck := slices.DeleteFunc(slices.Clone(j.Targets), func(t *Target) bool { return t.Replaced })
	table, err := j.list(depth, func(t *worker.Task) (err error) {
		replaced, err = findReplaced(t, toCheck)
		return err
	})
	if err != nil {
		return err
	}
	for _, target := range replaced {
		target.Replaced = true
	}
	if len(replaced) > 0 {
		// The root may have been replaced after this listing was made. reportReplaced needs a whole
		// table that is newer than the replacement, so list again.
		return j.loadTree(kernel.WholeTable)
	}
	j.reportReplaced(table)
	// Select calls the caller's Keep functions, so it runs on the calling goroutine and not on a
	// worker.
	s := j.selection()
	if j.Mounter.Fake().Name == "" {
		s.HostMounts = func() (mounts []mounttree.Mount) {
			mounts, err = survey.MountsOfInit(j.ctx, j.first.Pool)
			return mounts
		}
	}
	tree := table.Select(s, j.Tree)
	if err != nil {
		return fault.Prefix("reading the mount table of PID 1", err)
	}
	j.Tree = tree
	return nil
}

// findReplaced returns the targets whose paths no longer lead to the directories that were resolved.
// A listing identifies mounts by path. Without this check, "mv /data /old; mv /other /data" would
// make the mounts that were under /other look like mounts under the root /data.
func findReplaced(t *worker.Task, targets []*Target) (replaced []*Target, err error) {
	for _, target := range targets {
		t.NoteProgress()
		err := cmp.Or(t.Ctx.Err(), target.Root.CheckUnchanged(t))
		if errors.Is(err, rootpath.ErrReplaced) {
			replaced = append(replaced, target)
		} else if err != nil {
			return nil, err
		}
	}
	return replaced, nil
}

// reportReplaced adds a failure for each target whose root has been replaced, with one exception. If
// the mount that contained the root has been unmounted, the mounts under the root were unmounted
// too. That is no failure, unless there are other mounts at the root's path that no outer target
// will unmount.
func (j *Job) reportReplaced(table *mounttree.Table) {
	for _, target := range j.Targets {
		if !target.Replaced {
			continue
		}
		containingMountRemains := table.Node(target.Root.MountID) != nil
		if containingMountRemains || !target.InOuterTree && table.HasMountWithin(target.ListedPath) {
			j.failures.Add(fault.OpVerify, target.Root.Path, rootpath.ErrReplaced)
		}
	}
}

// selection translates the targets and their options into the rules by which mounttree selects the
// tree.
func (j *Job) selection() mounttree.Selection {
	s := mounttree.Selection{
		Roots:          j.roots(),
		MountPointOnly: j.first.Config.MountPointOnly,
		Keep: func(m mounttree.Mount) bool {
			return slices.ContainsFunc(j.first.Config.Keep, func(keep func(mounttree.Mount) bool) bool { return keep(m) })
		},
		AllowedMode: func(n *mounttree.Node) mounttree.Mode { return j.targetOf(n).Config.Policy.fallbacks(true) },
	}
	// Removing a mount point on disk does not detach the mounts of an in-memory fake, so none of a
	// fake's mounts can be left to that removal.
	if !j.Mounter.IsMounttestFake() {
		s.Removes = j.first.Config.Removes
	}
	return s
}

// roots returns the roots from which the tree is selected. It leaves out the roots that have been
// replaced, and those whose mounts are already in the tree of an outer root.
func (j *Job) roots() (roots []*mounttree.Root) {
	for _, t := range j.Targets {
		if !t.InOuterTree && !t.Replaced {
			path := cmp.Or(t.ListedPath, t.Root.Path)
			roots = append(roots, &mounttree.Root{Path: path, KeepRoot: t.Config.KeepRoot, Strict: t.Config.Strict})
		}
	}
	return roots
}

// list makes one listing for all targets, stores it in j.Listing, and returns it as a table. The
// listing is made on a worker, because it may block. If it succeeds, the same worker then calls
// after.
func (j *Job) list(depth kernel.Depth, after func(*worker.Task) error) (*mounttree.Table, error) {
	// The kernel is asked with scope. A custom mounter is given a directory at or above all roots,
	// and every umount2 flag that some target allows.
	scope := kernel.Scope{Roots: j.roots(), Depth: depth}
	commonDir := j.first.Root.Path
	var modes mounttree.Mode
	for _, t := range j.Targets {
		// Keep functions and listeners get to see the mounts, so the Source fields must be filled in.
		scope.NeedSources = scope.NeedSources || len(t.Config.Keep)+len(t.Config.Listeners) > 0
		scope.NeedTable = scope.NeedTable || t.NeedTable
		modes.Detach = modes.Detach || t.Config.Policy.Detach != Never
		modes.Force = modes.Force || t.Config.Policy.Force != Never
		commonDir = mounttree.CommonDir(commonDir, t.Root.Path)
	}

	var listing kernel.Listing
	mounter := j.Mounter
	work := worker.Work{Name: "list " + j.first.Root.Path, FakeName: mounter.Fake().Name, ViaMountID: j.first.Root.ViaMountID}
	err := j.first.Pool.RunExclusive(j.ctx, work, func(t *worker.Task) (err error) {
		if mounter == nil {
			listing, err = kernel.List(t, scope)
		} else {
			// The context carries the mounter, so that a fake can call DeclareFake from its List.
			ctx := context.WithValue(t.Ctx, listingKey{}, mounter)
			listing.All, err = mounter.Calls.List(ctx, commonDir, modes)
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

// buildTable links the listed mounts into a table, and sets each target's ListedPath. It rejects a
// custom mounter's listing that has an unclean path or a duplicate ID, because package mounttree
// compares paths as strings and finds parents by ID.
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

// listedPath returns the path under which table knows root: the resolved path, or the path as the
// caller gave it. The kernel always lists resolved paths, but a fake lists the paths that a test
// gave it. On macOS, for example, a fake may have a mount on /var/folders/x, which resolves to
// /private/var/folders/x.
func (j *Job) listedPath(table *mounttree.Table, root rootpath.Root) string {
	if j.Mounter == nil || root.GivenPath == "" || root.GivenPath == root.Path || table.HasMountWithin(root.Path) {
		return root.Path
	}
	if table.HasMountWithin(root.GivenPath) {
		return root.GivenPath
	}
	// No mount is at or below either path. Use the given path if it alone lies on a mount that does
	// not contain the other path. This is only for an in-memory fake: in a real mount table, such a
	// mount is just the filesystem on which the symlink is stored.
	onSeparateMount := func(path, other string) bool {
		containing := table.MountAt(path)
		return containing != nil && !mounttree.Within(other, containing.Path)
	}
	if j.Mounter.IsMounttestFake() && onSeparateMount(root.GivenPath, root.Path) && !onSeparateMount(root.Path, root.GivenPath) {
		return root.GivenPath
	}
	return root.Path
}
