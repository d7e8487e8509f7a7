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

// runOnDeferred checks that the deferred mount point has no unexpected mounts, and then removes the
// mount point from inside a copy of the mount namespace.
func (r *removal) runOnDeferred(t *worker.Task, deferred mounttree.DeferredMountPoint) error {
	parentPath, name := mounttree.Split(deferred.Path)
	mounts, err := kernel.Table(t, map[string]bool{r.request.Root.Path: true})
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	toDetach := table.MountsOn(deferred.Dentry)
	if len(toDetach) == 0 {
		// The mounts were detached together with another deferred mount point, or they exist only in a
		// fake mounter.
		return nil
	}
	// Deleting the mount point detaches every mount on it. Time has passed since package cleanup
	// checked those mounts and looked for their users, so refuse if a new mount has arrived there.
	if slices.ContainsFunc(toDetach, func(n *mounttree.Node) bool { return !deferred.Detaches(n.Mount) }) {
		return errNewMount
	}
	parentID, err := r.identifyParent(t, parentPath)
	if err != nil {
		return unlessMissing(err) // If the parent is missing, another teardown has already removed it.
	}
	return t.Namespace.InSlaveCopy(t.Ctx, func() error {
		parentFD, err := sys.OpenPathDir(parentPath)
		if err != nil {
			return unlessMissing(err)
		}
		defer sys.Close(parentFD)
		// The namespace was copied after identifyParent ran. A rename or a mount in between could make
		// parentPath lead to a different directory in the copy.
		if id, err := sys.FileAt(parentFD, ""); err != nil || id != parentID {
			return cmp.Or(err, rootpath.ErrReplaced)
		}
		if err := detachInCopy(t, table.PathsTo(toDetach)); err != nil {
			return err
		}
		return r.repeatRounds(t, func(current *round) error {
			pathFD, err := t.Namespace.OpenPathInMount(parentFD, name)
			if err == unix.EXDEV { // The entry is still a mount point: detachInCopy could not unmount it.
				return errLocked
			} else if err != nil {
				return unlessMissing(err)
			}
			defer sys.Close(pathFD)
			current.inNamespaceCopy = true
			return current.walkFrom(deferred.Path, parentFD, pathFD)
		})
	})
}

// identifyParent returns the device and inode number of the directory at parentPath, which contains a
// deferred mount point. It fails with ErrReplaced if that directory is not on the root's mount, or if
// the root's path no longer leads to the directory that was resolved.
func (r *removal) identifyParent(t *worker.Task, parentPath string) (sys.FileID, error) {
	parentFD, err := sys.OpenPathDir(parentPath)
	if err != nil {
		return sys.FileID{}, err
	}
	defer sys.Close(parentFD)
	mountID, err := t.Namespace.MountID(parentFD)
	if err == nil && mountID != r.request.Root.MountID {
		err = rootpath.ErrReplaced
	}
	if err := cmp.Or(err, r.request.Root.CheckUnchanged(t)); err != nil {
		return sys.FileID{}, err
	}
	return sys.FileAt(parentFD, "")
}

// detachInCopy lazily unmounts all the mounts that are stacked on each of the paths. It must be called
// only inside the copy of the mount namespace.
//
// The paths include the mounts above the deferred mount point, because such a mount can hide a
// propagated copy of the mounts to detach. The caller's descriptor of the parent directory stays usable
// after the parent's mount is detached, and the mounts inside a detached mount are disconnected from it.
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
