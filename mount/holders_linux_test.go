package mount_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestHoldersAreNamed(t *testing.T) {
	for _, filtered := range []bool{false, true} {
		t.Run(fmt.Sprint("filtered=", filtered), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				type holder struct {
					how string
					cmd *exec.Cmd
				}
				want := map[string]holder{
					"/r/copy": {"working directory", h.Sleeper("mount --make-rslave /; cd /r/copy")},
					"/r/cwd":  {"working directory", h.Sleeper("cd /r/cwd")},
					"/r/file": {"open file", h.Sleeper("exec 5</r/file/f")},
				}
				for name, how := range map[string]string{
					"map": "mapping", "thread-cwd": "working directory", "thread-root": "root directory", "thread-file": "open file",
					"socket": "bound socket", "socket-relative": "bound socket", "socket-deleted": "bound socket",
					"socket-network": "bound socket", "socket-symlink": "bound socket",
				} {
					want["/r/"+name] = holder{how, h.Holder.Command(t, name, "/r/"+name)}
				}
				want["/r/copy"].cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
				want["/r/socket-network"].cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
				if filtered {
					h.Must(t, h.Filter(unix.SECCOMP_RET_KILL_PROCESS, unix.SYS_KCMP, unix.SYS_PIDFD_GETFD))
				}
				// The same files, by another mount.
				h.Build(t, "file /src/f")
				h.Start(t, h.Sleeper("cd /src; exec 5</src/f"))
				bystander, err := net.Listen("unix", "/src/bystander")
				h.Must(t, err)
				defer bystander.Close()

				for path, holder := range want {
					h.Build(t, "bind /src "+path)
					stop := h.Start(t, holder.cmd)
					failure := h.WantBusy(t, "/r", path)
					stop()
					h.Must(t, mount.UnmountTree(t.Context(), "/r"))
					_ = os.Remove("/src/s")
					got := failure.Holders
					if filtered && failure.Path == "/r/socket-symlink" {
						h.WantText(t, failure, "no holder was found", "sockets could be told only by the names")
					} else if len(got) != 1 || got[0].PID != holder.cmd.Process.Pid || got[0].How != holder.how || got[0].Command == "" ||
						(got[0].Namespace != "") != (failure.Path == "/r/copy") || failure.Hint != "stop what uses it, or pass Detach" {
						t.Errorf("got %v, want PID %d (%s)", failure, holder.cmd.Process.Pid, holder.how)
					}
				}
			})
		})
	}
}

func TestHolderWhoseFirstThreadHasEnded(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v", "file /r/v/f")
		cmd := h.HeadlessMapper(t, "/r/v")
		h.Start(t, cmd)
		h.Eventually(t, "the thread to end", func() bool {
			_, err := os.Readlink("/proc/" + strconv.Itoa(cmd.Process.Pid) + "/cwd")
			return err != nil
		})
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), fmt.Sprint("held by PID ", cmd.Process.Pid, " "))
	})
}

func TestMappingOfALayerBeneathIsNoHolderAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "map_files")
		h.Build(t, "file /r/v/f")
		h.Start(t, h.Holder.Command(t, "map", "/r/v"))
		h.Build(t, "tmpfs /r/v")
		h.Hold(t, "/r/v")
		if got := h.WantBusy(t, "/r", "/r/v").Holders; len(got) != 1 || got[0].PID != os.Getpid() {
			t.Errorf("got %v, want this process alone", got)
		}
	})
}

func TestFileRegisteredWithARingIsNamedWhereTheKernelTells(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v", "file /r/v/f")
		if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 0, 0, 0); errno == unix.ENOSYS || errno == unix.EPERM {
			h.Skip(t, "io_uring is turned off")
		}
		cmd := h.Holder.Command(t, "ring", "/r/v")
		h.Start(t, cmd)
		want, info := "no holder was found", exec.Command("/bin/sh", "-c", fmt.Sprintf("cat /proc/%d/fdinfo/*", cmd.Process.Pid))
		if listing, _ := info.Output(); strings.Contains(string(listing), "/r/v/f") {
			want = fmt.Sprint("held by PID ", cmd.Process.Pid, " ")
		}
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), want)
	})
}

func TestLoopDeviceIsNamedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		h.Must(t, os.WriteFile("/r/v/image", make([]byte, 1<<16), 0o600))
		device, _ := h.Loop(t, "/r/v/image")
		failure := h.WantBusy(t, "/r", "/r/v")
		if !slices.Contains(failure.Holders, mount.Holder{How: "loop device", Device: device}) {
			t.Errorf("got %v, want %s", failure, device)
		}
		h.WantText(t, failure, "losetup -d", "!Detach")
	})
}

func TestScanAsksAHungMountNothingAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /backing/f")
		server := fusetest.Mount(t, "/backing", "/r/v")
		for _, cmd := range []*exec.Cmd{h.Holder.Command(t, "socket", "/r/v"), h.Holder.Command(t, "map", "/r/v"), h.Holder.Command(t, "thread-cwd", "/r/v")} {
			h.Start(t, cmd)
		}
		server.Stall()
		defer server.Resume()
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), "(bound socket)", "(mapping)", "(working directory)")
	})
}

func TestBlindScanSaysWhy(t *testing.T) {
	busy := func(test func(t *testing.T)) func(t *testing.T) {
		return func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /r/v")
				h.Hold(t, "/r/v")
				test(t)
			})
		}
	}
	t.Run("PID namespace", busy(func(t *testing.T) {
		cmd := explainProgram.Command(t, "/r", "own proc")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
		defer func() { h.Must(t, unix.Unmount("/proc", unix.MNT_DETACH)) }()
		h.WantText(t, h.Printed(t, cmd), "no holder was found", "outside this PID namespace", "on the host", "!stop what uses it", "!no right")
	}))
	t.Run("no right", busy(func(t *testing.T) {
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_PTRACE, 0, 0, 0))
			h.WantText(t, h.Printed(t, explainProgram.Command(t, "/r")), "no holder was found", "no right to look")
		})
	}))
	t.Run("time", busy(func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		err := mount.UnmountTree(ctx, "/r", mount.RetryBusy(time.Hour), mount.OnEvent(func(mount.Event) { cancel() }))
		h.WantText(t, err, "no holder was found", "time ran out")
	}))
}
