package sys

import (
	"encoding/binary"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

// Retry repeats a call for as long as it is interrupted.
func Retry(call func() error) error {
	_, err := RetryCount(func() (int, error) { return 0, call() })
	return err
}

// RetryCount is Retry for a call that returns a descriptor or a length.
func RetryCount(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); err != unix.EINTR {
			return n, err
		}
	}
}

// An optional is a system call that came with that release of Linux, and that a sandbox may forbid.
// Only ENOSYS is remembered: EPERM may be about one file or one thread.
type optional struct {
	major, minor int
	absent       atomic.Bool
}

var (
	statxCall     = optional{major: 4, minor: 11}
	openTreeCall  = optional{major: 5, minor: 2}
	openat2Call   = optional{major: 5, minor: 6}
	pidfdCalls    = optional{major: 5, minor: 6}
	statmountCall = optional{major: 6, minor: 8} // and listmount
)

// try never makes a call that is newer than the kernel. A seccomp filter of the kernel's age
// does not know it either, and systemd's kills the process for that.
func (o *optional) try(call func() (int, error)) (int, error) {
	if o.absent.Load() || !KernelAtLeast(o.major, o.minor) {
		return none, unix.ENOSYS
	}
	n, err := RetryCount(call)
	if err == unix.ENOSYS {
		o.absent.Store(true)
	}
	return n, err
}

func unavailable(err error) bool { return err == unix.ENOSYS || err == unix.EPERM }

// absent reports whether err says that this system lacks something, or forbids it.
// Any other error is a failure to look, and must never read as "nothing there".
func absent(err error) bool {
	return fault.IsAny(err, unix.ENOSYS, unix.EPERM, unix.EACCES, unix.ENOENT, unix.ENOTDIR, unix.EOPNOTSUPP, unix.EOVERFLOW, unix.EINVAL)
}

// IsOutOfResources reports whether err is for want of descriptors or memory, and so says
// nothing about what was looked at.
func IsOutOfResources(err error) bool {
	return err == unix.EMFILE || err == unix.ENFILE || err == unix.ENOMEM
}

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

// OpenPath opens name itself, be it a symlink, without reading it or asking its
// filesystem anything. Without O_DIRECTORY an automount is not triggered.
func OpenPath(dir int, name string) (int, error) { return Open(dir, name, unix.O_PATH|unix.O_NOFOLLOW) }

// Dup duplicates a descriptor.
func Dup(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

// CloseKeepingNumber closes what fd stands for, but keeps its number taken by something that no path
// leads through. So it is safe while another thread may still use that number.
func CloseKeepingNumber(fd int) {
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

// Stat is fstat. It asks the server of a network filesystem.
func Stat(fd int) (st unix.Stat_t, err error) {
	err = Retry(func() error { return unix.Fstat(fd, &st) })
	return st, err
}

// KernelAtLeast goes by the release that uname gives.
func KernelAtLeast(major, minor int) bool {
	haveMajor, haveMinor := release()
	return haveMajor > major || haveMajor == major && haveMinor >= minor
}

var release = sync.OnceValues(func() (major, minor int) {
	var name unix.Utsname
	_ = unix.Uname(&name) // a failure reads as 0.0
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return major, minor
})

// An DirEntry is one name in a directory.
type DirEntry struct {
	Name  string
	Inode uint64 // of the entry itself, whatever is mounted on it
	Type  uint8  // a DT_ value; some filesystems only ever give DT_UNKNOWN
	Next  int64  // where to seek to continue the listing after this entry
}

// A Batch is the result of one getdents call. It is empty at the end of a listing.
type Batch []byte

// ReadBatch reads the next entries of dir into buffer.
func ReadBatch(dir int, buffer []byte) (Batch, error) {
	n, err := RetryCount(func() (int, error) { return unix.Getdents(dir, buffer) })
	return buffer[:max(n, 0)], err
}

// ReadDir visits the entries of dir other than "." and "..", for as long as visit wants more.
func ReadDir(dir int, buffer []byte, visit func(DirEntry) (more bool)) error {
	for {
		batch, err := ReadBatch(dir, buffer)
		if len(batch) == 0 {
			return err
		}
		for entry := range batch.Entries() {
			if !entry.IsDot() && !visit(entry) {
				return nil
			}
		}
	}
}

// Entries yields the batch's entries, "." and ".." included.
func (b Batch) Entries() iter.Seq[DirEntry] {
	// The layout of struct linux_dirent64, the same on every architecture.
	const offsetAt, lengthAt, typeAt, nameAt = 8, 16, 18, 19
	return func(yield func(DirEntry) bool) {
		for rest := b; len(rest) > 0; {
			record := rest[:binary.NativeEndian.Uint16(rest[lengthAt:])]
			rest = rest[len(record):]
			if !yield(DirEntry{unix.ByteSliceToString(record[nameAt:]), binary.NativeEndian.Uint64(record), record[typeAt], int64(binary.NativeEndian.Uint64(record[offsetAt:]))}) {
				return
			}
		}
	}
}

// IsDot reports whether the entry is "." or "..".
func (e DirEntry) IsDot() bool { return e.Name == "." || e.Name == ".." }

// MayBeDir reports whether the listing allows that the entry is a directory.
func (e DirEntry) MayBeDir() bool { return e.Type == unix.DT_DIR || e.Type == unix.DT_UNKNOWN }
