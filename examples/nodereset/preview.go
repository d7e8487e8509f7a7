package main

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

// plan shows what the run would do, and refuses what no command of the operator's is going to change.
func (r *reset) plan(ctx context.Context) error {
	r.screen.status("making the plan")
	if err := r.preview(ctx); err != nil {
		return err
	}
	refused := multierr.Combine(r.refused, r.findUsers(ctx), r.checkVolumes(ctx))
	for _, err := range r.foreseen {
		if !errors.Is(err, mount.ErrMountsRemain) {
			refused = multierr.Append(refused, err)
		}
	}
	for _, t := range r.targets {
		r.report.addTarget(t)
	}
	if r.nameWhatStays(ctx); refused == nil && len(r.foreseen) == 0 && !r.report.hasWork() && len(r.inUse) == 0 {
		return cmp.Or(ctx.Err(), errFinished)
	}
	r.screen.print(r.describePlan())
	return refused
}

// endDryRun fails as the run would, unless the operator's commands may end what is in the way.
func (r *reset) endDryRun(context.Context) error {
	if !r.dryRun {
		return nil
	}
	mayEnd := func(h mount.Holder) bool { return h.PID > 1 || h.How == mount.HowLoopDevice }
	staying := slices.DeleteFunc(r.foreseen, func(err error) bool {
		return len(r.beforeUnmount) > 0 && slices.ContainsFunc(failure(err).Holders, mayEnd)
	})
	return cmp.Or(multierr.Combine(staying...), errFinished)
}

// preview gives each target its plan, in the order of the run.
func (r *reset) preview(ctx context.Context) error {
	targets := slices.Concat(r.trees, r.idleNetworkNamespaces())
	all, opts := r.call(ctx, targets)
	plans, err := cleanup.PreviewAll(ctx, all, opts...)
	if err != nil {
		return err
	}
	for i, t := range targets {
		t.plan, r.foreseen = plans[i], append(r.foreseen, plans[i].Refused...)
	}
	if err := r.readMounts(ctx); err != nil {
		return err
	}
	if len(r.foreseen) > 0 {
		r.lookPastObstacles(ctx, targets)
	}
	for _, t := range r.targets {
		goes := t.isLink
		if t.Action == removeIfEmpty {
			if goes, err = r.endsUpEmpty(ctx, t, targets); err != nil {
				return err
			}
		}
		if goes && r.lostAt(t.real) == "" && !r.isUnmounted(path.Dir(t.real)) {
			t.plan = cleanup.Plan{Delete: []string{t.real}, Entries: 1}
			targets = append(targets, t)
		}
	}
	return nil
}

// lookPastObstacles fills in the plans that end at a refusal, because the operator's commands may yet lift that.
func (r *reset) lookPastObstacles(ctx context.Context, targets []*target) {
	var obstacles []string
	for _, t := range targets {
		for _, err := range t.plan.Refused {
			if errors.Is(err, mount.ErrMountsRemain) && len(failure(err).Holders) == 0 {
				t.obstacles = append(t.obstacles, cmp.Or(failure(err).KeepPath, failure(err).Path))
			}
		}
		obstacles = append(obstacles, t.obstacles...)
	}
	all, opts := r.call(ctx, targets, obstacles...)
	plans, _ := cleanup.PreviewAll(ctx, all, append(opts, cleanup.IgnoreDependentMounts())...)
	for i, rest := range plans {
		t := targets[i]
		t.plan.Delete, t.plan.Entries = rest.Delete, rest.Entries
		t.plan.Keep = slices.DeleteFunc(rest.Keep, func(p string) bool { return slices.Contains(obstacles, p) })
	}
}

// endsUpEmpty reports whether a teardown of dir, after the earlier targets, would take one empty directory.
func (r *reset) endsUpEmpty(ctx context.Context, dir *target, earlier []*target) (bool, error) {
	if mounted, err := mount.IsMountPoint(ctx, dir.real); mounted || errors.Is(err, fs.ErrNotExist) {
		return false, nil //nolint:nilerr // a missing directory needs no removal
	}
	if isDir, err := look(ctx, r, dir.Path, func() bool { return isDirectory(dir.real) }); !isDir {
		return false, err
	}
	entries := 1
	for _, t := range earlier {
		if t.isLink && path.Dir(t.real) == dir.real { // the library tears down no symlink, so it counts these here
			entries++
		}
	}
	all, opts := r.call(ctx, append(slices.DeleteFunc(slices.Clone(earlier), func(t *target) bool { return t.isLink }), dir))
	if r.step == "plan" { // The mounts that are stored in the earlier targets are those targets' matter.
		opts = append(opts, cleanup.IgnoreDependentMounts())
	}
	plans, err := cleanup.PreviewAll(ctx, all, opts...)
	if errors.Is(err, fs.ErrInvalid) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	plan := plans[len(plans)-1]
	return plan.Entries == entries && slices.Equal(plan.Delete, []string{dir.real}) && len(plan.Unmount) == 0, nil
}
