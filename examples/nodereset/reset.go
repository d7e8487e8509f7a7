package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/sysctl"
)

type reset struct {
	settings
	screen *screen
	report *report
}

type step struct {
	name string
	run  func(context.Context) error
}

// errFinished ends the steps early without a failure.
var errFinished = errors.New("finished")

// steps are the whole reset. Planning only looks, so it comes before the guard: on
// a node that is reset already, a guard that needs the kubeconfig could never pass.
func (r *reset) steps() []step {
	return []step{
		{"plan", r.locate},
		{"plan", r.plan},
		{"guard", r.guard},
		{"confirm", r.confirm},
		{"delay", r.wait},
		{"guard", r.guardAfterWaiting},
		{"sysctl", r.setSysctl},
		{"before-unmount", r.runAll(r.beforeUnmount)},
		{"guard", r.guard},
		{"unmount", r.unmountAll},
		{"before-delete", r.runAll(r.beforeDelete)},
		{"verify", r.verifyAll},
		{"guard", r.guard},
		{"delete", r.deleteAll},
	}
}

func (r *reset) run(ctx context.Context) {
	if r.namespace == "" {
		r.runSteps(ctx)
		return
	}
	r.report.fail(ctx, "plan", mount.InNamespace(ctx, r.namespace, func(ctx context.Context) error {
		r.runSteps(ctx)
		return nil
	}))
}

func (r *reset) runSteps(ctx context.Context) {
	for _, s := range r.steps() {
		err := ctx.Err()
		if err == nil {
			err = s.run(ctx)
		}
		if errors.Is(err, errFinished) {
			return
		} else if err != nil {
			r.report.fail(ctx, s.name, err)
			return
		}
	}
}

func (r *reset) plan(ctx context.Context) error {
	var refused error
	for _, t := range r.targets {
		r.screen.status("looking at " + quote(t.Path))
		plan, err := t.preview(ctx)
		if err != nil {
			return err
		}
		r.report.addTarget(t, plan)
		for _, refusal := range plan.Refused {
			// The operator's commands may yet take away a mount that we have to leave.
			if r.dryRun || !errors.Is(refusal, mount.ErrMountsRemain) {
				refused = multierr.Append(refused, refusal)
			}
		}
	}
	if refused == nil && !r.report.hasWork() {
		return errFinished
	}
	r.screen.print(r.describePlan())
	if refused == nil && r.dryRun {
		return errFinished
	}
	return refused
}

func (r *reset) wait(ctx context.Context) error {
	if r.delay > 0 {
		r.screen.line(fmt.Sprintf("waiting %v", r.delay))
	}
	select {
	case <-time.After(r.delay):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// guardAfterWaiting keeps the kubelet from being stopped on a node that was put
// back into service in the meantime.
func (r *reset) guardAfterWaiting(ctx context.Context) error {
	if waited := r.delay > 0 || !r.yes; waited && (len(r.beforeUnmount) > 0 || r.mayDetachMounts) {
		return r.guard(ctx)
	}
	return nil
}

func (r *reset) setSysctl(context.Context) error {
	if !r.mayDetachMounts {
		return nil
	}
	status, err := sysctl.EnsureMayDetachMounts()
	if err == nil {
		r.report.Changed = r.report.Changed || status == sysctl.Changed
		r.screen.line("fs.may_detach_mounts: " + status.String())
	}
	return err
}

func (r *reset) unmountOptions() []mount.Option {
	opts := []mount.Option{mount.RetryBusy(r.retryBusy), mount.OnEvent(r.onUnmount)}
	if r.detach {
		opts = append(opts, mount.Detach(mount.AsFallback))
	}
	if r.force {
		opts = append(opts, mount.Force(mount.AsFallback))
	}
	return opts
}

// forEach goes on past a failure, so that one run names all that is wrong.
func (r *reset) forEach(ctx context.Context, do func(target) error) (failures error) {
	for _, t := range r.targets {
		if ctx.Err() != nil {
			return multierr.Append(failures, ctx.Err())
		}
		failures = multierr.Append(failures, do(t))
	}
	return failures
}

func (r *reset) unmountAll(ctx context.Context) error {
	return r.forEach(ctx, func(t target) error { return t.unmount(ctx, r.unmountOptions()) })
}

var errMountedAgain = errors.New("it was mounted after the unmount")

func (r *reset) verifyAll(ctx context.Context) error {
	return r.forEach(ctx, func(t target) error {
		r.screen.status("verifying " + quote(t.Path))
		plan, err := t.preview(ctx)
		for _, m := range plan.Unmount {
			err = multierr.Append(err, &mount.Error{Op: "verify", Path: m.Path, Err: errMountedAgain})
		}
		return multierr.Append(err, multierr.Combine(plan.Refused...))
	})
}

func (r *reset) deleteAll(ctx context.Context) error {
	return r.forEach(ctx, func(t target) error {
		opts := []cleanup.Option{cleanup.OnEvent(r.onDelete)}
		if r.unlock {
			opts = append(opts, cleanup.Unlock())
		}
		before := r.report.Deleted
		err := t.delete(ctx, opts)
		if deleted := r.report.Deleted - before; deleted > 0 {
			r.screen.progress(fmt.Sprintf("deleted %s at %s", count(deleted, "entry", "entries"), quote(t.Path)))
		}
		return err
	})
}
