package hosttest

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/host"
)

// Start starts cmd and waits for the first line it prints. The process is killed
// and reaped by stop, or when the test ends.
func Start(t testing.TB, cmd *exec.Cmd) (stop func()) {
	t.Helper()
	requireHost(t)
	stdout, err := cmd.StdoutPipe()
	Must(t, err)
	cmd.Stderr = os.Stderr
	Must(t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(stop)
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		t.Fatalf("%q ended before it was ready: %v", cmd.Args, err)
	}
	return stop
}

// RunProgram runs one of the machine's programs to its end.
func RunProgram(t testing.TB, program string, args ...string) {
	t.Helper()
	if output, err := exec.Command(program, args...).CombinedOutput(); errors.Is(err, exec.ErrNotFound) {
		Skip(t, program+" is not installed")
	} else if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, output)
	}
}

// Sleeper returns a process for Start that runs a shell script and then sleeps.
func Sleeper(script string) *exec.Cmd {
	return exec.Command("/bin/sh", "-ec", script+"\necho ready; exec sleep 3600")
}

// Namespace starts a process in a copy of the host's mount namespace, runs a
// shell script there, and returns the namespace's file. The copy's mounts are
// peers of the host's until the script says otherwise.
func Namespace(t testing.TB, script string) (nsPath string, stop func()) {
	t.Helper()
	cmd := Sleeper(script)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
	stop = Start(t, cmd)
	return "/proc/" + strconv.Itoa(cmd.Process.Pid) + "/ns/mnt", stop
}

// Container is Namespace for a container with that root filesystem and those volumes, which are given
// as "SOURCE:TARGET". All its mounts are private.
func Container(t testing.TB, rootfs, script string, volumes ...string) (nsPath string, stop func()) {
	t.Helper()
	cmd := Sleeper(script)
	OnOwnThread(t, func() {
		Must(t, host.EnterContainer(rootfs, volumes...))
		stop = Start(t, cmd)
	})
	if stop == nil {
		t.FailNow()
	}
	return "/proc/" + strconv.Itoa(cmd.Process.Pid) + "/ns/mnt", stop
}

// OnOwnThread runs f on a thread that has its own root and working directory, is
// not the main one, and ends afterwards.
func OnOwnThread(t testing.TB, f func()) {
	t.Helper()
	requireHost(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			OnOwnThread(t, f)
		} else if err := unix.Unshare(unix.CLONE_FS); err != nil {
			t.Error(err)
		} else {
			f()
		}
	}()
	<-done
}

// BlockIn keeps a hung mount busy, with a thread that waits for it to stat path.
func BlockIn(t testing.TB, path string) {
	t.Helper()
	threads := make(chan int)
	go OnOwnThread(t, func() {
		threads <- unix.Gettid()
		_, _ = os.Stat(path)
	})
	thread := <-threads
	read := func() string {
		call, _ := os.ReadFile("/proc/self/task/" + strconv.Itoa(thread) + "/syscall")
		return string(call)
	}
	Eventually(t, "a thread to block", func() bool {
		call := read()
		time.Sleep(20 * time.Millisecond)
		return call != "running\n" && !strings.HasPrefix(call, strconv.Itoa(unix.SYS_FUTEX)+" ") && call == read()
	})
}

// In runs f in another mount namespace without the code under test.
func In(t testing.TB, nsPath string, f func()) {
	t.Helper()
	ns, err := os.Open(nsPath)
	Must(t, err)
	defer ns.Close()
	OnOwnThread(t, func() {
		Must(t, unix.Setns(int(ns.Fd()), unix.CLONE_NEWNS))
		f()
	})
}
