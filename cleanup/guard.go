package cleanup

import (
	"context"
	"slices"

	"github.com/teardown/teardown/internal/fault"
)

// This file calls the functions that the caller passed to the Guard option.

// runGuards calls the guards of the whole call and then those of each target, until one fails.
// Guards are the caller's code and may change a kept symlink, so the kept paths are resolved again
// afterwards.
func (c *call) runGuards() {
	c.callGuards(c.common.guards, c.errorPath)
	for _, t := range c.targets {
		c.callGuards(t.guards, t.path())
	}
	if c.hasGuards() {
		c.runSteps(c.refreshKeptPaths)
	}
}

// runGuardsAgain calls the guards for the second time. Something may be mounted while the guards
// run, so it then lists the mounts and verifies the roots again. Without guards it does nothing.
func (c *call) runGuardsAgain() {
	if c.hasGuards() {
		c.runSteps(c.runGuards, c.relistMounts, c.verify)
	}
}

func (c *call) hasGuards() bool {
	return len(c.common.guards) > 0 || slices.ContainsFunc(c.targets, func(t *target) bool { return len(t.guards) > 0 })
}

// callGuards calls the guards in order, for as long as the call has no failure. A guard's error
// is recorded under path.
func (c *call) callGuards(guards []func(context.Context) error, path string) {
	for i := 0; i < len(guards) && c.failures.Len() == 0; i++ {
		err := c.ctx.Err()
		if err == nil {
			err = guards[i](c.ctx)
		}
		switch {
		case err == nil:
		case c.ctx.Err() != nil:
			// The context has ended, so the guard was interrupted or never called. That is no
			// refusal: the failure matches the context's error and not ErrGuardRefused.
			c.failures.Add("guard", path, fault.Wrap(fault.New(err, err.Error(), ""), c.ctx.Err()))
		default:
			c.failures.Add("guard", path, fault.Wrap(fault.New(err, "refused: "+err.Error(), ""), ErrGuardRefused))
		}
	}
}
