package hosttest

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Block makes system calls fail with errno in every thread of the test's
// process from now on, through a real seccomp filter.
func Block(t testing.TB, errno unix.Errno, calls ...uint32) {
	t.Helper()
	requireHost(t)
	Must(t, Filter(unix.SECCOMP_RET_ERRNO|uint32(errno), calls...))
}

// Kernels gives, for each system that the library tells apart, a way to make this
// process look as if it ran there.
var Kernels = map[string]func() error{
	"native": func() error { return nil },
	// A systemd unit whose filter is older than these calls.
	"filtered": func() error { return Filter(unix.SECCOMP_RET_KILL_PROCESS, unix.SYS_STATMOUNT, unix.SYS_LISTMOUNT) },
	// RHEL 7.
	"old": func() error {
		return Filter(unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS), unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT, unix.SYS_LISTMOUNT, unix.SYS_NAME_TO_HANDLE_AT)
	},
}

// KernelAtLeast reports whether the running kernel's release is major.minor or later.
func KernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	var have [2]int
	_ = unix.Uname(&name) // fails only for a bad pointer
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &have[0], &have[1])
	return slices.Compare(have[:], []int{major, minor}) >= 0
}

// Filter gives system calls a seccomp verdict in every thread of this process from now on.
func Filter(verdict uint32, calls ...uint32) error {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}} // load the call's number
	for _, call := range calls {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: verdict})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	thread, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if thread != 0 || failure != 0 {
		return fmt.Errorf("install a seccomp filter: thread %d, %w", thread, failure)
	}
	return nil
}

// HideProc covers /proc until the test ends.
func HideProc(t testing.TB) {
	t.Helper()
	Mount(t, "tmpfs", "/proc", "")
	t.Cleanup(func() { Must(t, unix.Unmount("/proc", unix.MNT_DETACH)) })
}

// DropCapabilities makes the programs that the calling thread starts from now on
// run as a root without privileges, bound by file modes like any other user.
// Call it inside OnOwnThread.
func DropCapabilities(t testing.TB) {
	t.Helper()
	for capability := range uintptr(64) {
		_ = unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) // EINVAL past the last one
	}
}

// Loop attaches a free loop device to a file until detach is called or the test ends.
func Loop(t testing.TB, backing string) (device string, detach func()) {
	t.Helper()
	NeedRoot(t, "a loop device")
	control := openNode(t, "/dev/loop-control", unix.S_IFCHR, unix.Mkdev(10, 237))
	defer control.Close()
	file, err := os.OpenFile(backing, os.O_RDWR, 0)
	Must(t, err)
	defer file.Close()
	config := unix.LoopConfig{Fd: uint32(file.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		Must(t, err)
		device = fmt.Sprint("/dev/loop", number)
		loop := openNode(t, device, unix.S_IFBLK, unix.Mkdev(7, uint32(number)))
		detach = func() { loop.Close() }
		t.Cleanup(detach)
		if err := unix.IoctlLoopConfigure(int(loop.Fd()), &config); err != unix.EBUSY {
			Must(t, err)
			return device, detach
		}
		detach() // another process took it first
	}
}

func openNode(t testing.TB, path string, kind uint32, device uint64) *os.File {
	t.Helper()
	requireHost(t)
	_ = unix.Mknod(path, kind|0o600, int(device))
	node, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		Skip(t, err.Error())
	}
	return node
}

// DeadFUSE mounts a FUSE filesystem whose server has gone. An ordinary user may not be able to.
func DeadFUSE(t testing.TB, source, path string) {
	t.Helper()
	Mkdir(t, path)
	Expect(path)
	server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	Must(t, err)
	defer server.Close()
	Must(t, unix.Mount(source, path, "fuse.dead", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server.Fd())))
}
