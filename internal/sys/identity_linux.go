package sys

import (
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file finds out which file and which mount a descriptor refers to.
//
// A mount has two IDs. The "mount ID" is the first field of /proc/self/mountinfo, and the kernel
// reuses it as soon as the mount is gone. The "unique mount ID" (Linux 6.8) is never reused.

// MountID returns the mountinfo ID of the mount that fd is on. It tries /proc's fdinfo,
// name_to_handle_at and statx in that order. statx comes last because it calls into the filesystem,
// and blocks on a hung 9p mount. If none of the three is available, MountID returns ErrNoMountID.
func (ns *Namespace) MountID(fd FD) (uint64, error) {
	failure := ErrNoMountID
	for _, method := range []func(FD) (uint64, error){ns.mountIDByFdinfo, mountIDByHandle, mountIDByStatx} {
		switch id, err := method(fd); {
		case err == nil && id != 0:
			// An ID of 0 is never accepted. Under qemu-user, statx succeeds and gives 0 for every
			// mount, which would make all mounts look like one. The IDs come from /proc there.
			return id, nil
		case err != nil && !isAbsent(err):
			failure = err
		}
	}
	return 0, failure
}

// MountIDOf takes the two results of a call that opens a file, as in MountIDOf(OpenPath(dir, name)).
// It returns the ID of the mount that the file is on, and closes fd. On a system that gives no mount
// IDs, it returns 0 and no error.
func (ns *Namespace) MountIDOf(fd FD, openErr error) (uint64, error) {
	if openErr != nil {
		return 0, openErr
	}
	defer fd.Close()
	id, err := ns.MountID(fd)
	if err == ErrNoMountID {
		return 0, nil
	}
	return id, err
}

// mountIDByFdinfo reads the mount ID from /proc/thread-self/fdinfo/<fd>. The mnt_id field exists
// since Linux 3.15, and on RHEL 7.
func (ns *Namespace) mountIDByFdinfo(fd FD) (uint64, error) {
	info, err := ns.OpenThreadFile("fdinfo/"+strconv.Itoa(fd.Int()), unix.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer info.Close()
	var buffer [256]byte
	n, err := Read(info, buffer[:])
	return ParseFdinfoMountID(string(buffer[:n])), err
}

// ParseFdinfoMountID returns the mnt_id field in the text of a /proc/<pid>/fdinfo file, or 0 if the field is
// missing.
func ParseFdinfoMountID(info string) uint64 {
	_, rest, _ := strings.Cut(info, "\nmnt_id:")
	digits, _, _ := strings.Cut(rest, "\n")
	id, _ := strconv.ParseUint(strings.TrimSpace(digits), 10, 64)
	return id
}

// mountIDByHandle gets the mount ID from name_to_handle_at(2). That works only on filesystems that
// can be exported over NFS.
func mountIDByHandle(fd FD) (uint64, error) {
	_, id, err := unix.NameToHandleAt(fd.Int(), "", unix.AT_EMPTY_PATH)
	return uint64(id), err
}

// mountIDByStatx gets the mount ID from statx(2), which gives it since Linux 5.8.
//
// The request mask is empty, because the kernel fills in the mount ID even if it is not requested.
// With any other mask, a FUSE mount that belongs to another user fails the call with EACCES
// (fuse_getattr in fs/fuse/dir.c).
func mountIDByStatx(fd FD) (uint64, error) {
	st, err := statx(fd, "", 0)
	return statxMountID(&st, unix.STATX_MNT_ID), err
}

// statxMountID returns the mount ID in a statx result. kind is STATX_MNT_ID or STATX_MNT_ID_UNIQUE.
// It returns 0 if the result's mask lacks kind, which is how a kernel that is too old for that kind
// of ID answers.
func statxMountID(st *unix.Statx_t, kind uint32) uint64 {
	if st.Mask&kind == 0 {
		return 0
	}
	return st.Mnt_id
}

// UniqueMountID returns the unique ID, which the kernel never reuses, of the mount that name in dir
// is on. An empty name means dir itself. The ID is 0 before Linux 6.8 and where statx is forbidden.
//
// UniqueMountID calls statx, so it blocks on a hung 9p mount and fails with EIO on an XFS that has
// shut down.
func UniqueMountID(dir FD, name string) (uint64, error) {
	st, err := statx(dir, name, unix.STATX_MNT_ID_UNIQUE)
	return statxMountID(&st, unix.STATX_MNT_ID_UNIQUE), ignoreAbsent(err)
}

// atHandleFID is the AT_HANDLE_FID flag of name_to_handle_at(2). It requests a handle that
// identifies a file but need not be usable to open the file.
const atHandleFID = 0x200

// UniqueMountIDByHandle returns the unique ID of the mount that fd is on, or 0 on any failure. It
// uses name_to_handle_at, which gives that ID since Linux 6.12. Unlike UniqueMountID, it works on a
// filesystem that is hung or has shut down.
func UniqueMountIDByHandle(fd FD) (id uint64) {
	const (
		atHandleMountIDUnique = 0x001 // AT_HANDLE_MNT_ID_UNIQUE
		handleBytes           = 128   // MAX_HANDLE_SZ
	)
	// The kernel needs a struct file_handle to write to, although only the mount ID is used here.
	handle := struct {
		size, _ uint32
		_       [handleBytes]byte
	}{size: handleBytes}
	var emptyPath byte
	_, _, errno := unix.Syscall6(unix.SYS_NAME_TO_HANDLE_AT, uintptr(fd.Int()), uintptr(unsafe.Pointer(&emptyPath)),
		uintptr(unsafe.Pointer(&handle)), uintptr(unsafe.Pointer(&id)), unix.AT_EMPTY_PATH|atHandleMountIDUnique|atHandleFID, 0)
	if errno != 0 {
		return 0
	}
	return id
}

// statx calls statx(2) on name in dir, or on dir itself if name is empty. It does not follow a final
// symlink or trigger an automount, and it lets a network filesystem answer from its cache.
func statx(dir FD, name string, mask int) (st unix.Statx_t, err error) {
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_STATX_DONT_SYNC
	_, err = statxCall.try(func() (int, error) { return 0, unix.Statx(dir.Int(), name, flags, mask, &st) })
	return st, err
}

func statxFileID(st *unix.Statx_t) FileID {
	return FileID{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino}
}

// FileAt returns the device and inode number of name in dir, or of dir itself if name is empty. It
// prefers statx, which a network filesystem can answer from its cache. Where statx is unavailable it
// uses fstatat, which may contact the server.
func FileAt(dir FD, name string) (FileID, error) {
	if st, err := statx(dir, name, unix.STATX_INO); !isSyscallUnavailable(err) {
		return statxFileID(&st), err
	}
	var st unix.Stat_t
	err := Retry(func() error { return unix.Fstatat(dir.Int(), name, &st, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW) })
	return FileID{uint64(st.Dev), st.Ino}, err //nolint:unconvert // Dev has 32 bits on MIPS
}

// StatxIdentity returns the Identity of name in dir from a single statx call. The bool is false if
// the call fails or gives no mount ID, as before Linux 5.8 and under qemu-user. Namespace.Identify
// has fallbacks for those cases.
func StatxIdentity(dir FD, name string) (Identity, bool) {
	st, err := statx(dir, name, unix.STATX_INO)
	id := Identity{statxMountID(&st, unix.STATX_MNT_ID), statxFileID(&st)}
	return id, err == nil && id.MountID != 0
}

// StatxRootIdentity returns the Identity of the calling thread's "/". The bool is false if statx
// fails or gives no mount ID.
func StatxRootIdentity() (Identity, bool) { return StatxIdentity(Cwd, "/") }

// Identify returns the Identity of name in dir, or of dir itself if name is empty.
//
// On a system that gives no mount IDs, Identify succeeds with a MountID of 0. That lets calls with a
// fake mounter work there. Real unmounts and removals still fail later, with ErrNoMountID.
func (ns *Namespace) Identify(dir FD, name string) (id Identity, err error) {
	if id, ok := StatxIdentity(dir, name); ok {
		return id, nil
	}
	id.File, err = FileAt(dir, name)
	if err != nil {
		return id, err
	}
	if name == "" {
		id.MountID, err = ns.MountIDOf(Dup(dir))
	} else {
		id.MountID, err = ns.MountIDOf(OpenPath(dir, name))
	}
	return id, err
}

// UniqueMountIDAndBirthTime returns the unique ID of the mount that fd is on, the file's creation
// time in Unix nanoseconds, and whether the file is something other than a directory. The ID and
// the time are each 0 if the kernel or the filesystem does not provide them.
//
// Mount IDs and inode numbers are reused, so a file that replaces fd's file can have the same
// Identity. The unique ID and the creation time tell the two files apart.
func UniqueMountIDAndBirthTime(fd FD) (uniqueMountID uint64, birthTime int64, notDir bool, err error) {
	st, err := statx(fd, "", unix.STATX_MNT_ID_UNIQUE|unix.STATX_BTIME|unix.STATX_TYPE)
	if isAbsent(err) {
		basic, err := Stat(fd)
		return 0, 0, basic.Mode&unix.S_IFMT != unix.S_IFDIR, err
	}
	if st.Mask&unix.STATX_BTIME != 0 {
		birthTime = st.Btime.Sec*1e9 + int64(st.Btime.Nsec)
	}
	return statxMountID(&st, unix.STATX_MNT_ID_UNIQUE), birthTime, st.Mode&unix.S_IFMT != unix.S_IFDIR, err
}

// OverlayHandle returns the file handle (see name_to_handle_at(2)) of a file on overlayfs. The
// handle identifies the file better than the inode number, which can change when the file drops out
// of the inode cache or is copied to the upper layer.
//
// The result is "" before Linux 6.6. It is also "" if overlayfs does not encode the handle itself,
// as in a user namespace, because the kernel then derives the handle from the inode number.
func OverlayHandle(fd FD) string {
	const overlayHandleType = 0xf8 // OVL_FILEID_V1
	handle, _, err := unix.NameToHandleAt(fd.Int(), "", unix.AT_EMPTY_PATH|atHandleFID)
	if err != nil || handle.Type() != overlayHandleType {
		return ""
	}
	return string(handle.Bytes())
}

// HasShutDown reports whether a stat of fd fails with EIO. Callers use it after an EIO, to tell a
// one-time failure from a filesystem that has shut down and fails every stat, as XFS does.
func HasShutDown(fd FD) bool {
	_, err := FileAt(fd, "")
	return err == unix.EIO
}
