package sys

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file has every system call by which the library changes a mount or a file. A test keeps it so.

// Unmount is umount2. It is not repeated after EINTR, since the caller has to check its context first.
func Unmount(path string, flags int) error { return unix.Unmount(path, flags) }

// MakeRslave is mount --make-rslave.
func MakeRslave(path string) error { return unix.Mount("", path, "", unix.MS_REC|unix.MS_SLAVE, "") }

// Unlink removes a non-directory. On a mount point it fails with EBUSY.
func Unlink(dir int, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir, name, 0) })
}

// Rmdir removes an empty directory. On a mount point it fails with EBUSY.
func Rmdir(dir int, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR) })
}

// GrantOwnerAccess gives a directory's owner all rights to it, and reports
// whether that changed it. fd may be a pin.
func (v *Namespace) GrantOwnerAccess(fd int) bool {
	st, err := Stat(fd)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR || st.Mode&unix.S_IRWXU == unix.S_IRWXU {
		return false
	}
	path, err := v.ProcFDPath(fd) // fchmod takes no pin, and an unreadable directory gives nothing better
	return err == nil && unix.Chmod(path, st.Mode&^unix.S_IFMT|unix.S_IRWXU) == nil
}

// ClearLockFlags clears the immutable and append-only flags, and reports whether
// that changed anything. It leaves a file with other hard links alone, because
// they share the flags. fd may be a pin.
func (v *Namespace) ClearLockFlags(fd int) bool {
	return v.ifLocked(fd, func(file int, flags uint32) bool {
		st, err := Stat(file)
		return err == nil && (st.Mode&unix.S_IFMT == unix.S_IFDIR || st.Nlink <= 1) &&
			unix.IoctlSetPointerInt(file, unix.FS_IOC_SETFLAGS, int(flags&^lockFlags)) == nil
	})
}

// SubvolumeInode is the inode number of the top directory of every btrfs subvolume.
const SubvolumeInode = 256

const (
	// The direction bits differ between architectures. These requests have the same ones
	// as those for an inode's flags.
	direction         = 0xe0000000
	getSubvolumeFlags = unix.FS_IOC_GETFLAGS&direction | 8<<16 | 0x94<<8 | 25
	setSubvolumeFlags = unix.FS_IOC_SETFLAGS&direction | 8<<16 | 0x94<<8 | 26
	readOnlySubvolume = 1 << 1
)

func subvolumeFlags(dir int, request uintptr, flags *uint64) bool {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir), request, uintptr(unsafe.Pointer(flags)))
	return errno == 0
}

// IsReadOnlySubvolume reports whether an open directory on btrfs is the top of one.
func IsReadOnlySubvolume(dir int) bool {
	var flags uint64
	return subvolumeFlags(dir, getSubvolumeFlags, &flags) && flags&readOnlySubvolume != 0
}

// MakeSubvolumeWritable reports whether it has changed the subvolume whose top is dir.
func MakeSubvolumeWritable(dir int) bool {
	var none uint64 // no other flag can be set
	return IsReadOnlySubvolume(dir) && subvolumeFlags(dir, setSubvolumeFlags, &none)
}
