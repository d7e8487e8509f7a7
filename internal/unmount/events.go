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

// A twinPair is a mount in the tree, and a mount outside the tree to which its unmount could
// propagate. After "mount --rbind /dev /sandbox/dev", inside is /sandbox/dev/pts and outside is
// /dev/pts.
type twinPair struct {
	outside, inside mounttree.Mount
	target          *Target // the target that the inside mount belongs to
}

func (j *Job) hasListeners() bool {
	return slices.ContainsFunc(j.Targets, func(t *Target) bool { return len(t.Config.Listeners) > 0 })
}

// emit sends an event to each of the target's listeners, on the calling goroutine.
func (t *Target) emit(kind string, m mounttree.Mount, err error) {
	for _, listen := range t.Config.Listeners {
		listen(kind, m, err)
	}
}

func (r *record) emit(kind string, err error) { r.target.emit(kind, r.mount, err) }

// announceUnmount sends the events for an unmount whose result has just been stored in the mount's
// record. It also starts the RetryBusy budget at the first EBUSY, whether or not anybody listens.
func (l *unmountLoop) announceUnmount(res result) {
	r := res.attempt.record
	mode := res.attempt.mode
	busy := errors.Is(res.err, syscall.EBUSY)
	// MNT_FORCE aborts the pending requests even if umount2 then fails with EBUSY. See the call of
	// umount_begin in do_umount in fs/namespace.c.
	if mode.Force && (r.history.unmounted || busy) {
		r.emit(Forced, res.err)
	}
	switch {
	case r.history.unmounted && mode.Detach:
		// MNT_DETACH has also detached every mount inside this mount, so mark those as unmounted too.
		res.attempt.node.Walk(func(n *mounttree.Node) {
			if inner := l.recordOf(n); inner != nil && !inner.history.unmounted {
				inner.history.unmounted = true
				inner.emit(Detached, nil)
			}
		})
		r.emit(Detached, nil)
	case r.history.unmounted && !mode.Force:
		r.emit(Unmounted, nil)
	case busy && l.withinRetryBudget(r, r.history.ended):
		r.emit(Retrying, res.err)
	}
}

// rememberTwins notes each mount outside the tree to which an unmount in the tree could propagate,
// for the CopyLeft events at the end. earlier has the mounts of the previous listing, which may have
// been too partial to show their twins.
func (l *unmountLoop) rememberTwins(earlier []*mounttree.Node) {
	if !l.job.hasListeners() {
		return
	}
	l.job.Tree.EachOutsideTwin(earlier, func(outside mounttree.Mount, inside *mounttree.Node) {
		key := keyOf(&outside)
		l.twins[key] = cmp.Or(l.twins[key], twinPair{outside, inside.Mount, l.job.targetOf(inside)})
	})
}

// announceRemainingTwins sends a CopyLeft event for each remembered mount outside the tree that is
// still in table, although its twin inside the tree has been unmounted.
func (l *unmountLoop) announceRemainingTwins(table *mounttree.Table) {
	byOutside := func(a, b twinPair) int { return compareMounts(a.outside, b.outside) }
	for _, pair := range slices.SortedFunc(maps.Values(l.twins), byOutside) {
		if table.Contains(pair.outside) && !table.Contains(pair.inside) {
			pair.target.emit(CopyLeft, pair.outside, nil)
		}
	}
}

// AnnounceDetached sends the events for the mounts that Unmount left in place and that the caller
// has since detached by removing their mount points. It sends Detached for each mount of the tree
// that has left the mount table, and CopyLeft for each of their twins outside the tree that is still
// mounted.
func (j *Job) AnnounceDetached() {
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
	l := &unmountLoop{job: j, twins: map[mountKey]twinPair{}}
	l.rememberTwins(nil)
	l.announceRemainingTwins(table)
}

// compareMounts orders mounts by path and then by ID, so that events come in a repeatable order.
func compareMounts(a, b mounttree.Mount) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.ID, b.ID))
}
