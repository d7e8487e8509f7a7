package mount_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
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

var mapProgram = h.Program{Name: "map", Main: func(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	if _, err := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ, unix.MAP_SHARED); err != nil {
		return err
	}
	file.Close()
	fmt.Println("ready")
	time.Sleep(time.Hour)
	return nil
}}

func TestHoldersAreNamed(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /src/file/f", "file /src/map/f", "dir /src/cwd", "dir /src/copy")
		inSlave := h.Sleeper("mount --make-rslave /; cd /r/copy")
		inSlave.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
		cases := []struct {
			name, how string
			cmd       *exec.Cmd
		}{
			{"copy", "working directory", inSlave},
			{"cwd", "working directory", h.Sleeper("cd /r/cwd")},
			{"file", "open file", h.Sleeper("exec 5</r/file/f")},
			{"map", "mapping", mapProgram.Command(t, "/r/map/f")},
		}
		for _, c := range cases {
			h.Build(t, "bind /src/"+c.name+" /r/"+c.name)
			h.Start(t, c.cmd)
		}
		h.Start(t, h.Sleeper("cd /src/cwd; exec 5</src/file/f")) // the same files, by another mount

		failures := h.WantFailures(t, mount.UnmountTree(t.Context(), "/r", mount.RetryBusy(0)), "/r/copy", "/r/cwd", "/r/file", "/r/map")
		for i, c := range cases {
			got := failures[i].Holders
			if len(got) != 1 || got[0].PID != c.cmd.Process.Pid || got[0].How != c.how || got[0].Command == "" ||
				(got[0].Namespace != "") != (c.name == "copy") {
				t.Errorf("%s: got %v, want PID %d (%s)", c.name, got, c.cmd.Process.Pid, c.how)
			}
		}
	})
}

func TestLoopDeviceIsNamedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		h.Must(t, os.WriteFile("/r/v/image", make([]byte, 1<<16), 0o600))
		device, _ := h.Loop(t, "/r/v/image")
		failure := h.WantFailures(t, mount.UnmountTree(t.Context(), "/r", mount.RetryBusy(0)), "/r/v")[0]
		if !slices.Contains(failure.Holders, mount.Holder{How: "loop device", Device: device}) {
			t.Errorf("got %v, want %s", failure, device)
		}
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
			return errors.Join(mount.System().Unmount(ctx, m, mode), unix.Mount("tmpfs", m.Path, "tmpfs", 0, ""))
		}}
		err := mount.UnmountTree(context.Background(), "/r", mount.WithMounter(remounter), mount.RetryBusy(50*time.Millisecond))
		h.WantError(t, err, mount.ErrMountsRemain)
		if !strings.Contains(err.Error(), "keep arriving") {
			t.Errorf("got %v", err)
		}
	})
}
