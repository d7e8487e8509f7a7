package unmount

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/mounttree"
)

// These are the kinds of event that listeners receive. mount.EventKind documents them.
const (
	Unmounted      = "unmounted"
	Detached       = "detached"
	Forced         = "forced"
	Retrying       = "retrying"
	InFlight       = "in flight"
	PropagationCut = "propagation cut"
	CopyLeft       = "copy left"
)

func (j *Job) hasListeners() bool {
	return slices.ContainsFunc(j.Targets, func(t *Target) bool { return len(t.Config.Listeners) > 0 })
}

// emit sends an event to each of the target's listeners, on the calling goroutine.
func (t *Target) emit(kind string, m mounttree.Mount, err error) {
	for _, listen := range t.Config.Listeners {
		listen(kind, m, err)
	}
}

func (r *record) emit(kind string, err error) { r.target.emit(kind, r.node.Mount, err) }

// announce sends the events for an unmount whose outcome has just been stored in its record.
func (l *loop) announce(a *attempt) {
	// MNT_FORCE aborts the pending requests even if umount2 then fails with EBUSY. See the call of
	// umount_begin in do_umount in fs/namespace.c.
	if a.mode.Force && (a.gone || errors.Is(a.err, syscall.EBUSY)) {
		a.emit(Forced, a.err)
	}
	switch {
	case a.gone && a.mode.Detach:
		// MNT_DETACH has also detached every mount inside this mount.
		a.node.Walk(func(n *mounttree.Node) {
			if inner := l.records[n.ID]; inner != nil && inner.node == n && !inner.gone {
				inner.gone = true
				inner.emit(Detached, nil)
			}
		})
		a.emit(Detached, nil)
	case a.gone && !a.mode.Force:
		a.emit(Unmounted, nil)
	case a.retriesBusy:
		a.emit(Retrying, a.err)
	}
}

// A twinPair is a mount in the tree, and a mount outside the tree to which its unmount could
// propagate. After "mount --rbind /dev /sandbox/dev", inside is /sandbox/dev/pts and outside is
// /dev/pts.
type twinPair struct {
	outside, inside mounttree.Mount
	target          *Target // the target that the inside mount belongs to
}

// twinPairs holds the pairs that may get a CopyLeft event, by the ID of the outside mount. It stays
// empty unless the caller listens for events.
type twinPairs map[uint64]twinPair

// remember adds the pairs of the job's tree. earlier has the mounts of the previous listing, which may
// have been too partial to show their twins.
func (pairs twinPairs) remember(j *Job, earlier []*mounttree.Node) {
	if j.hasListeners() {
		j.Tree.EachOutsideTwin(earlier, func(outside mounttree.Mount, inside *mounttree.Node) {
			if pairs[outside.ID].outside.Path != outside.Path {
				pairs[outside.ID] = twinPair{outside, inside.Mount, j.targetOf(inside)}
			}
		})
	}
}

// announceRemaining sends a CopyLeft event for each outside mount that is still in table, although
// its twin inside the tree has been unmounted.
func (pairs twinPairs) announceRemaining(table *mounttree.Table) {
	byOutside := func(a, b twinPair) int { return compareMounts(a.outside, b.outside) }
	for _, pair := range slices.SortedFunc(maps.Values(pairs), byOutside) {
		if table.Contains(pair.outside) && !table.Contains(pair.inside) {
			pair.target.emit(CopyLeft, pair.outside, nil)
		}
	}
}

// NoteDetached is for the mounts that Unmount left in place and that the caller has since detached by
// removing their mount points. It updates utab. It sends Detached for each mount of the tree that has left
// the mount table, and CopyLeft for each of their twins outside the tree that is still mounted.
func (j *Job) NoteDetached() {
	j.forgetInUtab(new(mounttree.Table)) // No hidden mount is left, so lookups tell what is still mounted.
	if !j.hasListeners() {
		return
	}
	table, err := j.ReadTable()
	if err != nil {
		return // The caller lists the mounts next, and reports the error if that fails too.
	}
	for _, n := range j.Tree.UnmountOrder {
		if !table.Contains(n.Mount) {
			j.targetOf(n).emit(Detached, n.Mount, nil)
		}
	}
	pairs := twinPairs{}
	pairs.remember(j, nil)
	pairs.announceRemaining(table)
}

// compareMounts orders mounts by path and then by ID, so that events come in a repeatable order.
func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
