package kernel

import (
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Look returns at least what the scope asks for, by the cheapest way that is sure to show
// it, and says how much that is. Only the table's cost grows much with the rest of the host.
func Look(t *worker.Task, s Scope) ([]mounttree.Mount, Depth, error) {
	if s.Depth < Everything {
		mounts, sure := probeRoot(t, s.Root, s.KeepRoot)
		inSight := mounts[:max(len(mounts)-1, 0)]
		switch {
		case !sure:
		case len(inSight) == 0:
			return nil, Surroundings, nil
		case s.Sources && slices.ContainsFunc(inSight, func(m mounttree.Mount) bool { return m.Source == "" }):
		case s.Depth == InSight:
			return mounts, InSight, nil
		case s.Depth == Subtree && !slices.ContainsFunc(inSight, func(m mounttree.Mount) bool { return !standsAlone(t, m) }):
			return mounts, Subtree, nil
		}
	}
	mounts, err := identifiedTable(t, s.Root)
	return mounts, Everything, err
}
