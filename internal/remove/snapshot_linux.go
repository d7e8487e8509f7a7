package remove

import "github.com/teardown/teardown/internal/sys"

// A snapshot is a btrfs subvolume of the tree that was read-only when the walk entered it.
// The lock is on its top directory, and stops removals at any depth.
type snapshot struct {
	top  *directory
	path string
}

// noteSnapshot is called on entering a directory.
func (w *walker) noteSnapshot() {
	switch d := w.at; {
	case w.fstype != "btrfs":
	case d.id.Inode != sys.SubvolumeInode:
		d.snapshot = d.parent.snapshot
	case sys.IsReadOnlySubvolume(d.fd):
		d.snapshot = &snapshot{d, string(w.path)}
	}
}

// unlockSnapshot climbs to the top, since the walk keeps only a few levels open.
func (w *walker) unlockSnapshot() bool {
	s := w.at.snapshot
	if s == nil {
		return false
	}
	fd, err := sys.Dup(w.fd())
	for d := w.at; d != s.top && err == nil; d = d.parent {
		below := fd
		fd, err = w.task.View.OpenDirInMount(below, "..")
		sys.Close(below)
	}
	if err != nil {
		return false
	}
	defer sys.Close(fd)
	if id, err := sys.FileAt(fd, ""); err != nil || id != s.top.id { // moved out since
		return false
	}
	return w.unlocked(s.path, sys.MakeSubvolumeWritable(fd))
}
