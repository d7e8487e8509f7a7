package sys

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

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
