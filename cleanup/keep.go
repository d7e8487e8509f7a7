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

// This file has what stays: the paths given to Keep, and the roots that are only to be emptied.
// There is one route for the call, so what one target keeps, no other unmounts or deletes.

// resolveKept follows the paths to keep for the first time, and refuses those that are astray.
func (c *call) resolveKept() {
	owners := map[*rootpath.KeptPath]*target{}
	add := func(given string, need rootpath.KeepReason, owner *target) {
		absolute, err := rootpath.Absolute(given, rootpath.Rules{})
		if err != nil {
			c.failures.Add(c.entry.op, c.name, fault.Prefix(fmt.Sprintf("the path to keep %q", given), err))
		}
		trail := &rootpath.KeptPath{Absolute: absolute, Reason: need}
		c.kept, owners[trail] = append(c.kept, trail), owner
	}
	for _, given := range c.common.keep {
		add(given, rootpath.KeptWhole, nil)
	}
	for _, t := range c.targets {
		for _, given := range t.keep {
			add(given, rootpath.KeptWhole, t)
		}
		if t.staysInPart() && len(c.targets) > 1 {
			add(t.given.Path, rootpath.NotEntered, t)
			c.route.Add(rootpath.NotEntered, t.path())
		}
		if t.removal.EmptyMountedRoot && len(c.targets) > 1 { // its disk stays, and so does the source of that
			c.route.Add(rootpath.OnKeptPath, t.path())
			c.route.Files[t.removal.Root.File] |= rootpath.NotEntered
		}
	}
	if len(c.kept) == 0 {
		return
	}
	for _, t := range c.targets {
		t.unmount.Config.Keep = []func(mounttree.Mount) bool{func(m mounttree.Mount) bool { return c.keeps(m.Path) }}
	}
	c.inTurn(c.identifyDirs, c.follow, func() { c.refuseAstray(owners) }, c.dropKeptRoots)
}

// identifyDirs lets a root be known to lie in a kept directory that has another name.
func (c *call) identifyDirs() {
	if !c.entry.several {
		return
	}
	var trails []*rootpath.KeptPath
	for _, t := range c.targets {
		parent, _ := mounttree.Split(t.path())
		trails = append(trails, &rootpath.KeptPath{Absolute: parent})
	}
	if c.failures.Check(c.entry.op, c.name, rootpath.NewKeepSet().Resolve(c.ctx, c.pool, nil, trails)) {
		for i, t := range c.targets {
			t.dirs = slices.Concat(trails[i].Files, []sys.FileID{t.removal.Root.File})
		}
	}
}

// traceKept is for after the caller's code, or a long wait: a kept symlink may lead
// elsewhere by then. What it led to before stays too.
func (c *call) traceKept() {
	if len(c.kept) > 0 {
		c.inTurn(c.follow, c.dropKeptRoots)
	}
}

func (c *call) follow() {
	var roots []rootpath.Root
	for _, t := range c.targets {
		roots = append(roots, t.removal.Root)
	}
	if err := c.route.Resolve(c.ctx, c.pool, roots, c.kept); err != nil {
		c.failures.Add("verify", c.name, fault.Prefix("following the paths to keep", err))
		return
	}
	for _, trail := range c.kept {
		if trail.Reason != rootpath.KeptWhole {
			continue
		}
		names := c.namesOf(trail)
		c.route.Add(rootpath.KeptWhole, names...)
		// A symlink that leads up to its own root, or above that, keeps itself alone.
		if home := c.outermostAround(names); home != nil && home.liesIn(trail) {
			trail.TargetPaths, trail.Files = slices.DeleteFunc(trail.TargetPaths, home.isWithin), nil
		}
		c.route.Add(rootpath.KeptWhole, trail.TargetPaths...)
		c.route.Files[trail.TargetFile()] |= rootpath.KeptWhole
	}
	delete(c.route.Files, sys.FileID{})
}

// namesOf returns a kept path with its parents resolved, and as it is spelled below the real root.
func (c *call) namesOf(trail *rootpath.KeptPath) []string {
	return slices.DeleteFunc([]string{trail.RealPath, c.respell(rootpath.CleanAbsUnlessDotDot(trail.Absolute))}, func(name string) bool { return name == "" })
}

// outermostAround returns the outermost root that one of the paths lies strictly below, or nil.
func (c *call) outermostAround(paths []string) (outermost *target) {
	for _, path := range paths {
		parent, _ := mounttree.Split(path)
		outermost = cmp.Or(outermost, mounttree.Nearest(c.byPath, parent))
	}
	for outermost != nil && outermost.outer != nil {
		outermost = outermost.outer
	}
	return outermost
}

// liesIn reports whether the root is where a trail ends or below that, by any name.
func (t *target) liesIn(trail *rootpath.KeptPath) bool {
	return slices.ContainsFunc(trail.TargetPaths, t.isWithin) || trail.TargetFile() != (sys.FileID{}) && slices.Contains(t.dirs, trail.TargetFile())
}

// refuseAstray makes sure that a typing mistake deletes nothing. A path has to lie below its own
// root. One given to TeardownAll itself has to lead into one of them, or hold one.
func (c *call) refuseAstray(owners map[*rootpath.KeptPath]*target) {
	for _, trail := range c.kept {
		names, owner := c.namesOf(trail), owners[trail]
		if !c.entry.several {
			owner = c.targets[0]
		}
		text := "is not below the root"
		valid := slices.ContainsFunc(names, func(name string) bool {
			return owner != nil && name != owner.path() && mounttree.Within(name, owner.path())
		})
		if owner == nil {
			text = "is outside every root"
			valid = c.outermostAround(append(names, trail.TargetPaths...)) != nil || slices.ContainsFunc(c.targets, func(t *target) bool {
				return t.liesIn(trail) || slices.ContainsFunc(names, t.isWithin)
			})
		}
		if !valid && trail.Reason == rootpath.KeptWhole {
			text = fmt.Sprintf("the path to keep %q %s", trail.Absolute, text)
			c.failures.Add(c.entry.op, cmp.Or(owner, &target{given: Target{Path: c.name}}).given.Path, fault.New(fs.ErrInvalid, text, "give its whole path, starting with the root's"))
		}
	}
}

// dropKeptRoots leaves a root alone that lies in something kept.
func (c *call) dropKeptRoots() {
	c.targets = slices.DeleteFunc(c.targets, func(t *target) bool {
		isKept := func(dir sys.FileID) bool { return c.route.Files[dir]&rootpath.KeptWhole != 0 }
		return c.entry.several && (c.route.InKept(t.path()) || slices.ContainsFunc(t.dirs, isKept))
	})
}

// respell turns a path under a root as the caller spelled it into one under the real root.
func (c *call) respell(path string) string {
	if t := mounttree.Nearest(c.byPath, path); t != nil && mounttree.Within(path, t.removal.Root.GivenPath) {
		return mounttree.Rebase(path, t.removal.Root.GivenPath, t.path())
	}
	return path
}

// keeps reports whether path is kept, lies in something kept, or holds something kept.
func (c *call) keeps(path string) bool {
	path = c.respell(path)
	return c.route.Paths[path]&rootpath.OnKeptPath != 0 || c.route.InKept(path)
}

// removes reports whether the entry at path is to go, with all that it holds.
func (c *call) removes(path string) bool {
	t := c.byPath[path]
	return !c.keeps(path) && (t == nil || !t.removal.KeepDir)
}
