// Package sys wraps the Linux system calls that need a fallback on older kernels or are
// easy to misuse. Of the project's packages it imports only fault and mounttree.
//
// Read change_linux.go first. It holds every system call with which the packages mount and
// cleanup unmount, delete or modify anything, as change_other.go does off Linux. The other files only
// read, or set up worker threads:
//
//	fd.go, fd_linux.go   the type of a file descriptor, and who closes it
//	open_linux.go        opens paths without following symlinks or entering other mounts
//	namespace_linux.go   runs goroutines in the caller's mount namespace
//	identity_linux.go    finds mount IDs and inode numbers
//	call_linux.go        retries EINTR, and decides whether a newer system call may be tried
//	statmount_linux.go   describes single mounts without reading the mount table
//	watch_linux.go       detects changes to the mount table
//	proc_linux.go        reads /proc
//	process_linux.go     inspects other processes
//	readdir_linux.go     lists directories
//	inodeflags_linux.go  reads the immutable and append-only flags
//	block_linux.go       names a block device
//	layers_linux.go      asks the kernel for the layers of an overlay
//
// Unless its comment says otherwise, a function retries a lookup or read that a signal interrupts,
// returns the kernel's errno unwrapped so that callers can compare it with ==, and may block on a
// hung filesystem.
//
// # Seccomp filters
//
// A seccomp filter does not always refuse a system call with an error. A systemd unit with
// SystemCallFilter= is killed with SIGSYS for any call that is not on its list, including calls
// that its systemd is too old to know. The library therefore keeps two rules:
//
//   - It never tries an optional system call that is newer than the running kernel. See
//     optionalSyscall.try.
//   - Under any seccomp filter it never calls statmount, listmount, kcmp, pidfd_getfd or fanotify. See
//     Namespace.HasNoSeccompFilter.
package sys

import (
	"errors"

	"github.com/teardown/teardown/internal/fault"
)

// ErrNoMountID means that the system has no method of telling which mount a file is on, as in
// older versions of gVisor. The library cannot detect mount points there, and refuses to unmount or
// delete. The error matches errors.ErrUnsupported.
var ErrNoMountID = fault.New(errors.ErrUnsupported,
	"cannot tell mounts apart: neither /proc, name_to_handle_at nor statx gives a mount ID", "mount /proc, or use a newer sandbox")

// A NamespaceID identifies a mount namespace together with a thread's "/" directory. An absolute
// path means the same file to two threads if their NamespaceIDs are equal.
type NamespaceID struct {
	Inode uint64   // the inode number of /proc/thread-self/ns/mnt, or 0 if that file is unavailable
	Root  Identity // the thread's "/", which chroot(2) can change within one namespace
}

// An Identity identifies a file and the mount through which the file was reached. The same file
// has a different Identity in each bind mount that shows it.
type Identity struct {
	MountID uint64 // the mount's ID in /proc/self/mountinfo, or 0 if unknown
	File    FileID
}

// A FileID identifies a file by device and inode number. It is the same in every bind mount that
// shows the file.
type FileID struct{ Device, Inode uint64 }
