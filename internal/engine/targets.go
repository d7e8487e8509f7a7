package engine

import (
	"cmp"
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
	unmount.Target
	given Target // the path and this target's own options, as the caller gave them
	index int    // its position among the caller's targets
	flags Flags  // those of the call, of this target, and of other targets with the same root

	// outer is the nearest other root that contains this root, or nil. If the same root is given
	// twice, the earlier target counts as the outer one.
	outer *target
	depth int // the number of other roots that contain this root
	// removedByOuter is set if an outer root would unmount, verify and delete this root's path even
	// if this target had not been given.
	removedByOuter bool
	// dirs has the device and inode numbers of the directories above the root, and of the root itself.
	// It is filled in only under KeepsWholeRoots, and only if something is kept.
	dirs []sys.FileID
}

// staysInPart has the flags that leave a root's directory or its files in place.
const staysInPart = KeepDir | EmptyDirsOnly

// has reports whether any of the flags applies to the target.
func (t *target) has(flags Flags) bool { return t.flags&flags != 0 }

// isWithin reports whether the root is dir or is below dir.
func (t *target) isWithin(dir string) bool { return mounttree.Within(t.Root.Path, dir) }

// targetOf returns the target with the innermost root at or above path, or nil.
func (c *call) targetOf(path string) *target { return mounttree.Nearest(c.byPath, path) }

// resolveTarget applies the target's options on top of the call's, and looks up the target's path. It
// refuses a symlink that the options do not say to follow, except where just the link is to be removed.
func (c *call) resolveTarget(t *target, common unmount.Config) (err error) {
	t.flags = c.Flags | t.given.Flags
	if t.Config, err = c.unmountConfig(common, t.given.Options); err != nil {
		return err
	}
	// A caller who keeps the root, or something in it, does not mean to delete just a symlink.
	keepsSomething := t.has(KeepDir) || len(t.given.Keep)+len(c.Keep) > 0
	err = t.Resolve(c.ctx, c.pool, t.given.Path, rootpath.Rules{
		Follow:             t.has(FollowRoot | EmptyIfMountedOrLinked),
		KeepsMount:         t.has(EmptyMountedRoot | EmptyIfMountedOrLinked),
		LinkIsFile:         c.neverUnmounts && !keepsSomething,
		ReportDanglingLink: c.RefuseDanglingLink,
		Deletes:            true,
	})
	switch {
	case err != nil:
		return err
	case t.Root.IsSymlink && keepsSomething:
		return rootpath.ErrSymlink
	case t.Root.IsSymlink:
		return fault.Offer(rootpath.ErrSymlink,
			"pass FollowRoot to unmount and remove its target, which others may share, or remove the link alone with SafeRemoveAll",
			"FollowRoot", "SafeRemoveAll")
	case !t.has(EmptyIfMountedOrLinked):
		return nil
	}
	// The root may be a mount point according to the kernel or to the target's custom mounter.
	mountedOrLinked := t.Root.Mounted || t.Root.Followed
	if !mountedOrLinked && t.Config.Mounter != nil {
		table, err := unmount.NewJob(c.ctx, nil, &t.Target).ReadTable()
		if err != nil {
			return err
		}
		mountedOrLinked = table.IsMountPoint(t.ListedPath)
	}
	if mountedOrLinked {
		t.flags |= KeepDir | EmptyMountedRoot
	}
	return nil
}

// relateTargets finds out which roots are inside which, fills in c.byPath, and sorts c.targets so
// that outer roots come first.
//
// The mounts of an inner root are unmounted as part of the outer root's tree. Suppose the roots are
// /r and /r/dev/pts, and /dev is bound recursively on /r/dev. Only the tree of /r includes /r/dev,
// which has to be made a slave first so that the host keeps its /dev/pts.
func (c *call) relateTargets() {
	if len(c.targets) > 0 {
		c.errorPath = c.targets[0].Root.Path
	}
	c.mergeSameRoots()
	// In the order of their paths, each root is added to byPath before the roots inside it.
	c.byPath = map[string]*target{}
	for _, t := range slices.SortedStableFunc(slices.Values(c.targets), comparePaths) {
		if t.outer = c.targetOf(t.Root.Path); t.outer != nil {
			c.nestIn(t.outer, t)
		}
		c.byPath[t.Root.Path] = t
	}
	slices.SortStableFunc(c.targets, func(a, b *target) int { return a.depth - b.depth })
	for _, t := range c.targets {
		// Add the path as the caller gave it, without replacing the real path of any root.
		c.byPath[t.Root.GivenPath] = cmp.Or(c.byPath[t.Root.GivenPath], t)

		t.Config.KeepRoot = t.has(EmptyMountedRoot)
		t.Config.MountPointOnly = c.MountPointOnly
		t.Config.RefuseInnerMounts = c.RefuseInnerMounts
		t.Config.Removes = c.removes
	}
}

func comparePaths(a, b *target) int { return cmp.Compare(a.Root.Path, b.Root.Path) }

// nestIn sets the fields of t that follow from its root being inside the root of outer.
func (c *call) nestIn(outer, t *target) {
	t.depth = outer.depth + 1
	t.removedByOuter = !t.has(staysInPart) && (outer.removedByOuter || !outer.has(EmptyDirsOnly))

	// An inner root has a tree of its own if it has another mounter, or if it is only to be
	// emptied and is not the same directory as the outer root.
	t.InOuterTree = outer.Config.Mounter.Is(t.Config.Mounter) && (!t.has(staysInPart) || outer.Root.Path == t.Root.Path)
	if t.InOuterTree {
		// The inner root's mounts belong to the outer root too, so apply the inner target's unmount
		// options on top of the outer target's. resolveTarget has validated them.
		t.Config, _ = c.unmountConfig(outer.Config, t.given.Options)
		t.Pool = t.Pool.WithStallTimeout(t.Config.Policy.StallTimeout)
	}
}

// mergeSameRoots handles targets that name the same directory, by the same path or by different
// ones. If any of them has KeepDir or EmptyDirsOnly, they all get that option, so that no target
// deletes what another one keeps. EmptyMountedRoot is about the mount on one path, so it is passed
// on only to the targets with the same real path.
func (c *call) mergeSameRoots() {
	disks := map[string]rootpath.Root{}
	for _, t := range c.targets {
		if t.has(EmptyMountedRoot) {
			disks[t.Root.Path] = t.Root
		}
	}
	shared := map[rootpath.Place]Flags{}
	for _, t := range c.targets {
		if disk, found := disks[t.Root.Path]; found && !t.has(EmptyMountedRoot) {
			// This target was resolved to the directory underneath the disk. The disk stays mounted,
			// so work on the disk instead.
			t.Root.Close()
			t.Root = disk
			t.flags |= EmptyMountedRoot
		}
		shared[t.place()] |= t.flags & staysInPart
	}
	for _, t := range c.targets {
		t.flags |= shared[t.place()]
	}
}

// place names the root by its device and inode number. Those are unknown if the root is missing or is
// hidden by a mount that is to be unmounted, and then it names the root by its path.
func (t *target) place() rootpath.Place {
	if t.Root.File == (sys.FileID{}) {
		return rootpath.Place{Name: t.Root.Path}
	}
	return rootpath.Place{File: t.Root.File}
}

// removal returns the root and its options in the form that package remove takes.
func (c *call) removal(t *target) *remove.Request {
	request := &remove.Request{
		Root:             t.Root,
		Keep:             &c.marks,
		KeepDir:          t.has(KeepDir),
		EmptyMountedRoot: t.has(EmptyMountedRoot),
		EmptyDirsOnly:    t.has(EmptyDirsOnly),
		Unlock:           t.has(Unlock),
		AllowNetwork:     t.has(AllowNetwork) || c.MountPointOnly, // Removing a mount point deletes no data.
		RootOnly:         c.MountPointOnly,
		AfterUnmount:     !c.neverUnmounts,
		DryRun:           c.dryRun,
		Unmounted:        c.prediction.unmounted,
		Gone:             c.prediction.gone,
		MountsAreFake:    !slices.ContainsFunc(c.targets, func(t *target) bool { return t.Config.Mounter.Fake().Name == "" }),
	}
	// Without OnEvent, the removal does not have to build a path for every entry.
	if listeners := slices.Concat(c.Listeners, t.given.Listeners); c.dryRun {
		request.OnEvent = c.prediction.plans[t.index].add
	} else if len(listeners) > 0 {
		request.OnEvent = func(event remove.Event) {
			for _, listen := range listeners {
				listen(event)
			}
		}
	}
	return request
}
