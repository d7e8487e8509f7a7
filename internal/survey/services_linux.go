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
const longTable = 128

// isEnough is the enoughFunc of a removal. It makes its test once, when the table turns out to be long.
func (r *removal) isEnough(v *view, soFar []mounttree.Mount) bool {
	if len(soFar) != longTable || v.isHostWide {
		return false
	}
	part := mounttree.NewTable(soFar)
	r.testing.Lock()
	defer r.testing.Unlock()
	return r.hasRootOfInit(part) && !r.kernelMayUseAnEntry() && r.usesOnly(v, part)
}

// kernelMayUseAnEntry reports whether a loop device, a swap file or the like has a path in a root. Such
// a reference would keep a mount in use without any process.
func (r *removal) kernelMayUseAnEntry() (found bool) {
	r.eachKernelReference(func(path string, _ Holder) { found = found || len(r.byPath.find(path)) > 0 })
	return found
}

// usesOnly reports whether the processes of v's namespace are seen to use only mounts that are known:
// those of the caller's table, of PID 1's, and those in part that are listed with all the mounts above.
func (r *removal) usesOnly(v *view, part *mounttree.Table) bool {
	isKnown := func(id uint64) bool {
		n := part.Node(id)
		for n != nil && n.Parent != nil {
			n = n.Parent
		}
		return n != nil && n.Path == "/" || r.own.Node(id) != nil && !r.own.isOld || r.init.Node(id) != nil && !r.init.isOld
	}
	var usesOthers atomic.Bool
	views := slices.DeleteFunc(slices.Clone(r.views), func(other *view) bool { return other.namespaceKey != v.namespaceKey })
	// A process that is slow to answer only means that the table is read after all.
	unseen := r.eachReference(views, worker.BlockedAfter, func(p *reader, _ *thread, ref reference) {
		if !usesOthers.Load() && !strings.HasPrefix(ref.path, "mnt:[") {
			p.identify(&ref)
			usesOthers.CompareAndSwap(false, !isKnown(ref.mountID))
		}
	})
	return len(unseen) == 0 && !usesOthers.Load()
}
