package kernel

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// staleUniqueID is the unique ID of a line whose mount came or went during a look. No
	// mount has it, so nothing is unmounted on that line's word.
	staleUniqueID = math.MaxUint64
	// listmountBatch keeps each listmount short: it holds a lock that every mount on the
	// machine needs, for a time that grows with the depth of a stack.
	listmountBatch = 256
)

// readWithUniqueIDs reads the table, with unique IDs, as far as they can be had.
//
// mountinfo does not show them, and its own IDs are reused at once. So a unique ID
// is paired with a line only if nothing changed in between, or if it was learnt before
// the line was read. If that mount is still there later, it had the line's ID all along.
func (l *Listing) readWithUniqueIDs(t *worker.Task, roots map[string]bool) error {
	w, err := t.Namespace.Watch()
	if err != nil {
		return err
	}
	defer t.Namespace.Unwatch(w)
	unique, listErr := listUniqueIDs(t)
	l.All, err = readTable(t, roots, parser{expectedLines: len(unique), overlays: l.Overlays})
	switch {
	case err != nil:
		return err
	case listErr != nil:
		return l.identifyByPath(t, w, roots)
	case len(unique) > 0:
		l.NewestID = unique[len(unique)-1]
	}
	if w.Changed() || len(unique) != len(l.All) { // mountinfo omits a mount that was renamed out of its parent
		return identifyByStatmount(t, unique, l.All)
	}
	for i := range l.All {
		l.All[i].UniqueID = unique[i]
	}
	return nil
}

func listUniqueIDs(t *worker.Task) (unique []uint64, err error) {
	buffer := make([]uint64, listmountBatch)
	for last := uint64(0); t.Ctx.Err() == nil; last = unique[len(unique)-1] {
		batch, err := t.Namespace.ListMounts(last, buffer)
		if unique = append(unique, batch...); len(batch) < listmountBatch {
			return unique, err
		}
		t.NoteProgress()
	}
	return nil, t.Ctx.Err()
}

func identifyByStatmount(t *worker.Task, unique []uint64, mounts []mounttree.Mount) error {
	byID := make(map[uint64]uint64, len(unique))
	unpaired := uint64(staleUniqueID)
	for _, u := range unique {
		t.NoteProgress()
		switch id, err := t.Namespace.MountinfoID(u); {
		case t.Ctx.Err() != nil:
			return t.Ctx.Err()
		case err == nil:
			byID[id] = u
		case err == unix.ENOSYS: // a hidden mount has a line too, and goes by its reusable ID
			unpaired = 0
		case err != unix.ENOENT:
			return err
		}
	}
	assignUniqueIDs(mounts, byID, unpaired)
	return nil
}

func assignUniqueIDs(mounts []mounttree.Mount, byID map[uint64]uint64, unpaired uint64) {
	for i := range mounts {
		unique, known := byID[mounts[i].ID]
		if !known {
			unique = unpaired
		}
		mounts[i].UniqueID = unique
	}
}

// identifyByPath is for a seccomp filter, under which only statx may be used. It
// serves the mounts in the roots that a lookup reaches without asking a server.
func (l *Listing) identifyByPath(t *worker.Task, w sys.Watch, roots map[string]bool) error {
	paths := localPaths(l.All, roots)
	if len(paths) == 0 {
		return nil
	}
	if unique, err := sys.UniqueMountID(int(w), ""); unique == 0 {
		return err // the kernel has none
	}
	byID := make(map[uint64]uint64, len(l.All))
	for _, m := range l.All {
		byID[m.ID] = 0
	}
	for path := range paths {
		id, unique, err := idsAt(path)
		if sys.IsOutOfResources(err) {
			return err
		}
		if t.NoteProgress(); t.Ctx.Err() != nil {
			return t.Ctx.Err()
		}
		byID[id] = unique
	}
	var err error
	if w.Changed() {
		l.All, err = readTable(t, roots, parser{expectedLines: len(l.All), overlays: l.Overlays})
	}
	assignUniqueIDs(l.All, byID, staleUniqueID)
	return err
}

func localPaths(mounts []mounttree.Mount, roots map[string]bool) map[string]bool {
	network, paths := map[string]bool{}, map[string]bool{}
	for _, m := range mounts {
		network[m.Path] = network[m.Path] || m.IsNetwork() && m.Path != "/"
	}
	for _, m := range mounts {
		if mounttree.Nearest(roots, m.Path) && !mounttree.Nearest(network, m.Path) {
			paths[m.Path] = true
		}
	}
	return paths
}

// idsAt returns both IDs of the one mount that path leads to.
func idsAt(path string) (id, unique uint64, err error) {
	pin, err := sys.OpenPathAbs(path)
	if err != nil {
		return 0, 0, err
	}
	defer sys.Close(pin)
	identity, _ := sys.StatxIdentity(pin, "")
	unique, err = sys.UniqueMountID(pin, "")
	return identity.MountID, unique, err
}
