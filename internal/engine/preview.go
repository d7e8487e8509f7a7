package engine

import (
	"cmp"
	"context"
	"errors"
	"io/fs"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
)

// A Plan is what a preview has found out about one target. cleanup.Plan documents the fields.
type Plan struct {
	Unmount      []mounttree.Mount
	Delete, Keep []string
	Entries      int
	Refused      []error
}

// A prediction is the state of a preview.
type prediction struct {
	plans []Plan // one for each target, in the order in which they were given
	// isValid is set unless the roots could not be resolved or their mounts could not be listed.
	isValid   bool
	unmounted map[string]bool // the paths of the mounts that would go
	gone      *remove.Gone
}

// Preview runs the steps of TearDown on a single listing of the mounts, and changes nothing: the unmount is
// only predicted, no guard or listener is called, and the removal is a dry run.
func (r Request) Preview(ctx context.Context, targets ...Target) ([]Plan, error) {
	c := &call{Request: r, dryRun: true}
	c.prediction = prediction{plans: make([]Plan, len(targets)), unmounted: map[string]bool{}}
	if len(targets) > 1 {
		c.prediction.gone = remove.NewGone()
	}
	owners := map[error]*Plan{}
	c.NewError = func(op, path string, cause error) error {
		err := r.NewError(op, path, cause)
		owners[err] = c.planOf(path)
		return err
	}
	err := c.run(ctx, targets, func(c *call) error {
		c.prediction.isValid = true
		return c.tearDown()
	})
	// These failures mean that the preview itself is incomplete or the arguments are invalid. Any
	// other failure is a prediction of what TearDown would refuse.
	if err != nil && (!c.prediction.isValid || ctx.Err() != nil || fault.IsAny(err, fault.ErrInFlight, errors.ErrUnsupported, fs.ErrInvalid)) {
		return nil, err
	}
	for _, refusal := range multierr.Errors(err) {
		owners[refusal].Refused = append(owners[refusal].Refused, refusal)
	}
	return c.prediction.plans, nil
}

// planOf returns the plan of the innermost root at or above path, or else the first plan.
func (c *call) planOf(path string) *Plan {
	if t := c.targetOf(path); t != nil {
		return &c.prediction.plans[t.index]
	} else if len(c.prediction.plans) == 0 {
		return new(Plan)
	}
	return &c.prediction.plans[0]
}

// predictUnmount takes the place of job.Unmount. The job gets a failure for each unmount that would be refused.
func (c *call) predictUnmount(job *unmount.Job, refuses func() bool) {
	if !job.ListTree() {
		c.prediction.isValid = false
		return
	}
	for _, n := range job.Tree.UnmountOrder {
		path := cmp.Or(n.PathInRoot, n.Path)
		if c.targetOf(path) == nil { // It is a copy in the source of a bind.
			path = n.Root.Path
		}
		plan := c.planOf(path)
		plan.Unmount = append(plan.Unmount, n.Mount)
	}
	for n := range job.Tree.Table.Nodes() {
		if n.WillBeUnmounted() {
			c.prediction.unmounted[n.Path] = true
		}
	}
	// A real unmount would leave the path of a root inside one of these mounts leading elsewhere.
	for _, t := range job.Targets {
		if n := job.Tree.Table.ContainingMount(t.ListedPath, t.Config.KeepRoot); n != nil && n.WillBeUnmounted() && !t.Root.Missing {
			t.Replaced = true
		}
	}
	if !refuses() {
		job.PredictRefusals()
	}
}

// add adds one event of the dry run. That reports a directory right after its contents, so the
// contents are at the end of p.Delete, where the directory replaces them.
func (p *Plan) add(e remove.Event) {
	if e.Kept {
		p.Keep = append(p.Keep, e.Path)
		return
	}
	p.Entries++
	for len(p.Delete) > 0 && mounttree.Within(p.Delete[len(p.Delete)-1], e.Path) {
		p.Delete = p.Delete[:len(p.Delete)-1]
	}
	p.Delete = append(p.Delete, e.Path)
}
