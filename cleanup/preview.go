package cleanup

import (
	"context"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/mount"
)

// A Plan is what [Teardown] would do, as far as can be told without changing anything. A Plan
// does not predict busy mounts (see [Users]) or denied permissions, and does not include the files
// that are hidden underneath mounts.
type Plan struct {
	// Unmount lists the mounts that would be unmounted, in order, as [mount.List] does.
	Unmount []mount.Mount
	// Delete lists the outermost paths that would be deleted, each with all its contents.
	Delete []string
	// Keep lists the paths that the deletion would leave alone: those given to [Keep], what has to
	// stay for their sake, such as the source of a kept bind mount, and inner roots that are only emptied.
	Keep []string
	// Entries is the number of files and directories that would be deleted.
	Entries int
	// Refused holds the errors that Teardown would return. If Teardown would stop before it deletes,
	// Delete is empty.
	Refused []error
}

// Preview returns what [Teardown] would do with the same root and options. It changes nothing,
// calls no [Guard] function and reports no events.
//
// The errors that Teardown would return are in the plan's Refused field. Preview itself returns an
// error only if it could not make a plan, as for a bad path or option.
func Preview(ctx context.Context, root string, opts ...Option) (Plan, error) {
	plans, err := newRequest(mount.OpPreview, opts).Preview(ctx, engine.Target{Path: root})
	if err != nil {
		return Plan{}, err
	}
	return exportPlan(plans[0]), nil
}

// PreviewAll is [Preview] for [TeardownAll]. It returns one plan for each target, in the same order.
//
// The plans hold together, and cannot be had from Preview one by one: what one target keeps stays in
// all, and a mount is no obstacle if another target unmounts it. Each mount, entry and error is in one
// plan only, that of the innermost root. A refusal in any plan can stop the deletion in all of them.
func PreviewAll(ctx context.Context, targets []Target, opts ...Option) ([]Plan, error) {
	request, all := newRequestForAll(mount.OpPreview, targets, opts)
	found, err := request.Preview(ctx, all...)
	var plans []Plan
	for _, plan := range found {
		plans = append(plans, exportPlan(plan))
	}
	return plans, err
}

func exportPlan(found engine.Plan) Plan {
	plan := Plan{Delete: found.Delete, Keep: found.Keep, Entries: found.Entries, Refused: found.Refused}
	for _, m := range found.Unmount {
		plan.Unmount = append(plan.Unmount, mount.Mount(m))
	}
	return plan
}
