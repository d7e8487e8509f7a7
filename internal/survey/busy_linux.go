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

// A busyMount is one of the mounts that FindHolders was given.
type busyMount struct {
	mounttree.Mount
	found Finding // guarded by resultsMu
}

var busyQueries worker.Shared[[]*busyMount]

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
	var query []*busyMount
	for _, m := range busy {
		query = append(query, &busyMount{m, Finding{Searched: true}})
	}
	limitations := runWithTimeout(ctx, pool, func(t *worker.Task) error {
		return busyQueries.Ask(t, query, newSurvey(t).answerBusy)
	})
	byID := map[uint64]Finding{}
	for _, b := range query {
		byID[b.ID] = b.found.snapshot(limitations...)
	}
	return byID
}

// runWithTimeout runs a survey for at most namingTimeout. If the survey fails or does not finish, the
// result is a limitation that says so.
func runWithTimeout(ctx context.Context, pool *worker.Pool, run func(*worker.Task) error) []string {
	ctx, cancel := context.WithTimeout(ctx, namingTimeout)
	defer cancel()
	switch err := pool.Run(ctx, run); {
	case err == nil:
		return nil
	case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
		// Either the caller's context has ended, or the host has too many processes (over 10,000).
		return []string{"the scan's time ran out"}
	default:
		return []string{"the scan failed: " + err.Error()}
	}
}

// answerBusy picks each busy mount and its copies, and looks at every process: one may have inherited
// a descriptor from another namespace.
func (s *survey) answerBusy(queries [][]*busyMount) error {
	if err := s.readOwnTable(); err != nil {
		return err
	}
	var listed []*busyMount
	// An unmount propagates only if the parent mount is shared. propagating has those mounts and their parents.
	propagating := map[uint64]mounttree.Mount{}
	for _, b := range slices.Concat(queries...) {
		if !s.own.Contains(b.Mount) {
			withResults(func() { b.found.Searched = false })
			continue
		}
		listed = append(listed, b)
		s.findings = append(s.findings, &b.found)
		if n := s.own.Node(b.ID); n.Parent != nil && n.Parent.PeerGroup != 0 {
			propagating[n.ID], propagating[n.ParentID] = n.Mount, n.Parent.Mount
		}
	}
	if len(listed) == 0 {
		return nil
	}
	s.listThreads()
	s.noteHiddenProcesses()
	s.pickTwins(s.own, s.own.Table, listed)
	if len(propagating) > 0 {
		s.readOtherTables(neverEnough)
		for _, v := range s.views {
			if v.namespaceKey == s.own.namespaceKey {
				continue
			}
			// Mount IDs and peer group IDs mean the same in every namespace. So once the caller's mounts and
			// their parents are added to another namespace's table, it shows their propagated copies as twins.
			var mounts []mounttree.Mount
			for n := range v.Nodes() {
				mounts = append(mounts, n.Mount)
			}
			s.pickTwins(v, mounttree.NewTable(slices.AppendSeq(mounts, maps.Values(propagating))), listed)
		}
	}
	s.findUsers(s.views, worker.BlockedAfter)
	return s.err()
}

// pickTwins picks the mounts of v that an unmount of a busy mount would take, as table shows them.
func (s *survey) pickTwins(v *view, table *mounttree.Table, busy []*busyMount) {
	for _, b := range busy {
		if n := table.Node(b.ID); n != nil {
			for _, twin := range table.SelfAndTwins(n) {
				if v.Node(twin.ID) != nil {
					s.pick(mount{twin, v}, &b.found)
				}
			}
		}
	}
}
