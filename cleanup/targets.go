package cleanup

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/unmount"
)

// This file resolves the roots, and works out what they have to leave to each other.

// A target is one root with its options.
type target struct {
	given   Target
	unmount *unmount.Target
	removal remove.Request
	guards  []func(context.Context) error // its own, as are the paths to keep
	keep    []string

	ignoresDependents bool

	outer *target // the innermost other root that it lies in
	depth int     // how many roots it lies in
	// covered is set if an outer root unmounts, verifies and removes its path in any case.
	covered bool
	// dirs identifies the root and the directories above it. It is known only where a path is kept.
	dirs []sys.FileID
}

func (c *call) resolve(t *target) error {
	base := *c.common
	base.guards, base.keep = nil, nil
	cfg, err := c.entry.configure(base, t.given.Options)
	if err != nil {
		return err
	}
	u, r := t.unmount, &t.removal
	u.Config, *r, t.guards, t.keep = cfg.unmounting, cfg.removal, cfg.guards, cfg.keep
	keepsAny := r.KeepDir || len(t.keep)+len(c.common.keep) > 0
	err = u.Resolve(c.ctx, c.pool, t.given.Path, rootpath.Rules{
		Follow: cfg.followRoot || cfg.emptyIfPlaced, KeepsMount: r.EmptyMountedRoot || cfg.emptyIfPlaced,
		LinkIsFile: c.entry.neverUnmounts && !keepsAny, ReportDanglingLink: u.Config.AsMountUtils, Deletes: true,
	})
	placed := u.Root.Mounted || u.Root.Followed
	switch {
	case err != nil:
		return err
	case u.Root.IsSymlink && keepsAny:
		return rootpath.ErrLink
	case u.Root.IsSymlink:
		return fault.New(rootpath.ErrLink, rootpath.ErrLink.Error(),
			"pass FollowRoot to unmount and remove its target, which others may share, or remove the link alone with SafeRemoveAll")
	case cfg.emptyIfPlaced && !placed && u.Config.Mounter != nil:
		table, err := unmount.NewJob(c.ctx, nil, u).Table()
		if err != nil {
			return err
		}
		placed = table.IsMountPoint(u.ListedPath)
	}
	if cfg.emptyIfPlaced && placed {
		r.KeepDir, r.EmptyMountedRoot = true, true
	}
	r.Root, r.Keep, r.OnEvent = u.Root, c.route, cfg.emitter()
	r.AfterUnmount, r.RootOnly, r.AllowNetwork = !c.entry.neverUnmounts, c.entry.layersOnly, r.AllowNetwork || c.entry.layersOnly
	t.ignoresDependents = cfg.ignoreDependents
	u.NeedDependents = c.needsTable(t)
	return nil
}

// needsTable reports whether a walk of the root will not do. Only the mount table shows the mounts
// that are stored in the root, and those that a disk on the root hides.
func (c *call) needsTable(t *target) bool {
	root := t.removal.Root
	if c.entry.layersOnly || root.MountID == 0 || !c.pool.Namespace.HasProc() {
		return false
	}
	return !t.ignoresDependents || t.removal.EmptyMountedRoot && root.Mounted
}

// staysInPart reports whether the root is only to be emptied, of all or of its directories.
func (t *target) staysInPart() bool { return t.removal.KeepDir || t.removal.EmptyDirsOnly }

// relate puts outer roots first. Only they can see that a mount deep inside was bound in from
// the host, and spare its twin.
func (c *call) relate() {
	if len(c.targets) > 0 {
		c.name = c.targets[0].path()
	}
	c.mergeSameRoots()
	for _, t := range slices.SortedStableFunc(slices.Values(c.targets), func(a, b *target) int { return cmp.Compare(a.path(), b.path()) }) {
		root, u := t.removal.Root, t.unmount
		t.outer = mounttree.Nearest(c.byPath, root.Path)
		if outer := t.outer; outer != nil {
			u.InOuterTree = outer.unmount.Config.Mounter.Is(u.Config.Mounter) && (!t.staysInPart() || outer.path() == root.Path)
			t.depth, t.covered = outer.depth+1, !t.staysInPart() && (outer.covered || !outer.removal.EmptyDirsOnly)
		}
		if u.InOuterTree { // its mounts are the outer root's too, so its options come on top of that one's
			base := config{unmounting: t.outer.unmount.Config}
			base.unmounting.KeepRoot = false
			cfg, _ := c.entry.configure(base, t.given.Options) // they have been applied once without an error
			u.Config, u.Pool = cfg.unmounting, u.Pool.WithStallTimeout(cfg.unmounting.Policy.StallTimeout)
		}
		u.Config.KeepRoot, u.Config.MountPointOnly, u.Config.Removes = t.removal.EmptyMountedRoot, c.entry.layersOnly, c.removes
		c.byPath[root.Path] = t
	}
	slices.SortStableFunc(c.targets, func(a, b *target) int { return a.depth - b.depth })
	for _, t := range c.targets {
		c.byPath[t.removal.Root.GivenPath] = cmp.Or(c.byPath[t.removal.Root.GivenPath], t)
	}
}

// mergeSameRoots makes targets with one root, by whichever paths, each leave what any of them leaves.
func (c *call) mergeSameRoots() {
	disks := map[string]rootpath.Root{}
	for _, t := range c.targets {
		if t.removal.EmptyMountedRoot {
			disks[t.path()] = t.removal.Root
		}
	}
	keepsDir, keepsFiles := map[string]bool{}, map[string]bool{}
	for _, t := range c.targets {
		if disk, found := disks[t.path()]; found && !t.removal.EmptyMountedRoot {
			t.unmount.Root.Close()
			t.removal.EmptyMountedRoot, t.removal.Root, t.unmount.Root = true, disk, disk
		}
		id := t.identity()
		keepsDir[id], keepsFiles[id] = keepsDir[id] || t.removal.KeepDir, keepsFiles[id] || t.removal.EmptyDirsOnly
	}
	for _, t := range c.targets {
		t.removal.KeepDir, t.removal.EmptyDirsOnly = keepsDir[t.identity()], keepsFiles[t.identity()]
	}
}

func (t *target) path() string { return t.unmount.Root.Path }

func (t *target) isWithin(dir string) bool { return mounttree.Within(t.path(), dir) }

// identity is the root's path where its directory is missing, or hidden by a mount that is to go.
func (t *target) identity() string {
	if file := t.unmount.Root.File; file != (sys.FileID{}) {
		return fmt.Sprint(file)
	}
	return t.path()
}
