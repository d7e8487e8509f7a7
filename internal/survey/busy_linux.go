package survey

// This file names the holders of a busy mount, for an error message.

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// namingTimeout limits the surveys of FindHolders and FindClaims, which only name holders.
const namingTimeout = time.Second

// A busyQuery is one call of FindHolders.
type busyQuery struct {
	mounts []mounttree.Mount
	// sources has, by mount ID, the findings that the surveys are filling in for that mount. unlisted has
	// the mounts that are not in the kernel's table. resultsMu guards both.
	sources  map[uint64][]*Finding
	unlisted map[uint64]bool
}

var busyQueries worker.Shared[*busyQuery]

// FindHolders returns the holders of each busy mount, keyed by mount ID. They include the users of
// the mount's propagated copies in other mount namespaces, because the kernel refuses an unmount if a
// copy that would be unmounted by propagation is busy.
//
// The survey reads /proc and /sys and sends no request to the mounts' filesystems, so a hung server
// does not block it. After namingTimeout, FindHolders returns the holders found so far.
func FindHolders(ctx context.Context, pool *worker.Pool, busy []mounttree.Mount) map[uint64]Finding {
	if len(busy) == 0 {
		return nil
	}
	q := &busyQuery{mounts: busy, sources: map[uint64][]*Finding{}, unlisted: map[uint64]bool{}}
	incomplete := runWithTimeout(ctx, pool, func(t *worker.Task) error {
		return busyQueries.Ask(t, q, newSurvey(t).answerBusy)
	})
	byID := map[uint64]Finding{}
	withResults(func() {
		for _, m := range busy {
			found := Finding{Searched: !q.unlisted[m.ID]}
			for _, source := range append(q.sources[m.ID], &incomplete) {
				found.Add(*source)
			}
			byID[m.ID] = found
		}
	})
	return byID
}

// runWithTimeout runs a survey for at most namingTimeout. If the survey fails or does not finish, the
// result has a limitation that says so.
func runWithTimeout(ctx context.Context, pool *worker.Pool, run func(*worker.Task) error) Finding {
	ctx, cancel := context.WithTimeout(ctx, namingTimeout)
	defer cancel()
	switch err := pool.Run(ctx, run); {
	case err == nil:
		return Finding{}
	case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
		// Either the caller's context has ended, or the host has too many processes (over 10,000).
		return Finding{Limitations: []string{"the scan's time ran out"}}
	default:
		return Finding{Limitations: []string{"the scan failed: " + err.Error()}}
	}
}

// answerBusy picks each busy mount and its copies, and looks at every process: one may have inherited
// a descriptor from another namespace.
func (s *survey) answerBusy(queries []*busyQuery) error {
	if _, err := s.readOwnTable(); err != nil {
		return err
	}
	// An unmount propagates only if the parent mount is shared. propagating has those mounts and their
	// parents, and askers the queries that each busy mount is in.
	propagating := map[uint64]mounttree.Mount{}
	askers := map[uint64][]*busyQuery{}
	for _, q := range queries {
		for _, m := range q.mounts {
			if !s.own.table.Contains(m) {
				withResults(func() { q.unlisted[m.ID] = true })
				continue
			}
			askers[m.ID] = append(askers[m.ID], q)
			if n := s.own.table.Node(m.ID); n.Parent != nil && n.Parent.PeerGroup != 0 {
				propagating[n.ID] = n.Mount
				propagating[n.ParentID] = n.Parent.Mount
			}
		}
	}
	if len(askers) == 0 {
		return nil
	}
	s.listThreads()
	s.noteHiddenProcesses()
	s.pickTwins(s.own, s.own.table, askers)
	if len(propagating) > 0 {
		s.readOtherTables(nil)
		for _, v := range s.views {
			if v.namespaceKey != s.own.namespaceKey {
				s.pickTwins(v, withMounts(v.table, propagating), askers)
			}
		}
	}
	s.findUsers(s.views, worker.BlockedAfter)
	return s.proc.result()
}

// withMounts returns a table with the mounts of table and of extra. Mount IDs and peer group IDs mean
// the same in every namespace. So once the caller's mounts and their parents are added to another
// namespace's table, SelfAndTwins finds their propagated copies in it.
func withMounts(table *mounttree.Table, extra map[uint64]mounttree.Mount) *mounttree.Table {
	var mounts []mounttree.Mount
	for n := range table.Nodes() {
		mounts = append(mounts, n.Mount)
	}
	return mounttree.NewTable(slices.AppendSeq(mounts, maps.Values(extra)))
}

// pickTwins picks the mounts of v that an unmount of a busy mount would take, as table shows them.
func (s *survey) pickTwins(v *view, table *mounttree.Table, askers map[uint64][]*busyQuery) {
	for id, queries := range askers {
		if table.Node(id) == nil {
			continue
		}
		for _, twin := range table.SelfAndTwins(table.Node(id)) {
			if v.table.Node(twin.ID) == nil {
				continue
			}
			p := s.users.pick(v, twin)
			withResults(func() {
				for _, q := range queries {
					q.sources[id] = append(q.sources[id], &p.all, s.users.limitations)
				}
			})
		}
	}
}
