package mounttree

import (
	"path"
	"strconv"
	"strings"
)

// A Mount is one line of a mount table. It has the same fields as mount.Mount, which documents them,
// so that the two types convert to each other.
type Mount struct {
	ID, ParentID      uint64
	Path              string
	FSType, Source    string
	Major, Minor      uint32
	FSRoot            string
	PeerGroup, Master uint64
	UniqueID          uint64
}

// SetPropagation fills in PeerGroup and Master from mountinfo's optional fields, such as
// "shared:3 master:1". It returns false if the number of a peer group cannot be parsed.
func (m *Mount) SetPropagation(fields string) bool {
	for field := range strings.FieldsSeq(fields) {
		tag, number, _ := strings.Cut(field, ":")
		group, err := strconv.ParseUint(number, 10, 64)
		switch tag {
		case "shared":
			m.PeerGroup = group
		case "master", "propagate_from":
			// propagate_from follows master if the direct master is not in this mount table. It
			// names the nearest master that is, and so replaces the first value (mount_namespaces(7)).
			m.Master = group
		default:
			continue
		}
		if err != nil {
			return false
		}
	}
	return true
}

// SetFSRoot fills in FSRoot from mountinfo's root field. FSType and Source must be set already.
//
// NFS writes "/" in that field even for a bind of a subdirectory, and appends the subdirectory to
// the source instead. So for NFS, FSRoot is the path on the server: the source "server:/export/a"
// gives "/export/a". Otherwise the twins under such a bind would not be found.
func (m *Mount) SetFSRoot(field string) {
	m.FSRoot = field
	if field != "/" || m.FSType != "nfs" && m.FSType != "nfs4" {
		return
	}
	endOfHost := ":"
	if strings.HasPrefix(m.Source, "[") { // An IPv6 address contains colons.
		endOfHost = "]:"
	}
	_, onServer, _ := strings.Cut(m.Source, endOfHost)
	m.FSRoot = path.Clean("/" + onServer)
}

// A Mode says whether an unmount is lazy (MNT_DETACH) or forced (MNT_FORCE). The zero Mode is a
// plain unmount. Mode converts to and from mount.Mode.
type Mode struct{ Detach, Force bool }

// Is reports whether m and other, which may come from different listings, are the same mount. The
// kernel reuses an ID as soon as its mount is gone, so Is also compares the mount point and what is
// mounted there. UniqueID is never reused, and is compared if both mounts have one.
func (m *Mount) Is(other *Mount) bool {
	return m.ID == other.ID && m.Path == other.Path && m.ShowsSameDir(other) &&
		(m.UniqueID == other.UniqueID || m.UniqueID == 0 || other.UniqueID == 0)
}

// A device is the device number that identifies a filesystem. It is zero if it is not known.
type device struct{ major, minor uint32 }

func (m *Mount) device() device { return device{m.Major, m.Minor} }

// ShowsSameDir reports whether both mounts show the same directory of the same filesystem.
func (m *Mount) ShowsSameDir(other *Mount) bool {
	return m.device() == other.device() && m.FSRoot == other.FSRoot
}

// PathInFS turns a path at or below m's mount point into a path within m's filesystem. If m shows its
// filesystem's directory /a at /mnt, then PathInFS("/mnt/b") is "/a/b".
func (m *Mount) PathInFS(path string) string { return Rebase(path, m.Path, m.FSRoot) }

// IsFileBacked reports whether m's Source is a file or directory that the kernel keeps open while m
// is mounted. That is so for eCryptfs, and for an EROFS image that is mounted without a block device.
func (m *Mount) IsFileBacked() bool {
	return m.Major == 0 && (m.FSType == "erofs" || m.FSType == "ecryptfs")
}

// IsNetwork reports whether m is of a network or FUSE filesystem.
func (m *Mount) IsNetwork() bool { return IsNetwork(m.FSType) }

// IsNetwork reports whether a filesystem type is a network, cluster or FUSE filesystem. Others may be
// using the data of such a filesystem, and any system call on it can block if its server hangs.
func IsNetwork(fstype string) bool {
	family, _, _ := strings.Cut(fstype, ".")
	switch family {
	case "nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "9p", "virtiofs", "lustre", "fuse", "fuseblk",
		"afs", "coda", "ncpfs", "gfs2", "ocfs2", "gpfs", "beegfs", "pvfs2", "orangefs", "glusterfs",
		"wekafs", "panfs", "cvfs", "vboxsf", "vmhgfs", "prl_fs", "drvfs",
		"acfs", "vxfs", "ibrix", "fhgfs", "fakeowner":
		return true
	}
	return false
}

// IsKernelInterface reports whether a filesystem type shows kernel objects instead of stored files,
// as proc and cgroup do. Deleting an entry there changes the state of the machine.
func IsKernelInterface(fstype string) bool {
	switch fstype {
	case "proc", "sysfs", "devtmpfs", "devpts", "cgroup", "cgroup2", "cpuset", "resctrl", "bpf", "mqueue", "configfs",
		"efivarfs", "pstore", "debugfs", "tracefs", "securityfs", "selinuxfs", "smackfs", "binfmt_misc", "binder",
		"fusectl", "nfsd", "rpc_pipefs", "functionfs", "gadgetfs", "xenfs":
		return true
	}
	return false
}

// IsPlainLocal reports whether a filesystem type is one of the common local ones. These are known
// never to wait for a server, and reading one of their directories returns every entry that can be
// a mount point.
func IsPlainLocal(fstype string) bool {
	return fstype == "ext4" || fstype == "xfs" || fstype == "btrfs" || fstype == "tmpfs"
}
