package kernel

// This file adds unique mount IDs (Linux 6.8) to the mounts that are read from mountinfo. The IDs
// in mountinfo are reused as soon as a mount is gone. With a unique ID, Unmount can tell a listed
// mount from a newer mount that has the same path and mountinfo ID.

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// staleUniqueID is the unique ID given to a mount that appeared or disappeared while the mounts
	// were being listed. No real mount has this ID, so the ID check before an unmount fails, and the
	// mount is left alone until a later listing identifies it.
	staleUniqueID = math.MaxUint64
	// listmountBatch is how many IDs one listmount call asks for. Each call is kept short because it
	// holds namespace_sem (fs/namespace.c), which every mount and unmount on the machine needs, and
	// because listmount is slow where many mounts are stacked on one mount point.
	listmountBatch = 256
)

// readWithUniqueIDs reads the mount table into l.All and l.Overlays, and sets l.NewestID and each
// mount's UniqueID where the kernel provides unique IDs.
//
// The unique IDs come from other system calls than the mountinfo lines, and mounts can change
// between those calls. So a line gets a unique ID in only two cases. Either no mount changed between
// the calls, or the unique ID was obtained before the line was read. In the second case, if the
// mount with that unique ID still exists later, it has had the line's mountinfo ID all along.
func (l *Listing) readWithUniqueIDs(t *worker.Task, roots map[string]bool) error {
	watch, err := t.Namespace.Watch()
	if err != nil {
		return err
	}
	defer t.Namespace.Unwatch(watch)
	unique, listErr := listUniqueIDs(t)
	l.All, err = readTable(t, roots, parser{expectedLines: len(unique), overlays: l.Overlays})
	switch {
	case err != nil:
		return err
	case listErr != nil:
		return l.identifyByPath(t, watch, roots)
	case len(unique) > 0:
		l.NewestID = unique[len(unique)-1]
	}
	// listmount and mountinfo give the mounts in the same order, so the two lists can be matched by
	// position, unless a mount has changed. The lengths can differ even without a change: mountinfo
	// omits a mount whose mount point was moved out of the directory that its parent mount shows.
	if watch.Changed() || len(unique) != len(l.All) {
		return identifyByStatmount(t, unique, l.All)
	}
	for i := range l.All {
		l.All[i].UniqueID = unique[i]
	}
	return nil
}

// listUniqueIDs returns the unique IDs of all mounts in ascending order, from listmount(2). It fails
// with ENOSYS before Linux 6.8 and under a seccomp filter.
func listUniqueIDs(t *worker.Task) (unique []uint64, err error) {
	buffer := make([]uint64, listmountBatch)
	for last := uint64(0); t.Ctx.Err() == nil; last = unique[len(unique)-1] {
		batch, err := t.Namespace.ListMounts(last, buffer)
		unique = append(unique, batch...)
		if len(batch) < listmountBatch {
			return unique, err
		}
		t.NoteProgress()
	}
	return nil, t.Ctx.Err()
}

// identifyByStatmount sets the UniqueID of each of mounts, by asking statmount(2) for the mountinfo
// ID that belongs to each ID in unique. unique must have been listed before mounts was read. A mount
// that matches none of the IDs has appeared or disappeared since then, and gets staleUniqueID.
func identifyByStatmount(t *worker.Task, unique []uint64, mounts []mounttree.Mount) error {
	byID := make(map[uint64]uint64, len(unique))
	fallback := uint64(staleUniqueID)
	for _, u := range unique {
		t.NoteProgress()
		switch id, err := t.Namespace.MountinfoID(u); {
		case t.Ctx.Err() != nil:
			return t.Ctx.Err()
		case err == nil:
			byID[id] = u
		case err == unix.ENOSYS:
			// A security module hides this mount from statmount, but the mount still has a line in
			// mountinfo. That could be any unmatched line, so give those lines no unique ID instead
			// of staleUniqueID. Their mounts are then checked by mountinfo ID.
			fallback = 0
		case err != unix.ENOENT:
			return err
		}
	}
	assignUniqueIDs(mounts, byID, fallback)
	return nil
}

// assignUniqueIDs sets each mount's UniqueID from byID, which maps mountinfo IDs to unique IDs. A
// mount that is not in byID gets fallback.
func assignUniqueIDs(mounts []mounttree.Mount, byID map[uint64]uint64, fallback uint64) {
	for i := range mounts {
		unique, known := byID[mounts[i].ID]
		if !known {
			unique = fallback
		}
		mounts[i].UniqueID = unique
	}
}

// identifyByPath sets unique IDs in l.All by calling statx on each mount's path. It is for when
// listmount may not be called, as under a seccomp filter. Only the visible mounts at or below roots
// get a unique ID, and not those on or inside a network mount, where a lookup could block. watch
// must have been started before l.All was read.
func (l *Listing) identifyByPath(t *worker.Task, watch sys.Watch, roots map[string]bool) error {
	paths := localPaths(l.All, roots)
	if len(paths) == 0 {
		return nil
	}
	// Stop if statx gives no unique IDs on this kernel. Any descriptor will do for that test, so use
	// the watch's open mountinfo file.
	if unique, err := sys.UniqueMountID(watch.FD, ""); unique == 0 {
		return err
	}
	// A listed mount that no path leads to keeps the unique ID 0, which means "unknown".
	byID := make(map[uint64]uint64, len(l.All))
	for _, m := range l.All {
		byID[m.ID] = 0
	}
	for path := range paths {
		id, unique, err := idsAt(path)
		if sys.IsOutOfResources(err) {
			return err
		}
		t.NoteProgress()
		if t.Ctx.Err() != nil {
			return t.Ctx.Err()
		}
		byID[id] = unique
	}
	var err error
	if watch.Changed() {
		// A mount may have been replaced after its line was read, and the line would then get the
		// new mount's unique ID. Read the table again, so that every line is newer than the IDs.
		l.All, err = readTable(t, roots, parser{expectedLines: len(l.All), overlays: l.Overlays})
	}
	assignUniqueIDs(l.All, byID, staleUniqueID)
	return err
}

// localPaths returns the set of mount points at or below roots that are neither on nor inside a
// network or FUSE mount. A network mount at "/" is ignored, since every lookup depends on it anyway.
func localPaths(mounts []mounttree.Mount, roots map[string]bool) map[string]bool {
	network := map[string]bool{}
	paths := map[string]bool{}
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

// idsAt returns the mountinfo ID and the unique ID of the mount that path leads to. Both are read
// through one descriptor, so that they belong to the same mount.
func idsAt(path string) (id, unique uint64, err error) {
	fd, err := sys.OpenPathAbs(path)
	if err != nil {
		return 0, 0, err
	}
	defer fd.Close()
	identity, _ := sys.StatxIdentity(fd, "")
	unique, err = sys.UniqueMountID(fd, "")
	return identity.MountID, unique, err
}
