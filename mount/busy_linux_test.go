package mount_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestOneBusyMountAmongMany(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r", "tmpfs /r/a", "tmpfs /r/v/hidden", "tmpfs /r/v", "tmpfs /r/v/busy", "tmpfs /r/v/free", "tmpfs /r/z")
		h.Hold(t, "/r/v/busy")
		err := mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(20*time.Millisecond))
		h.WantError(t, err, unix.EBUSY, mount.ErrMountsRemain)
		failure := h.WantFailures(t, err, "/r/v/busy")[0]
		if len(failure.Holders) != 1 || failure.Holders[0].PID != os.Getpid() || !strings.Contains(err.Error(), "(open file)") {
			t.Errorf("got %v, want this process as the holder", err)
		}
		h.WantMounts(t, "/r", "/r", "/r/v", "/r/v/busy", "/r/v/hidden")
	})
}

func TestBusyMountIsRetriedUntilReleased(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/v")
		release := h.Hold(t, "/r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(time.Minute), mount.OnEvent(func(e mount.Event) {
			if e.Kind == mount.Retrying {
				release()
			}
		})))
		h.WantMounts(t, "/r")
	})
}

func TestDetachFallbackTakesOnlyWhatIsBusy(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r", "tmpfs /r/busy", "tmpfs /r/free")
		h.Hold(t, "/r/busy")
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(0), mount.Detach(mount.AsFallback), events.Option()))
		events.Want(t, mount.Detached, "/r/busy")
		events.Want(t, mount.Unmounted, "/r", "/r/free")
	})
}

// unmountProgram prints the errno of a failure, after how many retries it came.
var unmountProgram = h.Program{Name: "unmount", Main: func(args []string) error {
	var events h.Events
	err := mount.UnmountTree(context.Background(), args[0], events.Option())
	var errno unix.Errno
	errors.As(err, &errno)
	fmt.Print(unix.ErrnoName(errno), " ", len(events.Paths(mount.Retrying)), " ", errors.Is(err, mount.ErrMountsRemain))
	return nil
}}

func TestWithoutTheRightToUnmount(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			if output, err := unmountProgram.Command(t, "/r").CombinedOutput(); string(output) != "EPERM 0 true" {
				t.Errorf("got %q, %v", output, err)
			}
		})
	})
}

func TestLockedMountIsAnError(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		cmd := unmountProgram.Command(t, "/r")
		self := []syscall.SysProcIDMap{{Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS, UidMappings: self, GidMappings: self}
		if output, err := cmd.CombinedOutput(); string(output) != "EINVAL 0 true" {
			t.Errorf("got %q, %v", output, err)
		}
	})
}

func TestMountsThatKeepArrivingEndTheCall(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		remounter := intercepted{mount.System(), func(ctx context.Context, m mount.Mount, mode mount.Mode) error {
			if err := mount.System().Unmount(ctx, m, mode); err != nil {
				return err
			}
			// Old kernels reuse the ID, so only what a mount shows tells it from the one before.
			source, err := os.MkdirTemp("/", "source")
			if err != nil {
				return err
			}
			return unix.Mount(source, m.Path, "", unix.MS_BIND, "")
		}}
		err := mount.UnmountTree(context.Background(), "/r", mount.WithMounter(remounter), mount.RetryBusy(50*time.Millisecond))
		h.WantError(t, err, mount.ErrMountsRemain)
		h.WantMounts(t, "/r", "/r/v")
		if !strings.Contains(err.Error(), "keep arriving") {
			t.Errorf("got %v", err)
		}
	})
}
