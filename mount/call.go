package mount

import (
	"context"
	"errors"
	"path"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/handoff"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A call is what every entry point starts from: its options, its workers and its
// resolved root.
type call struct {
	*config
	ctx     context.Context
	pool    *worker.Pool
	root    rootpath.Root
	cleanup *handoff.Call // nil unless package cleanup is calling
}

// questionOptions are those that IsMountPoint and Refs take.
var questionOptions = []string{handoff.FollowRoot, handoff.WithMounter, handoff.StallTimeout}

func beginOnTree(ctx context.Context, root string, opts []Option) (*call, error) {
	c, err := begin(ctx, root, opts, rootpath.Rules{})
	if err == nil && c.root.Link {
		c.end()
		return nil, rootpath.ErrLink
	}
	return c, err
}

func begin(ctx context.Context, given string, opts []Option, rules rootpath.Rules) (*call, error) {
	var only []string
	if rules.ReadOnly {
		only = questionOptions
	}
	cfg, err := newConfig(opts, only)
	if err != nil {
		return nil, err
	}
	rules.Follow, rules.KeepsMount, rules.Faked = cfg.followRoot, cfg.keepRoot, cfg.other != nil
	if err := rootpath.Validate(given, rules); err != nil {
		return nil, err
	}
	if cfg.other == nil && !kernel.Supported {
		return nil, errors.ErrUnsupported
	}
	c := &call{config: cfg}
	if c.pool, err = worker.Open(cfg.stallTimeout); err != nil {
		return nil, err
	}
	if c.cleanup, c.ctx = handoff.Take(ctx); c.cleanup != nil {
		c.root = c.cleanup.Root
	} else if c.root, err = rootpath.Resolve(ctx, c.pool, given, rules); err != nil {
		c.pool.Close()
		return nil, err
	}
	return c, nil
}

func (c *call) end() {
	if c.cleanup == nil {
		c.root.Close()
	}
	c.pool.Close()
}

// readTable asks the mounter, and returns the root as the table spells it.
func (c *call) readTable() (table *mounttree.Table, root string, err error) {
	return c.readTableAnd(func(*worker.Task) error { return nil })
}

func (c *call) readTableAnd(then func(*worker.Task) error) (table *mounttree.Table, root string, err error) {
	query := Query{Root: c.root.Path, Mode: Mode{Detach: c.detach != Never, Force: c.force != Never}}
	var mounts []mounttree.Mount
	err = c.pool.Do(c.ctx, worker.Job{Name: "list " + query.Root, Owner: c.owner, Run: func(t *worker.Task) (err error) {
		if mounts, err = c.list(t, query); err != nil {
			return err
		}
		return then(t)
	}})
	if err != nil {
		return nil, "", err
	}
	table = mounttree.Link(mounts)
	if c.other == nil {
		return table, c.root.Path, nil
	}
	return table, c.spellingIn(mounts), checkListing(table, mounts)
}

// spellingIn serves a fake that was told of /var/run/x where that is /run/x.
func (c *call) spellingIn(mounts []mounttree.Mount) string {
	spelling := c.root.Path
	for _, m := range mounts {
		if mounttree.Within(m.Path, c.root.Path) {
			return c.root.Path
		} else if mounttree.Within(m.Path, c.root.Spelled) {
			spelling = c.root.Spelled
		}
	}
	return spelling
}

func checkListing(table *mounttree.Table, mounts []mounttree.Mount) error {
	for _, m := range mounts {
		if !path.IsAbs(m.Path) || path.Clean(m.Path) != m.Path {
			return fault.Invalid("the mounter listed a path that is not absolute and clean: " + fault.Quote(m.Path))
		}
	}
	return require(table.Distinct(), "the mounter listed two mounts with the same ID")
}

// readTree confirms the root after the read: the table knows paths alone, and by now
// the root's may be another directory's.
func (c *call) readTree() (*mounttree.Tree, error) {
	var replaced bool
	table, root, err := c.readTableAnd(func(t *worker.Task) error {
		err := c.root.Confirm(t)
		if replaced = errors.Is(err, rootpath.ErrReplaced); replaced {
			return nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	tree := c.selectFrom(table, c.selection(root))
	// If somebody has unmounted what held the root, its mounts have gone with that.
	if replaced && (len(tree.Order) > 0 || table.Node(c.root.Mount()) != nil) {
		return nil, rootpath.ErrReplaced
	}
	if c.cleanup != nil && c.other != nil {
		c.cleanup.Tree = tree
	}
	return tree, nil
}

func (c *call) selectFrom(table *mounttree.Table, s mounttree.Selection) *mounttree.Tree {
	if c.cleanup == nil {
		return table.Select(s)
	}
	s.LayersOnly = c.cleanup.LayersOnly
	tree := table.Select(s)
	c.cleanup.Obstacles = tree.Obstacles
	return tree
}

// probeTree finds the tree without the table, or returns nil. If the tree is not
// empty, its mounts may have children that it does not show.
func (c *call) probeTree() (*mounttree.Tree, error) {
	if c.other != nil {
		return nil, nil
	}
	var mounts []mounttree.Mount
	var sure bool
	err := c.pool.Do(c.ctx, worker.Job{Name: "probe " + c.root.Path, Run: func(t *worker.Task) error {
		mounts, sure = kernel.Probe(t, c.root.Path, c.keepRoot)
		sure = sure && c.root.Confirm(t) == nil
		return nil
	}})
	if err != nil || !sure {
		return nil, err
	}
	return c.selectFrom(mounttree.Link(mounts), mounttree.Selection{Root: c.root.Path, KeepRoot: c.keepRoot}), nil
}
