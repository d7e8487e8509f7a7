package engine

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
)

// A Prediction is what a preview has found out about the mounts.
type Prediction struct {
	Listed  bool              // the mounts could be listed
	Unmount []*mounttree.Node // the mounts that would be unmounted, in order
}

// Preview makes the checks of TearDown on a single listing of the mounts, and then does a dry run of the
// removal, whose events go to the listeners. It changes nothing and calls no guard. The error has what
// TearDown would refuse, or else what stopped the preview.
func (r Request) Preview(ctx context.Context, target Target) (found Prediction, err error) {
	err = (&call{Request: r}).run(ctx, []Target{target}, func(c *call) error { return c.preview(&found) })
	return found, err
}

func (c *call) preview(found *Prediction) error {
	var failed failures
	left := newRemains(c.newJobs(&failed))
	if len(left.jobs) == 0 {
		return nil // A kept path leads to the root itself.
	}
	job := left.jobs[0]
	c.expectSurvey(true)
	if found.Listed = job.ListTree(); !found.Listed {
		return &failed
	}
	if err := c.checkRoots(); err != nil {
		return err
	}

	// This takes the place of unmountAll.
	found.Unmount = job.Tree.UnmountOrder
	job.PredictRefusals()
	if failed.Len() > 0 {
		return &failed
	}
	left.addDeferred(job.Tree)

	if err := c.checkListings(left); err != nil {
		return err
	}
	if err := (&surveyor{call: c}).checkAhead(left, inPreview); err != nil {
		return err
	}
	unmounted := map[string]bool{}
	for _, n := range found.Unmount {
		unmounted[n.Path] = true
	}
	for _, t := range c.targets { // The survey drops a root if a mount stores its data in all of it.
		request := *c.removal(t)
		request.DryRun, request.Unmounted = true, unmounted
		remove.Run(c.ctx, t.Pool, request, &failed.List)
	}
	return failed.orNil()
}
