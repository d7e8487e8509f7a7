//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/teardown/teardown/mount"
)

// holderAmong gives the scan its worst case: the holder is the last process that it comes to.
func holderAmong(processes int) {
	check(teardown(root))
	tmpfs(root)
	var pids []int
	defer func() {
		for _, pid := range pids {
			check(syscall.Kill(pid, syscall.SIGKILL))
			_, err := syscall.Wait4(pid, nil, 0, nil)
			check(err)
		}
	}()
	for len(pids) < processes {
		attr := &syscall.ProcAttr{Dir: "/", Files: []uintptr{0, 1, 2}}
		if len(pids) == processes-1 {
			attr.Dir = root
		}
		pid, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "3600"}, attr)
		check(err)
		pids = append(pids, pid)
	}
	for range *runs {
		start, failure := time.Now(), new(mount.Error)
		errors.As(mount.UnmountTree(context.Background(), root, mount.RetryBusy(0)), &failure)
		fmt.Printf("  %v: %v\n", time.Since(start).Round(time.Millisecond), failure)
	}
}
