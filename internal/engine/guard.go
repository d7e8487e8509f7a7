package engine

import (
	"context"
	"slices"

	"github.com/teardown/teardown/internal/fault"
)

// This file asks the caller whether the call may go on.

// These are the stages at which guards run.
const (
	BeforeUnmount = "before unmount"
	BeforeRemoval = "before removal"
)

type stageKey struct{}

// StageOf returns the stage of the guard that was given ctx, or "".
func StageOf(ctx context.Context) string {
	stage, _ := ctx.Value(stageKey{}).(string)
	return stage
}

// runGuards calls the guards of the whole call and then those of each target, until one fails.
// Guards are the caller's code and may change a kept symlink, so the kept paths are traced again
// afterwards.
func (c *call) runGuards(stage string) error {
	if !c.hasGuards() {
		return nil
	}
	ctx := context.WithValue(c.ctx, stageKey{}, stage)
	if err := callGuards(ctx, c.Guards); err != nil {
		return failure(fault.OpGuard, c.errorPath, err)
	}
	for _, t := range c.targets {
		if err := callGuards(ctx, t.given.Guards); err != nil {
			return failure(fault.OpGuard, t.Root.Path, err)
		}
	}
	return c.traceKeptPaths()
}

// askAgain calls Request.Confirm, and the guards for the second time. Something may be mounted while
// they run, so it then lists the mounts and verifies the roots again. With nobody to ask it does nothing.
func (c *call) askAgain(left *remains, s *surveyor) error {
	if c.Confirm != nil {
		if err := c.Confirm(); err != nil {
			return failure(fault.OpVerify, c.errorPath, err)
		}
	} else if !c.hasGuards() {
		return nil
	}
	if err := c.runGuards(BeforeRemoval); err != nil {
		return err
	}
	return c.verifyAfresh(left, s)
}

func (c *call) hasGuards() bool {
	return !c.dryRun && (len(c.Guards) > 0 || slices.ContainsFunc(c.targets, func(t *target) bool { return len(t.given.Guards) > 0 }))
}

// callGuards calls the guards in order, until one fails.
func callGuards(ctx context.Context, guards []func(context.Context) error) error {
	for _, guard := range guards {
		err := ctx.Err()
		if err == nil {
			err = guard(ctx)
		}
		switch {
		case err == nil:
		case ctx.Err() != nil:
			// The context has ended, so the guard was interrupted or never called. That is no
			// refusal: the failure matches the context's error and not ErrGuardRefused.
			return fault.Wrap(fault.New(err, err.Error(), ""), ctx.Err())
		default:
			return fault.Wrap(fault.New(err, "refused: "+err.Error(), ""), fault.ErrGuardRefused)
		}
	}
	return nil
}
