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
	fstype, err := FSType(t, dir)
	if err != nil || !mounttree.IsPlainLocal(fstype) {
		return nil, false
	}
	var start unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &start)
	first := probe{view: t.View}
	switch {
	case !first.visit(dir, name, true):
		return nil, false
	case len(first.mounts) > 0:
		return first.withBase(dir)
	}
	// A directory that is renamed during a walk can carry a mount past it.
	second := probe{view: t.View}
	return nil, second.visit(dir, name, true) && len(second.mounts) == 0 &&
		slices.Equal(first.stamps, second.stamps) && showChanges(first.stamps, start)
}

func (p *probe) withBase(dir int) ([]mounttree.Mount, bool) {
	base, ok := p.view.StatMount(dir)
	stacked := slices.ContainsFunc(p.mounts, func(m mounttree.Mount) bool { return m.ParentID != base.ID })
	return append(p.mounts, base), ok && !stacked
}

// standsAlone reports whether it is sure that m has no child and hides no other mount.
func standsAlone(t *worker.Task, m mounttree.Mount) bool {
	t.Beat()
	parent, name := mounttree.Split(m.Path)
	dir, err := sys.PinDir(parent)
	if err != nil {
		return false
	}
	defer sys.Close(dir)
	return sys.CoversNothing(dir, name) && t.View.IsChildless(m.UniqueID)
}

// A stamp changes when a directory's entries do.
type stamp struct {
	inode   uint64
	changed unix.Timespec
}

// showChanges reports whether a change since start would have altered the stamps.
// Before Linux 6.13 changes within one clock tick share their time.
func showChanges(stamps []stamp, start unix.Timespec) bool {
	fineGrained := sys.KernelAtLeast(6, 13)
	return !slices.ContainsFunc(stamps, func(s stamp) bool {
		if s.changed.Nsec == 0 { // ext4 with small inodes keeps whole seconds
			return s.changed.Sec >= start.Sec
		}
		return !fineGrained && s.changed.Nano() >= start.Nano()
	})
}

type probe struct {
	view    *sys.View
	entries int
	mounts  []mounttree.Mount
	stamps  []stamp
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
	defer sys.Close(listing)
	return len(p.stamps) < probeDirs && p.list(listing)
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
	st, err := sys.Stat(dir)
	if err != nil {
		return false
	}
	p.stamps = append(p.stamps, stamp{st.Ino, st.Ctim})
	entries, ok := p.read(dir)
	return ok && !slices.ContainsFunc(entries, func(e sys.Entry) bool { return !p.visit(dir, e.Name, e.MayBeDir()) })
}

// read comes before any visit, so that a wide directory ends the probe at once.
func (p *probe) read(dir int) (entries []sys.Entry, ok bool) {
	var buffer [4096]byte
	for p.entries <= probeEntries {
		batch, err := sys.ReadBatch(dir, buffer[:])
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
