package cleanup

import (
	"cmp"
	"fmt"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
)

// A keptPath is one that was given to Keep, anywhere in a group.
type keptPath struct {
	absolute string
	below    *member // the root that it was named below, if any
}

// relate works out what the members of a group have to leave to each other.
func (g *group) relate() error {
	if err := g.each(g.members, (*member).findWay); err != nil {
		return err
	}
	for _, m := range g.members {
		for _, absolute := range m.kept {
			g.kept = append(g.kept, keptPath{absolute, m})
		}
		for _, other := range g.members {
			m.respect(other)
		}
	}
	for _, given := range g.common.keep {
		if err := g.keep(given); err != nil {
			return newError(tearDown.op, g.name, fault.New(err, fmt.Sprintf("the path to keep %q: %v", given, err), fault.Hint(err)))
		}
	}
	for _, m := range g.members {
		m.kept = nil
		for _, k := range g.kept {
			m.kept = append(m.kept, k.absolute)
		}
	}
	slices.SortStableFunc(g.members, func(a, b *member) int { return cmp.Compare(a.depth, b.depth) })
	return g.traceKept()
}

func (m *member) findWay() (err error) {
	if m.way, err = rootpath.Follow(m.ctx, m.pool, m.Root.Path); err != nil {
		return newError(tearDown.op, m.given, err)
	}
	if m.Root.Mounted && !m.EmptyMountedRoot {
		clear(m.way.Ends) // that is the mount which is to go, not the root
	}
	return nil
}

func (m *member) holds(path string) bool { return mounttree.Within(path, m.Root.Path) }

// liesIn reports whether the root is where a route ends or below that, by any name.
func (m *member) liesIn(route rootpath.Route) bool {
	if m.Root.Literal {
		return mounttree.Within(m.Root.Path, route.Spelled)
	}
	for entry := range m.way.Entries {
		if route.Ends[entry.Dir] {
			return true
		}
	}
	return m.isAt(route) || slices.ContainsFunc(route.Paths, func(end string) bool { return mounttree.Within(m.Root.Path, end) })
}

func (m *member) isAt(route rootpath.Route) bool {
	for end := range m.way.Ends {
		if route.Ends[end] {
			return true
		}
	}
	return false
}

// respect makes m leave alone what another member keeps of its own root.
func (m *member) respect(other *member) {
	keepsSomething := other.KeepDir || other.EmptyDirsOnly
	if other != m && keepsSomething {
		// Those of its symlinks that lie in m stay, even if both are the same root.
		absolute, _ := rootpath.Absolute(other.given) // it has been resolved
		m.spared = append(m.spared, absolute)
	}
	switch samePath := m.Root.Path == other.Root.Path; {
	case samePath && other.EmptyMountedRoot && !m.EmptyMountedRoot:
		m.Root.Close()
		m.Root, m.way, m.EmptyMountedRoot = other.Root, other.way, true
		fallthrough
	case samePath, m.isAt(other.way):
		m.KeepDir, m.EmptyDirsOnly = m.KeepDir || other.KeepDir, m.EmptyDirsOnly || other.EmptyDirsOnly
	case other.holds(m.Root.Path):
		m.depth++
		m.covered = m.covered || !other.EmptyDirsOnly && !m.KeepDir && !m.EmptyDirsOnly
	}
}

// keep adds a path that the call's own options keep.
func (g *group) keep(given string) error {
	if err := rootpath.Validate(given, rootpath.Rules{}); err != nil {
		return err
	}
	absolute, err := rootpath.Absolute(given)
	if err != nil {
		return err
	}
	k := keptPath{absolute: absolute}
	for _, m := range g.members {
		paths, err := m.spellingsOf(given)
		if err != nil {
			return err
		}
		if m.keptRoute.Paths = append(m.keptRoute.Paths, paths...); len(paths) > 0 {
			k.below = m
		}
	}
	if g.kept = append(g.kept, k); k.below != nil {
		return nil
	}
	route, err := rootpath.Follow(g.ctx, g.pool, absolute)
	if err == nil && !slices.ContainsFunc(g.members, func(m *member) bool { return m.liesIn(route) || slices.ContainsFunc(route.Paths, m.holds) }) {
		return fault.New(fs.ErrInvalid, "it is outside every root", "give its whole path, starting with a root's")
	}
	return err
}

// traceKept follows every kept path as it is now, for every member.
func (g *group) traceKept() error {
	for _, k := range g.kept {
		route, err := rootpath.Follow(g.ctx, g.pool, k.absolute)
		if err != nil {
			return newError("verify", k.absolute, err)
		}
		// As in one Teardown, a symlink that leads up to its own root or above keeps itself alone.
		if k.below == nil || !k.below.liesIn(route) {
			for _, m := range g.members {
				m.excused = m.excused || m.liesIn(route)
			}
		}
	}
	return g.each(g.members, func(m *member) error { return m.traceKeptAgain() })
}
