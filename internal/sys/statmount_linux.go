package sys

import (
	"cmp"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

// mountRequest is struct mnt_id_req, as of Linux 6.8.
type mountRequest struct {
	size, _   uint32
	id, param uint64
}

// statmountReply is struct statmount. Its strings are given as offsets into the
// text that follows it.
type statmountReply struct {
	_                 [2]uint32
	mask              uint64
	major, minor      uint32
	_                 uint64
	_, fstype         uint32
	_, _              uint64
	id, parentID      uint32
	_, _              uint64
	peerGroup, master uint64
	propagateFrom     uint64
	fsRoot, path      uint32
	_                 uint64
	_, source         uint32
	_                 [48]uint64
}

const (
	statmountSuperblock = 0x01
	statmountBasics     = 0x02
	statmountMaster     = 0x04
	statmountFSRoot     = 0x08
	statmountPath       = 0x10
	statmountFSType     = 0x20
	statmountSource     = 0x200
)

func mountCall(number uintptr, id, param uint64, reply unsafe.Pointer, size uintptr) (int, error) {
	request := mountRequest{size: uint32(unsafe.Sizeof(mountRequest{})), id: id, param: param}
	return statmountCall.try(func() (int, error) {
		n, _, errno := unix.Syscall6(number, uintptr(unsafe.Pointer(&request)), uintptr(reply), size, 0, 0, 0)
		if errno != 0 {
			return 0, errno
		}
		return int(n), nil
	})
}

// listmount fails with ENOSYS where that may not be called.
func (v *Namespace) listmount(parent, after uint64, ids []uint64) ([]uint64, error) {
	if !v.hasStatmount() {
		return nil, unix.ENOSYS
	}
	n, err := mountCall(unix.SYS_LISTMOUNT, parent, after, unsafe.Pointer(&ids[0]), uintptr(len(ids)))
	return ids[:n], err
}

// findStatmount reports whether statmount and listmount exist and are safe to call.
func (v *Namespace) findStatmount() bool {
	if !v.HasNoSeccompFilter() {
		return false
	}
	_, err := mountCall(unix.SYS_STATMOUNT, 0, 0, nil, 0)
	return !unavailable(err)
}

// StatMount describes the mount that fd is on without reading the mount table
// (Linux 6.8). Source is empty before 6.13, and FSType has no subtype. The result is
// false on any failure: the table is always there to ask.
func (v *Namespace) StatMount(fd int) (mounttree.Mount, bool) {
	const wanted = statmountSuperblock | statmountBasics | statmountMaster | statmountFSRoot | statmountPath | statmountFSType
	if !v.hasStatmount() { // which spares older kernels a statx on a mount that may be dead
		return mounttree.Mount{}, false
	}
	id := UniqueMountIDByHandle(fd)
	if id == 0 {
		id, _ = UniqueMountID(fd, "")
	}
	reply := new(struct {
		statmountReply
		text [1024]byte // longer paths fail with EOVERFLOW
	})
	if _, err := mountCall(unix.SYS_STATMOUNT, id, wanted|statmountSource, unsafe.Pointer(reply), unsafe.Sizeof(*reply)); err != nil || reply.mask&wanted != wanted {
		return mounttree.Mount{}, false
	}
	text := func(offset uint32) string { return unix.ByteSliceToString(reply.text[offset:]) }
	m := mounttree.Mount{
		ID: uint64(reply.id), ParentID: uint64(reply.parentID), UniqueID: id,
		Path: text(reply.path), FSRoot: text(reply.fsRoot), FSType: text(reply.fstype),
		Major: reply.major, Minor: reply.minor, PeerGroup: reply.peerGroup, Master: cmp.Or(reply.propagateFrom, reply.master),
	}
	if reply.mask&statmountSource != 0 {
		m.Source = text(reply.source)
	}
	return m, m.Path != "" // empty for the mount that a chroot lies on
}

// MountinfoID returns mountinfo's ID for a unique one, without touching the mount. It
// fails with ENOENT if that has gone, and with ENOSYS if there is no statmount, or a security
// module hides this mount from it.
func (v *Namespace) MountinfoID(unique uint64) (uint64, error) {
	if !v.hasStatmount() {
		return 0, unix.ENOSYS
	}
	var reply statmountReply
	_, err := mountCall(unix.SYS_STATMOUNT, unique, statmountBasics, unsafe.Pointer(&reply), unsafe.Sizeof(reply))
	if err == unix.EACCES || err == unix.EPERM {
		return 0, unix.ENOSYS
	}
	return uint64(reply.id), err
}

// ListMounts returns the unique IDs of the next mounts after the given one, in the
// order of mountinfo. It fails with ENOSYS if there is no listmount.
func (v *Namespace) ListMounts(after uint64, ids []uint64) ([]uint64, error) {
	const wholeTable = ^uint64(0) // LSMT_ROOT
	return v.listmount(wholeTable, after, ids)
}

// HasNoMountAfter reports whether it is sure that no mount here is newer than the one that had
// that unique ID.
func (v *Namespace) HasNoMountAfter(unique uint64) bool {
	newer, err := v.ListMounts(unique, make([]uint64, 1))
	return len(newer) == 0 && err == nil
}

// IsChildless reports whether it is sure that nothing is mounted in the mount with that
// unique ID. The kernel goes through the whole namespace for this, ten times faster than for mountinfo.
func (v *Namespace) IsChildless(unique uint64) bool {
	children, err := v.listmount(unique, 0, make([]uint64, 1))
	return len(children) == 0 && err == nil
}

// A Watch is an open mount table. It knows whether any mount of the namespace has
// come, gone or moved, and finds that out without reading it or touching a mount.
type Watch int

// Changed speaks of the time since it was last called, or since the watch began.
func (w Watch) Changed() bool {
	events, err := unix.Poll([]unix.PollFd{{Fd: int32(w), Events: unix.POLLPRI}}, 0)
	return events != 0 || err != nil
}

// Watch begins a watch, until Unwatch. To open one costs as much as a check and a mark
// together, so they are used again.
func (v *Namespace) Watch() (Watch, error) {
	select {
	case w := <-v.watches:
		w.Changed()
		return w, nil
	default:
		fd, err := v.OpenThreadFile("mountinfo", unix.O_RDONLY)
		return Watch(fd), err
	}
}

// Unwatch ends a watch.
func (v *Namespace) Unwatch(w Watch) {
	select {
	case v.watches <- w:
	default:
		Close(int(w))
	}
}
