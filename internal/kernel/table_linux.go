package kernel

// This file reads the mount table, which other processes may be changing during the read.

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Supported reports whether this package can work on real mounts, which it can only on Linux.
const Supported = true

// Table returns the whole mount table of the task's mount namespace, without unique IDs.
//
// roots is the set of directories that the caller cares about. Kernels before 5.8 can skip lines
// while mounts change, and Table guards against that only for the mounts at or below roots.
func Table(t *worker.Task, roots map[string]bool) ([]mounttree.Mount, error) {
	return readTable(t, roots, parser{})
}

// readTable is Table with the settings in p.
func readTable(t *worker.Task, roots map[string]bool, p parser) ([]mounttree.Mount, error) {
	read := func() ([]mounttree.Mount, bool, error) { return readTableOnce(t, p) }
	if sys.KernelAtLeast(5, 8) {
		mounts, _, err := read()
		return mounts, err
	}
	return readUntilAgreed(read, roots)
}

var errTableKeepsChanging = errors.New("the mount table keeps changing while it is read")

// readUntilAgreed calls read until the table did not change during a read, or until two reads in a
// row agree about the mounts at and below roots. read's bool result says that the table changed.
//
// Kernels before 5.8 can skip lines of mountinfo if mounts are unmounted during the read. On a busy
// host the whole table may never be the same twice, so mounts outside roots are not compared.
func readUntilAgreed(read func() ([]mounttree.Mount, bool, error), roots map[string]bool) ([]mounttree.Mount, error) {
	const maxReads = 10
	isOutsideRoots := func(m mounttree.Mount) bool { return !mounttree.Nearest(roots, m.Path) }
	var previous []mounttree.Mount
	for n := 1; ; n++ {
		mounts, changed, err := read()
		underRoots := slices.DeleteFunc(slices.Clone(mounts), isOutsideRoots)
		switch {
		case err != nil, !changed, n > 1 && slices.Equal(underRoots, previous):
			return mounts, err
		case n == maxReads && len(underRoots) == 0:
			// A skipped line could make the caller conclude that nothing is mounted under the roots.
			return nil, errTableKeepsChanging
		case n == maxReads:
			// This table may lack a line, but it shows mounts under the roots. So the caller cannot
			// mistake it for proof that everything has been unmounted.
			return mounts, nil
		}
		previous = underRoots
	}
}

// readTableOnce reads p's mountinfo file once. changed reports whether any mount in
// the namespace was mounted, unmounted or moved during the read.
func readTableOnce(t *worker.Task, p parser) (mounts []mounttree.Mount, changed bool, err error) {
	var fd sys.FD
	if p.dir == "" {
		fd, err = t.Namespace.OpenThreadFile("mountinfo", unix.O_RDONLY)
	} else {
		fd, err = t.Namespace.OpenProc(p.dir+"/mountinfo", unix.O_RDONLY)
	}
	if err != nil {
		return nil, false, err
	}
	defer fd.Close()
	if mounts, err = p.parse(taskReader{t, fd}); err != nil {
		return nil, false, err
	}
	changed = (sys.Watch{FD: fd}).Changed()
	if changed {
		mounts = dropReusedIDs(mounts)
	}
	return mounts, changed, nil
}

// TableOf returns the mount table of the thread whose directory in /proc is dir, in the fields All and
// Overlays. It stops early once enough, which is given the mounts read so far, returns true.
func TableOf(t *worker.Task, dir string, enough func([]mounttree.Mount) bool) (Listing, error) {
	p := parser{dir: dir, enough: enough, overlays: map[uint64]string{}}
	mounts, err := readTable(t, map[string]bool{"/": true}, p)
	return Listing{All: mounts, Overlays: p.overlays}, err
}

// dropReusedIDs keeps only the last line for each mountinfo ID. An ID appears twice if a mount was
// unmounted after its line had been read, and a new mount got the same ID before the read ended.
func dropReusedIDs(mounts []mounttree.Mount) []mounttree.Mount {
	later := make(map[uint64]int, len(mounts))
	for _, m := range mounts {
		later[m.ID]++
	}
	return slices.DeleteFunc(mounts, func(m mounttree.Mount) bool {
		later[m.ID]--
		return later[m.ID] > 0
	})
}

// FSType returns the type of the filesystem that fd is on, such as "ext4" or "nfs". It may return ""
// for a local filesystem that is not in the mount table.
//
// FSType tries statmount, then the mount table, and statfs only as a last resort, because statfs
// blocks on a network mount whose server is hung.
func FSType(t *worker.Task, fd sys.FD) (string, error) {
	if m, ok := t.Namespace.StatMount(fd); ok {
		return m.FSType, nil
	}
	id, err := t.Namespace.MountID(fd)
	if err != nil {
		return "", err
	}
	endsWithIt := func(mounts []mounttree.Mount) bool { return len(mounts) > 0 && mounts[len(mounts)-1].ID == id }
	if mounts, _, _ := readTableOnce(t, parser{enough: endsWithIt}); endsWithIt(mounts) {
		return mounts[len(mounts)-1].FSType, nil
	}
	if err := t.Ctx.Err(); err != nil {
		return "", err
	}
	return typeByMagic(fd)
}

// typeByMagic returns the filesystem type for the magic number that statfs gives for fd. It is the
// fallback for a host without /proc, and for the mount that contains a chroot, which the chroot's
// mount table omits.
//
// typeByMagic knows network and cluster filesystems, kernel interfaces such as proc, and btrfs. For
// any other filesystem it returns "". That includes devtmpfs, which has the same number as tmpfs.
func typeByMagic(fd sys.FD) (string, error) {
	var fs unix.Statfs_t
	if err := sys.Retry(func() error { return unix.Fstatfs(fd.Int(), &fs) }); err != nil {
		return "", err
	}
	return map[uint32]string{
		unix.NFS_SUPER_MAGIC: "nfs", unix.CIFS_SUPER_MAGIC: "cifs", unix.SMB2_SUPER_MAGIC: "smb3",
		unix.SMB_SUPER_MAGIC: "smbfs", unix.CEPH_SUPER_MAGIC: "ceph", unix.V9FS_MAGIC: "9p",
		unix.FUSE_SUPER_MAGIC: "fuse", unix.AFS_SUPER_MAGIC: "afs", unix.AFS_FS_MAGIC: "afs",
		unix.CODA_SUPER_MAGIC: "coda", unix.NCP_SUPER_MAGIC: "ncpfs", unix.OCFS2_SUPER_MAGIC: "ocfs2",
		0x0bd00bd0: "lustre", 0x01161970: "gfs2", 0x47504653: "gpfs", 0x19830326: "beegfs",
		0x20030528: "orangefs", 0xaad7aaea: "panfs", 0x786f4256: "vboxsf", 0xbacbacbc: "vmhgfs",
		0x7c7c6673: "prl_fs", 0x18031977: "wekafs", 0xbeefdead: "cvfs",
		unix.PROC_SUPER_MAGIC: "proc", unix.SYSFS_MAGIC: "sysfs", unix.CGROUP_SUPER_MAGIC: "cgroup",
		unix.CGROUP2_SUPER_MAGIC: "cgroup2", unix.DEVPTS_SUPER_MAGIC: "devpts", unix.BPF_FS_MAGIC: "bpf",
		unix.EFIVARFS_MAGIC: "efivarfs", unix.PSTOREFS_MAGIC: "pstore",
		unix.TRACEFS_MAGIC: "tracefs", 0x62656570: "configfs", 0x19800202: "mqueue", unix.BTRFS_SUPER_MAGIC: "btrfs",
		0x61636673: "acfs", 0xa501fcf5: "vxfs", 0x013111a8: "ibrix", 0x6a656a63: "fakeowner",
	}[uint32(fs.Type)], nil
}
