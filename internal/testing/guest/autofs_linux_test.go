//go:build guest

package guest_test

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestAutomountIsNeverTriggered(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		requests, kernelEnd, err := os.Pipe()
		h.Must(t, err)
		defer requests.Close()
		defer kernelEnd.Close()
		daemon := h.Sleeper("") // never answers, so a trigger would block
		daemon.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		h.Start(t, daemon)
		h.Mount(t, "autofs", "/r/v", fmt.Sprintf("fd=%d,pgrp=%d,minproto=5,maxproto=5,direct", kernelEnd.Fd(), daemon.Process.Pid))

		ctx := h.Deadline(t, 30*time.Second)
		h.Must(t, mount.UnmountTree(ctx, "/r/v", mount.KeepRoot()))
		wantAnswersOnOldKernelsToo(t)
		h.Must(t, cleanup.Teardown(ctx, "/r"))
		if pending, err := unix.IoctlGetInt(int(requests.Fd()), unix.TIOCINQ); pending != 0 || err != nil {
			t.Errorf("%d bytes of requests, %v", pending, err)
		}
	})
}
