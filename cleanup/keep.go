package cleanup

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

// This file works out what has to stay: the paths given to Keep, and the roots that are only to be
// emptied. All targets of a call share one keep set, so no target unmounts or deletes what another
// target keeps.

// resolveKeptPaths collects the paths that have to stay, resolves them for the first time, and
// refuses the paths that are outside the roots.
func (c *call) resolveKeptPaths() {
	// owners has the target that each path was given to, or nil for an option of the whole call.
	owners := map[*rootpath.KeptPath]*target{}
	add := func(given string, reason rootpath.Mark, owner *target) {
		absolute, err := rootpath.Absolute(given, rootpath.Rules{})
		if err != nil {
			c.failures.Add(c.entry.op, c.errorPath, fault.Prefix(fmt.Sprintf("the path to keep %q", given), err))
		}
		kept := &rootpath.KeptPath{Absolute: absolute, Mark: reason}
		c.keptPaths = append(c.keptPaths, kept)
		owners[kept] = owner
	}
	for _, given := range c.common.keep {
		add(given, rootpath.KeptWhole, nil)
	}
	for _, t := range c.targets {
		for _, given := range t.keep {
			add(given, rootpath.KeptWhole, t)
		}
		// The removal of another root must not enter a root that stays in part, nor delete the
		// symlinks that lead to it.
		if t.staysInPart() && len(c.targets) > 1 {
			add(t.given.Path, rootpath.NotEntered, t)
			c.keepSet.Add(rootpath.NotEntered, t.path())
		}
		// Other targets must not unmount the disk on this root. If the disk is a bind mount, they
		// must not delete its source directory either, which has the same device and inode number.
		if t.removal.EmptyMountedRoot && len(c.targets) > 1 {
			c.keepSet.Add(rootpath.OnKeptPath, t.path())
			c.keepSet.AddFile(rootpath.NotEntered, t.removal.Root.File)
		}
	}
	if len(c.keptPaths) == 0 {
		return
	}
	for _, t := range c.targets {
		t.unmount.Config.Keep = []func(mounttree.Mount) bool{func(m mounttree.Mount) bool { return c.keeps(m.Path) }}
	}
	c.runSteps(
		c.identifyRootDirs,
		c.followKeptPaths,
		func() { c.refuseKeptPathsOutsideRoots(owners) },
		c.dropKeptRoots,
	)
}

// refreshKeptPaths resolves the kept paths again. It is called after the caller's code has run or
// after a long wait, when a kept symlink may point somewhere else. The earlier target of such a
// symlink stays as well.
func (c *call) refreshKeptPaths() {
	if len(c.keptPaths) > 0 {
		c.runSteps(c.followKeptPaths, c.dropKeptRoots)
	}
}

// identifyRootDirs fills in dirIDs for the targets of TeardownAll. Comparing device and inode
// numbers shows that a root is inside a kept directory even if Keep was given another path to
// that directory, such as the source of a bind mount.
func (c *call) identifyRootDirs() {
	if !c.entry.manyRoots {
		return
	}
	var parents []*rootpath.KeptPath
	for _, t := range c.targets {
		parent, _ := mounttree.Split(t.path())
		parents = append(parents, &rootpath.KeptPath{Absolute: parent})
	}
	// The parents are only looked up and not kept, so they are resolved into a throwaway keep set.
	err := new(rootpath.Marks).Trace(c.ctx, c.pool, nil, parents)
	if !c.failures.Check(c.entry.op, c.errorPath, err) {
		return
	}
	for i, t := range c.targets {
		t.dirIDs = append(parents[i].Dirs, parents[i].File, t.removal.Root.File)
	}
}

// followKeptPaths looks up every kept path, and adds to the keep set the path itself, each symlink
// that the lookup follows, and the file or directory at which the lookup ends.
func (c *call) followKeptPaths() {
	var roots []rootpath.Root
	for _, t := range c.targets {
		roots = append(roots, t.removal.Root)
	}
	if err := c.keepSet.Trace(c.ctx, c.pool, roots, c.keptPaths); err != nil {
		c.failures.Add("verify", c.errorPath, fault.Prefix("following the paths to keep", err))
		return
	}
	for _, kept := range c.keptPaths {
		if kept.Mark != rootpath.KeptWhole {
			continue // This is the path of a root that is to be emptied, so its contents do not stay.
		}
		names := c.namesOf(kept)
		c.keepSet.Add(rootpath.KeptWhole, names...)
		// If a kept symlink points at the root that contains it or at a directory above, as in
		// /r/link -> /r, keep only the link. Keeping its target would keep the whole root.
		if around := c.outermostRootAbove(names); around != nil && around.isInKeptPath(kept) {
			kept.Targets = slices.DeleteFunc(kept.Targets, around.isWithin)
			kept.File = sys.FileID{}
		}
		c.keepSet.Add(rootpath.KeptWhole, kept.Targets...)
		c.keepSet.AddFile(rootpath.KeptWhole, kept.File)
	}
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
		outermost = cmp.Or(outermost, mounttree.Nearest(c.byPath, parent))
	}
	for outermost != nil && outermost.outer != nil {
		outermost = outermost.outer
	}
	return outermost
}

// isInKeptPath reports whether the root is the directory that the kept path leads to, or is below
// that directory. It compares both paths and inode numbers, so a bind mount does not mislead it.
func (t *target) isInKeptPath(kept *rootpath.KeptPath) bool {
	if slices.ContainsFunc(kept.Targets, t.isWithin) {
		return true
	}
	return kept.File != (sys.FileID{}) && slices.Contains(t.dirIDs, kept.File)
}

// refuseKeptPathsOutsideRoots records a failure for each path given to Keep that would keep
// nothing in its root. Such a path is probably mistyped, and going on would delete the files that
// the caller meant to keep.
func (c *call) refuseKeptPathsOutsideRoots(owners map[*rootpath.KeptPath]*target) {
	for _, kept := range c.keptPaths {
		if kept.Mark != rootpath.KeptWhole {
			continue // This is the path of a root that is to be emptied, and was not given to Keep.
		}
		owner := owners[kept]
		if !c.entry.manyRoots {
			owner = c.targets[0]
		}
		switch {
		case owner != nil && !c.isBelowRoot(kept, owner):
			c.refuseKeptPath(kept, owner.given.Path, "is not below the root")
		case owner == nil && !c.overlapsAnyRoot(kept):
			c.refuseKeptPath(kept, c.errorPath, "is outside every root")
		}
	}
}

// isBelowRoot reports whether the kept path is strictly below the root of t.
func (c *call) isBelowRoot(kept *rootpath.KeptPath, t *target) bool {
	return slices.ContainsFunc(c.namesOf(kept), func(name string) bool {
		return name != t.path() && mounttree.Within(name, t.path())
	})
}

// overlapsAnyRoot reports whether the kept path, or what it leads to, is below a root or contains a
// root. That is required of a path that is kept by an option of TeardownAll itself.
func (c *call) overlapsAnyRoot(kept *rootpath.KeptPath) bool {
	names := c.namesOf(kept)
	if c.outermostRootAbove(append(names, kept.Targets...)) != nil {
		return true
	}
	return slices.ContainsFunc(c.targets, func(t *target) bool {
		return t.isInKeptPath(kept) || slices.ContainsFunc(names, t.isWithin)
	})
}

func (c *call) refuseKeptPath(kept *rootpath.KeptPath, root, problem string) {
	text := fmt.Sprintf("the path to keep %q %s", kept.Absolute, problem)
	c.failures.Add(c.entry.op, root, fault.New(fs.ErrInvalid, text, "give its whole path, starting with the root's"))
}

// dropKeptRoots takes the roots that are kept, or are inside a kept directory, off the list of
// targets, so that they are neither unmounted nor deleted. It applies to TeardownAll only.
func (c *call) dropKeptRoots() {
	isKept := func(dir sys.FileID) bool { return c.keepSet.OnFile(dir)&rootpath.KeptWhole != 0 }
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool {
		return c.entry.manyRoots && (c.keepSet.InKept(t.path()) || slices.ContainsFunc(t.dirIDs, isKept))
	})
}

// underRealRoot rewrites a path that starts with a root as the caller gave it, so that it starts
// with the root's real path. If the caller gave /var/run/x and /var/run is a symlink to /run, then
// /var/run/x/a becomes /run/x/a. Any other path is returned unchanged.
func (c *call) underRealRoot(path string) string {
	if t := mounttree.Nearest(c.byPath, path); t != nil && mounttree.Within(path, t.removal.Root.GivenPath) {
		return mounttree.Rebase(path, t.removal.Root.GivenPath, t.path())
	}
	return path
}

// keeps reports whether path is kept, is inside a kept directory, or is needed to reach something
// that is kept.
func (c *call) keeps(path string) bool {
	path = c.underRealRoot(path)
	return c.keepSet.OnPath(path)&rootpath.OnKeptPath != 0 || c.keepSet.InKept(path)
}

// removes reports whether the call is going to delete the entry at path with all its contents. It
// is false if anything kept is at, above or below path, and for a root with KeepDir.
func (c *call) removes(path string) bool {
	t := c.byPath[path]
	return !c.keeps(path) && (t == nil || !t.removal.KeepDir)
}
