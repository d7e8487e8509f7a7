package mount

import (
	"context"
	"errors"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// A call is what every entry point starts from: its workers, and its options with its
// resolved root.
type call struct {
	pool    *worker.Pool
	request unmount.Request
}

func beginOnTree(ctx context.Context, root string, opts []Option) (*call, error) {
	c, err := begin(ctx, root, opts, unmount.ForTrees, rootpath.Rules{})
	if err == nil && c.request.Root.Link {
		c.end()
		return nil, rootpath.ErrLink
	}
	return c, err
}

func begin(ctx context.Context, given string, opts []Option, use unmount.Use, rules rootpath.Rules) (*call, error) {
	config := unmount.NewConfig()
	for _, opt := range opts {
		if err := config.Apply(unmount.Option(opt), use); err != nil {
			return nil, err
		}
	}
	rules.Follow, rules.KeepsMount, rules.Faked = config.FollowRoot, config.KeepRoot, config.Mounter != nil
	rules.InMemory = config.InMemory
	if err := rootpath.Validate(given, rules); err != nil {
		return nil, err
	}
	if !rules.Faked && !kernel.Supported {
		return nil, errors.ErrUnsupported
	}
	pool, err := worker.Open(config.StallTimeout)
	if err != nil {
		return nil, err
	}
	root, err := rootpath.Resolve(ctx, pool, given, rules)
	if err != nil {
		pool.Close()
		return nil, err
	}
	return &call{pool, unmount.Request{Config: config, Root: root, Describe: newError}}, nil
}

func (c *call) end() {
	c.request.Root.Close()
	c.pool.Close()
}
