package cleanup

import (
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
)

// This file has the steps for the mounts that go when their mount point is removed, and not by
// an unmount: the leftovers in this namespace, and the copies that a cut has left in others.

func (c *call) isLeftover(m mounttree.Mount) bool {
	return slices.ContainsFunc(c.leftovers, func(l mounttree.Leftover) bool { return l.Has(m) })
}

func (c *call) liesInLeftover(path string) bool {
	return slices.ContainsFunc(c.leftovers, func(l mounttree.Leftover) bool { return mounttree.Within(path, l.Path) })
}

// refuseHolders fails if one of those mounts is in use.
func (c *call) refuseHolders() error {
	var points []mounttree.MountPoint
	for _, leftover := range c.leftovers {
		points = append(points, leftover.MountPoint)
	}
	// The cut may have been an earlier call's, so RemoveMountPoint always asks. The tree knows
	// no mount point if its look has proved the root to be mounted nowhere.
	if c.unmounting.LayersOnly && !c.unmounting.InMemory && len(points) == 0 {
		if root, known := c.tree.MountPoint(c.Root.Path); known {
			points = append(points, root)
		}
	}
	if len(points) == 0 {
		return nil
	}
	return unmount.RefuseHolders(c.ctx, c.pool, c.unmountRequest(), points, c.retryUntil)
}

// removeLeftovers comes before all other deletion, and ends with a look that finds no mount.
func (c *call) removeLeftovers() (failures error) {
	if len(c.leftovers) == 0 {
		return nil
	}
	request := c.removal()
	request.Describe = func(path string, cause error) error {
		return describeRemoval(path, fault.Wrap(cause, fault.ErrMountsRemain))
	}
	for _, leftover := range c.leftovers {
		failures = multierr.Append(failures, remove.RunOnLeftover(c.ctx, c.pool, request, leftover))
	}
	unmount.AnnounceDetached(c.ctx, c.pool, c.unmountRequest(), c.tree)
	if failures != nil {
		return failures
	}
	c.leftovers = nil
	return inTurn(c.lookAgain, c.verify)
}
