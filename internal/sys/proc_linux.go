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

// This file reads /proc through the descriptor that a Namespace holds. It avoids the path "/proc",
// because in the caller's mount namespace that path may be missing, or may show another PID
// namespace.

var errNoProc = fault.New(unix.ENOENT, "no /proc that shows this process is mounted", "mount /proc")

// HasProc reports whether a /proc that shows this process was found. Without one, the mount table
// cannot be read.
func (ns *Namespace) HasProc() bool { return ns.procFD.IsOpen() }

// ProcDir returns the descriptor of /proc, for use as the directory of a relative path.
func (ns *Namespace) ProcDir() FD { return ns.procFD }

// OpenProc opens a path that is relative to /proc, such as "1/mountinfo".
func (ns *Namespace) OpenProc(path string, flags int) (FD, error) {
	if !ns.procFD.IsOpen() {
		return FD{}, errNoProc
	}
	return Open(ns.procFD, path, flags)
}

// ReadProcLink returns the target of a symlink whose path is relative to /proc, such as "1/cwd".
func (ns *Namespace) ReadProcLink(path string) (string, error) {
	if !ns.procFD.IsOpen() {
		return "", errNoProc
	}
	return Readlink(ns.procFD, path)
}

// OpenThreadFile opens /proc/thread-self/<name>. /proc/self would describe the main thread, which
// may be in a different mount namespace than the calling thread.
func (ns *Namespace) OpenThreadFile(name string, flags int) (FD, error) {
	fd, err := ns.OpenProc("thread-self/"+name, flags)
	if err != unix.ENOENT {
		return fd, err
	}
	// /proc/thread-self does not exist before Linux 3.17, so use the thread's ID. Lock the thread,
	// so that the goroutine does not move to another thread between gettid and the open.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return ns.OpenProc(fmt.Sprintf("self/task/%d/%s", unix.Gettid(), name), flags)
}

// ProcFDPath returns the path of fd in /proc/self/fd, for system calls such as umount2 that accept
// only a path. The path is valid only on a goroutine that was started by Namespace.Go.
func (ns *Namespace) ProcFDPath(fd FD) (string, error) {
	switch {
	case !ns.procFD.IsOpen():
		return "", errNoProc
	case !ns.rootFD.IsOpen():
		return "/proc/self/fd/" + strconv.Itoa(fd.Int()), nil
	}
	// The goroutine's thread has entered the caller's namespace, where "/proc" may be unusable. The
	// path is relative, because Namespace.enter made a usable /proc the thread's working directory.
	return "self/fd/" + strconv.Itoa(fd.Int()), nil
}

// RealPath returns the absolute path of fd without symlinks, which is the form that the mount table
// uses. It returns "" and no error if /proc is unavailable, if the path is too long for /proc to
// show, or if the path ends in " (deleted)", which is how /proc shows a deleted file.
func (ns *Namespace) RealPath(fd FD) (string, error) {
	if !ns.procFD.IsOpen() {
		return "", nil
	}
	name, err := Readlink(ns.procFD, "self/fd/"+strconv.Itoa(fd.Int()))
	if err == unix.ENAMETOOLONG || strings.HasSuffix(name, " (deleted)") {
		return "", nil
	}
	return name, ignoreAbsent(err)
}

// WorkingDirectory returns a function that opens the calling thread's working directory with O_PATH.
// The open can block on a hung filesystem, so it is left to a function that a worker thread can run.
// The function is valid while the calling goroutine stays locked to its thread. Without /proc, the
// function opens the working directory of whichever thread runs it.
func (ns *Namespace) WorkingDirectory() (open func() (FD, error)) {
	if !ns.procFD.IsOpen() {
		return func() (FD, error) { return OpenPath(Cwd, ".") }
	}
	thread, err := Readlink(ns.procFD, "thread-self")
	if err != nil { // /proc/thread-self does not exist before Linux 3.17
		thread = "self/task/" + strconv.Itoa(unix.Gettid())
	}
	return func() (FD, error) { return ns.OpenProc(thread+"/cwd", unix.O_PATH) }
}

// HasNoSeccompFilter reports whether /proc shows that the calling thread runs without seccomp. It
// returns false if the thread's status cannot be read.
//
// statmount, listmount, kcmp, pidfd_getfd and fanotify may be used only if the result is true. A filter
// that does not allow one of those calls may kill the process instead of returning an error, as systemd's
// SystemCallFilter= does. So under any filter the library reads the whole mount table even for a
// small directory, and its search for the processes that keep a mount busy finds less.
func (ns *Namespace) HasNoSeccompFilter() bool {
	mode, err := ns.threadStatusField("Seccomp")
	return err == nil && (mode == "" || mode == "0")
}

// Capable reports whether the calling thread has an effective capability, such as CAP_SYS_ADMIN, in
// the thread's user namespace. It returns false if the thread's status cannot be read.
func (ns *Namespace) Capable(capability int) bool {
	effective, _ := ns.threadStatusField("CapEff")
	set, _ := strconv.ParseUint(effective, 16, 64)
	return set&(1<<capability) != 0
}

// threadStatusField returns the value of one field of /proc/thread-self/status, or "" if this kernel
// does not have the field.
func (ns *Namespace) threadStatusField(field string) (string, error) {
	fd, err := ns.OpenThreadFile("status", unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	file := os.NewFile(uintptr(fd.Int()), "status")
	defer file.Close()
	status, err := io.ReadAll(file)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value, err
}
