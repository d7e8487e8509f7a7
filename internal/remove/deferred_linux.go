package remove

import (
	"cmp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// This file removes a deferred mount point: a mount point whose mounts cannot be unmounted, because
// the unmount would propagate to mounts that must stay. The steps are roughly these:
//
//	unshare --mount --propagation slave
//	umount --lazy /the/mount/point   # in the copy only, since a slave does not propagate back
//	rm -r /the/mount/point           # detaches the mounts on it in every other namespace
//
// Unlike an unmount, the detach in the last step does not propagate to peers. The copy of the namespace
// is needed because rmdir and unlink fail with EBUSY on an entry that is a mount point, under any path,
// in the calling thread's own namespace. See mount_namespaces(7), and vfs_rmdir in fs/namei.c.

var (
	errNewMount = fault.New(fault.ErrMountBoundary, "a new mount has arrived on it during the call", diagnose.StopMountingHint)
	errLocked   = fault.New(fault.ErrPropagation,
		"it can be removed only from a copy of the mount namespace, and is still mounted there",
		"in a user namespace, a mount that came from outside is locked: remove it from outside")
)

// A detacher is a removal of the deferred mount points of one root.
type detacher struct {
	*removal
	// table is the caller's mount table, and newestID its kernel.Listing.NewestID.
	table    *mounttree.Table
	newestID uint64
}

// runOnDeferred removes the deferred mount points from inside one copy of the mount namespace.
func (r *removal) runOnDeferred(t *worker.Task, points []mounttree.DeferredMountPoint) error {
	r.task = t
	d := &detacher{removal: r}
	if err := d.refreshTable(); err != nil {
		return err
	}
	var toDetach []*mounttree.Node
	for _, point := range points {
		toDetach = append(toDetach, d.table.MountsOn(point.Dentry)...)
	}
	if len(toDetach) == 0 { // The mounts have gone, or they exist only in a fake mounter.
		return nil
	}
	return t.Namespace.InSlaveCopy(t.Ctx, func() error {
		// The root's mount may be among those to be detached in the copy, so open it first.
		base, _ := mounttree.Split(d.Root.Path)
		if r.EmptyMountedRoot {
			base = d.Root.Path
		}
		baseFD, err := sys.OpenPathDir(base)
		if err != nil {
			return unlessMissing(err)
		}
		defer baseFD.Close()
		if err := detachInCopy(t, d.table.PathsTo(toDetach)); err != nil {
			return err
		}
		for _, point := range points {
			parentID, err := d.checkFromOutside(point)
			if err == nil {
				err = r.removeInCopy(baseFD, base, point.Path, parentID)
			}
			if t.Ctx.Err() != nil {
				return t.Ctx.Err()
			}
			if unlessMissing(err) != nil { // ENOENT means that the mounts, or the parent directory, have gone.
				r.addFailure(point.Path, err)
			}
			r.endRound(true)
		}
		return nil
	})
}

// refreshTable reads the caller's mount table, unless no mount has been made since the last read.
func (d *detacher) refreshTable() error {
	if d.table != nil && d.task.Namespace.HasNoMountAfter(d.newestID) {
		return nil
	}
	listing, err := kernel.List(d.task, kernel.Scope{Roots: []*mounttree.Root{{Path: d.Root.Path}}, Depth: kernel.WholeTable})
	if err == nil {
		d.table = mounttree.NewTable(listing.All)
		d.newestID = listing.NewestID
	}
	return err
}

// checkFromOutside checks a deferred mount point just before its removal, and returns what identifyParent
// does. It is called in the copy of the namespace, and so hands the checks to a worker in the caller's.
func (d *detacher) checkFromOutside(point mounttree.DeferredMountPoint) (parentID sys.FileID, err error) {
	d.task.RunOnCaller(func() {}) // This waits for the event handlers, which can take any time.
	result := make(chan error)
	d.pool.Go(func(err error) {
		if err == nil {
			err = d.checkMountsOn(point)
		}
		if err == nil {
			parentID, err = d.identifyParent(point.Path)
		}
		result <- err
	})
	err = <-result
	return parentID, err
}

// checkMountsOn refuses if a new mount has arrived on the mount point. Deleting the mount point detaches
// every mount on it, and time has passed since those mounts were checked and their users looked for.
func (d *detacher) checkMountsOn(point mounttree.DeferredMountPoint) error {
	isNew := func(n *mounttree.Node) bool { return !point.Detaches(n.Mount) }
	// A mount that is unmounted while the table is read cannot be identified, and so looks new. Only
	// a mount that has really arrived is in the next table too.
	const maxReads = 3
	for range maxReads {
		if err := d.refreshTable(); err != nil {
			return err
		}
		switch mounts := d.table.MountsOn(point.Dentry); {
		case len(mounts) == 0: // The entry is left to the removal of the root.
			return unix.ENOENT
		case !slices.ContainsFunc(mounts, isNew):
			return nil
		}
		d.table = nil
	}
	return errNewMount
}

// removeInCopy removes the deferred mount point at path. baseFD is the directory base, at or above the
// mount point's parent, in the copy of the namespace. parentID is what identifyParent returned.
func (r *removal) removeInCopy(baseFD sys.FD, base, path string, parentID sys.FileID) error {
	parentPath, name := mounttree.Split(path)
	parentFD, err := sys.Dup(baseFD)
	for element := range strings.SplitSeq(parentPath[len(base):], "/") {
		if err == nil && element != "" {
			err = parentFD.Replace(r.task.Namespace.OpenPathInMount(parentFD, element))
		}
	}
	if err != nil {
		return err
	}
	defer parentFD.Close()
	// The namespace was copied before identifyParent ran. A rename or a mount in between could make the
	// parent's path lead to a different directory in the copy.
	if id, err := sys.FileAt(parentFD, ""); err != nil || id != parentID {
		return cmp.Or(err, rootpath.ErrReplaced)
	}
	return r.repeatRounds(func() error {
		pathFD, err := r.task.Namespace.OpenPathInMount(parentFD, name)
		if err == unix.EXDEV { // The entry is still a mount point: detachInCopy could not unmount it.
			return errLocked
		} else if err != nil {
			return unlessMissing(err)
		}
		defer pathFD.Close()
		return r.walkFrom(path, parentFD, pathFD)
	})
}

// identifyParent returns the device and inode number of the directory that contains the deferred mount
// point at path. It fails with ErrReplaced if that directory is not on the root's mount, or if
// the root's path no longer leads to the directory that was resolved.
func (d *detacher) identifyParent(path string) (sys.FileID, error) {
	parentFD, _, err := sys.OpenPathParent(path)
	if err != nil {
		return sys.FileID{}, err
	}
	defer parentFD.Close()
	mountID, err := d.task.Namespace.MountID(parentFD)
	if err == nil && mountID != d.Root.MountID {
		err = rootpath.ErrReplaced
	}
	if err := cmp.Or(err, d.Root.CheckUnchanged(d.task)); err != nil {
		return sys.FileID{}, err
	}
	return sys.FileAt(parentFD, "")
}

// detachInCopy lazily unmounts all the mounts that are stacked on each of the paths. It must be called
// only inside the copy of the mount namespace.
//
// The paths include the mounts above the deferred mount point, because such a mount can hide a
// propagated copy of the mounts to detach. The caller's descriptor of a directory above stays usable
// after that directory's mount is detached, and the mounts inside a detached mount are disconnected from it.
//
// Errors from umount2 are ignored. A mount that cannot be unmounted, such as one that is locked in a
// user namespace, makes the removal fail afterwards.
func detachInCopy(t *worker.Task, paths []string) error {
	// Register the rest of this task as an unmount in flight, which other calls on the tree wait for.
	// Like umount2, removing the mount point can block while a detached filesystem shuts down.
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
