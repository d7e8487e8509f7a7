package engine

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// A Prediction is what a preview has found out about the mounts.
type Prediction struct {
	// IsValid is set unless the roots could not be resolved or their mounts could not be listed.
	IsValid bool
	// Unmount has the mounts that would be unmounted, in order.
	Unmount []mounttree.Mount

	unmounted map[string]bool // their paths, for the dry run of the removal
}

// Preview runs the steps of TearDown on a single listing of the mounts, and changes nothing: the unmount is
// only predicted, no guard is called, and the removal is a dry run whose events go to the listeners. The
// error has what TearDown would refuse, or else what stopped the preview.
func (r Request) Preview(ctx context.Context, targets ...Target) (Prediction, error) {
	c := &call{Request: r, dryRun: true}
	err := c.run(ctx, targets, func(c *call) error {
		c.prediction = Prediction{IsValid: true, unmounted: map[string]bool{}}
		return c.tearDown()
	})
	return c.prediction, err
}

// add takes the place of job.Unmount in a preview. The job gets a failure for each unmount that would be refused.
func (p *Prediction) add(job *unmount.Job) {
	if !job.ListTree() {
		p.IsValid = false
		return
	}
	for _, n := range job.Tree.UnmountOrder {
		p.Unmount = append(p.Unmount, n.Mount)
		p.unmounted[n.Path] = true
	}
	job.PredictRefusals()
}
