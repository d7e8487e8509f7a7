package cleanup

import (
	"context"
	"errors"
	"io/fs"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// A Plan is what [Teardown] would do, as far as can be told without changing anything. A Plan
// does not predict busy mounts or denied permissions, and does not include the files that are
// hidden underneath mounts.
type Plan struct {
	// Unmount lists the mounts that would be unmounted, in order, as [mount.List] does.
	Unmount []mount.Mount
	// Delete lists the outermost paths that would be deleted, each with all its contents.
	Delete []string
	// Entries is the number of files and directories that would be deleted.
	Entries int
	// Refused holds the errors that Teardown would return.
	Refused []error
}

// Preview returns what [Teardown] would do with the same root and options. It changes nothing,
// calls no [Guard] function and reports no events.
//
// The errors that Teardown would return are in the plan's Refused field. Preview itself returns an
// error only if it could not make a plan.
func Preview(ctx context.Context, root string, opts ...Option) (Plan, error) {
	var plan Plan
	listed := false
	entry := entryPoint{op: "preview"}
	err := entry.run(ctx, []Target{{Path: root}}, opts, func(c *call) { listed = c.preview(&plan) })
	// These failures mean that the preview itself is incomplete or the arguments are invalid. Any
	// other failure is a prediction of what Teardown would refuse.
	if err != nil && (!listed || ctx.Err() != nil || fault.IsAny(err, fault.ErrInFlight, errors.ErrUnsupported, fs.ErrInvalid)) {
		return Plan{}, err
	}
	plan.Refused = multierr.Errors(err)
	return plan, nil
}

// preview fills in the plan. It makes the checks of tearDown on a single listing of the mounts, and
// then does a dry run of the removal. It reports whether the mounts could be listed.
func (c *call) preview(plan *Plan) (listed bool) {
	job := c.resetJobs()[0]
	t := c.targets[0]
	listed = job.ListTree()
	t.removal.DryRun = true
	t.removal.Unmounted = map[string]bool{}
	t.removal.OnEvent = plan.addRemoved
	c.runSteps(
		c.checkRoots,
		func() { c.planUnmounts(plan, t, job) },
		c.refuseRemainingMounts,
		func() { c.surveyBeforeUnmount(job, inPreview) },
		func() {
			// The survey drops the target if a mount stores its data in the whole root.
			if len(c.targets) > 0 {
				remove.Run(c.ctx, t.unmount.Pool, t.removal, &c.failures)
			}
		},
	)
	return listed
}

// planUnmounts takes the place of unmountAll in a preview. It adds the listed mounts to the plan,
// tells the dry run to treat them as unmounted, and records the unmounts that would be refused.
func (c *call) planUnmounts(plan *Plan, t *target, job *unmount.Job) {
	for _, n := range job.Tree.UnmountOrder {
		plan.Unmount = append(plan.Unmount, mount.Mount(n.Mount))
		t.removal.Unmounted[n.Path] = true
	}
	job.PredictRefusals()
	c.setDeferred(job.Tree.Deferred())
}

// addRemoved adds one entry of the dry run to the plan. The dry run reports a directory right after
// its contents, so the contents are at the end of p.Delete, where the directory replaces them.
func (p *Plan) addRemoved(e remove.Event) {
	p.Entries++
	for len(p.Delete) > 0 && mounttree.Within(p.Delete[len(p.Delete)-1], e.Path) {
		p.Delete = p.Delete[:len(p.Delete)-1]
	}
	p.Delete = append(p.Delete, e.Path)
}
