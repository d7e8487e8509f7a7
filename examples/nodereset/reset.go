package main

import (
	"cmp"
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
	prompt *output
	report *report

	step    string // the one under way
	pending []step
	users   users                  // as of the last scan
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
	return []step{
		{"plan", r.findEtcd},
		{"plan", r.addNetworkNamespaces},
		{"plan", r.locate},
		{"plan", nil},
		{"plan", r.plan},
		{"in-use", r.endPlan},
		{"guard", r.guard},
		{"confirm", r.confirm},
		{"delay", r.wait},
		{"guard", r.guardAfterWaiting},
		{"sysctl", r.setSysctl},
		{"before-unmount", r.runAll(r.beforeUnmount)},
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
		err = r.tearDown(ctx)
	} else {
		err = mount.InNamespace(ctx, r.namespace, r.tearDown)
	}
	if !errors.Is(err, errFinished) {
		r.report.fail(ctx, r.step, err)
	}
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
		plan, err := r.preview(ctx, t)
		if err != nil {
			return err
		}
		finished = finished && len(plan.Refused) == 0
		for _, refusal := range append(plan.Refused, t.refused) {
			// The operator's commands may yet take away a mount that we have to leave.
			if r.dryRun || !errors.Is(refusal, mount.ErrMountsRemain) {
				refused = multierr.Append(refused, refusal)
			}
		}
		r.report.addTarget(t, r.lookPastObstacles(ctx, &r.targets[i], plan))
	}
	r.scanForUsers(ctx)
	refused = multierr.Append(refused, r.users.refused)
	if finished && refused == nil && !r.report.hasWork() && !r.users.mayRemain() {
		return cmp.Or(ctx.Err(), errFinished)
	}
	r.screen.print(r.describePlan())
	return refused
}

// endPlan refuses before the question, if no command or delay is going to end the users.
func (r *reset) endPlan(ctx context.Context) (err error) {
	if r.users.mayRemain() && len(r.beforeUnmount) == 0 && (r.delay == 0 || r.dryRun) {
		err = r.refuseUsers(ctx)
	}
	if r.dryRun {
		return cmp.Or(err, errFinished)
	}
	return err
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
			trees = append(trees, cleanup.Target{Path: t.Path, Options: append(t.options(r.deleting(i)...), cleanup.Keep(t.last...))})
		}
	}
	guard := cleanup.Guard(func(ctx context.Context) error { stopped = r.advance(ctx); return stopped })
	err := cleanup.TeardownAll(ctx, trees, guard, r.unmounting())
	r.endWaits()
	switch {
	case stopped == nil && r.step == "plan":
		// A path was refused at the outset. The plan shows that in its place.
		if refused := r.plan(ctx); refused != nil && !errors.Is(refused, errFinished) {
			return refused
		}
	case stopped == nil && isUnverified(err):
		r.step = "verify"
	case r.step == "delete":
		return r.removeEntries(ctx, err)
	}
	return cmp.Or(stopped, err)
}

func (r *reset) removeEntries(ctx context.Context, failures error) error {
	for i, t := range r.targets {
		if len(t.last) > 0 && failures == nil {
			failures = cleanup.Teardown(ctx, t.Path, append(t.options(r.deleting(i)...), r.unmounting())...)
		}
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
	switch plan, err := r.preview(ctx, t); {
	case err != nil || plan.Entries == 0:
		return err
	case t.Action == removeIfIdle:
		return cleanup.Teardown(ctx, t.real, append(opts, r.unmounting())...)
	case t.Action == removeIfEmpty:
		return cleanup.SafeRemoveAll(ctx, t.real, append(opts, cleanup.EmptyDirsOnly())...)
	}
	// A directory that has taken the symlink's place must not be removed for it.
	if err := r.verifyThat(ctx, t.real, func() bool { return readlink(t.real) != "" }); err != nil {
		return err
	}
	return cleanup.SafeRemoveAll(ctx, t.real, opts...)
}

func (r *reset) unmounting() cleanup.Option {
	when := map[bool]mount.When{false: mount.Never, true: mount.AsFallback}
	return cleanup.WithUnmount(mount.RetryBusy(r.retryBusy), mount.OnEvent(r.onUnmount), mount.Detach(when[r.detach]), mount.Force(when[r.force]))
}

func (r *reset) deleting(i int) []cleanup.Option {
	opts := []cleanup.Option{cleanup.OnEvent(func(e cleanup.Event) { r.onDelete(&r.targets[i], e) })}
	if r.unlock {
		opts = append(opts, cleanup.Unlock())
	}
	if !r.refuseInUse {
		opts = append(opts, cleanup.IgnoreDependentMounts())
	}
	return opts
}
