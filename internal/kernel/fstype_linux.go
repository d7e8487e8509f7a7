package kernel

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// FSType names the filesystem that fd is on, or returns "" for a local one that
// it cannot name. It asks the filesystem itself only when nothing else will tell.
func FSType(t *worker.Task, fd int) (string, error) {
	if m, ok := t.View.StatMount(fd); ok {
		return m.FSType, nil
	}
	id, err := t.View.MountID(fd)
	if err != nil {
		return "", err
	}
	mounts, _, err := readOwn(t, func(m mounttree.Mount) bool { return m.ID == id })
	if last := len(mounts) - 1; err == nil && last >= 0 && mounts[last].ID == id {
		return mounts[last].FSType, nil
	}
	if err := t.Err(); err != nil {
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
