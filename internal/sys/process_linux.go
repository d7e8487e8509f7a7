package sys

import "golang.org/x/sys/unix"

// This file inspects other processes with kcmp(2) and pidfd_getfd(2). A seccomp filter may kill the
// process for either call, so callers must check Namespace.HasNoSeccompFilter before they use any
// function in this file.

// These are the resource types of kcmp(2).
const (
	kcmpFiles = 2 // KCMP_FILES: the file descriptor table
	kcmpFS    = 3 // KCMP_FS: the root directory, working directory and umask
)

// SameFDTable reports whether two threads use the same file descriptor table. It returns false if
// kcmp fails.
func SameFDTable(tid, other int) bool { return kcmpEqual(tid, other, kcmpFiles) }

// SameRootAndCwd reports whether two threads use the same record of their root and working
// directory, as threads created with CLONE_FS do. It returns false if kcmp fails.
func SameRootAndCwd(tid, other int) bool { return kcmpEqual(tid, other, kcmpFS) }

func kcmpEqual(tid, other int, resource uintptr) bool {
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(tid), uintptr(other), resource, 0, 0, 0)
	return errno == 0 && order == 0
}

// OpenPathOfSocket returns an O_PATH descriptor of the file that a Unix socket is bound to. The
// socket is the descriptor with that number in process pid. No path is looked up, because the SIOCUNIXFILE ioctl gets
// the file from the socket itself (unix_open_file in net/unix/af_unix.c). This needs Linux 5.6,
// CAP_NET_ADMIN and permission to ptrace the process.
func OpenPathOfSocket(pid, number int) (FD, error) {
	const siocUnixFile = unix.SIOCPROTOPRIVATE
	process, err := own(pidfdCalls.try(func() (int, error) { return unix.PidfdOpen(pid, 0) }))
	if err != nil {
		return FD{}, err
	}
	defer process.Close()
	socket, err := own(unix.PidfdGetfd(process.Int(), number, 0))
	if err != nil {
		return FD{}, err
	}
	defer socket.Close()
	// Check that the descriptor is still a Unix socket. The process may have reused the number for
	// another kind of file, for which the same ioctl number means a different operation.
	if domain, _ := unix.GetsockoptInt(socket.Int(), unix.SOL_SOCKET, unix.SO_DOMAIN); domain != unix.AF_UNIX {
		return FD{}, unix.EBADF
	}
	return own(unix.IoctlRetInt(socket.Int(), siocUnixFile))
}
