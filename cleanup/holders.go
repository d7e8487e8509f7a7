package cleanup

import (
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// To remove a mount point detaches its mounts in all other namespaces, and unlike an unmount that
// never says that one is busy. This file looks for their holders first.

// removeRoot scans /proc only if the walk meets an entry that may be a mount point, and once for all roots.
func (c *call) removeRoot(t *target) {
	t.removal.InUse = c.inUse
	if t.unmount.Config.Policy.DetachHint() == "" && c.inUse == nil { // an inner root, which came first, may forbid it
		t.removal.InUse = map[string]error{}
	}
	if !remove.Run(c.ctx, t.unmount.Pool, t.removal, &c.failures) {
		return
	}
	var dirs []diagnose.Dir
	for _, each := range c.targets {
		dirs = append(dirs, diagnose.Dir{Path: each.path(), Mount: each.removal.Root.MountID})
	}
	// A mount in this namespace needs no scan: the kernel refuses to remove its mount point.
	if c.inUse = c.findInUse(dirs, func(h diagnose.Holder) bool { return h.Namespace == "" }); c.inUse != nil {
		c.removeRoot(t)
	}
}

// refuseHolders fails if a leftover is in use, in this namespace or another.
func (c *call) refuseHolders() {
	var dirs []diagnose.Dir
	for _, leftover := range c.leftovers {
		dirs = append(dirs, diagnose.Dir{Path: leftover.Path, Mount: c.remover(leftover).removal.Root.MountID})
	}
	inUse := c.findInUse(dirs, func(diagnose.Holder) bool { return false })
	for _, entry := range slices.Sorted(maps.Keys(inUse)) {
		c.failures.Add("unmount", entry, fault.Wrap(inUse[entry], mount.ErrMountsRemain))
	}
}

// findInUse returns the error for each entry that is still in use when the retry budget has passed,
// and may not be detached. It returns nil if it cannot tell, and adds that failure.
func (c *call) findInUse(dirs []diagnose.Dir, ignored func(diagnose.Holder) bool) map[string]error {
	dirs = slices.DeleteFunc(dirs, func(d diagnose.Dir) bool {
		return mounttree.Nearest(c.byPath, d.Path).unmount.Config.Policy.DetachHint() == ""
	})
	for tries := 1; ; tries++ {
		found, err := diagnose.FindHoldersIn(c.ctx, c.pool, dirs)
		if err != nil {
			c.failures.Add("remove", c.name, fault.Prefix("cannot tell whether a mount on it is in use", err))
			return nil
		}
		inUse, pause := map[string]error{}, time.Duration(0)
		for entry, holders := range found {
			t := mounttree.Nearest(c.byPath, entry).unmount
			if holders = slices.DeleteFunc(holders, ignored); len(holders) == 0 || t.Config.Policy.DetachHint() == "" {
				continue
			}
			inUse[entry] = c.inUseError(holders, t.Config.Policy.DetachHint())
			if c.removes(entry) {
				pause = max(pause, min(unmount.Backoff(tries), time.Until(c.unmountBegan.Add(t.Config.Policy.RetryBusy))))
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

func (c *call) inUseError(holders []diagnose.Holder, detachOffer string) error {
	busy := fault.Because(syscall.EBUSY, "to remove it would detach a mount that is in use", "")
	err := fault.Wrap(diagnose.ExplainBusy(busy, diagnose.Finding{Holders: holders}, detachOffer), ErrMountBoundary)
	if c.entry.layersOnly { // which has deleted nothing
		return fault.Wrap(err, mount.ErrMountsRemain)
	}
	return err
}
