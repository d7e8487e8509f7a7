package engine

import (
	"cmp"
	"fmt"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

// This file marks what has to stay: the paths given to Keep, and the roots that are only to be
// emptied. All targets of a call share one table of marks, so no target unmounts or deletes what
// another target keeps.

// markWhatStays collects the paths that have to stay, traces them for the first time, and refuses the
// paths that are outside the roots.
func (c *call) markWhatStays() error {
	var failed failures
	var owners []*target // for each of c.keptPaths, the target that it was given to, or nil for the call
	add := func(owner *target, mark rootpath.Mark, paths ...string) {
		for _, given := range paths {
			absolute, err := rootpath.Absolute(given, rootpath.Rules{})
			if err != nil {
				failed.Add(c.Op, c.errorPath, fault.Prefix(fmt.Sprintf("the path to keep %q", given), err))
			}
			c.keptPaths = append(c.keptPaths, &rootpath.KeptPath{Absolute: absolute, Mark: mark})
			owners = append(owners, owner)
		}
	}
	add(nil, rootpath.KeptWhole, c.Keep...)
	for _, t := range c.targets {
		add(t, rootpath.KeptWhole, t.given.Keep...)
		if len(c.targets) == 1 || !t.has(staysInPart) {
			continue
		}
		// The removal of another root must not enter a root that stays in part, nor delete the
		// symlinks that lead to it.
		add(t, rootpath.NotEntered, t.given.Path)
		c.marks.Add(rootpath.NotEntered, t.Root.Path)
		// Other targets must not unmount the disk on this root. If the disk is a bind mount, they
		// must not delete its source directory either, which has the same device and inode number.
		if t.has(EmptyMountedRoot) {
			c.marks.Add(rootpath.OnKeptPath, t.Root.Path)
			c.marks.AddFile(rootpath.NotEntered, t.Root.File)
		}
	}
	if len(c.keptPaths) == 0 || failed.Len() > 0 {
		return failed.orNil()
	}
	for _, t := range c.targets {
		t.Config.Keep = append(t.Config.Keep, func(m mounttree.Mount) bool { return c.keeps(m.Path) })
	}
	if err := c.identifyRootDirs(); err != nil {
		return err
	}
	all := slices.Clone(c.targets) // The trace drops the roots that are kept.
	if err := c.traceKeptPaths(); err != nil {
		return err
	}
	for i, kept := range c.keptPaths {
		c.refuseIfOutside(kept, owners[i], all, &failed)
	}
	return failed.orNil()
}

// identifyRootDirs fills in the dirs of the targets. Comparing device and inode numbers shows that a
// root is inside a kept directory even if Keep was given another path to that directory, such as the
// source of a bind mount.
func (c *call) identifyRootDirs() error {
	if !c.KeepsWholeRoots {
		return nil
	}
	var parents []*rootpath.KeptPath
	for _, t := range c.targets {
		parent, _ := mounttree.Split(t.Root.Path)
		parents = append(parents, &rootpath.KeptPath{Absolute: parent})
	}
	// The parents are only looked up and not kept, so their marks are thrown away.
	if err := new(rootpath.Marks).Trace(c.ctx, c.pool, nil, parents); err != nil {
		return err
	}
	for i, t := range c.targets {
		t.dirs = slices.Concat(parents[i].Dirs, []sys.FileID{parents[i].File, t.Root.File})
	}
	return nil
}

// traceKeptPaths looks up every kept path, and marks the path itself, each symlink that the lookup
// follows, and the file or directory at which the lookup ends. It is called again after the caller's code
// has run or after a long wait, when a kept symlink may point somewhere else. The earlier target of such
// a symlink stays as well.
func (c *call) traceKeptPaths() error {
	if len(c.keptPaths) == 0 {
		return nil
	}
	var roots []rootpath.Root
	for _, t := range c.targets {
		roots = append(roots, t.Root)
	}
	if err := c.marks.Trace(c.ctx, c.pool, roots, c.keptPaths); err != nil {
		return failure(fault.OpVerify, c.errorPath, fault.Prefix("following the paths to keep", err))
	}
	for _, kept := range c.keptPaths {
		if kept.Mark != rootpath.KeptWhole {
			continue // This is the path of a root that is to be emptied, so its contents do not stay.
		}
		// If a kept symlink points at the root that contains it or at a directory above, as in
		// /r/link -> /r, keep only the link. Keeping its target would keep the whole root.
		names := c.namesOf(kept)
		if around := c.outermostRootAbove(names); around != nil && around.isIn(kept) {
			kept.Targets = slices.DeleteFunc(kept.Targets, around.isWithin)
			kept.File = sys.FileID{}
		}
		c.marks.Add(rootpath.KeptWhole, append(names, kept.Targets...)...)
		c.marks.AddFile(rootpath.KeptWhole, kept.File)
	}
	c.dropKeptRoots()
	return nil
}

// namesOf returns up to two paths for the last element of a kept path: the path with the symlinks
// in its parents resolved, and the path as the caller gave it but starting at the root's real path.
func (c *call) namesOf(kept *rootpath.KeptPath) []string {
	asGiven := c.underRealRoot(rootpath.CleanAbsUnlessDotDot(kept.Absolute))
	return slices.DeleteFunc([]string{kept.RealPath, asGiven}, func(name string) bool { return name == "" })
}

// outermostRootAbove finds the first of the paths that is strictly below a root, and returns the
// outermost root above that path. It returns nil if none of the paths is below a root.
func (c *call) outermostRootAbove(paths []string) (outermost *target) {
	for _, path := range paths {
		parent, _ := mounttree.Split(path)
		outermost = cmp.Or(outermost, c.targetOf(parent))
	}
	for outermost != nil && outermost.outer != nil {
		outermost = outermost.outer
	}
	return outermost
}

// isIn reports whether the root is the directory that the kept path leads to, or is below that
// directory. It compares both paths and inode numbers, so a bind mount does not mislead it.
func (t *target) isIn(kept *rootpath.KeptPath) bool {
	return slices.ContainsFunc(kept.Targets, t.isWithin) || kept.File != sys.FileID{} && slices.Contains(t.dirs, kept.File)
}

// refuseIfOutside adds a failure for a path given to Keep that would keep nothing in the root of its
// owner, or in any root if it has no owner. Such a path is probably mistyped, and going on would delete
// the files that the caller meant to keep.
func (c *call) refuseIfOutside(kept *rootpath.KeptPath, owner *target, all []*target, failed *failures) {
	refuse := func(path, problem string) {
		text := fmt.Sprintf("the path to keep %q %s", kept.Absolute, problem)
		failed.Add(c.Op, path, fault.New(fs.ErrInvalid, text, "give its whole path, starting with the root's"))
	}
	if !c.KeepsWholeRoots {
		owner = all[0]
	}
	names := c.namesOf(kept)
	isBelowOwner := func(name string) bool { return name != owner.Root.Path && mounttree.Within(name, owner.Root.Path) }
	containsRoot := func(t *target) bool { return t.isIn(kept) || slices.ContainsFunc(names, t.isWithin) }
	switch {
	case kept.Mark != rootpath.KeptWhole: // This is the path of a root that is to be emptied.
	case owner != nil:
		if !slices.ContainsFunc(names, isBelowOwner) {
			refuse(owner.given.Path, "is not below the root")
		}
	case c.outermostRootAbove(append(names, kept.Targets...)) == nil && !slices.ContainsFunc(all, containsRoot):
		refuse(kept.Absolute, "is outside every root")
	}
}

// dropKeptRoots takes the roots that are marked to stay whole, or are inside such a directory, off the
// list of targets, so that they are neither unmounted nor deleted.
func (c *call) dropKeptRoots() {
	isKept := func(dir sys.FileID) bool { return c.marks.OnFile(dir)&rootpath.KeptWhole != 0 }
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool {
		stays := c.marks.InKept(t.Root.Path) || slices.ContainsFunc(t.dirs, isKept)
		if stays && c.dryRun && !t.Root.Missing {
			c.prediction.plans[t.index].Keep = []string{t.Root.Path}
		}
		return stays
	})
}

// underRealRoot rewrites a path that starts with a root as the caller gave it, so that it starts
// with the root's real path. If the caller gave /var/run/x and /var/run is a symlink to /run, then
// /var/run/x/a becomes /run/x/a. Any other path is returned unchanged.
func (c *call) underRealRoot(path string) string {
	if t := c.targetOf(path); t != nil && mounttree.Within(path, t.Root.GivenPath) {
		return mounttree.Rebase(path, t.Root.GivenPath, t.Root.Path)
	}
	return path
}

// keeps reports whether path is kept, is inside a kept directory, or is needed to reach something
// that is kept.
func (c *call) keeps(path string) bool {
	path = c.underRealRoot(path)
	return c.marks.OnPath(path)&rootpath.OnKeptPath != 0 || c.marks.InKept(path)
}

// removes reports whether the call is going to delete the entry at path with all its contents. It
// is false if anything kept is at, above or below path, and for a root with KeepDir.
func (c *call) removes(path string) bool {
	t := c.byPath[path]
	return !c.keeps(path) && (t == nil || !t.has(KeepDir))
}
