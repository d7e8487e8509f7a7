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

// This file resolves each of the caller's paths to a root, and works out how the roots relate to
// each other when they are nested or are the same directory.

// A target is one resolved root, with the options that apply to it.
type target struct {
	given   Target          // the path and options as the caller gave them
	unmount *unmount.Target // the root and options in the form that package unmount takes
	removal remove.Request  // the root and options in the form that package remove takes

	// guards and keep come from this target's Guard and Keep options only. The guards and kept
	// paths of the whole call are in call.common.
	guards []func(context.Context) error
	keep   []string

	ignoresDependents bool // IgnoreDependentMounts was given

	// outer is the nearest other root that contains this root, or nil. If the same root is given
	// twice, the earlier target counts as the outer one.
	outer *target
	depth int // the number of other roots that contain this root
	// removedByOuter is set if an outer root would unmount, verify and delete this root's path even
	// if this target had not been given.
	removedByOuter bool
	// dirIDs has the device and inode numbers of the directories above the root, and of the root
	// itself. It is filled in only by TeardownAll, and only if something is kept.
	dirIDs []sys.FileID
}

// path returns the root's real path, which is absolute and has no symlinks in its parents.
func (t *target) path() string { return t.unmount.Root.Path }

// isWithin reports whether the root is dir or is below dir.
func (t *target) isWithin(dir string) bool { return mounttree.Within(t.path(), dir) }

// staysInPart reports whether the options leave the root directory (KeepDir) or its files
// (EmptyDirsOnly) in place.
func (t *target) staysInPart() bool { return t.removal.KeepDir || t.removal.EmptyDirsOnly }

// keepsDisk reports whether a mount stays on the root. Only the mount table shows what that one hides.
func (t *target) keepsDisk() bool { return t.removal.EmptyMountedRoot && t.removal.Root.Mounted }

// resolveTarget applies the target's options on top of the call's, resolves the target's path to
// a root, and fills in t.unmount and t.removal.
func (c *call) resolveTarget(t *target) error {
	// The guards and kept paths of the whole call are handled once, not once for each target.
	base := *c.common
	base.guards = nil
	base.keep = nil
	cfg, err := c.entry.applyOptions(base, t.given.Options)
	if err != nil {
		return err
	}
	t.unmount.Config = cfg.unmounting
	t.removal = cfg.removal
	t.guards = cfg.guards
	t.keep = cfg.keep

	if err := c.resolveRoot(t, cfg); err != nil {
		return err
	}
	if cfg.emptyIfMountedOrLinked {
		mountedOrLinked, err := c.isMountedOrLinked(t)
		if err != nil {
			return err
		}
		if mountedOrLinked {
			t.removal.KeepDir = true
			t.removal.EmptyMountedRoot = true
		}
	}

	t.removal.Root = t.unmount.Root
	t.removal.Keep = c.keepSet
	t.removal.OnEvent = cfg.eventHandler()
	t.removal.AfterUnmount = !c.entry.neverUnmounts
	t.removal.RootOnly = c.entry.mountPointOnly
	// RemoveMountPoint deletes no data, so its root may be on a network filesystem.
	t.removal.AllowNetwork = t.removal.AllowNetwork || c.entry.mountPointOnly
	t.ignoresDependents = cfg.ignoreDependents
	// The first survey needs the mount table, so the first listing may as well come from it.
	surveysFirst := !t.ignoresDependents && !c.entry.mountPointOnly && t.removal.Root.MountID != 0
	t.unmount.NeedTable = (surveysFirst || t.keepsDisk()) && c.pool.Namespace.HasProc()
	return nil
}

// resolveRoot looks up the target's path and sets t.unmount.Root. It refuses a symlink that the
// options do not say to follow, except where SafeRemoveAll is to remove just the link.
func (c *call) resolveRoot(t *target, cfg *config) error {
	// A caller who keeps the root, or something in it, does not mean to delete just a symlink.
	keepsSomething := t.removal.KeepDir || len(t.keep)+len(c.common.keep) > 0
	err := t.unmount.Resolve(c.ctx, c.pool, t.given.Path, rootpath.Rules{
		Follow:             cfg.followRoot || cfg.emptyIfMountedOrLinked,
		KeepsMount:         t.removal.EmptyMountedRoot || cfg.emptyIfMountedOrLinked,
		LinkIsFile:         c.entry.neverUnmounts && !keepsSomething,
		ReportDanglingLink: t.unmount.Config.AsMountUtils,
		Deletes:            true,
	})
	switch {
	case err != nil:
		return err
	case t.unmount.Root.IsSymlink && keepsSomething:
		return rootpath.ErrSymlink
	case t.unmount.Root.IsSymlink:
		return fault.New(rootpath.ErrSymlink, rootpath.ErrSymlink.Error(),
			"pass FollowRoot to unmount and remove its target, which others may share, or remove the link alone with SafeRemoveAll")
	}
	return nil
}

// isMountedOrLinked reports whether the target's path was a symlink, or is a mount point according
// to the kernel or to the target's custom mounter.
func (c *call) isMountedOrLinked(t *target) (bool, error) {
	if t.unmount.Root.Mounted || t.unmount.Root.Followed {
		return true, nil
	}
	if t.unmount.Config.Mounter == nil {
		return false, nil
	}
	table, err := unmount.NewJob(c.ctx, nil, t.unmount).ReadTable()
	if err != nil {
		return false, err
	}
	return table.IsMountPoint(t.unmount.ListedPath), nil
}

// relateTargets finds out which roots are inside which, fills in c.byPath, and sorts c.targets so
// that outer roots come first.
//
// The mounts of an inner root are unmounted as part of the outer root's tree. Suppose the roots are
// /r and /r/dev/pts, and /dev is bound recursively on /r/dev. Only the tree of /r includes /r/dev,
// which has to be made a slave first so that the host keeps its /dev/pts.
func (c *call) relateTargets() {
	if len(c.targets) > 0 {
		c.errorPath = c.targets[0].path()
	}
	c.mergeSameRoots()
	// In the order of their paths, each root is added to byPath before the roots inside it.
	sorted := slices.SortedStableFunc(slices.Values(c.targets), func(a, b *target) int { return cmp.Compare(a.path(), b.path()) })
	for _, t := range sorted {
		t.outer = mounttree.Nearest(c.byPath, t.removal.Root.Path)
		if t.outer != nil {
			c.nestInOuter(t)
		}
		t.unmount.Config.KeepRoot = t.removal.EmptyMountedRoot
		t.unmount.Config.MountPointOnly = c.entry.mountPointOnly
		t.unmount.Config.Removes = c.removes
		c.byPath[t.removal.Root.Path] = t
	}
	slices.SortStableFunc(c.targets, func(a, b *target) int { return a.depth - b.depth })
	// Add the paths as the caller gave them, without replacing the real path of any root.
	for _, t := range c.targets {
		c.byPath[t.removal.Root.GivenPath] = cmp.Or(c.byPath[t.removal.Root.GivenPath], t)
	}
}

// nestInOuter sets the fields of t that follow from its root being inside the root of t.outer.
func (c *call) nestInOuter(t *target) {
	outer := t.outer
	t.depth = outer.depth + 1
	outerDeletesFiles := outer.removedByOuter || !outer.removal.EmptyDirsOnly
	t.removedByOuter = !t.staysInPart() && outerDeletesFiles

	// An inner root has a tree of its own if it has another mounter, or if it is only to be
	// emptied and is not the same directory as the outer root.
	sameMounter := outer.unmount.Config.Mounter.Is(t.unmount.Config.Mounter)
	sameRoot := outer.path() == t.removal.Root.Path
	t.unmount.InOuterTree = sameMounter && (!t.staysInPart() || sameRoot)
	if !t.unmount.InOuterTree {
		return
	}
	// The inner root's mounts belong to the outer root too, so apply the inner target's unmount
	// options on top of the outer target's. KeepRoot concerns the outer root alone.
	base := config{unmounting: outer.unmount.Config}
	base.unmounting.KeepRoot = false
	cfg, _ := c.entry.applyOptions(base, t.given.Options) // resolveTarget has validated these options.
	t.unmount.Config = cfg.unmounting
	t.unmount.Pool = t.unmount.Pool.WithStallTimeout(cfg.unmounting.Policy.StallTimeout)
}

// mergeSameRoots handles targets that name the same directory, by the same path or by different
// ones. If any of them has KeepDir or EmptyDirsOnly, they all get that option, so that no target
// deletes what another one keeps. EmptyMountedRoot is about the mount on one path, so it is passed
// on only to the targets with the same real path.
func (c *call) mergeSameRoots() {
	keptDisks := map[string]rootpath.Root{}
	for _, t := range c.targets {
		if t.removal.EmptyMountedRoot {
			keptDisks[t.path()] = t.removal.Root
		}
	}
	keepsDir := map[string]bool{}
	keepsFiles := map[string]bool{}
	for _, t := range c.targets {
		if disk, found := keptDisks[t.path()]; found && !t.removal.EmptyMountedRoot {
			// This target was resolved to the directory underneath the disk. The disk stays mounted,
			// so work on the disk instead.
			t.unmount.Root.Close()
			t.removal.EmptyMountedRoot = true
			t.removal.Root = disk
			t.unmount.Root = disk
		}
		key := t.rootKey()
		keepsDir[key] = keepsDir[key] || t.removal.KeepDir
		keepsFiles[key] = keepsFiles[key] || t.removal.EmptyDirsOnly
	}
	for _, t := range c.targets {
		t.removal.KeepDir = keepsDir[t.rootKey()]
		t.removal.EmptyDirsOnly = keepsFiles[t.rootKey()]
	}
}

// rootKey returns a map key that is equal for targets with the same root directory. The key is the
// root's device and inode number. Those are unknown if the root is missing or is hidden by a mount
// that is to be unmounted, and then the key is the root's path.
func (t *target) rootKey() string {
	if file := t.unmount.Root.File; file != (sys.FileID{}) {
		return fmt.Sprint(file)
	}
	return t.path()
}
