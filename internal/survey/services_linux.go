package survey

// This file saves reading most of a sandboxed service's mount table. A systemd unit with PrivateTmp= has
// a copy of every mount of the host, but such a mount stops a deletion only while it is used. So the
// rest of the table cannot matter once every mount that the service uses has been read.

import (
	"slices"
	"strings"
	"sync/atomic"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// longTable is the number of mounts from which a look at a service's processes costs less than the table.
const longTable = 256

// enoughOf returns the test by which the read of v's table may stop early. The test is made once.
func (r *removal) enoughOf(v *view) func([]mounttree.Mount) bool {
	tested := false
	return func(soFar []mounttree.Mount) bool {
		if tested || len(soFar) < longTable {
			return false
		}
		tested = true
		table := mounttree.NewTable(soFar)
		r.testing.Lock()
		defer r.testing.Unlock()
		return !r.survey.isHostWide(v) && r.survey.hasRootOfInit(table) && !r.kernelMayUseAnEntry() && r.usesOnly(v, table)
	}
}

// kernelMayUseAnEntry reports whether a loop device, a swap file or the like has a path in a root. Such
// a reference would keep a mount in use without any process.
func (r *removal) kernelMayUseAnEntry() (found bool) {
	r.survey.eachKernelReference(func(path string, _ Holder) { found = found || len(r.roots.atPath(path)) > 0 })
	return found
}

// usesOnly reports whether the processes of v's namespace are seen to use only mounts that are known:
// those of the caller's table, of PID 1's, and those in part that are listed with all the mounts above.
func (r *removal) usesOnly(v *view, part *mounttree.Table) bool {
	s := r.survey
	isKnown := func(id uint64) bool {
		n := part.Node(id)
		for n != nil && n.Parent != nil {
			n = n.Parent
		}
		return n != nil && n.Path == "/" || s.own.table.Node(id) != nil && !r.ownIsOld || s.init != s.own && s.init.table.Node(id) != nil
	}
	var usesOthers atomic.Bool
	views := slices.DeleteFunc(slices.Clone(s.views), func(other *view) bool { return other.namespaceKey != v.namespaceKey })
	// A process that is slow to answer only means that the table is read after all.
	unseen := s.eachReference(views, worker.BlockedAfter, func(proc *procfs, _ *view, _ thread, ref reference) {
		if !usesOthers.Load() && !strings.HasPrefix(ref.path, "mnt:[") {
			proc.identify(&ref)
			usesOthers.CompareAndSwap(false, !isKnown(ref.mountID))
		}
	})
	return len(unseen) == 0 && !usesOthers.Load()
}
