package mount_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// staged mounts a new filesystem on /stage, and returns a symlink to its device.
func staged(t *testing.T, fstype string) (device string) {
	t.Helper()
	h.MountImage(t, fstype, "/stage")
	h.Write(t, "/stage/f")
	for _, m := range h.Table(t) {
		if m.Mountpoint == "/stage" {
			h.Build(t, "link /dev/disk/by-id/volume "+m.Source)
		}
	}
	return "/dev/disk/by-id/volume"
}

func TestWaitReleasedNamesWhatKeepsTheFilesystemAliveAsRoot(t *testing.T) {
	detached := func(t *testing.T, cmd *exec.Cmd, how string) (mount.Holder, func()) {
		stop := h.Start(t, cmd)
		h.Must(t, unix.Unmount("/stage", unix.MNT_DETACH))
		return mount.Holder{How: how, PID: cmd.Process.Pid}, stop
	}
	here := func(t *testing.T) (mount.Holder, func()) {
		return mount.Holder{How: "mount", Device: "/stage"}, func() { h.Must(t, unix.Unmount("/stage", 0)) }
	}
	for name, c := range map[string]struct {
		fstype string
		hold   func(t *testing.T) (want mount.Holder, release func())
	}{
		"a mount here":       {"ext4", here},
		"a btrfs mount here": {"btrfs", here},
		"another namespace": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			nsPath, stop := h.Namespace(t, "mount --make-rprivate /")
			h.Must(t, unix.Unmount("/stage", 0))
			want := mount.Holder{How: "mount", Device: "/stage"}
			want.Namespace, _ = os.Readlink(nsPath)
			want.PID, _ = strconv.Atoi(strings.Split(nsPath, "/")[2])
			return want, stop
		}},
		"a file on a detached mount": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			return detached(t, h.Sleeper("exec 3</stage/f"), "open file")
		}},
		"a directory on a detached mount": {"xfs", func(t *testing.T) (mount.Holder, func()) {
			return detached(t, h.Sleeper("cd /stage"), "working directory")
		}},
		"a mapping of a detached mount": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			return detached(t, h.Holder.Command(t, "map", "/stage"), "mapping")
		}},
		"a mounted loop device on a bind of its node": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			h.Must(t, unix.Unmount("/stage", 0))
			h.Build(t, "bind /dev/disk/by-id/volume /kubelet/volumeDevices/pod", "dir /live")
			above, detach := h.Loop(t, "/kubelet/volumeDevices/pod")
			h.Must(t, unix.Mount(above, "/live", "ext4", 0, ""))
			detach()
			return mount.Holder{How: "loop device", Device: above}, func() { h.Must(t, unix.Unmount("/live", 0)) }
		}},
		"a loop device whose node and path are out of sight": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			h.Must(t, unix.Unmount("/stage", 0))
			h.Build(t, "bind /dev/disk/by-id/volume /kubelet/volumeDevices/pod")
			above, detach := h.Loop(t, "/kubelet/volumeDevices/pod")
			h.Build(t, "tmpfs /kubelet")
			h.Must(t, os.Remove(above))
			return mount.Holder{How: "loop device", Device: above}, detach
		}},
		"the namespace of a container that has ended": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			nsPath, stop := h.Namespace(t, "mount --make-rprivate /")
			h.Must(t, unix.Unmount("/stage", 0))
			unrelated, stopUnrelated := h.Namespace(t, "")
			bystander := h.Sleeper("exec 3<" + unrelated)
			h.Start(t, bystander)
			cmd := h.Sleeper("exec 3<" + nsPath)
			release := h.Start(t, cmd)
			want := mount.Holder{How: "open namespace", PID: cmd.Process.Pid}
			want.Namespace, _ = os.Readlink(nsPath)
			stop()
			stopUnrelated()
			h.WantText(t, h.WantClaimed(t, "/dev/disk/by-id/volume"), fmt.Sprint("!PID ", bystander.Process.Pid, " "))
			return want, release
		}},
		"a loop device on it": {"ext4", func(t *testing.T) (mount.Holder, func()) {
			h.Must(t, unix.Unmount("/stage", 0))
			above, detach := h.Loop(t, "/dev/disk/by-id/volume")
			return mount.Holder{How: "loop device", Device: above}, detach
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				device := staged(t, c.fstype)
				want, release := c.hold(t)
				failure := h.WantClaimed(t, device)
				if !slices.ContainsFunc(failure.Holders, func(got mount.Holder) bool { got.Command = ""; return got == want }) {
					t.Errorf("got %v, want %v", failure, want)
				}
				released := make(chan error)
				go func() { released <- mount.WaitReleased(t.Context(), device) }()
				time.Sleep(50 * time.Millisecond)
				release()
				h.Must(t, <-released)

				// It has kept no claim of its own.
				h.Must(t, unix.Mount(device, "/stage", c.fstype, 0, ""))
				h.WantFiles(t, "/stage/f")
				h.Must(t, unix.Unmount("/stage", 0))
			})
		})
	}
}

func TestWaitReleasedKnowsOfAFilesystemThatItCannotSeeAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		device := staged(t, "ext4")
		// A descriptor in transit over a socket is in no process's table.
		sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		file, openErr := os.Open("/stage/f")
		h.Must(t, errors.Join(err, openErr))
		h.Must(t, errors.Join(unix.Sendmsg(sockets[0], nil, unix.UnixRights(int(file.Fd())), nil, 0), file.Close()))
		h.Must(t, unix.Unmount("/stage", unix.MNT_DETACH))
		h.WantText(t, h.WantClaimed(t, device), "the scan cannot see", "frozen")
		h.Must(t, errors.Join(unix.Close(sockets[0]), unix.Close(sockets[1])))
		h.Must(t, mount.WaitReleased(t.Context(), device))
	})
}

func TestWaitReleasedOnWhatIsNoDeviceAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "a device node")
		h.Build(t, "file /file", "link /dangling /dev/gone")
		h.Must(t, unix.Mkfifo("/fifo", 0o600))
		for _, path := range []string{"", "a\x00", "/", "/file", "/fifo", "/dev/null"} {
			h.WantError(t, mount.WaitReleased(t.Context(), path), fs.ErrInvalid)
		}
		const forLocalUse = 60 // a major number that no driver has
		h.Must(t, unix.Mknod("/dev/unplugged", unix.S_IFBLK|0o600, int(unix.Mkdev(forLocalUse, 1))))
		for _, path := range []string{"/missing", "/dangling", "/dev/unplugged"} {
			if err := mount.WaitReleased(t.Context(), path); !errors.Is(err, fs.ErrNotExist) || !errors.As(err, new(*mount.Error)) {
				t.Errorf("%s: got %v", path, err)
			}
		}
	})
}

func TestWaitReleasedReturnsFromAHungPathAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		server := fusetest.Mount(t, "/backing", "/fuse")
		server.Stall()
		defer server.Resume()
		h.WantError(t, mount.WaitReleased(h.Deadline(t, time.Second), "/fuse/device"), context.DeadlineExceeded, mount.ErrInFlight)
	})
}
