package unmount

import (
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
			other, queued = yieldTo(&work, j, others)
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

// yieldTo returns the work that an attempt has to wait for, if any. queued is set if that
// has nothing to do with its mount, and only means that too many threads are blocked.
func yieldTo(work *worker.Work, j job, others []*worker.Entry) (_ *worker.Entry, queued bool) {
	var rival, inShare, inTree *worker.Entry
	var blockedInShare, blockedInTree int
	for _, other := range others {
		if other.Mount.Path == "" {
			continue // a lookup or a removal
		}
		// Unmounts at one site must not overlap. The first can take the second's mount, whose
		// mark then lands on the layer beneath, for a third to take unchecked. One whose mount
		// has left the table is only flushing, or is about to find that out.
		listed := j.tree.Table.Lists(other.Mount)
		sameSite := other.Name == work.Name && listed && (other.Site == work.Site || other.Mount.Is(&work.Mount))
		if sameSite && (other.Mode == work.Mode || !j.overtakes && rival == nil) {
			rival = other
		}
		if other.Task.Silence() < worker.Patience {
			continue
		}
		if work.Via != 0 && other.Via == work.Via && listed {
			inShare, blockedInShare = older(inShare, other), blockedInShare+1
		}
		if mounttree.Within(other.Mount.Path, work.Root) {
			inTree, blockedInTree = older(inTree, other), blockedInTree+1
		}
	}
	switch onShare := work.Via != 0 || work.Mount.IsNetwork(); {
	case rival != nil:
		return rival, false
	case blockedInShare >= blockedPerShare:
		return inShare, true
	case blockedInTree >= blockedPerTree, blockedInTree >= blockedOnShares && onShare && !j.overtakes && !j.cut:
		return inTree, true
	}
	return nil, false
}

func older(a, b *worker.Entry) *worker.Entry {
	if a != nil && a.Task.Silence() >= b.Task.Silence() {
		return a
	}
	return b
}

func explainYield(other *worker.Entry, queued bool) error {
	err := other.Task.Blocked(nil)
	if !queued {
		return err
	}
	return fault.New(err, "it was not tried, since too many others are blocked; at "+fault.Quote(other.Mount.Path)+" "+err.Error(), fault.Hint(err))
}
