package adversary_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// steps are the system calls by which the library learns or changes anything. The rest
// are the Go runtime's, and close, before which an act is as good as one after it.
var steps = map[uint64]string{
	unix.SYS_OPENAT: "openat", unix.SYS_OPENAT2: "openat2", unix.SYS_STATX: "statx", unix.SYS_NEWFSTATAT: "fstatat",
	unix.SYS_FSTAT: "fstat", unix.SYS_FSTATFS: "fstatfs", unix.SYS_READLINKAT: "readlinkat", unix.SYS_GETDENTS64: "getdents",
	unix.SYS_READ: "read", unix.SYS_LSEEK: "lseek", unix.SYS_POLL: "poll", unix.SYS_PPOLL: "poll", unix.SYS_FCNTL: "fcntl",
	unix.SYS_NAME_TO_HANDLE_AT: "name_to_handle_at", unix.SYS_STATMOUNT: "statmount", unix.SYS_LISTMOUNT: "listmount",
	unix.SYS_UMOUNT2: "umount2", unix.SYS_MOUNT: "mount", unix.SYS_UNLINKAT: "unlinkat", unix.SYS_OPEN_TREE: "open_tree",
}

// A step is one of those, at its entry.
type step struct {
	thread int
	name   string
	path   string // of an open or a readlink
	args   [6]uint64
}

func (s step) destroys() bool {
	return s.name == "umount2" || s.name == "mount" || s.name == "unlinkat"
}

func (s step) String() string { return s.name + " " + s.path }

type stop struct {
	thread int
	signal unix.Signal
}

// A tracer runs the victim, and must stay on the goroutine that made it.
type tracer struct {
	t       *testing.T
	pid     int
	orders  *json.Encoder
	results *json.Decoder
	stopped []stop
	// monitor is the first thread that the Go runtime starts. It runs no goroutine, and
	// wakes so often that tracing it would take most of the time.
	monitor int

	firstFD uint64                         // those below are the runtime's and the pipes
	atExit  map[int]func(*unix.PtraceRegs) // by thread
}

func startVictim(t *testing.T, kernel string) *tracer {
	t.Helper()
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	cmd := victimProgram.Command(t, kernel)
	cmd.Env = append(cmd.Env, "GOMAXPROCS=4", "GODEBUG=asyncpreemptoff=1") // so that a held step holds up no other worker
	cmd.SysProcAttr, cmd.Stderr = &syscall.SysProcAttr{Ptrace: true}, os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	h.Must(t, errors.Join(inErr, outErr))
	if err := cmd.Start(); errors.Is(err, unix.EPERM) {
		h.Skip(t, "ptrace is not allowed")
	} else {
		h.Must(t, err)
	}
	tr := &tracer{t: t, pid: cmd.Process.Pid, orders: json.NewEncoder(stdin), results: json.NewDecoder(stdout), atExit: map[int]func(*unix.PtraceRegs){}}
	t.Cleanup(func() {
		h.Must(t, errors.Join(cmd.Process.Kill(), stdin.Close(), stdout.Close()))
		for thread := 0; thread != tr.pid && thread != -1; {
			thread, _ = unix.Wait4(-1, nil, unix.WALL, nil)
		}
		h.Must(t, cmd.Process.Release())
	})
	tr.wait()
	h.Must(t, unix.PtraceSetOptions(tr.pid, unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL))
	tr.resume(tr.pid, 0)
	return tr
}

// wait returns the next thread that has stopped. It collects all that have, and takes them
// in turn: wait4 alone prefers the same ones each time, and would starve the rest.
func (tr *tracer) wait() stop {
	for more := len(tr.stopped) == 0 && tr.collect(0); more; {
		more = tr.collect(unix.WNOHANG)
	}
	first := tr.stopped[0]
	tr.stopped = tr.stopped[1:]
	return first
}

// collect reports whether there may be more to collect.
func (tr *tracer) collect(flags int) bool {
	for {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-1, &status, unix.WALL|unix.WNOTHREAD|flags, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil, thread == tr.pid && !status.Stopped():
			tr.t.Fatalf("the victim has ended, by signal %v: %v", status.Signal(), err)
		case thread == 0:
			return false
		case status.Stopped():
			tr.stopped = append(tr.stopped, stop{thread, status.StopSignal()})
			return true
		}
	}
}

func (tr *tracer) resume(thread int, signal unix.Signal) {
	resume := unix.PtraceSyscall
	if thread == tr.monitor {
		resume = unix.PtraceCont
	}
	if err := resume(thread, int(signal)); !errors.Is(err, unix.ESRCH) {
		h.Must(tr.t, err)
	}
}

// next lets the victim run until it is about to make a step, which is held until resume,
// or until it sends a marker.
func (tr *tracer) next() (step, marker) {
	const atSyscall, entry = unix.SIGTRAP | 0x80, unix.PTRACE_SYSCALL_INFO_ENTRY
	for {
		stop := tr.wait()
		thread, signal := stop.thread, stop.signal
		if signal == unix.SIGTRAP && tr.monitor == 0 {
			// From the first clone's own report: new threads do not stop in the order of their birth.
			first, err := unix.PtraceGetEventMsg(thread)
			h.Must(tr.t, err)
			tr.monitor = int(first)
		}
		if signal != atSyscall {
			if signal == unix.SIGTRAP || signal == unix.SIGSTOP { // a new thread
				signal = 0
			}
			tr.resume(thread, signal)
			continue
		}
		var info struct {
			op     uint8
			_      [23]byte
			number uint64
			args   [6]uint64
		}
		_, _, _ = unix.RawSyscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(thread), unsafe.Sizeof(info), uintptr(unsafe.Pointer(&info)), 0, 0)
		switch name := steps[info.number]; {
		case info.op != entry:
			if change := tr.atExit[thread]; change != nil {
				delete(tr.atExit, thread)
				tr.setRegisters(thread, change)
			}
		case info.number == markerCall && info.args[0] == markerMagic:
			tr.firstFD = info.args[2]
			tr.resume(thread, 0)
			return step{}, marker(info.args[1])
		case name == "openat" || name == "openat2" || name == "readlinkat":
			return step{thread, name, tr.readString(thread, info.args[1]), info.args}, 0
		case name != "" && (name != "read" || info.args[0] >= tr.firstFD):
			return step{thread, name, "", info.args}, 0
		}
		tr.resume(thread, 0)
	}
}

func (tr *tracer) readString(thread int, address uint64) string {
	buffer := make([]byte, 64)
	n, _ := unix.PtracePeekData(thread, uintptr(address), buffer)
	text, _, _ := bytes.Cut(buffer[:n], []byte{0})
	return string(text)
}

func (tr *tracer) setRegisters(thread int, change func(*unix.PtraceRegs)) {
	var registers unix.PtraceRegs
	h.Must(tr.t, unix.PtraceGetRegs(thread, &registers))
	change(&registers)
	h.Must(tr.t, unix.PtraceSetRegs(thread, &registers))
}

// fail makes a held step return errno without being made.
func (tr *tracer) fail(s step, errno unix.Errno) {
	tr.setRegisters(s.thread, func(r *unix.PtraceRegs) { r.Orig_rax = ^uint64(0) })
	tr.atExit[s.thread] = func(r *unix.PtraceRegs) { r.Rax = -uint64(errno) }
}

// cancel ends the victim's context, and holds its other threads' steps until it has.
func (tr *tracer) cancel() {
	h.Must(tr.t, tr.orders.Encode(order{Cancel: true}))
	var held []step
	for s, sent := tr.next(); sent != cancelled; s, sent = tr.next() {
		if sent == 0 {
			held = append(held, s)
		}
	}
	for _, s := range held {
		tr.resume(s.thread, 0)
	}
}

// open returns what the victim has descriptors of.
func (tr *tracer) open() (paths []string) {
	links, _ := filepath.Glob(fmt.Sprint("/proc/", tr.pid, "/fd/*"))
	for _, link := range links {
		target, _ := os.Readlink(link)
		paths = append(paths, target)
	}
	return paths
}

// call has the victim make a scenario's call, and gives each step to before. It also
// returns the destructive steps that began after the call had returned.
func (tr *tracer) call(o order, before func(step)) (r result, late []step) {
	h.Must(tr.t, tr.orders.Encode(o))
	for phase := marker(0); phase != reported; {
		s, sent := tr.next()
		switch {
		case sent != 0:
			phase = sent
			continue
		case phase == began:
			before(s)
		case s.destroys():
			late = append(late, s)
		}
		tr.resume(s.thread, 0)
	}
	h.Must(tr.t, tr.results.Decode(&r))
	return r, late
}
