package cleanup

import (
	"context"
	"errors"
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
}

// A call is one of those functions at work.
type call struct {
	*config
	ctx   context.Context
	pool  *worker.Pool
	given string
	kept  []string // the paths to keep, absolute but otherwise as given
	// keptRoute is all that they have ever led through during the call.
	keptRoute rootpath.Route
	// spared are the roots of other targets, which are left to those.
	spared []string

	tree *mounttree.Tree // as the last look saw it
	// leftovers are the mount points whose mounts the unmount has left to their removal.
	leftovers []mounttree.Leftover
	// retryUntil is when the budget for busy mounts has run out.
	retryUntil time.Time
}

// do resolves the root, once for all steps, and runs work.
func (e entryPoint) do(ctx context.Context, path string, opts []Option, work func(*call) error) error {
	cfg, err := e.newConfig(opts)
	if err != nil {
		return newError(e.op, path, err)
	}
	c := &call{config: cfg, ctx: ctx, given: path}
	if c.pool, err = worker.Open(cfg.unmounting.StallTimeout); err != nil {
		return newError(e.op, path, err)
	}
	defer c.pool.Close()
	defer func() { c.Root.Close() }()
	if err := c.resolve(e); err != nil {
		return newError(e.op, path, err)
	}
	if finally := cfg.unmounting.Finally; finally != nil {
		defer finally(c.pool, c.Root.Path)
	}
	return work(c)
}

func (c *call) resolve(e entryPoint) (err error) {
	rules := rootpath.Rules{
		Follow: c.followRoot || c.emptyIfPlaced, KeepsMount: c.EmptyMountedRoot || c.emptyIfPlaced, Faked: c.hasMounter(),
		LinkAlone: e.neverUnmounts && !c.KeepDir && len(c.keep) == 0, AnyLink: c.unmounting.AsMountUtils,
		InMemory: c.unmounting.InMemory, Deletes: true,
	}
	if c.Root, err = rootpath.Resolve(c.ctx, c.pool, c.given, rules); err != nil {
		return err
	}
	if c.Root.Link {
		return c.errLink()
	}
	if c.emptyIfPlaced {
		listed, err := unmount.IsMounted(c.ctx, c.pool, c.unmountRequest())
		if err != nil {
			return err
		}
		if listed || c.Root.Mounted || c.Root.Followed {
			c.KeepDir, c.EmptyMountedRoot = true, true
		}
	}
	// This comes before the unmount, which would take /dev/pts from /dev.
	if fstype := c.Root.FSType(); c.EmptyMountedRoot && mounttree.IsKernelInterface(fstype) {
		return remove.ErrKernelInterface(fstype)
	}
	return c.resolveKept()
}

func (c *call) errLink() error {
	if c.KeepDir || len(c.keep) > 0 {
		return rootpath.ErrLink
	}
	return fault.New(rootpath.ErrLink, rootpath.ErrLink.Error(),
		"pass FollowRoot to unmount and remove its target, which others may share, or remove the link alone with SafeRemoveAll")
}

func (c *call) guard() error {
	if err := ask(c.ctx, c.guards, c.Root.Path); err != nil || len(c.guards) == 0 {
		return err
	}
	return c.traceKeptAgain()
}

func ask(ctx context.Context, guards []func(context.Context) error, path string) error {
	for _, check := range guards {
		err := ctx.Err()
		if err == nil {
			err = check(ctx)
		}
		switch {
		case err == nil:
		case ctx.Err() != nil: // a guard that was cut short has not refused
			return newError("guard", path, fault.Wrap(fault.New(err, err.Error(), ""), ctx.Err()))
		default:
			return newError("guard", path, fault.Wrap(fault.New(err, "refused: "+err.Error(), ""), ErrGuardRefused))
		}
	}
	return nil
}

func (c *call) removal() remove.Request {
	request := c.Request
	request.Describe = describeRemoval
	if len(c.listeners) > 0 {
		request.OnEvent = c.emit
	}
	return request
}

func (c *call) remove() error { return remove.Run(c.ctx, c.pool, c.removal()) }

func describeRemoval(path string, cause error) error { return newError("remove", path, cause) }

// interrupted reports whether err says that a step did not get to its end.
func (c *call) interrupted(err error) bool {
	return err != nil && (c.ctx.Err() != nil || errors.Is(err, fault.ErrInFlight) || errors.Is(err, errors.ErrUnsupported))
}
