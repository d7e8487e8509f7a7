package sys

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

// This file has what is learnt from /proc, and from other processes.

// HasProc reports whether there is a /proc that shows this process, and so a mount table.
func (v *Namespace) HasProc() bool { return v.proc != none }

// OpenProc opens a path in the view's /proc.
func (v *Namespace) OpenProc(path string, flags int) (int, error) {
	if v.proc == none {
		return none, errNoProc
	}
	return Open(v.proc, path, flags)
}

// ReadProcLink reads a link in the view's /proc.
func (v *Namespace) ReadProcLink(path string) (string, error) {
	if v.proc == none {
		return "", errNoProc
	}
	return Readlink(v.proc, path)
}

var errNoProc = fault.New(unix.ENOENT, "no /proc that shows this process is mounted", "mount /proc")

// OpenThreadFile opens one of the calling thread's files in /proc.
func (v *Namespace) OpenThreadFile(name string, flags int) (int, error) {
	fd, err := v.OpenProc("thread-self/"+name, flags)
	if err != unix.ENOENT {
		return fd, err
	}
	// There is no thread-self before Linux 3.17.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return v.OpenProc(fmt.Sprintf("self/task/%d/%s", unix.Gettid(), name), flags)
}

// ProcFDPath returns a path that leads to fd, for calls that take no descriptor. It
// is valid on a goroutine that Go started.
func (v *Namespace) ProcFDPath(fd int) (string, error) {
	switch {
	case v.proc == none:
		return "", errNoProc
	case v.root == none:
		return "/proc/self/fd/" + strconv.Itoa(fd), nil
	}
	return "self/fd/" + strconv.Itoa(fd), nil
}

// RealPath returns the path of fd as the mount table would spell it, or "" if it has
// none or /proc cannot tell.
func (v *Namespace) RealPath(fd int) (string, error) {
	if v.proc == none {
		return "", nil
	}
	name, err := Readlink(v.proc, "self/fd/"+strconv.Itoa(fd))
	if err == unix.ENAMETOOLONG || strings.HasSuffix(name, " (deleted)") {
		return "", nil
	}
	return name, unlessAbsent(err)
}

// WorkingDirectory returns a way for any thread to pin the calling one's working
// directory, for as long as that thread stays locked. Opening "." can block.
func (v *Namespace) WorkingDirectory() (pin func() (int, error)) {
	if v.proc == none {
		return func() (int, error) { return OpenPath(unix.AT_FDCWD, ".") }
	}
	thread, err := Readlink(v.proc, "thread-self")
	if err != nil { // before Linux 3.17
		thread = "self/task/" + strconv.Itoa(unix.Gettid())
	}
	return func() (int, error) { return v.OpenProc(thread+"/cwd", unix.O_PATH) }
}

// HasNoSeccompFilter reports whether the calling thread is known to have no seccomp filter.
// One that does not know a system call may kill the process for it, as systemd's do.
func (v *Namespace) HasNoSeccompFilter() bool {
	mode, err := v.status("Seccomp")
	return err == nil && (mode == "" || mode == "0")
}

// Capable reports whether the calling thread is known to have a capability, in its
// own user namespace.
func (v *Namespace) Capable(capability int) bool {
	effective, _ := v.status("CapEff")
	set, _ := strconv.ParseUint(effective, 16, 64)
	return set&(1<<capability) != 0
}

// status returns one field of the calling thread's status, or "" if this kernel has none such.
func (v *Namespace) status(field string) (string, error) {
	fd, err := v.OpenThreadFile("status", unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	file := os.NewFile(uintptr(fd), "status")
	defer file.Close()
	status, err := io.ReadAll(file)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value, err
}

// These calls are aimed at other processes. None may be made under a seccomp filter.

// SameFDTable reports whether two threads are known to have one table of descriptors.
func SameFDTable(tid, other int) bool { const kcmpFiles = 2; return share(tid, other, kcmpFiles) }

// SameRootAndCwd reports whether two threads are known to have one root and working directory.
func SameRootAndCwd(tid, other int) bool { const kcmpFS = 3; return share(tid, other, kcmpFS) }

func share(tid, other int, what uintptr) bool {
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(tid), uintptr(other), what, 0, 0, 0)
	return errno == 0 && order == 0
}

// OpenPathOfSocket pins the file that a process's Unix socket is bound to, without a lookup.
// It needs Linux 5.6, CAP_NET_ADMIN and the right to trace the process.
func OpenPathOfSocket(pid, fd int) (int, error) {
	const siocUnixFile = unix.SIOCPROTOPRIVATE
	process, err := pidfdCalls.try(func() (int, error) { return unix.PidfdOpen(pid, 0) })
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
