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
	step   string                 // the one under way
	waits  map[string]*time.Timer // for the mounts that are slow to go

	targets   []*target
	trees     []*target // those for which isTree holds
	kept      []string  // the symlinks on the way to the operator's kept paths, and where those end
	spared    []string  // kept without the operator's word
	last      []string  // as in profile
	valuables []valuable

	mounts   mounts
	refused  error   // before the plan was made, and to be shown with it
	foreseen []error // what the library would refuse
	inUse    []error // the users and suspects, as problems
}

type step struct {
	name string
	run  func(context.Context) error // nil for what TeardownAll does next
}

// errFinished ends the steps early without a failure.
var errFinished = errors.New("finished")

// steps are the whole reset. Planning only looks, so it comes before the guard: on
// a node that is reset already, a guard that needs the kubeconfig could never pass.
//
// TeardownAll begins before the plan, and runs the other steps as its guard. It knows each directory by its
// identity from then on, and so leaves alone whatever is put in its place during the question or a command.
func (r *reset) steps() map[cleanup.Stage][]step {
	return map[cleanup.Stage][]step{
		cleanup.BeforeUnmount: {
			{"plan", r.plan},
			{"in-use", r.refuseUsersEarly},
			{"plan", r.endDryRun},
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
		},
		cleanup.BeforeRemoval: {
			{"before-delete", r.runAll(r.beforeDelete)},
			{"verify", r.verifyLinks},
			{"guard", r.guard},
			{"in-use", r.refuseUsers},
			{"delete", nil},
		},
	}
}

func (r *reset) run(ctx context.Context) {
	var err error
	if r.step = "plan"; r.namespace == "" {
		err = r.tearDown(ctx)
	} else {
		err = mount.InNamespace(ctx, r.namespace, r.tearDown)
	}
	if !errors.Is(err, errFinished) {
		r.report.fail(ctx, r.step, err)
	}
}

// runStage is the guard that the library is given.
func (r *reset) runStage(ctx context.Context) error {
	r.endWaits()
	for _, s := range r.steps()[cleanup.StageOf(ctx)] {
		if r.step = s.name; s.run == nil || ctx.Err() != nil {
			break
		}
		if err := s.run(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// refuseUsersEarly refuses before the question, if no command or delay is going to end the users.
func (r *reset) refuseUsersEarly(ctx context.Context) error {
	if len(r.inUse) > 0 && len(r.beforeUnmount) == 0 && (r.delay == 0 || r.dryRun) {
		return r.refuseUsers(ctx)
	}
	return nil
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
	if err := r.lookAtProfiles(ctx); err != nil {
		return err
	}
	if err := r.locate(ctx); err != nil {
		return err
	}
	var err error
	if len(r.last) == 0 {
		err = r.tearDownFirst(ctx)
	} else {
		// The call that deletes the last files begins first, so that it knows the same directories.
		err = r.tearDownTrees(ctx, nil, func(ctx context.Context) error {
			if cleanup.StageOf(ctx) == cleanup.BeforeUnmount {
				return r.tearDownFirst(ctx)
			}
			return nil
		})
	}
	if r.step != "delete" {
		return err
	}
	for _, t := range r.targets {
		if t.Action == removeIfEmpty {
			err = multierr.Append(err, r.removeIfEmpty(ctx, t))
		}
		if t.deleted > 0 {
			r.screen.progress(fmt.Sprintf("deleted %s at %s", count(t.deleted, "entry", "entries"), quote(t.Path)))
		}
	}
	return err
}

// tearDownFirst takes all but the last files, and the directories that may become empty.
func (r *reset) tearDownFirst(ctx context.Context) error {
	err := r.tearDownTrees(ctx, r.last, r.runStage)
	if r.step != "delete" {
		return err
	}
	for _, t := range r.pick(func(t *target) bool { return t.isLink && t.plan.Entries > 0 }) {
		if err != nil && slices.Contains(r.last, t.Path) {
			continue
		}
		// A directory that has taken the symlink's place must not be removed for it.
		failed := r.verifyThat(ctx, t.real, func() bool { return readlink(t.real) != "" })
		if failed == nil {
			failed = cleanup.SafeRemoveAll(ctx, t.real, append(r.options(), r.onDelete(t))...)
		}
		err = multierr.Append(err, failed)
	}
	if idle := r.idleNetworkNamespaces(); len(idle) > 0 {
		files, opts := r.call(ctx, idle)
		err = multierr.Append(err, cleanup.TeardownAll(ctx, files, opts...))
	}
	return err
}

// tearDownTrees returns the guard's own error, if that has stopped the call.
func (r *reset) tearDownTrees(ctx context.Context, alsoKeep []string, guard func(context.Context) error) error {
	var stopped error
	trees, opts := r.call(ctx, r.trees, alsoKeep...)
	err := cleanup.TeardownAll(ctx, trees, append(opts, cleanup.Guard(func(ctx context.Context) error { stopped = guard(ctx); return stopped }))...)
	switch r.endWaits(); {
	case stopped == nil && r.step == "plan":
		// A path was refused at the outset. The plan shows that in its place.
		if refused := r.plan(ctx); !errors.Is(refused, errFinished) {
			stopped = refused
		}
	case stopped == nil && isUnverified(err):
		r.step = "verify"
	}
	return cmp.Or(stopped, err)
}

func (r *reset) removeIfEmpty(ctx context.Context, t *target) error {
	// The other targets have had their turn. Those that were emptied still have to stay.
	isEmpty, err := r.endsUpEmpty(ctx, t, r.pick(func(t *target) bool { return t.Action == empty }))
	if isEmpty {
		err = cleanup.SafeRemoveAll(ctx, t.real, append(r.options(), r.onDelete(t), cleanup.EmptyDirsOnly())...)
	}
	return err
}
