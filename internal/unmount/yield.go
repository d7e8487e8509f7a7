package unmount

import (
	"cmp"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Each blocked attempt keeps a thread. These bound them, however often the call is made.
const (
	// blockedPerShare takes a share for dead. One would do, but may be a flush or one hung name.
	blockedPerShare = kernelRunners
	// blockedOnShares leaves room for local mounts, and for force and detach.
	blockedOnShares = 24
	blockedPerTree  = 40
)

// register enters an attempt in the registry. If it has to yield to a blocked one instead,
// it says so in r and returns an error.
func (rs *runners) register(t *worker.Task, j job, r *result) error {
	work := worker.Work{Name: "unmount", Owner: rs.request.Owner, Mount: j.node.Mount, Mode: j.mode, Site: j.node.SharedSite(), Root: j.tree.Root()}
	if j.cut {
		work.Name = "cut"
	}
	if via := j.node.Via(); via != nil {
		work.Via = via.ID
	}
	for t.Err() == nil {
		var queued bool
		other := t.Register(work, func(others []*worker.Entry) (other *worker.Entry) {
			if other = j.rival(&work, others); other == nil {
				other, queued = j.crowd(&work, others), true
			}
			return other
		})
		if other == nil {
			return nil
		}
		if silence := other.Task.Silence(); silence >= rs.pool.Patience() {
			r.blocked, r.yielded, r.queued = silence, true, queued
			return explainYield(other, queued)
		}
		t.Beat() // to wait for a healthy attempt is not to be blocked
		select {
		case <-other.Ended():
		case <-time.After(rs.pool.Tick()):
		case <-t.Done():
		}
	}
	return t.Err()
}

// rival returns the attempt at the same site, if there is one. Two must not overlap: the
// first can take the second's mount, whose mark then lands on the layer beneath, for a third
// to take unchecked. One whose mount has left the table is flushing, or about to find that out.
func (j job) rival(work *worker.Work, others []*worker.Entry) (rival *worker.Entry) {
	for _, other := range others {
		sameSite := other.Site == work.Site || other.Mount.Is(&work.Mount) // System() knows no sites
		if other.Name != work.Name || !sameSite || !j.tree.Table.Lists(other.Mount) {
			continue
		}
		if other.Mode == work.Mode {
			return other
		} else if !j.overtakes {
			rival = other
		}
	}
	return rival
}

// crowd returns the oldest of the blocked attempts, if they are too many to risk another.
func (j job) crowd(work *worker.Work, others []*worker.Entry) *worker.Entry {
	var inShare, inTree []*worker.Entry
	for _, other := range others {
		if other.Mount.Path == "" || other.Task.Silence() < worker.Patience {
			continue
		}
		if work.Via != 0 && other.Via == work.Via && j.tree.Table.Lists(other.Mount) {
			inShare = append(inShare, other)
		}
		if mounttree.Within(other.Mount.Path, work.Root) {
			inTree = append(inTree, other)
		}
	}
	limit := blockedPerTree
	if (work.Via != 0 || work.Mount.IsNetwork()) && !j.overtakes && !j.cut {
		limit = blockedOnShares
	}
	switch {
	case len(inShare) >= blockedPerShare:
		return slices.MaxFunc(inShare, bySilence)
	case len(inTree) >= limit:
		return slices.MaxFunc(inTree, bySilence)
	}
	return nil
}

func bySilence(a, b *worker.Entry) int { return cmp.Compare(a.Task.Silence(), b.Task.Silence()) }

func explainYield(other *worker.Entry, queued bool) error {
	err := other.Task.Blocked(nil)
	if !queued {
		return err
	}
	return fault.New(err, "it was not tried, since too many others are blocked; at "+fault.Quote(other.Mount.Path)+" "+err.Error(), fault.Hint(err))
}
