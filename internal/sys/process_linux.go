package sys

import (
	"golang.org/x/sys/unix"
)

// These calls are aimed at other processes. None may be made under a seccomp filter.

// ShareFiles reports whether two threads are known to have one table of descriptors.
func ShareFiles(tid, other int) bool { const kcmpFiles = 2; return share(tid, other, kcmpFiles) }

// ShareDirectories reports whether two threads are known to have one root and working directory.
func ShareDirectories(tid, other int) bool { const kcmpFS = 3; return share(tid, other, kcmpFS) }

func share(tid, other int, what uintptr) bool {
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(tid), uintptr(other), what, 0, 0, 0)
	return errno == 0 && order == 0
}

// PinSocketFile pins the file that a process's Unix socket is bound to, without a lookup.
// It needs Linux 5.6, CAP_NET_ADMIN and the right to trace the process.
func PinSocketFile(pid, fd int) (int, error) {
	const siocUnixFile = unix.SIOCPROTOPRIVATE
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return -1, err
	}
	defer Close(process)
	socket, err := unix.PidfdGetfd(process, fd, 0)
	if err != nil {
		return -1, err
	}
	defer Close(socket)
	// The number may be another file's by now, to which this request means something else.
	if domain, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_DOMAIN); domain != unix.AF_UNIX {
		return -1, unix.EBADF
	}
	return unix.IoctlRetInt(socket, siocUnixFile)
}
