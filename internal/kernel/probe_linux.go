package kernel

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A file costs about as much as one line of the table, and a directory or a mount
// five, so a probe that gives up has cost no more than a table of 300 mounts.
const (
	probeEntries = 128
	probeDirs    = 24
	probeMounts  = 8
)

// probeRoot finds the mounts under a small root by walking it, at a cost that does not grow
// with the host's table. The result is false if it cannot be sure.
//
// An empty result proves that nothing is mounted there, by this path or any other.
// Otherwise it is those that are in sight and are not stacked, and last the mount that
// holds root. They may have children, and may hide others.
func probeRoot(t *worker.Task, root string, keepRoot bool) ([]mounttree.Mount, bool) {
	parent, name := mounttree.Split(root)
	if keepRoot {
		parent, name = root, "."
	}
	dir, err := sys.PinPath(parent)
	if err != nil {
		return nil, false
	}
	defer sys.Close(dir)
	base, described := t.View.StatMount(dir)
	if !described {
		base.FSType, err = FSType(t, dir)
	}
	if err != nil || !mounttree.IsPlainLocal(base.FSType) {
		return nil, false
	}
	var start unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &start)
	p := probe{view: t.View}
	defer p.close()
	switch {
	case !p.visit(dir, name, true):
		return nil, false
	case len(p.mounts) == 0:
		// A directory that is renamed during a walk can carry a mount past it.
		return nil, !slices.ContainsFunc(p.dirs, func(d listedDir) bool { return d.mayHaveChanged(start) })
	}
	stacked := slices.ContainsFunc(p.mounts, func(m mounttree.Mount) bool { return m.ParentID != base.ID })
	return append(p.mounts, base), described && !stacked
}

// MayBeMountedOn reports whether the entry at path may be a mount point, by any path and in any
// namespace. Before Linux 5.12 that cannot be ruled out.
func MayBeMountedOn(path string) bool {
	parent, name := mounttree.Split(path)
	dir, err := sys.PinDir(parent)
	if err != nil {
		return err != unix.ENOENT
	}
	defer sys.Close(dir)
	pin, err := sys.PinIfNeverMounted(dir, name)
	if err != nil {
		return err != unix.ENOENT
	}
	sys.Close(pin)
	return false
}

// coversNothing reports whether it is sure that m hides no other mount.
func coversNothing(m mounttree.Mount) bool {
	parent, name := mounttree.Split(m.Path)
	dir, err := sys.PinDir(parent)
	if err != nil {
		return false
	}
	defer sys.Close(dir)
	return sys.CoversNothing(dir, name)
}

// A listedDir is an open directory, and the time of its last change before it was listed.
type listedDir struct {
	fd      int
	changed unix.Timespec
}

// mayHaveChanged speaks of the time since the probe's start.
func (d listedDir) mayHaveChanged(start unix.Timespec) bool {
	switch st, err := sys.Stat(d.fd); {
	case err != nil || st.Ctim != d.changed:
		return true
	case d.changed.Nsec == 0: // ext4 with small inodes keeps whole seconds
		return d.changed.Sec >= start.Sec
	}
	// Before Linux 6.13 changes within one clock tick share their time.
	return d.changed.Nano() >= start.Nano() && !sys.KernelAtLeast(6, 13)
}

type probe struct {
	view    *sys.View
	entries int
	mounts  []mounttree.Mount
	dirs    []listedDir
	buffer  [1024]byte
}

func (p *probe) close() {
	for _, d := range p.dirs {
		sys.Close(d.fd)
	}
}

func (p *probe) visit(dir int, name string, mayBeDir bool) bool {
	pin, err := sys.PinIfNeverMounted(dir, name)
	switch {
	case err == unix.EXDEV:
		return len(p.mounts) < probeMounts && p.addMount(dir, name)
	case err != nil:
		return err == unix.ENOENT && p.entries == 0 // the root itself
	}
	defer sys.Close(pin)
	if !mayBeDir {
		return true
	}
	listing, err := sys.OpenPinnedDir(pin)
	if err != nil {
		return err == unix.ENOTDIR
	}
	st, err := sys.Stat(listing)
	p.dirs = append(p.dirs, listedDir{listing, st.Ctim})
	return err == nil && len(p.dirs) <= probeDirs && p.list(listing)
}

func (p *probe) addMount(dir int, name string) bool {
	pin, err := sys.Pin(dir, name)
	if err != nil {
		return false
	}
	defer sys.Close(pin)
	m, ok := p.view.StatMount(pin)
	p.mounts = append(p.mounts, m)
	return ok && !m.IsNetwork() // which may block, and is rescued by the table
}

func (p *probe) list(dir int) bool {
	entries, ok := p.read(dir)
	return ok && !slices.ContainsFunc(entries, func(e sys.Entry) bool { return !p.visit(dir, e.Name, e.MayBeDir()) })
}

// read comes before any visit, so that a wide directory ends the probe at once.
func (p *probe) read(dir int) (entries []sys.Entry, ok bool) {
	for p.entries <= probeEntries {
		batch, err := sys.ReadBatch(dir, p.buffer[:])
		if err != nil || len(batch) == 0 {
			return entries, err == nil
		}
		for entry := range batch.Entries() {
			if !entry.IsDot() {
				entries = append(entries, entry)
				p.entries++
			}
		}
	}
	return nil, false
}
