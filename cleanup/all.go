package cleanup

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// A Target is one root for [TeardownAll].
type Target struct {
	Path string
	// Options are for this root, on top of the call's. Where both set a time, a When or
	// the mounter, these win.
	Options []Option
}

// TeardownAll is [Teardown] for several roots, of which none is deleted until all are
// unmounted and verified. So a reset that fails on its run directory still has the binaries in
// its data directory. It validates every target, asks the guards, unmounts every one, verifies
// every one, asks the guards again, and only then deletes. Each step is tried on all
// targets before its failures end the call, and each has a retry budget of its own.
//
// Roots may be nested, repeated, or reached through symlinks, which are all resolved at the start.
// What one target keeps, no other unmounts or deletes:
//
//   - A path given to [Keep] stays in every target, and a root inside it is left alone. As an
//     option of the call, it has to lie in some root or hold one.
//   - A root that is only to be emptied stays, with its disk and the symlinks that lead to it.
//   - The files in a root with [EmptyDirsOnly] stay, unless they are in a root inside that.
//
// A root that lies on a mount which another target unmounts goes out of sight with that mount,
// and nothing on it is deleted.
func TeardownAll(ctx context.Context, targets []Target, opts ...Option) error {
	common, err := tearDown.newConfig(opts)
	var pool *worker.Pool
	if err == nil {
		pool, err = worker.Open(common.unmounting.StallTimeout)
	}
	if err != nil {
		return newError(tearDown.op, firstPath(targets), err)
	}
	defer pool.Close()
	g := &group{ctx: ctx, pool: pool, common: common, name: firstPath(targets)}
	defer g.close()
	resolve := func() error { return g.resolve(targets, opts) }
	return inTurn(resolve, g.relate, g.admit, g.guard, g.unmount, g.verify, g.guardAgain, g.removeLeftovers, g.remove)
}

func firstPath(targets []Target) string {
	if len(targets) == 0 {
		return ""
	}
	return targets[0].Path
}

// A group is TeardownAll at work.
type group struct {
	ctx     context.Context
	pool    *worker.Pool
	common  *config
	name    string    // for errors that are about no target in particular
	members []*member // outer roots first
	kept    []keptPath
}

// A member is one target.
type member struct {
	*call
	hasOptions bool
	way        rootpath.Route // to its root
	depth      int            // how many other roots it lies in
	// covered is set if another member verifies and removes its path in any case.
	covered bool
	// excused is set if it has nothing to do: it lies in a kept path, or has gone out of sight.
	excused bool
}

func (g *group) resolve(targets []Target, opts []Option) (failures error) {
	for _, target := range targets {
		cfg, err := tearDown.newConfig(opts, target.Options)
		if err == nil {
			// The call's own guards and kept paths are the group's business.
			cfg.guards, cfg.keep = cfg.guards[len(g.common.guards):], cfg.keep[len(g.common.keep):]
			c := &call{config: cfg, ctx: g.ctx, pool: g.pool.WithLimit(cfg.unmounting.StallTimeout), given: target.Path}
			g.members = append(g.members, &member{call: c, hasOptions: len(target.Options) > 0})
			err = c.resolve(tearDown)
		}
		if err != nil {
			failures = multierr.Append(failures, newError(tearDown.op, target.Path, err))
		}
	}
	return failures
}

func (g *group) close() {
	for _, m := range g.members {
		m.Root.Close()
	}
}

// each goes on past a failure, and reports what several members meet only once.
func (g *group) each(members []*member, step func(*member) error) (failures error) {
	type cause struct {
		op, path  string
		cancelled bool
	}
	namedBy := map[cause]*member{}
	for _, m := range members {
		if m.excused {
			continue
		}
		for _, each := range multierr.Errors(step(m)) {
			failure := new(mount.Error)
			errors.As(each, &failure)
			if c := (cause{failure.Op, failure.Path, errors.Is(each, g.ctx.Err())}); cmp.Or(namedBy[c], m) == m {
				namedBy[c], failures = m, multierr.Append(failures, each)
			}
		}
	}
	return failures
}

// admit refuses now what no unmount will mend, such as a root on a share.
func (g *group) admit() error {
	return g.each(g.members, func(m *member) error {
		err := m.checkRoot()
		if m.covered || errors.Is(err, remove.ErrRootIsMounted) || errors.Is(err, errors.ErrUnsupported) {
			return nil
		}
		return err
	})
}

func (m *member) checkRoot() error {
	request := m.removal()
	request.Describe = verifyFailures().Describe
	return remove.Check(m.ctx, m.pool, request)
}

func (g *group) hasGuards() bool {
	return len(g.common.guards) > 0 || slices.ContainsFunc(g.members, func(m *member) bool { return len(m.guards) > 0 })
}

func (g *group) guard() error {
	if !g.hasGuards() {
		return nil
	}
	err := ask(g.ctx, g.common.guards, g.name)
	for _, m := range g.members {
		if err == nil {
			err = ask(g.ctx, m.guards, m.Root.Path)
		}
	}
	if err != nil {
		return err
	}
	return g.traceKept()
}

// unmount takes outer roots first. Only they can see that a mount deep inside was bound in
// from the host, and spare its twin.
func (g *group) unmount() error {
	failed := map[*member]error{}
	_ = g.each(g.members, func(m *member) error { failed[m] = m.unmount(); return failed[m] })
	return g.each(g.members, func(m *member) error {
		// The options of an inner root may have taken what stopped this one.
		helped := func(inner *member) bool {
			return inner != m && inner.hasOptions && failed[inner] == nil && m.holds(inner.Root.Path)
		}
		if failed[m] != nil && g.ctx.Err() == nil && slices.ContainsFunc(g.members, helped) {
			return m.unmount()
		}
		return failed[m]
	})
}

// verify looks again at each root, since the others have taken their time.
func (g *group) verify() error {
	if err := g.traceKept(); err != nil {
		return err
	}
	return g.each(g.members, func(m *member) error {
		if err := inTurn(m.lookAgain, m.verify); err != nil {
			return err
		}
		// The look lets a replaced root pass only if the mount that it was on has gone. Its path
		// then shows what lay beneath, which is the outer root's to delete.
		err := m.checkRoot()
		if errors.Is(err, remove.ErrRootIsMounted) && m.liesInLeftover(m.Root.Path) {
			return nil
		}
		if m.excused = m.covered && errors.Is(err, rootpath.ErrReplaced); m.excused {
			return nil
		}
		return err
	})
}

func (g *group) guardAgain() error {
	if !g.hasGuards() {
		return nil
	}
	return inTurn(g.guard, g.verify)
}

// removeLeftovers removes none until no root's are in use.
func (g *group) removeLeftovers() error {
	if err := g.each(g.members, (*member).refuseHolders); err != nil {
		return err
	}
	return g.each(g.members, (*member).removeLeftovers)
}

// remove takes inner roots first, so that each goes by its own options.
func (g *group) remove() error {
	innerFirst := slices.SortedStableFunc(slices.Values(g.members), func(a, b *member) int { return cmp.Compare(b.depth, a.depth) })
	return g.each(innerFirst, func(m *member) error { return m.remove() })
}
