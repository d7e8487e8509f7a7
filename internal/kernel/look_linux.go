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
		if mounts, sure := probeRoot(t, s.Root, s.KeepRoot); sure && len(mounts) == 0 {
			return nil, Surroundings, nil
		} else if sure && suffice(t, s, mounts[:len(mounts)-1]) {
			return mounts, s.Depth, nil
		}
	}
	mounts, err := identifiedTable(t, s.Root)
	return mounts, Everything, err
}

// suffice reports whether the mounts that a probe met are all that the scope asks for.
func suffice(t *worker.Task, s Scope, inSight []mounttree.Mount) bool {
	// Other names, and the peers of a mount that has children, are in the table alone: to ask
	// statmount about every mount takes as long as to read that.
	return s.Depth < Surroundings && !slices.ContainsFunc(inSight, func(m mounttree.Mount) bool {
		t.Beat()
		// A mount's own children stop its unmount, but those of another could be its twins.
		childrenMatter := s.Depth == Subtree || s.Depth == Apart && len(inSight) > 1
		return s.Sources && m.Source == "" ||
			s.Depth > InSight && !coversNothing(m) ||
			childrenMatter && !t.View.IsChildless(m.UniqueID)
	})
}
