package main

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// terminalWidth is 0 if file is not a terminal.
func terminalWidth(file *os.File) int {
	size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ)
	switch {
	case err != nil:
		return 0
	case size.Col == 0:
		return 80
	}
	return int(size.Col)
}

// ownGroup makes cmd lead a process group, and returns what kills all of that.
func ownGroup(cmd *exec.Cmd) (kill func()) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return func() { _ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
}

// thisThread is the calling thread's directory in /proc, spelled so that other threads can use it.
func thisThread() string { return fmt.Sprint("/proc/self/task/", unix.Gettid()) }

// identify returns the zero fileID for a file that has gone.
func identify(file string) fileID {
	var st unix.Stat_t
	_ = unix.Stat(file, &st)
	return fileID{uint64(st.Dev), st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS.
}
