//go:build linux

package main

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// unmountCommand makes this program a process that only calls UnmountTree.
const unmountCommand = "unmount"

// throttled stops a process as a pod's CPU limit of a fifth does.
func throttled() {
	var kilobytes [2]int64
	times := medians(2, func(i int) time.Duration {
		return timeOnce(contender{"UnmountTree", func(root string) error {
			cmd := exec.Command("/proc/self/exe", unmountCommand, root)
			cmd.Stderr = os.Stderr
			check(cmd.Start())
			over := make(chan struct{})
			if i == 1 {
				go throttle(cmd.Process, over)
			}
			err := cmd.Wait()
			close(over)
			kilobytes[i] = max(kilobytes[i], cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
			return err
		}}, each(25_000, tmpfs), isUnmounted)
	})
	show("free", times[0])
	show("throttled", times[1])
	fmt.Printf("  %.1f times the time; peak %d MB against %d MB\n", float64(times[1])/float64(times[0]), kilobytes[1]>>10, kilobytes[0]>>10)
}

func throttle(process *os.Process, over <-chan struct{}) {
	for period := time.Tick(100 * time.Millisecond); ; {
		time.Sleep(20 * time.Millisecond)
		_ = process.Signal(syscall.SIGSTOP)
		select {
		case <-period:
			_ = process.Signal(syscall.SIGCONT)
		case <-over:
			return
		}
	}
}
