package cleanup

import (
	"context"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// A Plan is what [Teardown] would do, as far as looking can tell. It does not
// foresee busy mounts or denied permissions, nor the files that mounts hide.
type Plan struct {
	// Unmount lists the mounts that would go, in order, as [mount.List] does.
	Unmount []mount.Mount
	// Delete lists the outermost paths that would go, each with all it holds.
	Delete []string
	// Entries counts the files and directories that would go.
	Entries int
	// Refused holds the errors that Teardown would return.
	Refused []error
}

// Preview takes the options of [Teardown] and works out what that would do. It
// changes nothing, asks no guard and reports no events. Its own error means that
// there is no plan.
func Preview(ctx context.Context, root string, opts ...Option) (Plan, error) {
	var plan Plan
	err := entryPoint{op: "preview"}.do(ctx, root, opts, func(c *call) (err error) {
		if c.tree, err = unmount.List(c.ctx, c.pool, c.unmountRequest()); c.tree == nil {
			return err
		}
		for _, n := range c.tree.Order {
			plan.Unmount = append(plan.Unmount, mount.Mount(n.Mount))
		}
		if err == nil {
			c.leftovers = c.tree.Leftovers()
			err = c.previewRemoval(&plan)
		}
		if c.interrupted(err) {
			return err
		}
		plan.Refused = multierr.Errors(err)
		return nil
	})
	if err != nil {
		return Plan{}, err
	}
	return plan, nil
}

func (c *call) previewRemoval(plan *Plan) error {
	if err := c.refuseObstacles(c.tree); err != nil {
		return err
	}
	if c.hasMounter() {
		if err := c.respectListed(); err != nil {
			return err
		}
	}
	c.DryRun, c.Unmounted = true, map[string]bool{}
	for _, m := range plan.Unmount {
		c.Unmounted[m.Path] = true
	}
	c.listeners = []func(Event){plan.add}
	return c.remove()
}

// add relies on a directory coming right after all it holds.
func (p *Plan) add(e Event) {
	p.Entries++
	for len(p.Delete) > 0 && mounttree.Within(p.Delete[len(p.Delete)-1], e.Path) {
		p.Delete = p.Delete[:len(p.Delete)-1]
	}
	p.Delete = append(p.Delete, e.Path)
}
