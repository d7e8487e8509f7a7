package cleanup

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// An entryPoint is what differs between the exported functions before their work starts.
type entryPoint struct {
	op            string
	refused       []string // options
	neverUnmounts bool     // so a symlinked root is just a file, unless something is to be kept
	layersOnly    bool     // nothing is unmounted but the root and what is inside it
	several       bool     // a kept path may hold a root, which is then left alone
}

// A call is one of those functions at work, on any number of roots. Each of its steps is
// tried on all of them, and adds what goes wrong to failures.
type call struct {
	entry    entryPoint
	ctx      context.Context
	pool     *worker.Pool
	common   *config // the call's own options
	name     string  // for errors that are about no target in particular
	failures fault.List

	targets []*target          // outer roots first, without those that have nothing to do
	byPath  map[string]*target // by the real path of the root, and as the caller spelled it
	kept    []*rootpath.KeptPath
	route   *rootpath.KeepSet // all that the kept paths have ever led through during the call

	jobs         []*unmount.Job // as the last unmount or look left them
	leftovers    []mounttree.DeferredMountPoint
	unmountBegan time.Time
	inUse        map[string]error // see remove.Request
}

// do resolves the roots, once for all steps, and runs work.
func (e entryPoint) do(ctx context.Context, targets []Target, opts []Option, work func(*call)) (err error) {
	c := &call{entry: e, ctx: ctx, byPath: map[string]*target{}, route: rootpath.NewKeepSet()}
	if len(targets) > 0 {
		c.name = targets[0].Path
	}
	if c.common, err = e.configure(config{unmounting: unmount.NewConfig()}, opts); err == nil {
		c.pool, err = worker.Open(c.common.unmounting.Policy.StallTimeout)
	}
	if err != nil {
		return newError(e.op, c.name, err)
	}
	defer c.pool.Close()
	c.pool.HasCustomMounter = c.common.unmounting.Mounter != nil
	for _, given := range targets {
		t := &target{given: given, unmount: new(unmount.Target)}
		defer func() { t.unmount.Root.Close() }()
		if !c.failures.Check(e.op, given.Path, c.resolve(t)) && ctx.Err() != nil {
			break
		}
		c.targets = append(c.targets, t)
	}
	c.inTurn(c.relate, c.resolveKept, func() { work(c) })
	return c.failures.Err(c.name, newError)
}

// inTurn ends at the first step that has a failure.
func (c *call) inTurn(steps ...func()) {
	for _, step := range steps {
		if c.failures.Len() == 0 {
			step()
		}
	}
}

func (c *call) tearDown() {
	if finally := c.common.unmounting.Finally; finally != nil {
		defer finally(c.pool, c.name)
	}
	c.inTurn(c.admit, c.guard, c.unmount, c.traceKept, c.verify, c.guardAgain, c.refuseHolders, c.removeLeftovers, c.remove)
}

// admit refuses what no unmount will mend, such as a root on a share. A root on a mount that is to
// go with another root is judged when it is known whether that has gone.
func (c *call) admit() {
	for _, t := range c.targets {
		if !t.covered {
			c.failures.Check("remove", t.path(), c.refusal(t))
		}
	}
}

func (c *call) refusal(t *target) error {
	return t.removal.CheckRoot(t.removal.Root.FSType, t.removal.Root.MountID == c.pool.Namespace.ID.Root.MountID)
}

func (c *call) hasGuards() bool {
	return len(c.common.guards) > 0 || slices.ContainsFunc(c.targets, func(t *target) bool { return len(t.guards) > 0 })
}

func (c *call) guard() {
	c.ask(c.common.guards, c.name)
	for _, t := range c.targets {
		c.ask(t.guards, t.path())
	}
	if c.hasGuards() {
		c.inTurn(c.traceKept)
	}
}

func (c *call) ask(guards []func(context.Context) error, path string) {
	for i := 0; i < len(guards) && c.failures.Len() == 0; i++ {
		err := c.ctx.Err()
		if err == nil {
			err = guards[i](c.ctx)
		}
		switch {
		case err == nil:
		case c.ctx.Err() != nil: // a guard that was cut short has not refused
			c.failures.Add("guard", path, fault.Wrap(fault.New(err, err.Error(), ""), c.ctx.Err()))
		default:
			c.failures.Add("guard", path, fault.Wrap(fault.New(err, "refused: "+err.Error(), ""), ErrGuardRefused))
		}
	}
}

// guardAgain looks once more after the guards, which may have taken their time.
func (c *call) guardAgain() {
	if c.hasGuards() {
		c.inTurn(c.guard, c.lookAgain, c.verify)
	}
}

// newJobs makes one job for each mounter, which is nearly always one for all.
func (c *call) newJobs() []*unmount.Job {
	var groups [][]*unmount.Target
	for _, t := range c.targets {
		i := slices.IndexFunc(groups, func(group []*unmount.Target) bool { return group[0].Config.Mounter.Is(t.unmount.Config.Mounter) })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], t.unmount)
		t.unmount.Config.Mounter = groups[i][0].Config.Mounter // which learns whether it is a fake
	}
	c.jobs = nil
	for _, group := range groups {
		c.jobs = append(c.jobs, unmount.NewJob(c.ctx, &c.failures, group...))
	}
	return c.jobs
}

func (c *call) unmount() {
	c.unmountBegan = time.Now()
	for _, job := range c.newJobs() {
		job.Unmount(func() bool {
			before := c.failures.Len()
			if len(c.jobs) == 1 { // another job may take a mount that this one leaves
				c.spareDependents(job, beforeUnmount)
			}
			return c.failures.Len() > before
		})
		if job.Tree != nil {
			c.leftovers = append(c.leftovers, job.Tree.Deferred()...)
		}
	}
	if len(c.jobs) > 1 {
		c.inTurn(c.lookAgain)
	}
}

// removeLeftovers comes before all other deletion, and ends with a look that finds no mount.
func (c *call) removeLeftovers() {
	if len(c.leftovers) == 0 {
		return
	}
	for _, leftover := range c.leftovers {
		t := c.remover(leftover)
		remove.RunOnDeferred(c.ctx, t.unmount.Pool, t.removal, leftover, &c.failures)
	}
	for _, job := range c.jobs {
		job.AnnounceDetached()
	}
	c.leftovers = nil
	c.inTurn(c.lookAgain, c.verify)
}

// remover returns the target that removes a leftover. An inner one may lie on the very mount that is to go.
func (c *call) remover(leftover mounttree.DeferredMountPoint) *target {
	t := mounttree.Nearest(c.byPath, leftover.Path)
	for t.covered {
		t = t.outer
	}
	return t
}

// remove takes inner roots first, so that each goes by its own options.
func (c *call) remove() {
	before := c.failures.Len()
	for _, job := range c.newJobs() {
		job.AwaitUnmounts()
	}
	if c.failures.Len() > before {
		return
	}
	for _, t := range slices.SortedStableFunc(slices.Values(c.targets), func(a, b *target) int { return b.depth - a.depth }) {
		if c.ctx.Err() != nil && errors.Is(c.failures.Err(c.name, newError), c.ctx.Err()) {
			return // one error says so for all
		}
		c.removeRoot(t)
	}
}
