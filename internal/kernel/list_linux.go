package kernel

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// List returns at least what the scope asks for, by the cheapest way that is sure to show it.
// Only the table's cost grows much with the rest of the host, and one read of it serves any
// number of roots.
func List(t *worker.Task, s Scope) (Listing, error) {
	if s.Depth < WholeTable && len(s.Roots) == 1 && (!s.NeedDependents || t.Namespace.HasNoMountAfter(s.CheckedUpToID)) {
		mounts, sure := walkRoot(t, s.Roots[0].Path, s.Roots[0].KeepRoot)
		if sure && (len(mounts) == 0 || walkSatisfiesScope(t, s, mounts[:len(mounts)-1])) {
			return Listing{Mounts: mounts, VisibleOnly: len(mounts) > 0 && s.Depth < Subtree}, nil
		}
	}
	roots := map[string]bool{}
	for _, root := range s.Roots {
		roots[root.Path] = true
	}
	listing := Listing{Overlays: map[uint64]string{}}
	if err := listing.readWithUniqueIDs(t, roots); err != nil {
		return Listing{}, err
	}
	listing.Mounts = listing.All
	if s.Depth < WholeTable {
		listing.Mounts = mounttree.FilterRelated(listing.All, s.Roots)
	}
	return listing, nil
}

// walkSatisfiesScope reports whether the mounts that a probe met are all that the scope asks for.
func walkSatisfiesScope(t *worker.Task, s Scope, inSight []mounttree.Mount) bool {
	// Other names, and the peers of a mount that has children, are in the table alone: to ask
	// statmount about every mount takes as long as to read that.
	return s.Depth < RelatedMounts && !slices.ContainsFunc(inSight, func(m mounttree.Mount) bool {
		t.NoteProgress()
		// A mount's own children stop its unmount, but those of another could be its twins.
		childrenMatter := s.Depth == Subtree || s.Depth == IndependentMounts && len(inSight) > 1
		return s.NeedSources && m.Source == "" ||
			s.Depth > VisibleMounts && !hidesNoMount(m) ||
			childrenMatter && !t.Namespace.IsChildless(m.UniqueID)
	})
}

// A file costs about as much as one line of the table, and a directory or a mount
// five, so a probe that gives up has cost no more than a table of 300 mounts.
const (
	maxWalkEntries = 128
	maxWalkDirs    = 24
	maxWalkMounts  = 8
)

// walkRoot finds the mounts under a small root by walking it, at a cost that does not grow
// with the host's table. The result is false if it cannot be sure.
//
// An empty result proves that nothing is mounted there, by this path or any other.
// Otherwise it is those that are in sight and are not stacked, and last the mount that
// holds root. They may have children, and may hide others.
func walkRoot(t *worker.Task, root string, keepRoot bool) ([]mounttree.Mount, bool) {
	parent, name := mounttree.Split(root)
	if keepRoot {
		parent, name = root, "."
	}
	dir, err := sys.OpenPathAbs(parent)
	if err != nil {
		return nil, false
	}
	defer sys.Close(dir)
	base, described := t.Namespace.StatMount(dir)
	if !described {
		base.FSType, err = FSType(t, dir)
	}
	if err != nil || !mounttree.IsPlainLocal(base.FSType) {
		return nil, false
	}
	var start unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &start)
	p := rootWalk{namespace: t.Namespace}
	defer p.close()
	switch {
	case !p.visit(dir, name, true):
		return nil, false
	case len(p.mounts) == 0:
		// A directory that is renamed during a walk can carry a mount past it.
		return nil, !slices.ContainsFunc(p.dirs, func(d walkedDir) bool { return d.mayHaveChanged(start) })
	}
	stacked := slices.ContainsFunc(p.mounts, func(m mounttree.Mount) bool { return m.ParentID != base.ID })
	return append(p.mounts, base), described && !stacked
}

// hidesNoMount reports whether it is sure that m hides no other mount.
func hidesNoMount(m mounttree.Mount) bool {
	dir, name, err := sys.OpenPathParent(m.Path)
	if err != nil {
		return false
	}
	defer sys.Close(dir)
	return sys.HidesNoMount(dir, name)
}

// A walkedDir is an open directory, and the time of its last change before it was listed.
type walkedDir struct {
	fd    int
	ctime unix.Timespec
}

// mayHaveChanged speaks of the time since the probe's start.
func (d walkedDir) mayHaveChanged(start unix.Timespec) bool {
	switch st, err := sys.Stat(d.fd); {
	case err != nil || st.Ctim != d.ctime:
		return true
	case d.ctime.Nsec == 0: // ext4 with small inodes keeps whole seconds
		return d.ctime.Sec >= start.Sec
	}
	// Before Linux 6.13 changes within one clock tick share their time.
	return d.ctime.Nano() >= start.Nano() && !sys.KernelAtLeast(6, 13)
}

type rootWalk struct {
	namespace *sys.Namespace
	entries   int
	mounts    []mounttree.Mount
	dirs      []walkedDir
	buffer    [1024]byte
}

func (p *rootWalk) close() {
	for _, d := range p.dirs {
		sys.Close(d.fd)
	}
}

func (p *rootWalk) visit(dir int, name string, mayBeDir bool) bool {
	pin, err := sys.OpenPathIfNeverMounted(dir, name)
	switch {
	case err == unix.EXDEV:
		return len(p.mounts) < maxWalkMounts && p.addMount(dir, name)
	case err != nil:
		return err == unix.ENOENT && p.entries == 0 // the root itself
	}
	defer sys.Close(pin)
	if !mayBeDir {
		return true
	}
	listing, err := sys.ReopenDir(pin)
	if err != nil {
		return err == unix.ENOTDIR
	}
	st, err := sys.Stat(listing)
	p.dirs = append(p.dirs, walkedDir{listing, st.Ctim})
	return err == nil && len(p.dirs) <= maxWalkDirs && p.visitEntries(listing)
}

func (p *rootWalk) addMount(dir int, name string) bool {
	pin, err := sys.OpenPath(dir, name)
	if err != nil {
		return false
	}
	defer sys.Close(pin)
	m, ok := p.namespace.StatMount(pin)
	p.mounts = append(p.mounts, m)
	return ok && !m.IsNetwork() // which may block, and is rescued by the table
}

// visitEntries reads all entries before any visit, so that a wide directory ends the probe at once.
func (p *rootWalk) visitEntries(dir int) bool {
	var entries []sys.DirEntry
	err := sys.ReadDir(dir, p.buffer[:], func(entry sys.DirEntry) bool {
		entries = append(entries, entry)
		p.entries++
		return p.entries <= maxWalkEntries
	})
	fails := func(e sys.DirEntry) bool { return !p.visit(dir, e.Name, e.MayBeDir()) }
	return err == nil && p.entries <= maxWalkEntries && !slices.ContainsFunc(entries, fails)
}
