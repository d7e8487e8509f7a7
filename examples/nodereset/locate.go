package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// locate works out what each target is on this machine, and what to keep in it.
func (r *reset) locate(ctx context.Context) error {
	var located []target
	for _, t := range r.targets {
		if err := t.locate(ctx, r); err != nil {
			return err
		}
		if !slices.ContainsFunc(located, func(other target) bool { return other.real == t.real && other.Action == t.Action }) {
			located = append(located, t)
		}
	}
	kept, err := r.keptPaths(ctx, located)
	if err != nil {
		return err
	}
	r.targets = applyKeeps(located, kept)
	// What may become empty goes last, and inner directories before outer ones.
	slices.SortStableFunc(r.targets, func(a, b target) int { return cmp.Compare(a.turn(), b.turn()) })
	return nil
}

func (t target) turn() int {
	if t.Action != removeIfEmpty {
		return 0
	}
	return 1<<20 - len(t.real)
}

func (t *target) locate(ctx context.Context, r *reset) error {
	mounted, err := mount.IsMountPoint(ctx, t.Path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	dir, err := look(ctx, r, t.Path, func() []string { return follow(path.Dir(t.Path)) })
	if err != nil {
		return err
	}
	if t.route, err = look(ctx, r, t.Path, func() []string { return follow(t.Path) }); err != nil {
		return err
	}
	link, end := path.Join(last(dir), path.Base(t.Path)), last(t.route)
	if t.Action == removeUnlessPlaced {
		if t.Action = remove; mounted || link != end {
			t.Action = empty
		}
	}
	if t.real, t.isLink = link, t.Action == remove && link != end; t.Action == empty {
		t.real = end
	}
	return nil
}

func last(route []string) string { return route[len(route)-1] }

// verifyLinks does for the symlinks on the way what TeardownAll does for the directories at their ends.
func (r *reset) verifyLinks(ctx context.Context) (failures error) {
	for _, t := range r.targets {
		if len(t.route) > 1 {
			failures = multierr.Append(failures, r.verifyThat(ctx, t.Path, func() bool { return last(follow(t.Path)) == last(t.route) }))
		}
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

func isMissing(p string) bool {
	_, err := os.Readlink(p) // which, unlike Lstat, asks no mount at p
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

var errKeptNothing = fmt.Errorf("%w: this path to keep does not exist, and lies in nothing that is reset", fs.ErrInvalid)

// keptPaths keeps every symlink on the way to a kept path, and where it leads.
func (r *reset) keptPaths(ctx context.Context, targets []target) (kept []string, err error) {
	for _, given := range r.keep {
		paths, err := look(ctx, r, given, func() []string { return follow(given) })
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(targets, func(t target) bool { return slices.ContainsFunc(paths, t.overlaps) }) {
			if missing, err := look(ctx, r, given, func() bool { return isMissing(given) }); missing || err != nil {
				return nil, cmp.Or(err, error(&mount.Error{Path: given, Err: errKeptNothing, Hint: "check its spelling"}))
			}
		}
		kept = append(kept, paths...)
	}
	return kept, nil
}

func (t target) overlaps(p string) bool { return within(p, t.real) || within(t.real, p) }

// applyKeeps drops the targets that are kept whole. A directory to be emptied
// counts as kept for a target that would remove it.
func applyKeeps(targets []target, kept []string) (left []target) {
	for _, t := range targets {
		if slices.ContainsFunc(kept, func(p string) bool { return within(t.real, p) }) {
			continue
		}
		for _, other := range targets {
			if other.Action == empty && (other.real != t.real || t.Action != empty) {
				t.spared = append(t.spared, other.route...)
			}
		}
		outside := func(p string) bool { return !within(p, t.real) }
		t.keep, t.spared = slices.DeleteFunc(slices.Clone(kept), outside), slices.DeleteFunc(t.spared, outside)
		if !slices.Contains(t.spared, t.real) {
			left = append(left, t)
		}
	}
	return left
}

// follow returns the symlinks that a lookup of p passes, and where it ends. Unlike
// filepath.EvalSymlinks it never stats a mount, and accepts a missing path.
func follow(p string) []string {
	const maxLinks = 40
	var links []string
	end := "/"
	for pending := strings.Split(p, "/"); len(pending) > 0; {
		next := path.Join(end, pending[0])
		pending = pending[1:]
		target, err := os.Readlink(next)
		if err != nil || len(links) == maxLinks {
			end = next
			continue
		}
		if links, pending = append(links, next), append(strings.Split(target, "/"), pending...); path.IsAbs(target) {
			end = "/"
		}
	}
	return append(links, end)
}

func within(p, dir string) bool {
	return p == dir || strings.HasPrefix(p, strings.TrimSuffix(dir, "/")+"/")
}
