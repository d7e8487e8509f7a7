package remove

import (
	"slices"

	"github.com/teardown/teardown/internal/sys"
)

// This file makes a removal parallel. A helper is an extra walker, on a worker of its own, that takes
// subdirectories from the queue of the directory in which it was started.

// maxHelpers is the most helpers that one removal runs at a time, so eight walkers share a removal.
// Sixteen walkers were no faster on two cores. The limit does not depend on the number of cores,
// because rmdir mostly waits for the disk. Each walker holds at most seven descriptors.
const maxHelpers = 7

// helperSlots is a semaphore that makes all removals of the process share 16 helper threads. No
// removal waits for a slot: a walker that finds none free does the work itself.
var helperSlots = make(chan struct{}, 16)

// maybeStartHelper starts a helper in the current directory if a slot is free. A dry run uses no helpers,
// because its events must come in depth-first order. Nor does the removal of a deferred mount point,
// because helpers run in the caller's mount namespace and not in its copy.
func (w *walker) maybeStartHelper() {
	if w.DryRun || w.isDeferred || !w.acquireHelperSlot() {
		return
	}
	// The helper needs a descriptor of its own, because this walker closes its own when it goes deeper.
	base := *w.dir
	var err error
	if base.fd, err = sys.Dup(base.fd); err != nil {
		w.releaseHelperSlot()
		return
	}
	base.helpers.Add(1)
	w.pool.Go(w.newWalker(base, slices.Clone(w.path)).runAsHelper)
}

// runAsHelper removes the queued subdirectories of the helper's base directory until none is left.
//
// namespaceErr is set if the worker could not enter the caller's mount namespace. The helper then
// leaves all the work to the walker that started it, because from another namespace rmdir would
// succeed on the caller's mount points and detach their mounts.
func (w *walker) runAsHelper(namespaceErr error) {
	defer w.base.helpers.Done()
	defer w.releaseHelperSlot()
	defer w.base.fd.Close()
	for namespaceErr == nil && !w.stopped() {
		name, _ := w.base.takeSubdir()
		if name == "" {
			return
		}
		w.removeTree(name)
	}
}

// acquireHelperSlot reserves room for one more helper, both in this removal and in the process, and
// reports whether there was room. It never blocks.
func (r *removal) acquireHelperSlot() bool {
	if r.helperCount.Add(1) <= maxHelpers {
		select {
		case helperSlots <- struct{}{}:
			return true
		default:
		}
	}
	r.helperCount.Add(-1)
	return false
}

func (r *removal) releaseHelperSlot() {
	<-helperSlots
	r.helperCount.Add(-1)
}
