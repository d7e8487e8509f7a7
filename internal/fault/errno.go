package fault

import (
	"errors"
	"syscall"
)

// errnoHints are for the errnos that mean the same whichever system call gives them. Those
// that do not, such as EBUSY and EPERM, are explained where the call is made.
var errnoHints = map[syscall.Errno]string{
	syscall.EACCES:       "check this user's rights to the directories on the way, the security module's log, and a share's export",
	syscall.EIO:          "a disk, filesystem or server on the way has failed: see the kernel log (dmesg)",
	syscall.ESTALE:       "a share on the way is no longer exported, or was changed on its server: try again, or unmount that share",
	syscall.ENOTCONN:     lostServer,
	syscall.ECONNABORTED: lostServer,
	syscall.ETIMEDOUT:    lostServer,
	syscall.EHOSTDOWN:    lostServer,
	syscall.EHOSTUNREACH: lostServer,
	syscall.ENOSPC:       noRoom,
	syscall.EDQUOT:       noRoom,
	syscall.EMFILE:       "raise this process's limit on open files (ulimit -n)",
	syscall.ENFILE:       "raise the machine's limit on open files (fs.file-max)",
	syscall.ENOMEM:       "free some memory, or raise this process's limit, and try again",
	syscall.ELOOP:        "the symlinks on the way form a loop, or are too many: give a path without them",
	syscall.ENAMETOOLONG: "check the path: most filesystems allow 255 bytes for each name in it",
	syscall.ENOSYS:       "the kernel, a seccomp filter or the filesystem withholds a system call that this needs",
}

const (
	lostServer = "a network or FUSE mount on the way has lost its server: bring that back, or unmount that mount"
	noRoom     = "an overlay or a copy-on-write filesystem needs room even to delete: free some, or raise the quota"
)

func errnoHint(err error) string {
	var errno syscall.Errno
	errors.As(err, &errno)
	return errnoHints[errno]
}
