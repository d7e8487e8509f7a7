package kubemount_test

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

func TestMain(m *testing.M) { h.Main(m, fusetest.Program) }

func eachRealMounter(t *testing.T, test func(t *testing.T, m mount.Mounter)) {
	t.Helper()
	for name, wrap := range map[string]func(mountutils.Interface) mountutils.Interface{
		"bare":       func(m mountutils.Interface) mountutils.Interface { return m },
		"wrapped":    func(m mountutils.Interface) mountutils.Interface { return &mountutils.SafeFormatAndMount{Interface: m} },
		"a driver's": func(m mountutils.Interface) mountutils.Interface { return struct{ mountutils.Interface }{m} },
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) { test(t, kubemount.New(wrap(mountutils.New("")))) })
		})
	}
}

func TestPromisesHoldWithTheRealMounter(t *testing.T) {
	eachRealMounter(t, func(t *testing.T, m mount.Mounter) {
		h.Build(t, "rbind /dev /r/dev", "tmpfs /out/m", "tmpfs /r/v/d/m", "tmpfs /r/v", "link /r/v/d /out", "tmpfs /r/busy", "tmpfs /r/s", "tmpfs /r/s")
		h.Mount(t, "tmpfs", "/r/a b", "")
		h.Mount(t, "tmpfs", `/r/a\040c`, "")
		h.Hold(t, "/r/busy")
		err := mount.UnmountTree(t.Context(), "/r", mount.WithMounter(m), mount.RetryBusy(0))
		if h.WantError(t, err, unix.EBUSY); len(h.WantFailures(t, err, "/r/busy")[0].Holders) != 1 {
			t.Errorf("no holder in %v", err)
		}
		h.WantMounts(t, "/r", "/r/busy")
		h.WantMounts(t, "/out", "/out/m")
	})
}

func TestRealMounterIsNotGivenAPathThatLeadsElsewhere(t *testing.T) {
	eachRealMounter(t, func(t *testing.T, m mount.Mounter) {
		h.Build(t, "tmpfs /out/m", "tmpfs /r/v/d/m")
		listed, err := mount.List(t.Context(), "/r", mount.WithMounter(m))
		h.Must(t, err)
		h.Build(t, "tmpfs /r/v", "link /r/v/d /out")
		h.WantError(t, m.Unmount(t.Context(), listed[0], mount.Mode{}), unix.EINVAL)
		h.WantMounts(t, "/out", "/out/m")
	})
}

// The adapter checks the mount before it gives the path to the mounter, and that lookup hangs.
func TestDelayedCheckSparesANewerMountAsRoot(t *testing.T) {
	eachRealMounter(t, func(t *testing.T, m mount.Mounter) {
		server := fusetest.Mount(t, "/backing", "/r/fuse")
		h.Build(t, "tmpfs /r/fuse/inner")
		listed, err := mount.List(t.Context(), "/r/fuse/inner", mount.WithMounter(m))
		if len(listed) != 1 || err != nil {
			t.Fatalf("got %v, %v", listed, err)
		}
		release := server.HangLookup("inner", 1)
		result := make(chan error, 1)
		go func() { result <- m.Unmount(t.Context(), listed[0], mount.Mode{}) }()
		server.AwaitHang("inner")

		// The newer mount is likely to get the ID of the older.
		h.Must(t, unix.Unmount("/r/fuse/inner", 0))
		h.Build(t, "bind /newer /r/fuse/inner")
		time.Sleep(300 * time.Millisecond)
		release()
		h.WantError(t, <-result, unix.EINVAL)
		h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/inner")
	})
}

func TestRealMounterInAnotherNamespace(t *testing.T) {
	eachRealMounter(t, func(t *testing.T, m mount.Mounter) {
		h.Build(t, "tmpfs /r/both")
		other, _ := h.Namespace(t, "mount --make-rprivate /; mkdir /r/theirs; mount -t tmpfs tmpfs /r/theirs")
		h.Build(t, "tmpfs /r/ours")
		h.Must(t, mount.InNamespace(t.Context(), other, func(ctx context.Context) error {
			defer h.WantMounts(t, "/r")
			return mount.UnmountTree(ctx, "/r", mount.WithMounter(m))
		}))
		h.In(t, other, func() { h.WantMounts(t, "/r") })
		h.WantMounts(t, "/r", "/r/both", "/r/ours")
	})
}

func TestFakeWhoseHookUnmountsForReal(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "rbind /dev /r/dev")
		fake, with := fakeWith(append(h.Mounts(t, "/r"), "/r/imaginary")...)
		fake.UnmountFunc = func(path string) error {
			if path == "/r/imaginary" {
				return nil
			}
			return unix.Unmount(path, 0)
		}
		h.Must(t, mount.UnmountTree(t.Context(), "/r", with))
		if h.WantMounts(t, "/r"); len(fake.MountPoints) > 0 {
			t.Errorf("left %v", fake.MountPoints)
		}
	})
}

func TestFakeLeavesTheMachinesMountsAlone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "rbind /dev /r/dev")
		before := h.Table(t)
		fake, with := fakeWith("/r/v")
		fake.UnmountFunc = func(string) error { return nil }
		h.Must(t, mount.UnmountTree(t.Context(), "/r", with))
		if len(fake.MountPoints) > 0 {
			t.Errorf("the fake still has %v", fake.MountPoints)
		}
		for i, m := range h.Table(t) {
			if *m != *before[i] {
				t.Errorf("%v became %v", before[i], m)
			}
		}
	})
}

func TestWrappedFakeThatListsProcIsBelieved(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/v/precious")
		fake, _ := fakeWith("/", "/r/v")
		fake.MountPoints = append(fake.MountPoints, mountutils.MountPoint{Device: "proc", Path: "/proc", Type: "proc"})
		fake.UnmountFunc = func(string) error { return unix.EIO }
		for _, m := range []mountutils.Interface{fake, &mountutils.SafeFormatAndMount{Interface: fake}, struct{ mountutils.Interface }{fake}} {
			h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(mount.WithMounter(kubemount.New(m)))), unix.EIO)
			h.WantFiles(t, "/r/v/precious")
		}
	})
}

// nsenter lists and unmounts in another namespace.
type nsenter struct {
	mountutils.Interface
	namespace string
}

func (n nsenter) List() ([]mountutils.MountPoint, error) {
	return mountutils.ListProcMounts(strings.TrimSuffix(n.namespace, "ns/mnt") + "mounts")
}

func (n nsenter) Unmount(path string) error {
	if output, err := exec.Command("nsenter", "--mount="+n.namespace, "umount", path).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return nil
}

func TestMounterThatWorksInAnotherNamespace(t *testing.T) {
	for name, script := range map[string]string{"busy": "cd /r/v", "idle": ""} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/vol_data.json", "dir /r/v")
				other, _ := h.Namespace(t, "mount --make-rprivate /; mount -t tmpfs tmpfs /r/v; "+script)
				with := cleanup.WithUnmount(mount.WithMounter(kubemount.New(nsenter{namespace: other})), mount.RetryBusy(0))
				err := cleanup.Teardown(t.Context(), "/r", with)
				if name == "idle" {
					h.Must(t, err)
					h.WantGone(t, "/r")
					return
				}
				h.WantError(t, err, unix.EBUSY, mount.ErrMountsRemain)
				if failure := h.WantFailures(t, err, "/r/v")[0]; failure.Op != "unmount" {
					t.Errorf("got %v, want a failure to unmount", failure)
				}
				h.WantFiles(t, "/r/vol_data.json")
				h.In(t, other, func() { h.WantMounts(t, "/r", "/r/v") })
			})
		})
	}
}
