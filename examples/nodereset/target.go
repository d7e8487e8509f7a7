package main

import (
	"context"
	"errors"
	"io/fs"

	"github.com/teardown/teardown/cleanup"
)

type action string

const (
	empty         action = "empty"
	remove        action = "remove"
	removeIfEmpty action = "remove-if-empty"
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

	deleted int
}

func (t target) options(extra ...cleanup.Option) []cleanup.Option {
	if t.Action == empty {
		extra = append(extra, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())
	}
	return append(extra, cleanup.Keep(t.keep...))
}

func (t target) preview(ctx context.Context) (cleanup.Plan, error) {
	switch {
	case t.isLink:
		return cleanup.Plan{Delete: []string{t.Path}, Entries: 1}, nil
	case t.Action != removeIfEmpty:
		return cleanup.Preview(ctx, t.Path, t.options(cleanup.Keep(t.spared...))...)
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

// isTree tells the targets for TeardownAll from those that are one entry at most.
func (t target) isTree() bool { return !t.isLink && t.Action != removeIfEmpty }

func (t target) removeEntry(ctx context.Context, opts ...cleanup.Option) error {
	if plan, err := t.preview(ctx); err != nil || plan.Entries == 0 {
		return err
	}
	if t.Action == removeIfEmpty {
		opts = append(opts, cleanup.EmptyDirsOnly())
	}
	return cleanup.SafeRemoveAll(ctx, t.real, opts...)
}
