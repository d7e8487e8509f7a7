package remove

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

var (
	errNewMount = fault.New(fault.ErrMountBoundary, "a new mount has arrived on it during the call", diagnose.StopMounting)
	errLocked   = fault.New(fault.ErrPropagation, "it goes only from a copy of the mount namespace, and is still mounted there",
		"in a user namespace, a mount that came from outside is locked: remove it out there")
)

// runOnLeftover works from a copy of the namespace, because rmdir and unlink refuse an entry
// that is a mount point in the caller's own, by any path.
func (r *removal) runOnLeftover(t *worker.Task, leftover mounttree.DeferredMountPoint) error {
	parentPath, name := mounttree.Split(leftover.Path)
	mounts, err := kernel.Table(t, map[string]bool{r.Root.Path: true})
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	onEntry := table.MountsOn(leftover.Dentry)
	if len(onEntry) == 0 {
		return nil // they have gone with another leftover, or only a fake mounter lists them
	}
	// The removal checks nothing, and the scan for holders has taken its time.
	if slices.ContainsFunc(onEntry, func(n *mounttree.Node) bool { return !leftover.Has(n.Mount) }) {
		return errNewMount
	}
	parentID, err := r.identifyParent(t, parentPath)
	if err != nil {
		return unlessMissing(err) // another teardown has got there first
	}
	return t.Namespace.InSlaveCopy(t.Ctx, func() error {
		parent, err := sys.OpenPathDir(parentPath)
		if err != nil {
			return unlessMissing(err)
		}
		defer sys.Close(parent)
		// The copy was made later, and the path may lead to another directory there.
		if id, err := sys.FileAt(parent, ""); err != nil || id != parentID {
			return cmp.Or(err, rootpath.ErrReplaced)
		}
		if err := uncover(t, table.PathsTo(onEntry)); err != nil {
			return err
		}
		return r.repeat(t, func(this *round) error {
			entry, err := t.Namespace.OpenPathInMount(parent, name)
			if err == unix.EXDEV {
				return errLocked
			} else if err != nil {
				return unlessMissing(err)
			}
			defer sys.Close(entry)
			this.inCopy = true
			return this.walkFrom(leftover.Path, parent, entry)
		})
	})
}

// identifyParent returns the directory that holds a mount point, after checking that the path
// still leads through the root.
func (r *removal) identifyParent(t *worker.Task, path string) (sys.FileID, error) {
	parent, err := sys.OpenPathDir(path)
	if err != nil {
		return sys.FileID{}, err
	}
	defer sys.Close(parent)
	mount, err := t.Namespace.MountID(parent)
	if err == nil && mount != r.Root.MountID {
		err = rootpath.ErrReplaced
	}
	if err := cmp.Or(err, r.Root.CheckUnchanged(t)); err != nil {
		return sys.FileID{}, err
	}
	return sys.FileAt(parent, "")
}

// uncover detaches every layer on the paths, in the copy. Outer mounts go too, since a copy of
// the entry's mounts can be hidden beneath one. A pinned directory stays usable when its mount
// is detached, and the mounts inside that come off it. What is locked stays, and fails the removal.
func uncover(t *worker.Task, paths []string) error {
	// From here on an unmount is in flight: the removal waits for a filesystem to shut down.
	if err := t.BeginUnmount(); err != nil {
		return err
	}
	for _, path := range paths {
		for t.Ctx.Err() == nil && sys.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
			t.NoteProgress()
		}
	}
	return t.Ctx.Err()
}
