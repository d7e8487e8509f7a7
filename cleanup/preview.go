package cleanup

import (
	"context"
	"errors"
	"io/fs"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/mount"
)

// A Plan is what [Teardown] would do, as far as looking can tell. It does not
// foresee busy mounts or denied permissions, nor the files that mounts hide.
type Plan struct {
	// Unmount lists the mounts that would go, in order, as [mount.List] does.
	Unmount []mount.Mount
	// Delete lists the outermost paths that would go, each with all it holds.
	Delete []string
	// Entries counts the files and directories that would go.
	Entries int
	// Refused holds the errors that Teardown would return.
	Refused []error
}

// Preview takes the options of [Teardown] and works out what that would do. It
// changes nothing, asks no guard and reports no events. Its own error means that
// there is no plan.
func Preview(ctx context.Context, root string, opts ...Option) (Plan, error) {
	var plan Plan
	looked := false
	err := entryPoint{op: "preview"}.do(ctx, []Target{{Path: root}}, opts, func(c *call) {
		job, t := c.newJobs()[0], c.targets[0]
		looked = job.ListTree()
		t.removal.DryRun, t.removal.Unmounted, t.removal.OnEvent = true, map[string]bool{}, plan.add
		c.inTurn(c.admit, func() {
			for _, n := range job.Tree.UnmountOrder {
				plan.Unmount, t.removal.Unmounted[n.Path] = append(plan.Unmount, mount.Mount(n.Mount)), true
			}
			job.PredictRefusals()
			c.leftovers = job.Tree.Deferred()
		}, c.refuseStaying, func() { c.spareDependents(job, foreseen) }, func() {
			if len(c.targets) > 0 {
				remove.Run(ctx, t.unmount.Pool, t.removal, &c.failures)
			}
		})
	})
	if err != nil && (!looked || ctx.Err() != nil || fault.IsAny(err, fault.ErrInFlight, errors.ErrUnsupported, fs.ErrInvalid)) {
		return Plan{}, err
	}
	plan.Refused = multierr.Errors(err)
	return plan, nil
}

// add relies on a directory coming right after all it holds.
func (p *Plan) add(e remove.Event) {
	p.Entries++
	for len(p.Delete) > 0 && mounttree.Within(p.Delete[len(p.Delete)-1], e.Path) {
		p.Delete = p.Delete[:len(p.Delete)-1]
	}
	p.Delete = append(p.Delete, e.Path)
}
