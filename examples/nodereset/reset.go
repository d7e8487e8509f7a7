package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/sysctl"
)

type reset struct {
	settings
	screen *screen
	prompt *output
	report *report

	step    string // the one under way
	pending []step
	history history
	waits   map[string]*time.Timer // for the mounts that are slow to go
}

type step struct {
	name string
	run  func(context.Context) error // nil for a step of TeardownAll, whose guard runs those between
}

// errFinished ends the steps early without a failure.
var errFinished = errors.New("finished")

// steps are the whole reset. Planning only looks, so it comes before the guard: on
// a node that is reset already, a guard that needs the kubeconfig could never pass.
//
// TeardownAll begins before the plan. It knows each directory by its identity from then on, and
// so leaves alone whatever is mounted or put in its place during the question or a command.
func (r *reset) steps() []step {
	return append([]step{
		{"plan", r.locate},
		{"plan", nil},
		{"plan", r.plan},
		{"plan", r.checkEtcd},
		{"plan", r.endDryRun},
		{"guard", r.guard},
		{"confirm", r.confirm},
		{"delay", r.wait},
		{"guard", r.guardAfterWaiting},
		{"sysctl", r.setSysctl},
		{"before-unmount", r.runAll(r.beforeUnmount)},
	}, r.teardownSteps()...)
}

func (r *reset) teardownSteps() []step {
	return []step{
		{"verify", r.verifyLinks},
		{"guard", r.guard},
		{"in-use", r.refuseUsers},
		{"unmount", nil},
		{"before-delete", r.runAll(r.beforeDelete)},
		{"verify", r.verifyLinks},
		{"guard", r.guard},
		{"in-use", r.refuseUsers},
		{"delete", nil},
	}
}

func (r *reset) run(ctx context.Context) {
	var err error
	if r.step, r.pending = "plan", r.steps(); r.namespace == "" {
		err = r.work(ctx)
	} else {
		err = mount.InNamespace(ctx, r.namespace, r.work)
	}
	if err != nil {
		r.report.fail(ctx, r.step, err)
	}
}

// work records its failure at once: the time may run out during the last scan.
func (r *reset) work(ctx context.Context) error {
	err := r.tearDown(ctx)
	if !errors.Is(err, errFinished) {
		r.report.fail(ctx, r.step, err)
	}
	if r.step != "plan" && !errors.Is(err, errInUse) {
		r.scanForUsers(ctx)
	}
	return nil
}

// advance runs the steps up to the next one that is the library's.
func (r *reset) advance(ctx context.Context) (err error) {
	r.endWaits()
	for err == nil {
		s := r.pending[0]
		if r.step, r.pending = s.name, r.pending[1:]; s.run == nil || ctx.Err() != nil {
			return ctx.Err()
		}
		err = s.run(ctx)
	}
	return err
}

func (r *reset) plan(ctx context.Context) error {
	var refused error
	finished := true
	for i, t := range r.targets {
		r.screen.status("looking at " + quote(t.Path))
		plan, err := t.preview(ctx)
		if err != nil {
			return err
		}
		finished = finished && len(plan.Refused) == 0
		for _, refusal := range plan.Refused {
			// The operator's commands may yet take away a mount that we have to leave.
			if r.dryRun || !errors.Is(refusal, mount.ErrMountsRemain) {
				refused = multierr.Append(refused, refusal)
			}
		}
		r.report.addTarget(t, r.targets[i].lookPastObstacles(ctx, plan))
	}
	r.scanForUsers(ctx)
	if finished && !r.report.hasWork() && !r.wouldRefuse() {
		return cmp.Or(ctx.Err(), errFinished)
	}
	r.screen.print(r.describePlan())
	return refused
}

func (r *reset) endDryRun(context.Context) error {
	switch {
	case !r.dryRun:
		return nil
	case r.wouldRefuse() && len(r.beforeUnmount) == 0:
		return errInUse
	}
	return errFinished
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

func (r *reset) tearDown(ctx context.Context) error {
	stopped := r.advance(ctx)
	if stopped != nil {
		return stopped
	}
	var trees []cleanup.Target
	for i, t := range r.targets {
		if t.isTree() {
			trees = append(trees, cleanup.Target{Path: t.Path, Options: t.options(r.deleting(i)...)})
		}
	}
	when := map[bool]mount.When{false: mount.Never, true: mount.AsFallback}
	err := cleanup.TeardownAll(ctx, trees,
		cleanup.Guard(func(ctx context.Context) error { stopped = r.advance(ctx); return stopped }),
		cleanup.WithUnmount(mount.RetryBusy(r.retryBusy), mount.OnEvent(r.onUnmount), mount.Detach(when[r.detach]), mount.Force(when[r.force])))
	r.endWaits()
	switch unverified := stopped == nil && isUnverified(err); {
	case stopped == nil && r.step == "plan":
		// A path was refused at the outset. The plan shows that in its place.
		if refused := r.plan(ctx); refused != nil && !errors.Is(refused, errFinished) {
			return refused
		}
	case unverified && onlyBoundaries(err) && r.step == "unmount" && len(r.beforeDelete) > 0:
		// The commands may yet take away a mount that we have to leave. They run once.
		commands := r.pending[0]
		r.beforeDelete = nil
		r.pending = append([]step{{"verify", nil}, commands}, r.teardownSteps()...)
		return r.tearDown(ctx)
	case unverified:
		r.step = "verify"
	case r.step == "delete":
		return multierr.Append(err, r.removeEntries(ctx))
	}
	return cmp.Or(stopped, err)
}

func (r *reset) removeEntries(ctx context.Context) (failures error) {
	for i, t := range r.targets {
		if !t.isTree() {
			failures = multierr.Append(failures, r.removeEntry(ctx, t, r.deleting(i)))
		}
		if n := r.targets[i].deleted; n > 0 {
			r.screen.progress(fmt.Sprintf("deleted %s at %s", count(n, "entry", "entries"), quote(t.Path)))
		}
	}
	return failures
}

func (r *reset) removeEntry(ctx context.Context, t target, opts []cleanup.Option) error {
	if plan, err := t.preview(ctx); err != nil || plan.Entries == 0 {
		return err
	}
	if t.Action == removeIfEmpty {
		opts = append(opts, cleanup.EmptyDirsOnly())
	} else if err := r.verifyStillALink(ctx, t.real); err != nil {
		return err
	}
	return cleanup.SafeRemoveAll(ctx, t.real, opts...)
}

func (r *reset) deleting(i int) []cleanup.Option {
	opts := []cleanup.Option{cleanup.OnEvent(func(e cleanup.Event) { r.onDelete(&r.targets[i], e) })}
	if r.unlock {
		opts = append(opts, cleanup.Unlock())
	}
	return opts
}

func onlyBoundaries(err error) bool {
	return !slices.ContainsFunc(multierr.Errors(err), func(each error) bool { return !errors.Is(each, cleanup.ErrMountBoundary) })
}
