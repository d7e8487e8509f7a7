package main

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

type action string

const (
	empty         action = "empty"
	remove        action = "remove"
	removeIfEmpty action = "remove-if-empty"
	removeIfIdle  action = "remove-if-idle" // a network namespace's file
	emptyIfOurs   action = "empty-if-ours"  // see findEtcd
	// removeUnlessPlaced becomes empty where the operator has put the directory on
	// a disk or behind a symlink, which a reinstall will want again, and else remove.
	removeUnlessPlaced action = "remove-unless-placed"
)

// A target is one path to reset. Its methods are the calls into the library.
type target struct {
	Path   string
	Action action

	real   string   // where the work is done, with no symlinks
	route  []string // the symlinks that a lookup of Path passes, and where it ends
	isLink bool     // a symlink that is to be removed by itself
	keep   []string // the operator's, below real
	spared []string // what other targets keep there; TeardownAll knows that, but Preview has to be told
	last   []string // these go once all else has, so that a run that fails or is killed can be repeated

	refused   error    // before the plan was made, and to be shown with it
	obstacles []string // the entries that a mount keeps from going
	deleted   int
}

func (t target) options(extra ...cleanup.Option) []cleanup.Option {
	if t.Action == empty {
		extra = append(extra, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())
	}
	return append(extra, cleanup.Keep(t.keep...))
}

func (r *reset) preview(ctx context.Context, t target) (cleanup.Plan, error) {
	switch {
	case t.isLink:
		return cleanup.Plan{Delete: []string{t.Path}, Entries: 1}, nil
	case t.isTree():
		return r.previewTree(ctx, t.Path, t.options(cleanup.Keep(t.spared...)))
	case t.Action == removeIfIdle:
		if occupied, err := look(ctx, r, t.Path, func() bool { return isOccupied(t.real) }); occupied || err != nil {
			return cleanup.Plan{}, err
		}
		return cleanup.Preview(ctx, t.real)
	}
	plan, err := cleanup.Preview(ctx, t.real, cleanup.EmptyDirsOnly())
	if isEmpty := plan.Entries == 1 && len(plan.Refused)+len(plan.Unmount) == 0; isEmpty {
		return plan, nil
	}
	if errors.Is(err, fs.ErrInvalid) { // a symlink is not an empty directory
		err = nil
	}
	return cleanup.Plan{}, err
}

// previewTree allows for the other targets, which Preview knows nothing of: a mount that is stored
// in this one is no obstacle if it goes with one of those.
func (r *reset) previewTree(ctx context.Context, root string, opts []cleanup.Option) (cleanup.Plan, error) {
	plan, err := cleanup.Preview(ctx, root, append(opts, cleanup.IgnoreDependentMounts())...)
	if err != nil || len(plan.Refused) > 0 || !r.refuseInUse {
		return plan, err
	}
	strict, err := cleanup.Preview(ctx, root, opts...)
	// A container, or the process for whose sake a bind counts, is a user: the scan for users names it, and
	// the operator's commands may yet end it.
	mayEnd := func(h mount.Holder) bool { return h.PID > 1 }
	isUserThatMayEnd := func(h mount.Holder) bool { return mayEnd(h) && h.Device == "" }
	stays := func(h mount.Holder) bool {
		return !mayEnd(h) && !slices.ContainsFunc(r.targets, func(t target) bool { return within(h.Device, t.real) })
	}
	for _, refusal := range strict.Refused {
		failure := new(mount.Error)
		if errors.As(refusal, &failure) && slices.ContainsFunc(failure.Holders, stays) && !slices.ContainsFunc(failure.Holders, isUserThatMayEnd) {
			plan.Refused = append(plan.Refused, refusal)
		}
	}
	return plan, err
}

// isTree tells the targets for TeardownAll from those that are one entry at most.
func (t target) isTree() bool { return !t.isLink && (t.Action == empty || t.Action == remove) }

// lookPastObstacles fills in a plan that ends at the mounts which have to stay.
func (r *reset) lookPastObstacles(ctx context.Context, t *target, plan cleanup.Plan) cleanup.Plan {
	for _, refusal := range plan.Refused {
		if failure := new(mount.Error); errors.As(refusal, &failure) && errors.Is(refusal, mount.ErrMountsRemain) {
			t.obstacles = append(t.obstacles, failure.Path)
		}
	}
	if len(t.obstacles) > 0 {
		rest, _ := r.previewTree(ctx, t.Path, t.options(cleanup.Keep(t.spared...), cleanup.Keep(t.obstacles...)))
		plan.Delete, plan.Entries = rest.Delete, rest.Entries
	}
	return plan
}
