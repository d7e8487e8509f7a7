package sys

import (
	"cmp"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

// This file wraps statmount and listmount (Linux 6.8), which describe and list mounts without a read
// of the whole mount table. Both calls identify a mount by its unique ID, which the kernel never
// reuses. Neither call is made under a seccomp filter, because the filter may kill the process.

// mountRequest is struct mnt_id_req from linux/mount.h, as of Linux 6.8.
type mountRequest struct {
	size, _ uint32
	id      uint64 // the unique ID of the mount to describe, or of the mount to list below
	param   uint64 // for statmount, the fields wanted; for listmount, the last ID already listed
}

// statmountReply is struct statmount from linux/mount.h, with unused fields left blank. The fields
// fstype, fsRoot, path and source are offsets of strings in the buffer that follows the struct.
type statmountReply struct {
	_                 [2]uint32
	mask              uint64 // which groups of fields the kernel filled in
	major, minor      uint32
	_                 uint64
	_, fstype         uint32
	_, _              uint64
	id, parentID      uint32 // the reusable IDs that mountinfo shows
	_, _              uint64
	peerGroup, master uint64
	propagateFrom     uint64
	fsRoot, path      uint32
	_                 uint64
	_, source         uint32
	_                 [48]uint64
}

// These bits select groups of fields in a statmount request, and in statmountReply.mask.
const (
	statmountSuperblock    = 0x01  // STATMOUNT_SB_BASIC
	statmountBasics        = 0x02  // STATMOUNT_MNT_BASIC
	statmountPropagateFrom = 0x04  // STATMOUNT_PROPAGATE_FROM
	statmountFSRoot        = 0x08  // STATMOUNT_MNT_ROOT
	statmountPath          = 0x10  // STATMOUNT_MNT_POINT
	statmountFSType        = 0x20  // STATMOUNT_FS_TYPE
	statmountSource        = 0x200 // STATMOUNT_SB_SOURCE
)

// mountSyscall calls statmount or listmount, as chosen by number. The two take the same arguments,
// except that size is in bytes for statmount and in IDs for listmount.
func mountSyscall(number uintptr, id, param uint64, reply unsafe.Pointer, size uintptr) (int, error) {
	request := mountRequest{size: uint32(unsafe.Sizeof(mountRequest{})), id: id, param: param}
	return statmountCall.try(func() (int, error) {
		n, _, errno := unix.Syscall6(number, uintptr(unsafe.Pointer(&request)), uintptr(reply), size, 0, 0, 0)
		if errno != 0 {
			return 0, errno
		}
		return int(n), nil
	})
}

// listmount fills ids with the unique IDs of the mounts below parent whose IDs are greater than
// after, and returns the filled part. It fails with ENOSYS if the kernel lacks listmount or a
// seccomp filter is present.
func (ns *Namespace) listmount(parent, after uint64, ids []uint64) ([]uint64, error) {
	if !ns.hasStatmount() {
		return nil, unix.ENOSYS
	}
	n, err := mountSyscall(unix.SYS_LISTMOUNT, parent, after, unsafe.Pointer(&ids[0]), uintptr(len(ids)))
	return ids[:n], err
}

// detectStatmount reports whether statmount and listmount exist and are safe to call. They count as
// unsafe under any seccomp filter, because a filter that does not know them may kill the process.
func (ns *Namespace) detectStatmount() bool {
	if !ns.HasNoSeccompFilter() {
		return false
	}
	// The request is invalid on purpose. Any error other than ENOSYS or EPERM shows that the call exists.
	_, err := mountSyscall(unix.SYS_STATMOUNT, 0, 0, nil, 0)
	return !isSyscallUnavailable(err)
}

// StatMount describes the mount that fd is on, without reading the mount table. The bool is false on
// any failure, and callers then read the table instead. Unlike in the table, FSType has no subtype
// ("fuse" instead of "fuse.sshfs"), and Source is empty before Linux 6.13.
func (ns *Namespace) StatMount(fd FD) (mounttree.Mount, bool) {
	const required = statmountSuperblock | statmountBasics | statmountPropagateFrom |
		statmountFSRoot | statmountPath | statmountFSType
	// Check for statmount first, because UniqueMountID below can block on a hung filesystem, and
	// its result is useless without statmount.
	if !ns.hasStatmount() {
		return mounttree.Mount{}, false
	}
	id := UniqueMountIDByHandle(fd)
	if id == 0 {
		id, _ = UniqueMountID(fd, "")
	}
	reply := new(struct {
		fields statmountReply
		text   [1024]byte // statmount fails with EOVERFLOW if the strings do not fit
	})
	fields := &reply.fields
	_, err := mountSyscall(unix.SYS_STATMOUNT, id, required|statmountSource, unsafe.Pointer(reply), unsafe.Sizeof(*reply))
	if err != nil || fields.mask&required != required {
		return mounttree.Mount{}, false
	}
	text := func(offset uint32) string { return unix.ByteSliceToString(reply.text[offset:]) }
	m := mounttree.Mount{
		ID:        uint64(fields.id),
		ParentID:  uint64(fields.parentID),
		UniqueID:  id,
		Path:      text(fields.path),
		FSRoot:    text(fields.fsRoot),
		FSType:    text(fields.fstype),
		Major:     fields.major,
		Minor:     fields.minor,
		PeerGroup: fields.peerGroup,
		Master:    cmp.Or(fields.propagateFrom, fields.master),
	}
	if fields.mask&statmountSource != 0 {
		m.Source = text(fields.source)
	}
	// The path is empty if the mount point lies outside the thread's "/", as it does for the mount
	// that contains a chroot directory. Treat that as a failure.
	return m, m.Path != ""
}

// MountinfoID converts a unique mount ID to the reusable ID that mountinfo shows for the same mount.
// It does not access the mounted filesystem, so it cannot block on it. It fails with ENOENT if the
// mount is no longer in this namespace.
//
// It fails with ENOSYS if statmount cannot be used, or if a security module hides this one mount
// from statmount (security_sb_statfs, called by do_statmount in fs/namespace.c). In both cases
// callers identify the mount by its reusable ID alone.
func (ns *Namespace) MountinfoID(uniqueID uint64) (uint64, error) {
	if !ns.hasStatmount() {
		return 0, unix.ENOSYS
	}
	var reply statmountReply
	_, err := mountSyscall(unix.SYS_STATMOUNT, uniqueID, statmountBasics, unsafe.Pointer(&reply), unsafe.Sizeof(reply))
	if err == unix.EACCES || err == unix.EPERM {
		return 0, unix.ENOSYS
	}
	return uint64(reply.id), err
}

// ListMounts fills ids with the namespace's next unique mount IDs that are greater than after, and
// returns the filled part. The IDs come in the same order as the lines of mountinfo. ListMounts
// fails with ENOSYS if the kernel lacks listmount or a seccomp filter is present.
func (ns *Namespace) ListMounts(after uint64, ids []uint64) ([]uint64, error) {
	const wholeTable = ^uint64(0) // LSMT_ROOT
	return ns.listmount(wholeTable, after, ids)
}

// HasNoMountAfter reports whether no mount in the namespace has a unique ID greater than uniqueID.
// Unique IDs only increase, so true means that no existing mount was created after the mount with
// that ID. The result is false if listmount fails.
func (ns *Namespace) HasNoMountAfter(uniqueID uint64) bool {
	newer, err := ns.ListMounts(uniqueID, make([]uint64, 1))
	return len(newer) == 0 && err == nil
}

// IsChildless reports whether nothing is mounted inside the mount with the given unique ID. The
// result is false if listmount fails. The kernel scans every mount in the namespace to answer, but
// that is about ten times faster than generating mountinfo.
func (ns *Namespace) IsChildless(uniqueID uint64) bool {
	children, err := ns.listmount(uniqueID, 0, make([]uint64, 1))
	return len(children) == 0 && err == nil
}
