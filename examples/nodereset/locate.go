package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// locate works out what each target is on this machine.
func (r *reset) locate(ctx context.Context) error {
	seen := map[string]bool{}
	for _, t := range r.given {
		if err := t.locate(ctx, r); err != nil {
			return err
		}
		if key := string(t.Action) + t.real; !seen[key] {
			seen[key], r.targets = true, append(r.targets, &t)
		}
	}
	// What may become empty goes last, and inner directories before outer ones.
	slices.SortStableFunc(r.targets, func(a, b *target) int { return cmp.Compare(a.turn(), b.turn()) })
	err := r.locateKept(ctx)
	// The library decides what else is kept. It is not asked about symlinks.
	r.targets = r.pick(func(t *target) bool { return !t.isLink || !withinAny(t.real, r.kept) && !r.isNeeded(t.real) })
	r.trees = r.pick((*target).isTree)
	return err
}

// isNeeded reports whether p is on the way to a kept path, or to a directory that is only emptied.
func (r *reset) isNeeded(p string) bool {
	leadsThrough := func(step string) bool { return within(step, p) }
	return slices.ContainsFunc(r.kept, leadsThrough) ||
		slices.ContainsFunc(r.targets, func(t *target) bool { return t.Action == empty && slices.ContainsFunc(t.route, leadsThrough) })
}

func (t *target) turn() int {
	if t.Action != removeIfEmpty {
		return 0
	}
	return 1<<20 - len(t.real)
}

func (t *target) locate(ctx context.Context, r *reset) error {
	routes, err := look(ctx, r, t.Path, func() [2][]string { return [2][]string{follow(path.Dir(t.Path)), follow(t.Path)} })
	if err != nil {
		return err
	}
	link, end := path.Join(last(routes[0]), path.Base(t.Path)), last(routes[1])
	if t.route = routes[1]; t.Action == removeUnlessPlaced {
		mounted, err := mount.IsMountPoint(ctx, t.Path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if t.Action = remove; mounted || link != end {
			t.Action = empty
		}
	}
	if t.real, t.isLink = link, t.Action == remove && link != end; t.Action == empty {
		t.real = end
	}
	return nil
}

var errKeptNothing = fmt.Errorf("%w: this path to keep does not exist, and lies in nothing that is reset", fs.ErrInvalid)

func (r *reset) locateKept(ctx context.Context) error {
	for _, given := range r.keep {
		route, err := look(ctx, r, given, func() []string { return follow(given) })
		if err != nil {
			return err
		}
		r.kept = append(r.kept, route...)
		if !slices.ContainsFunc(r.targets, func(t *target) bool { return withinAny(t.real, route) || within(last(route), t.real) }) {
			if missing, err := look(ctx, r, given, func() bool { return isMissing(given) }); missing || err != nil {
				return cmp.Or(err, error(&mount.Error{Path: given, Err: errKeptNothing, Hint: "check its spelling"}))
			}
		}
	}
	return nil
}

// verifyLinks does for the symlinks on the way what TeardownAll does for the directories at their ends.
func (r *reset) verifyLinks(ctx context.Context) (failures error) {
	for _, t := range r.pick(func(t *target) bool { return len(t.route) > 1 }) {
		failures = multierr.Append(failures, r.verifyThat(ctx, t.Path, func() bool { return last(follow(t.Path)) == last(t.route) }))
	}
	return failures
}

// verifyThat lets a path pass that has gone.
func (r *reset) verifyThat(ctx context.Context, p string, holds func() bool) error {
	if changed, err := look(ctx, r, p, func() bool { return !isMissing(p) && !holds() }); !changed {
		return err
	}
	return &mount.Error{Op: mount.OpVerify, Path: p, Err: errors.New("it no longer leads where the plan showed"), Hint: "run again, and read the new plan"}
}
