// Package mounttree decides, from a mount table alone, which mounts to take, in
// which order, and which of them would take a foreign mount along. It makes no
// system calls.
package mounttree

import (
	"fmt"
	"path"
	"strconv"
	"strings"
)

// Mount is one line of a mount table. It converts to and from mount.Mount,
// which documents the fields.
type Mount struct {
	ID, ParentID      uint64
	Path              string
	FSType, Source    string
	Major, Minor      uint32
	FSRoot            string
	PeerGroup, Master uint64
	UniqueID          uint64
}

// FromFields decodes a line of mountinfo, all but its optional fields. head has at least the
// five fields up to the mount point, and tail the two that follow " - ".
func FromFields(head, tail []string) (m Mount, err error) {
	number := func(what, digits string, bits int) uint64 {
		value, parseErr := strconv.ParseUint(digits, 10, bits)
		if parseErr != nil && err == nil {
			err = fmt.Errorf("the %s is not a number from 0 to %d", what, uint64(1)<<bits-1)
		}
		return value
	}
	major, minor, _ := strings.Cut(head[2], ":")
	m = Mount{
		// The last bit is left for the IDs of the mounts that a fake adds.
		ID: number("mount ID", head[0], 63), ParentID: number("parent ID", head[1], 63),
		Major: uint32(number("major device number", major, 32)), Minor: uint32(number("minor device number", minor, 32)),
		Path: Unescape(head[4]), FSType: Unescape(tail[0]), Source: Unescape(tail[1]),
	}
	m.setFSRoot(Unescape(head[3]))
	return m, err
}

// SetPropagation fills in PeerGroup and Master from mountinfo's optional fields.
// The result is false if one of them is damaged.
func (m *Mount) SetPropagation(fields string) bool {
	for field := range strings.FieldsSeq(fields) {
		tag, number, _ := strings.Cut(field, ":")
		group, err := strconv.ParseUint(number, 10, 64)
		switch tag {
		case "shared":
			m.PeerGroup = group
		case "master", "propagate_from": // the latter follows if the master is out of sight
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

// setFSRoot fills in FSRoot from mountinfo's root field, given FSType and Source.
// NFS writes "/" there even for a bind of a subdirectory, and adds the subdirectory
// to the source.
func (m *Mount) setFSRoot(field string) {
	m.FSRoot = field
	if field != "/" || m.FSType != "nfs" && m.FSType != "nfs4" {
		return
	}
	endOfHost := ":"
	if strings.HasPrefix(m.Source, "[") {
		endOfHost = "]:"
	}
	_, onServer, _ := strings.Cut(m.Source, endOfHost)
	m.FSRoot = path.Clean("/" + onServer)
}

// A Mode says how to unmount. It converts to and from mount.Mode.
type Mode struct{ Detach, Force bool }

// Is reports whether both are the same mount, as far as two looks can tell. The kernel
// reuses ID at once, and UniqueID never.
func (m *Mount) Is(other *Mount) bool {
	return m.ID == other.ID && m.Path == other.Path && m.ShowsSameDir(other) &&
		(m.UniqueID == other.UniqueID || m.UniqueID == 0 || other.UniqueID == 0)
}

type device struct{ major, minor uint32 }

func (m *Mount) device() device { return device{m.Major, m.Minor} }

// ShowsSameDir reports whether both mounts show the same directory of the same filesystem.
func (m *Mount) ShowsSameDir(other *Mount) bool {
	return m.device() == other.device() && m.FSRoot == other.FSRoot
}

// locate turns a path at or below the mount into a path within its filesystem.
func (m *Mount) locate(path string) string { return Rebase(path, m.Path, m.FSRoot) }

// IsFileBacked reports whether m's source is a file or directory that the kernel keeps open for it.
func (m *Mount) IsFileBacked() bool {
	return m.Major == 0 && (m.FSType == "erofs" || m.FSType == "ecryptfs")
}

// IsNetwork reports whether m is of a network or FUSE filesystem.
func (m *Mount) IsNetwork() bool { return IsNetwork(m.FSType) }

// IsNetwork reports whether a filesystem type keeps its data on a server or in
// another process, so that the data is shared and any call may block.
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

// IsKernelInterface reports whether a filesystem type shows the kernel's own objects, so that
// deleting there changes the machine and frees no disk.
func IsKernelInterface(fstype string) bool {
	switch fstype {
	case "proc", "sysfs", "devtmpfs", "devpts", "cgroup", "cgroup2", "cpuset", "resctrl", "bpf", "mqueue", "configfs",
		"efivarfs", "pstore", "debugfs", "tracefs", "securityfs", "selinuxfs", "smackfs", "binfmt_misc", "binder",
		"fusectl", "nfsd", "rpc_pipefs", "functionfs", "gadgetfs", "xenfs":
		return true
	}
	return false
}

// IsPlainLocal reports whether a filesystem type is known never to wait for a
// server, and to list every name that can be mounted on.
func IsPlainLocal(fstype string) bool {
	return fstype == "ext4" || fstype == "xfs" || fstype == "btrfs" || fstype == "tmpfs"
}
