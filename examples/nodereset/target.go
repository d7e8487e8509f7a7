package main

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

type action string

const (
	empty         action = "empty"
	remove        action = "remove"
	removeIfEmpty action = "remove-if-empty"
	removeIfIdle  action = "remove-if-idle" // a network namespace's file
	// removeUnlessPlaced becomes empty where the operator has put the directory on
	// a disk or behind a symlink, which a reinstall will want again, and else remove.
	removeUnlessPlaced action = "remove-unless-placed"
)

// A target is one path to reset.
type target struct {
	Path   string
	Action action

	real   string   // where the work is done, with no symlinks
	route  []string // the symlinks that a lookup of Path passes, and where it ends
	isLink bool     // a symlink that is to be removed by itself

	plan      cleanup.Plan
	obstacles []string // the entries that a mount keeps from going
	deleted   int
}

// isTree tells the targets that are torn down together from those that are one entry at most.
func (t *target) isTree() bool { return !t.isLink && (t.Action == empty || t.Action == remove) }

func (r *reset) pick(fits func(*target) bool) []*target {
	return slices.DeleteFunc(slices.Clone(r.targets), func(t *target) bool { return !fits(t) })
}

// call returns the arguments for the library's functions on several targets.
func (r *reset) call(ctx context.Context, targets []*target, alsoKeep ...string) (all []cleanup.Target, opts []cleanup.Option) {
	for _, t := range targets {
		each := cleanup.Target{Path: t.Path, Options: []cleanup.Option{r.onDelete(t)}}
		if t.Action == empty {
			each.Options = append(each.Options, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())
		} else if !t.isTree() {
			each.Path = t.real // by its turn, a symlink on the way may have been deleted
		}
		all = append(all, each)
	}
	return all, append(r.options(), cleanup.Keep(concerning(ctx, all, slices.Concat(r.keep, r.spared, alsoKeep))...))
}

func (r *reset) options() []cleanup.Option {
	when := map[bool]mount.When{false: mount.Never, true: mount.AsFallback}
	opts := []cleanup.Option{cleanup.WithUnmount(mount.RetryBusy(r.retryBusy), mount.OnEvent(r.onUnmount), mount.Detach(when[r.detach]), mount.Force(when[r.force]))}
	if r.unlock {
		opts = append(opts, cleanup.Unlock())
	}
	if !r.refuseInUse {
		opts = append(opts, cleanup.IgnoreDependentMounts())
	}
	return opts
}

// concerning drops the kept paths that are outside all targets, which the library takes for typing
// mistakes. Only it can tell which those are, through symlinks and binds, and it does so before any guard.
func concerning(ctx context.Context, targets []cleanup.Target, kept []string) []string {
	if len(kept) == 0 {
		return nil
	}
	stop := cleanup.Guard(func(context.Context) error { return errFinished })
	for _, err := range multierr.Errors(cleanup.TeardownAll(ctx, targets, cleanup.Keep(kept...), stop)) {
		isAboutTarget := func(t cleanup.Target) bool { return t.Path == failure(err).Path }
		if errors.Is(err, fs.ErrInvalid) && failure(err).Op == mount.OpTearDown && !slices.ContainsFunc(targets, isAboutTarget) {
			kept = slices.DeleteFunc(kept, func(p string) bool { return p == failure(err).Path })
		}
	}
	return kept
}
