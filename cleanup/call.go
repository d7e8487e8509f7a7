package cleanup

import (
	"context"
	"errors"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// An entryPoint is what differs between the exported functions before their work starts.
type entryPoint struct {
	op          string
	refused     []string // options
	removesLink bool     // a symlinked root is just a file, unless something is to be kept
	layersOnly  bool     // nothing is unmounted but the root and what is inside it
}

// A call is one of those functions at work.
type call struct {
	*config
	ctx   context.Context
	pool  *worker.Pool
	given string
	kept  []string // the paths to keep, absolute but otherwise as given

	layersOnly bool
	tree       *mounttree.Tree // as the last look saw it
}

// do resolves the root, once for all steps, and runs work.
func (e entryPoint) do(ctx context.Context, path string, opts []Option, work func(*call) error) error {
	cfg, err := newConfig(opts, e.refused)
	if err != nil {
		return newError(e.op, path, err)
	}
	c := &call{config: cfg, ctx: ctx, given: path, layersOnly: e.layersOnly}
	if c.pool, err = worker.Open(cfg.unmounting.StallTimeout); err != nil {
		return newError(e.op, path, err)
	}
	defer c.pool.Close()
	defer func() { c.Root.Close() }()
	if err := c.resolve(e); err != nil {
		return newError(e.op, path, err)
	}
	return work(c)
}

func (c *call) resolve(e entryPoint) (err error) {
	rules := rootpath.Rules{
		Follow: c.followRoot, KeepsMount: c.EmptyMountedRoot, Faked: c.hasMounter(),
		LinkAlone: e.removesLink && !c.KeepDir && len(c.keep) == 0,
	}
	if c.Root, err = rootpath.Resolve(c.ctx, c.pool, c.given, rules); err != nil {
		return err
	}
	if c.Root.Link {
		return rootpath.ErrLink
	}
	return c.resolveKept()
}

func (c *call) guard() error {
	for _, check := range c.guards {
		err := c.ctx.Err()
		if err == nil {
			err = check(c.ctx)
		}
		switch {
		case err == nil:
		case c.ctx.Err() != nil: // a guard that was cut short has not refused
			return newError("guard", c.Root.Path, fault.Wrap(err, c.ctx.Err()))
		default:
			return newError("guard", c.Root.Path, fault.Wrap(fault.New(err, "refused: "+err.Error(), ""), ErrGuardRefused))
		}
	}
	if len(c.guards) == 0 {
		return nil
	}
	return c.traceKeptAgain()
}

func (c *call) guardAndRemove() error {
	if err := c.guard(); err != nil {
		return err
	}
	return c.remove()
}

func (c *call) remove() error {
	request := c.Request
	request.Describe = describeRemoval
	if len(c.listeners) > 0 {
		request.OnEvent = c.emit
	}
	return remove.Run(c.ctx, c.pool, request)
}

func describeRemoval(path string, cause error) error { return newError("remove", path, cause) }

// interrupted reports whether err says that a step did not get to its end.
func (c *call) interrupted(err error) bool {
	return err != nil && (c.ctx.Err() != nil || errors.Is(err, fault.ErrInFlight) || errors.Is(err, errors.ErrUnsupported))
}
