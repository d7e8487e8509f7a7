package kernel

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Supported reports whether this system has real mounts to work on.
const Supported = true

// Table returns the whole mount table. No mount under the roots that was there
// throughout the read is missing from it.
func Table(t *worker.Task, roots map[string]bool) ([]mounttree.Mount, error) {
	return readTable(t, roots, parser{})
}

func readTable(t *worker.Task, roots map[string]bool, p parser) ([]mounttree.Mount, error) {
	read := func() ([]mounttree.Mount, bool, error) { return readTableOnce(t, p) }
	if sys.KernelAtLeast(5, 8) {
		mounts, _, err := read()
		return mounts, err
	}
	return readUntilAgreed(read, roots)
}

var errTableKeepsChanging = errors.New("the mount table keeps changing while it is read")

// readUntilAgreed is for kernels before 5.8, which skip lines when mounts go
// during a read. A busy host never stands still, so only the roots' entries must agree.
func readUntilAgreed(read func() ([]mounttree.Mount, bool, error), roots map[string]bool) ([]mounttree.Mount, error) {
	const reads = 10
	var previous []mounttree.Mount
	for n := 1; ; n++ {
		mounts, changed, err := read()
		under := slices.DeleteFunc(slices.Clone(mounts), func(m mounttree.Mount) bool { return !mounttree.Nearest(roots, m.Path) })
		switch {
		case err != nil, !changed, n > 1 && slices.Equal(under, previous):
			return mounts, err
		case n == reads && len(under) == 0:
			return nil, errTableKeepsChanging
		case n == reads:
			return mounts, nil // it shows work to do, so it cannot pass for success
		}
		previous = under
	}
}

func readTableOnce(t *worker.Task, p parser) (mounts []mounttree.Mount, changed bool, err error) {
	fd, err := t.Namespace.OpenThreadFile("mountinfo", unix.O_RDONLY)
	if err != nil {
		return nil, false, err
	}
	defer sys.Close(fd)
	if mounts, err = p.parse(t, fd); err != nil {
		return nil, false, err
	}
	if changed = sys.Watch(fd).Changed(); changed {
		mounts = dropReusedIDs(mounts)
	}
	return mounts, changed, nil
}

// TableOf returns the mount table of another process.
func TableOf(t *worker.Task, pid string) ([]mounttree.Mount, error) {
	fd, err := t.Namespace.OpenProc(pid+"/mountinfo", unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer sys.Close(fd)
	return new(parser).parse(t, fd)
}

// dropReusedIDs drops the mounts that went during the read and whose IDs newer
// ones took.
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

// FSType names the filesystem that fd is on, or returns "" for a local one that
// it cannot name. It asks the filesystem itself only when nothing else will tell.
func FSType(t *worker.Task, fd int) (string, error) {
	if m, ok := t.Namespace.StatMount(fd); ok {
		return m.FSType, nil
	}
	id, err := t.Namespace.MountID(fd)
	if err != nil {
		return "", err
	}
	mounts, _, err := readTableOnce(t, parser{stopAtID: id})
	if last := len(mounts) - 1; err == nil && last >= 0 && mounts[last].ID == id {
		return mounts[last].FSType, nil
	}
	if err := t.Ctx.Err(); err != nil {
		return "", err
	}
	return typeByMagic(fd)
}

// typeByMagic is for a chroot's own mount, and for hosts without /proc. devtmpfs has the magic of tmpfs.
func typeByMagic(fd int) (string, error) {
	var fs unix.Statfs_t
	if err := sys.Retry(func() error { return unix.Fstatfs(fd, &fs) }); err != nil {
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
		unix.PROC_SUPER_MAGIC: "proc", unix.SYSFS_MAGIC: "sysfs", unix.CGROUP_SUPER_MAGIC: "cgroup", unix.CGROUP2_SUPER_MAGIC: "cgroup2",
		unix.DEVPTS_SUPER_MAGIC: "devpts", unix.BPF_FS_MAGIC: "bpf", unix.EFIVARFS_MAGIC: "efivarfs", unix.PSTOREFS_MAGIC: "pstore",
		unix.TRACEFS_MAGIC: "tracefs", 0x62656570: "configfs", 0x19800202: "mqueue", unix.BTRFS_SUPER_MAGIC: "btrfs",
		0x61636673: "acfs", 0xa501fcf5: "vxfs", 0x013111a8: "ibrix", 0x6a656a63: "fakeowner",
	}[uint32(fs.Type)], nil
}
