package mounttest

import (
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/mount"
)

// Hold makes the mount on path busy until [Mounter.Release] is called, and returns m. It is like
// [Mounter.Busy] with a negative count, but the error of the failed call has holder in its Holders.
// Call Hold again to add another holder. Hold has no effect while the fake has no mount on path itself:
// for a plain file that cleanup.Users is to report, use [Mounter.HoldElsewhere].
func (m *Mounter) Hold(path string, holder mount.Holder) *Mounter {
	return m.setUp(func(ns *namespace) {
		if ns.holders == nil {
			ns.holders = map[string][]survey.Holder{}
		}
		path = mustCleanAbs(path)
		ns.holders[path] = append(ns.holders[path], survey.Holder(holder))
	})
}

// HoldElsewhere makes the file or directory at path a mount point in another mount namespace, such as a
// container's, where holder uses the mount until [Mounter.Release] is called. It returns m. Call
// HoldElsewhere again to add another holder.
//
// The fake does not list that mount, and its own mounts on path can be unmounted. But deleting the entry
// would detach the mount, so package cleanup refuses with EBUSY and names holder, unless it is given
// [mount.Detach]. HoldElsewhere has no effect while nothing exists at path on disk.
func (m *Mounter) HoldElsewhere(path string, holder mount.Holder) *Mounter {
	return m.setUp(func(ns *namespace) {
		path = mustCleanAbs(path)
		// The entry belongs to the filesystem of its directory, whatever is mounted on it.
		dir, _ := mounttree.Split(path)
		n, _ := ns.lookup(dir)
		ns.elsewhere = append(ns.elsewhere, heldEntry{path, n.placeOf(path), survey.Holder(holder)})
	})
}

// Release removes the holders that [Mounter.Hold] and [Mounter.HoldElsewhere] have put on path, and
// returns m.
func (m *Mounter) Release(path string) *Mounter {
	return m.setUp(func(ns *namespace) {
		path = mustCleanAbs(path)
		delete(ns.holders, path)
		ns.elsewhere = slices.DeleteFunc(ns.elsewhere, func(e heldEntry) bool { return e.path == path })
	})
}

// A heldEntry is one call of HoldElsewhere.
type heldEntry struct {
	path string
	place
	holder survey.Holder
}

// findHolders takes the place of the library's scan for the holders of busy mounts. Like that scan, it
// includes the holders of each mount's twins.
func (m *Mounter) findHolders(busy []mounttree.Mount) map[uint64]survey.Finding {
	m.mu.Lock()
	defer m.mu.Unlock()
	findings := map[uint64]survey.Finding{}
	for _, each := range busy {
		var found survey.Finding
		if n := m.ns.visibleMountOn(each.Path); n != nil && n.parent != nil {
			for _, held := range append([]*node{n}, m.ns.twins(n)...) {
				found.Add(survey.Finding{Holders: m.ns.holders[held.info.Path]})
			}
		}
		findings[each.ID] = found
	}
	return findings
}
