package sys

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

// This file has the rules for making a system call and for interpreting its errno, and the plain
// wrappers that need nothing more than those rules.

// Retry runs call until it returns something other than EINTR.
func Retry(call func() error) error {
	_, err := RetryInt(func() (int, error) { return 0, call() })
	return err
}

// RetryInt runs a call that returns a descriptor or a length until the error is not EINTR.
func RetryInt(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); err != unix.EINTR {
			return n, err
		}
	}
}

// An optionalSyscall is a system call that older kernels lack and that a sandbox may forbid.
type optionalSyscall struct {
	major, minor int // the Linux release that added the call
	// gaveENOSYS is set once the call has failed with ENOSYS, so that it is not made again. EPERM
	// is not remembered, because it may apply to only one file or one thread.
	gaveENOSYS atomic.Bool
}

var (
	statxCall     = optionalSyscall{major: 4, minor: 11}
	openTreeCall  = optionalSyscall{major: 5, minor: 2}
	openat2Call   = optionalSyscall{major: 5, minor: 6}
	pidfdCalls    = optionalSyscall{major: 5, minor: 6} // pidfd_open together with pidfd_getfd
	statmountCall = optionalSyscall{major: 6, minor: 8} // statmount and listmount
)

// try runs call, which makes the system call, and retries EINTR. It returns ENOSYS without running
// call if the kernel's release is older than the system call, or if the call gave ENOSYS before.
//
// Trying the call on an old kernel to see whether it fails would not be safe. A seccomp filter that
// is as old as the kernel does not know the call either, and may kill the process for it. For
// example, on RHEL 8 (Linux 4.18) openat2 kills a systemd unit that has SystemCallFilter= set.
func (o *optionalSyscall) try(call func() (int, error)) (int, error) {
	if o.gaveENOSYS.Load() || !KernelAtLeast(o.major, o.minor) {
		return 0, unix.ENOSYS
	}
	n, err := RetryInt(call)
	if err == unix.ENOSYS {
		o.gaveENOSYS.Store(true)
	}
	return n, err
}

// isSyscallUnavailable reports whether err is what an old kernel (ENOSYS) or a seccomp filter
// (ENOSYS or EPERM) returns for a system call that it does not offer. Callers then use a fallback.
func isSyscallUnavailable(err error) bool { return err == unix.ENOSYS || err == unix.EPERM }

// isAbsent reports whether err means that a file or a feature is missing or forbidden on this
// system. Other errors, such as EMFILE and EIO, mean that the check itself failed. Callers must
// report those errors and not conclude that there was nothing to find.
func isAbsent(err error) bool {
	return fault.IsAny(err,
		unix.ENOSYS, unix.EPERM, unix.EACCES, unix.ENOENT, unix.ENOTDIR, unix.EOPNOTSUPP, unix.EOVERFLOW, unix.EINVAL)
}

// ignoreAbsent returns nil if err only means that a file or a feature is missing or forbidden, and
// returns any other error unchanged.
func ignoreAbsent(err error) error {
	if err == nil || isAbsent(err) {
		return nil
	}
	return err
}

// IsOutOfResources reports whether err means that file descriptors or memory ran out. Such an error
// says nothing about the file that the failed call was given.
func IsOutOfResources(err error) bool {
	return err == unix.EMFILE || err == unix.ENFILE || err == unix.ENOMEM
}

// KernelAtLeast reports whether the release that uname(2) gives is major.minor or later.
func KernelAtLeast(major, minor int) bool {
	haveMajor, haveMinor := kernelRelease()
	return haveMajor > major || haveMajor == major && haveMinor >= minor
}

// kernelRelease returns the first two numbers of the kernel's release. If uname fails, it returns
// 0.0, so that no optional system call is tried.
var kernelRelease = sync.OnceValues(func() (major, minor int) {
	var name unix.Utsname
	_ = unix.Uname(&name)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return major, minor
})

// Open opens name relative to dir with openat(2), adding O_CLOEXEC to flags.
func Open(dir FD, name string, flags int) (FD, error) {
	return own(RetryInt(func() (int, error) { return unix.Openat(dir.Int(), name, flags|unix.O_CLOEXEC, 0) }))
}

// Readlink returns the target of the symlink name in dir.
func Readlink(dir FD, name string) (string, error) {
	var buffer [unix.PathMax]byte
	n, err := RetryInt(func() (int, error) { return unix.Readlinkat(dir.Int(), name, buffer[:]) })
	return string(buffer[:max(n, 0)]), err
}

// Lstat calls lstat(2) on name in dir, without triggering an automount.
func Lstat(dir FD, name string) (st unix.Stat_t, err error) {
	err = Retry(func() error { return unix.Fstatat(dir.Int(), name, &st, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT) })
	return st, err
}

// Stat calls fstat(2). On a network filesystem that contacts the server, and blocks if the server
// is hung.
func Stat(fd FD) (st unix.Stat_t, err error) {
	err = Retry(func() error { return unix.Fstat(fd.Int(), &st) })
	return st, err
}
