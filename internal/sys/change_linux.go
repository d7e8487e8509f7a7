package sys

import (
	"errors"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file has every system call with which unmounting and removal change a mount or a file.
// TestSourceHasDestructiveCallsInOneFile fails if such a call appears in another file.

// Unmount calls umount2(2). It does not retry EINTR, because the caller must check that its context
// has not ended before each new attempt.
func Unmount(path string, flags int) error { return unix.Unmount(path, flags) }

// MakeRslave does what "mount --make-rslave path" does. Afterwards, unmounts inside the mount at
// path do not propagate to other mounts. See mount_namespaces(7).
func MakeRslave(path string) error { return unix.Mount("", path, "", unix.MS_REC|unix.MS_SLAVE, "") }

// Unlink removes name, which must not be a directory, from dir. It fails with EBUSY if name is a
// mount point in the calling thread's mount namespace. If name is a mount point only in other
// namespaces, Unlink succeeds and the kernel detaches those mounts (vfs_unlink in fs/namei.c).
func Unlink(dir FD, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir.Int(), name, 0) })
}

// Rmdir removes the empty directory name from dir. It fails with EBUSY if name is a mount point in
// the calling thread's mount namespace. If name is a mount point only in other namespaces, Rmdir
// succeeds and the kernel detaches those mounts (vfs_rmdir in fs/namei.c).
func Rmdir(dir FD, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir.Int(), name, unix.AT_REMOVEDIR) })
}

// RewriteUtab replaces the file at path with the text that edit returns, unless edit returns false. It
// follows the rules of libmount, the library behind the programs mount and umount:
//
//   - edit is called under a lock on a separate file, because every update replaces the file itself.
//   - The new file is renamed over the old one, because readers take no lock.
//   - Monitors, such as systemd's, wait for a third file to be closed after writing. Before util-linux
//     2.40 they wait for the lock to be closed after reading.
func RewriteUtab(path string, edit func() (text string, changed bool)) error {
	lock, err := os.OpenFile(path+".lock", os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := Retry(func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX) }); err != nil {
		return err
	}
	text, changed := edit()
	if !changed {
		return nil
	}
	file, err := os.CreateTemp(filepath.Split(path + "."))
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err = errors.Join(err, file.Chmod(0o644), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return os.WriteFile(path+".event", nil, 0o644)
}

// GrantOwnerAccess does "chmod u+rwx" on the directory fd, and reports whether it changed the mode.
// It does nothing if fd is not a directory. fd may be an O_PATH descriptor.
func (ns *Namespace) GrantOwnerAccess(fd FD) bool {
	st, err := Stat(fd)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR || st.Mode&unix.S_IRWXU == unix.S_IRWXU {
		return false
	}
	// Change the mode through /proc/self/fd. fchmod(2) rejects O_PATH descriptors, and a directory
	// without read permission can be opened only with O_PATH.
	path, err := ns.ProcFDPath(fd)
	return err == nil && unix.Chmod(path, st.Mode&^unix.S_IFMT|unix.S_IRWXU) == nil
}

// ClearLockFlags clears the immutable and append-only flags of fd, as "chattr -i -a" does, and
// reports whether it cleared any. fd may be an O_PATH descriptor.
//
// A file with several hard links is left unchanged. The flags belong to the inode, so clearing them
// would also unprotect the other links, which may lie outside the directory being removed.
func (ns *Namespace) ClearLockFlags(fd FD) bool {
	return ns.withLockedFile(fd, func(file FD, flags uint32) bool {
		st, err := Stat(file)
		if err != nil {
			return false
		}
		hasOtherLinks := st.Mode&unix.S_IFMT != unix.S_IFDIR && st.Nlink > 1
		return !hasOtherLinks && unix.IoctlSetPointerInt(file.Int(), unix.FS_IOC_SETFLAGS, int(flags&^lockFlags)) == nil
	})
}

// SubvolumeInode is the inode number of the top directory of every btrfs subvolume.
const SubvolumeInode = 256

// These constants come from linux/btrfs.h. An ioctl request number is made of a direction (read or
// write), the argument's size (8 bytes), a type (0x94 for btrfs) and a command number.
const (
	// The encoding of the direction differs between architectures, so the requests below copy it
	// from FS_IOC_GETFLAGS and FS_IOC_SETFLAGS, which have the same directions.
	ioctlDirectionMask = 0xe0000000

	getSubvolumeFlags = unix.FS_IOC_GETFLAGS&ioctlDirectionMask | 8<<16 | 0x94<<8 | 25 // BTRFS_IOC_SUBVOL_GETFLAGS
	setSubvolumeFlags = unix.FS_IOC_SETFLAGS&ioctlDirectionMask | 8<<16 | 0x94<<8 | 26 // BTRFS_IOC_SUBVOL_SETFLAGS
	readOnlySubvolume = 1 << 1                                                         // BTRFS_SUBVOL_RDONLY
)

// subvolumeFlagsIoctl gets or sets the flags of the btrfs subvolume whose top directory is dir, and
// reports whether the ioctl succeeded.
func subvolumeFlagsIoctl(dir FD, request uintptr, flags *uint64) bool {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir.Int()), request, uintptr(unsafe.Pointer(flags)))
	return errno == 0
}

// IsReadOnlySubvolume reports whether dir, an open directory on btrfs, is the top directory of a
// read-only subvolume.
func IsReadOnlySubvolume(dir FD) bool {
	var flags uint64
	return subvolumeFlagsIoctl(dir, getSubvolumeFlags, &flags) && flags&readOnlySubvolume != 0
}

// MakeSubvolumeWritable clears the read-only flag of the btrfs subvolume whose top directory is
// dir. It reports whether the subvolume was read-only and has become writable.
func MakeSubvolumeWritable(dir FD) bool {
	// Read-only is the only flag that a subvolume can have, so writing 0 clears nothing else.
	var noFlags uint64
	return IsReadOnlySubvolume(dir) && subvolumeFlagsIoctl(dir, setSubvolumeFlags, &noFlags)
}
