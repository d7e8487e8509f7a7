package cleanup

import (
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// rmdir and unlink fail with EBUSY only for a mount point of the caller's own mount namespace. If
// the entry is a mount point only in other namespaces, they succeed and lazily unmount those
// mounts, even while the mounts are in use: see vfs_rmdir in fs/namei.c and __detach_mounts in
// fs/namespace.c. Since the kernel makes no check, this file scans /proc for holders (the processes
// and devices that keep a mount busy) before such an entry is removed.

// refuseBusyDeferred records a failure for each deferred mount point whose mounts are in use.
// Holders in the caller's own namespace count too, because a deferred mount point is removed from
// a copy of the namespace, and so the kernel does not protect the caller's mounts on it.
func (c *call) refuseBusyDeferred() {
	var dirs []diagnose.Dir
	for _, point := range c.deferred {
		dirs = append(dirs, diagnose.Dir{Path: point.Path, MountID: c.targetToRemove(point).removal.Root.MountID})
	}
	ignoreNone := func(diagnose.Holder) bool { return false }
	inUse := c.findInUse(dirs, ignoreNone)
	for _, entry := range slices.Sorted(maps.Keys(inUse)) {
		c.failures.Add("unmount", entry, fault.Wrap(inUse[entry], mount.ErrMountsRemain))
	}
}

// findInUse finds the entries at or below dirs that have a mount on them which is in use. It returns
// a map from the path of each such entry to the error to report. It skips the holders for which
// ignore returns true, and the roots whose options allow Detach. While an entry that is to be
// deleted is in use, findInUse scans again until the RetryBusy budget is spent.
//
// If the scan fails or the context ends, findInUse records a failure and returns nil. Otherwise
// the map is not nil, even if it is empty.
func (c *call) findInUse(dirs []diagnose.Dir, ignore func(diagnose.Holder) bool) map[string]error {
	dirs = slices.DeleteFunc(dirs, func(d diagnose.Dir) bool { return mounttree.Nearest(c.byPath, d.Path).mayDetach() })
	for tries := 1; ; tries++ {
		found, err := diagnose.FindHoldersBelow(c.ctx, c.pool, dirs)
		if err != nil {
			c.failures.Add("remove", c.errorPath, fault.Prefix("cannot tell whether a mount on it is in use", err))
			return nil
		}
		inUse := map[string]error{}
		var pause time.Duration // stays 0 if no entry is worth waiting for
		for entry, holders := range found {
			t := mounttree.Nearest(c.byPath, entry)
			holders = slices.DeleteFunc(holders, ignore)
			if len(holders) == 0 || t.mayDetach() {
				continue
			}
			policy := t.unmount.Config.Policy
			inUse[entry] = c.inUseError(holders, policy.DetachHint())
			if c.removes(entry) {
				budgetLeft := time.Until(c.unmountBegan.Add(policy.RetryBusy))
				pause = max(pause, min(unmount.Backoff(tries), budgetLeft))
			}
		}
		if pause == 0 {
			return inUse
		}
		select {
		case <-time.After(pause):
		case <-c.ctx.Done():
			for _, entry := range slices.Sorted(maps.Keys(inUse)) {
				c.failures.Add("remove", entry, fault.Wrap(inUse[entry], c.ctx.Err()))
			}
			return nil
		}
	}
}

// mayDetach reports whether the target's options allow detaching a mount that is in use, which
// Detach(AsFallback) and Detach(FromStart) do.
func (t *target) mayDetach() bool { return t.unmount.Config.Policy.DetachesBusy() }

// inUseError returns the EBUSY error for an entry whose mounts the holders are using.
func (c *call) inUseError(holders []diagnose.Holder, detachHint string) error {
	busy := fault.Because(syscall.EBUSY, "to remove it would detach a mount that is in use", "")
	err := fault.Wrap(diagnose.ExplainBusy(busy, diagnose.Finding{Holders: holders}, detachHint), ErrMountBoundary)
	// Callers take ErrMountsRemain to mean that their files are still there. That is certain
	// here only for RemoveMountPoint, which has no other entry to delete.
	if c.entry.mountPointOnly {
		return fault.Wrap(err, mount.ErrMountsRemain)
	}
	return err
}
