package mount

import (
	"context"
	"fmt"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A try is one unmount to be made.
type try struct {
	node *mounttree.Node
	mode Mode
	// overtakes is set if an earlier try of the mount is still blocked.
	overtakes bool
}

// A flight is a call to the mounter that has not been heard of yet: an unmount,
// or the cut that some unmounts wait for.
type flight struct {
	tries   []try
	cut     *mounttree.Node
	started time.Time
	cancel  context.CancelFunc
	err     error
}

func (f *flight) mount() mounttree.Mount {
	if f.cut != nil {
		return f.cut.Mount
	}
	return f.tries[0].node.Mount
}

func (r *run) launch(f *flight) {
	ctx, cancel := context.WithCancel(r.ctx)
	f.started, f.cancel = time.Now(), cancel
	r.flights[f] = true
	r.departed(f)
	job := r.job(f)
	go func() {
		defer cancel()
		f.err = r.pool.Do(ctx, job)
		r.landed <- f
	}()
}

func (r *run) job(f *flight) worker.Job {
	m, first := f.mount(), f.tries[0]
	if f.cut != nil {
		return worker.Job{Name: "cut " + m.Path, Owner: r.owner, Run: func(t *worker.Task) error { return r.makeSlave(t, m) }}
	}
	name := "unmount " + first.node.Site()
	if first.overtakes {
		name += fmt.Sprint(first.mode)
	}
	job := worker.Job{Name: name, Owner: r.owner, Run: func(t *worker.Task) error { return r.unmount(t, m, first.mode) }}
	if first.node.Adopted() {
		job.Root = r.tree.Root()
	}
	return job
}

// land takes in the result of a flight.
func (r *run) land(f *flight) {
	delete(r.flights, f)
	r.failed = r.failed || f.err != nil
	if f.cut != nil && f.err != nil {
		text := fmt.Sprintf("cannot cut the propagation of %q: %v", f.cut.Path, f.err)
		f.err = fault.Wrap(fault.New(f.err, text, ""), ErrPropagation)
	}
	r.arrived(f, r.probed)
	if f.cut == nil && f.err == nil && f.tries[0].mode.Detach {
		r.cancelBelow(f.tries[0].node)
	}
}

// cancelBelow gives up on lookups that were blocked inside a detached mount.
func (r *run) cancelBelow(detached *mounttree.Node) {
	for _, child := range detached.Children {
		child.Walk(func(n *mounttree.Node) {
			if entry := r.entries[keyOf(n)]; entry != nil && entry.flight != nil {
				entry.flight.cancel()
			}
		})
	}
}
