package mount_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// explainProgram prints how many errors UnmountTree gives, and what they say.
var explainProgram = h.Program{Name: "explain", Main: func(args []string) error {
	if slices.Contains(args, "own proc") {
		if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
			return err
		}
	}
	err := mount.UnmountTree(context.Background(), args[0], mount.RetryBusy(0))
	fmt.Printf("%d errors: %v", len(multierr.Errors(err)), err)
	return nil
}}

func TestNoRightIsOneError(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		for i := range 120 {
			h.Build(t, fmt.Sprint("tmpfs /r/", i))
		}
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			h.WantText(t, h.Printed(t, explainProgram.Command(t, "/r")), "1 errors: ", "120 paths", "needs CAP_SYS_ADMIN", "!fusermount")
		})
	})
}

func TestFUSEWithoutTheRightNamesFusermountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/r/v")
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			h.WantText(t, h.Printed(t, explainProgram.Command(t, "/r")), "fusermount -u")
		})
	})
}

func TestDenialDespiteTheCapability(t *testing.T) {
	const despite, needs = "though this process has CAP_SYS_ADMIN", "!needs CAP_SYS_ADMIN"
	t.Run("user namespace", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, "tmpfs /r/v")
			cmd, self := explainProgram.Command(t, "/r"), []syscall.SysProcIDMap{{Size: 1}}
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: self, GidMappings: self}
			h.WantText(t, h.Printed(t, cmd), despite, needs, "user namespace")
		})
	})
	t.Run("make-rslave under seccomp", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, "tmpfs /host", "tmpfs /host/pts", "rbind /host /r/dev")
			h.Block(t, unix.EPERM, unix.SYS_MOUNT)
			h.WantText(t, mount.UnmountTree(t.Context(), "/r"), "cannot run make-rslave", despite, needs, "seccomp")
		})
	})
}

func TestErrnosOfAPathHaveHints(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "link /loop /loop")
		h.WantText(t, mount.UnmountTree(t.Context(), "/loop/r"), "form a loop")
		h.WantText(t, mount.UnmountTree(t.Context(), "/"+strings.Repeat("x", 300)), "255 bytes")
	})
}
