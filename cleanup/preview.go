package cleanup

import (
	"context"
	"errors"
	"io/fs"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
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
	request := newRequest(mount.OpPreview, opts)
	request.Listeners = []func(remove.Event){plan.addRemoved}
	found, err := request.Preview(ctx, engine.Target{Path: root})
	// These failures mean that the preview itself is incomplete or the arguments are invalid. Any
	// other failure is a prediction of what Teardown would refuse.
	if err != nil && (!found.IsValid || ctx.Err() != nil || fault.IsAny(err, fault.ErrInFlight, errors.ErrUnsupported, fs.ErrInvalid)) {
		return Plan{}, err
	}
	for _, m := range found.Unmount {
		plan.Unmount = append(plan.Unmount, mount.Mount(m))
	}
	plan.Refused = multierr.Errors(err)
	return plan, nil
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
