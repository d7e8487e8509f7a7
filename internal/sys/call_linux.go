package sys

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

// Retry repeats a call for as long as it is interrupted.
func Retry(call func() error) error {
	for {
		if err := call(); err != unix.EINTR {
			return err
		}
	}
}

// RetryCount is Retry for a call that returns a descriptor or a length.
func RetryCount(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); err != unix.EINTR {
			return n, err
		}
	}
}

// optional is a system call that a kernel may lack or a sandbox may forbid.
// Only ENOSYS is remembered: EPERM may be about one file or one thread.
type optional struct{ absent atomic.Bool }

var openat2Call, statxCall optional

func (o *optional) try(call func() error) error {
	if o.absent.Load() {
		return unix.ENOSYS
	}
	err := Retry(call)
	if err == unix.ENOSYS {
		o.absent.Store(true)
	}
	return err
}

func unavailable(err error) bool { return err == unix.ENOSYS || err == unix.EPERM }

// absent reports whether err says that this system lacks something, or forbids it.
// Any other error is a failure to look, and must never read as "nothing there".
func absent(err error) bool {
	return fault.IsAny(err, unix.ENOSYS, unix.EPERM, unix.EACCES, unix.ENOENT, unix.ENOTDIR, unix.EOPNOTSUPP, unix.EOVERFLOW, unix.EINVAL)
}

// Exhausted reports whether err is for want of descriptors or memory, and so says
// nothing about what was looked at.
func Exhausted(err error) bool { return err == unix.EMFILE || err == unix.ENFILE || err == unix.ENOMEM }

func unlessAbsent(err error) error {
	if err == nil || absent(err) {
		return nil
	}
	return err
}

// Close closes a descriptor that was not written to.
func Close(fd int) { _ = unix.Close(fd) }

// Open opens name in dir.
func Open(dir int, name string, flags int) (int, error) {
	return RetryCount(func() (int, error) { return unix.Openat(dir, name, flags|unix.O_CLOEXEC, 0) })
}

// Pin opens name itself, be it a symlink, without reading it or asking its
// filesystem anything. Without O_DIRECTORY an automount is not triggered.
func Pin(dir int, name string) (int, error) { return Open(dir, name, unix.O_PATH|unix.O_NOFOLLOW) }

// Dup duplicates a descriptor.
func Dup(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

// Void closes what fd stands for, but keeps its number taken by something that no path
// leads through. So it is safe while another thread may still use that number.
func Void(fd int) {
	if inert, err := unix.Eventfd(0, unix.EFD_CLOEXEC); err == nil {
		_ = unix.Dup3(inert, fd, unix.O_CLOEXEC)
		Close(inert)
	}
}

// Readlink reads the symlink name in dir.
func Readlink(dir int, name string) (string, error) {
	var buffer [unix.PathMax]byte
	n, err := RetryCount(func() (int, error) { return unix.Readlinkat(dir, name, buffer[:]) })
	return string(buffer[:max(n, 0)]), err
}

// Unlink removes a non-directory. On a mount point it fails with EBUSY.
func Unlink(dir int, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir, name, 0) })
}

// Rmdir removes an empty directory. On a mount point it fails with EBUSY.
func Rmdir(dir int, name string) error {
	return Retry(func() error { return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR) })
}

// Stat is fstat. It asks the server of a network filesystem.
func Stat(fd int) (st unix.Stat_t, err error) {
	err = Retry(func() error { return unix.Fstat(fd, &st) })
	return st, err
}
