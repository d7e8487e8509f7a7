package sys

import (
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MountID returns the mountinfo ID of the mount that fd is on. It prefers the
// ways that never reach the filesystem: 9p asks its server on every statx.
func (v *Namespace) MountID(fd int) (uint64, error) {
	failure := ErrNoMountID
	for _, way := range []func(int) (uint64, error){v.mountIDByFdinfo, mountIDByHandle, mountIDByStatx} {
		switch id, err := way(fd); {
		case err == nil && id != 0: // qemu-user says 0 for every mount
			return id, nil
		case err != nil && !absent(err):
			failure = err
		}
	}
	return 0, failure
}

// MountIDOf is MountID for the result of a call that opens a file, which it closes. It returns 0
// where there are no mount IDs.
func (v *Namespace) MountIDOf(fd int, openErr error) (uint64, error) {
	if openErr != nil {
		return 0, openErr
	}
	defer Close(fd)
	id, err := v.MountID(fd)
	if err == ErrNoMountID {
		return 0, nil
	}
	return id, err
}

// mountIDByFdinfo needs Linux 3.15, or RHEL 7.
func (v *Namespace) mountIDByFdinfo(fd int) (uint64, error) {
	info, err := v.OpenThreadFile("fdinfo/"+strconv.Itoa(fd), unix.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer Close(info)
	var buffer [256]byte
	n, err := unix.Read(info, buffer[:])
	return MountIDIn(string(buffer[:max(n, 0)])), err
}

// MountIDIn returns the mount ID in the text of an fdinfo file, or 0 if it has none.
func MountIDIn(info string) uint64 {
	_, rest, _ := strings.Cut(info, "\nmnt_id:")
	digits, _, _ := strings.Cut(rest, "\n")
	id, _ := strconv.ParseUint(strings.TrimSpace(digits), 10, 64)
	return id
}

// mountIDByHandle works on filesystems that NFS can export.
func mountIDByHandle(fd int) (uint64, error) {
	_, id, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	return uint64(id), err
}

// mountIDByStatx needs Linux 5.8. The ID comes unasked, and FUSE answers other
// users only if asked nothing.
func mountIDByStatx(fd int) (uint64, error) {
	st, err := statx(fd, "", 0)
	return mountIn(&st, unix.STATX_MNT_ID), err
}

// mountIn returns 0 if the kernel is too old for that kind of ID: it then succeeds
// and leaves the mask bit clear.
func mountIn(st *unix.Statx_t, kind uint32) uint64 {
	if st.Mask&kind == 0 {
		return 0
	}
	return st.Mnt_id
}

// UniqueMountID returns the ID that is never reused (Linux 6.8) of the mount that
// name in dir is on, or of dir's if name is empty. It is 0 if there is none. It uses
// statx, which hung 9p blocks and a shut-down XFS fails.
func UniqueMountID(dir int, name string) (uint64, error) {
	st, err := statx(dir, name, unix.STATX_MNT_ID_UNIQUE)
	return mountIn(&st, unix.STATX_MNT_ID_UNIQUE), unlessAbsent(err)
}

// handleFID is AT_HANDLE_FID. It asks for a handle that only identifies a file, and cannot open it.
const handleFID = 0x200

// UniqueMountIDByHandle is the way to that ID that asks the filesystem nothing (Linux 6.12).
func UniqueMountIDByHandle(fd int) (id uint64) {
	const handleMountIDUnique, handleBytes = 0x001, 128
	handle := struct {
		size, _ uint32
		_       [handleBytes]byte
	}{size: handleBytes}
	var empty byte
	_, _, errno := unix.Syscall6(unix.SYS_NAME_TO_HANDLE_AT, uintptr(fd), uintptr(unsafe.Pointer(&empty)),
		uintptr(unsafe.Pointer(&handle)), uintptr(unsafe.Pointer(&id)), unix.AT_EMPTY_PATH|handleMountIDUnique|handleFID, 0)
	if errno != 0 {
		return 0
	}
	return id
}

func statx(dir int, name string, mask int) (st unix.Statx_t, err error) {
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	_, err = statxCall.try(func() (int, error) { return 0, unix.Statx(dir, name, flags, mask, &st) })
	return st, err
}

func fileIn(st *unix.Statx_t) FileID { return FileID{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino} }

// FileAt identifies name in dir, or dir itself if name is empty. With statx it
// answers from the cache.
func FileAt(dir int, name string) (FileID, error) {
	if st, err := statx(dir, name, unix.STATX_INO); !unavailable(err) {
		return fileIn(&st), err
	}
	var st unix.Stat_t
	err := Retry(func() error { return unix.Fstatat(dir, name, &st, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW) })
	return FileID{uint64(st.Dev), st.Ino}, err //nolint:unconvert // 32 bits on MIPS
}

// StatxIdentity is Identify in a single call, which needs Linux 5.8.
func StatxIdentity(dir int, name string) (Identity, bool) {
	st, err := statx(dir, name, unix.STATX_INO)
	id := Identity{mountIn(&st, unix.STATX_MNT_ID), fileIn(&st)}
	return id, err == nil && id.MountID != 0
}

// StatxRootIdentity is QuickIdentity for the calling thread's root.
func StatxRootIdentity() (Identity, bool) { return StatxIdentity(unix.AT_FDCWD, "/") }

// Identify is FileAt together with the mount, which is 0 where there is no way to
// tell mounts apart. Only a fake mounter gets further than that.
func (v *Namespace) Identify(dir int, name string) (id Identity, err error) {
	if id, ok := StatxIdentity(dir, name); ok {
		return id, nil
	}
	if id.File, err = FileAt(dir, name); err != nil {
		return id, err
	}
	if name == "" {
		id.MountID, err = v.MountIDOf(Dup(dir))
	} else {
		id.MountID, err = v.MountIDOf(OpenPath(dir, name))
	}
	return id, err
}

// UniqueMountIDAndBirthTime returns what tells fd from a later file that gets the same Identity: its unique
// mount ID and its time of birth, each 0 where it is not to be had. It also gives the kind of file.
func UniqueMountIDAndBirthTime(fd int) (mount uint64, born int64, notDir bool, err error) {
	st, err := statx(fd, "", unix.STATX_MNT_ID_UNIQUE|unix.STATX_BTIME|unix.STATX_TYPE)
	if absent(err) {
		old, err := Stat(fd)
		return 0, 0, old.Mode&unix.S_IFMT != unix.S_IFDIR, err
	}
	if st.Mask&unix.STATX_BTIME != 0 {
		born = st.Btime.Sec*1e9 + int64(st.Btime.Nsec)
	}
	return mountIn(&st, unix.STATX_MNT_ID_UNIQUE), born, st.Mode&unix.S_IFMT != unix.S_IFDIR, err
}

// OverlayHandle returns the handle of a file on an overlay, which unlike its inode number outlasts
// both the cache and a copy-up. It is "" before Linux 6.6, and where the overlay has no handles of
// its own, as in a user namespace: the kernel then makes one up from the inode number.
func OverlayHandle(fd int) string {
	const overlaysOwn = 0xf8 // OVL_FILEID_V1
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH|handleFID)
	if err != nil || handle.Type() != overlaysOwn {
		return ""
	}
	return string(handle.Bytes())
}

// HasShutDown tells a filesystem that fails every stat from a single EIO.
func HasShutDown(fd int) bool {
	_, err := FileAt(fd, "")
	return err == unix.EIO
}
