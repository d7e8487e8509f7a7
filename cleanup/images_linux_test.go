package cleanup_test

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

const image = "/r/volumes/pvc.img"

func makeImage(t *testing.T, fstype, path string) {
	t.Helper()
	h.Write(t, path)
	h.Must(t, os.Truncate(path, 128<<20))
	h.RunProgram(t, "mkfs."+fstype, "-q", path)
}

func mountDevice(t *testing.T, device, fstype, path string) {
	t.Helper()
	h.Mkdir(t, path)
	h.Expect(path)
	h.Must(t, unix.Mount(device, path, fstype, 0, ""))
}

// attachInAContainer attaches a loop device to the file at path, in a container that then ends.
func attachInAContainer(t *testing.T, volume, path string) (device string, detach func()) {
	t.Helper()
	driver, stop := h.Container(t, "/rootfs", "", volume, "/proc:/proc")
	h.In(t, driver, func() { device, detach = h.Loop(t, path) })
	stop()
	return device, detach
}

// Each of these puts the image to use, and returns what the refusal must name and a way to end the use.
var imageUses = map[string]func(t *testing.T) (named string, release func()){
	"attached": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		return h.Loop(t, image)
	},
	"attached by a container that has ended": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		h.Build(t, "file /pvc.img") // what sysfs now gives as the path
		device, detach := attachInAContainer(t, "/r/volumes:/data", "/data/pvc.img")
		mountDevice(t, device, "ext4", "/live")
		detach()
		return "mount /live", func() { h.Must(t, unix.Unmount("/live", 0)) }
	},
	"attached through a bind of the file alone": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		return attachInAContainer(t, image+":/disk", "/disk")
	},
	"attached through a bind of the file, in a running container": func(t *testing.T) (device string, detach func()) {
		makeImage(t, "ext4", image)
		driver, _ := h.Container(t, "/rootfs", "", image+":/disk", "/proc:/proc")
		h.In(t, driver, func() { device, detach = h.Loop(t, "/disk") })
		return device, detach
	},
	"attached, and its node is out of sight": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		device, detach := attachInAContainer(t, "/r/volumes:/data", "/data/pvc.img")
		h.Must(t, os.Remove(device))
		return device, detach
	},
	"btrfs, mounted by a symlink": func(t *testing.T) (string, func()) {
		makeImage(t, "btrfs", image)
		device, detach := h.Loop(t, image)
		h.Build(t, "link /dev/disk/by-id/pvc "+device)
		mountDevice(t, "/dev/disk/by-id/pvc", "btrfs", "/live")
		detach()
		return "mount /live", func() { h.Must(t, unix.Unmount("/live", 0)) }
	},
	"mounted in a service's namespace, and idle": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		device, detach := h.Loop(t, image)
		service, stop := h.Namespace(t, "mount --make-rslave /")
		h.In(t, service, func() { mountDevice(t, device, "ext4", "/live") })
		detach()
		return "mount /live in namespace", stop
	},
	"a loop device on a loop device": func(t *testing.T) (string, func()) {
		makeImage(t, "ext4", image)
		lower, detachLower := h.Loop(t, image)
		upper, detachUpper := h.Loop(t, lower)
		mountDevice(t, upper, "ext4", "/live")
		detachUpper()
		detachLower()
		return "mount /live", func() { h.Must(t, unix.Unmount("/live", 0)) }
	},
}

func TestImageIsKnownByIdentityAsRoot(t *testing.T) {
	for name, use := range imageUses {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/other/pvc.img", "tmpfs /r/v")
				named, release := use(t)
				h.Must(t, cleanup.Teardown(t.Context(), "/r/other"))
				err := cleanup.Teardown(t.Context(), "/r")
				h.WantFailures(t, err, image)
				h.WantText(t, err, named)
				h.WantMounts(t, "/r", "/r/v")
				h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r/volumes"), image)
				release()
				h.Eventually(t, "the device to be detached", func() bool { return cleanup.Teardown(t.Context(), "/r") == nil })
			})
		})
	}
}

func TestLoopDeviceThatOutlivesItsMountKeepsItsImageAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		makeImage(t, "ext4", image)
		device, detach := h.Loop(t, image)
		mountDevice(t, device, "ext4", "/r/v")
		err := cleanup.Teardown(t.Context(), "/r", atOnce)
		h.WantFailures(t, err, image)
		h.WantText(t, err, "loop device "+device, "losetup -d")
		h.WantMounts(t, "/r")

		// As udev does, somebody has the device open for a moment after the unmount.
		mountDevice(t, device, "ext4", "/r/v")
		detachSoon := mount.OnEvent(func(mount.Event) { time.AfterFunc(200*time.Millisecond, detach) })
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(detachSoon, mount.RetryBusy(time.Minute))))
	})
}

func TestLoopDeviceThatOnlyAStaleCopyUsesStopsNothingAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		mountLoop(t, "ext4", image, "/live")
		h.Container(t, "/agent", "", "/:/host")
		_, stop := h.Container(t, "/writer", "exec 3>/host/live/log", "/:/host")
		h.Must(t, unix.Unmount("/live", 0))
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r"), image)
		stop()
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r"))
	})
}

func TestCopyOfAnImageIsNoImageAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		makeImage(t, "ext4", "/volumes/pvc.img")
		attachInAContainer(t, "/volumes:/data", "/data/pvc.img")
		h.Write(t, image)
		h.Must(t, errors.Join(os.Truncate(image, 128<<20), cleanup.Teardown(t.Context(), "/r")))
		h.WantGone(t, "/r")
	})
}

func TestSearchForAnImageLetsAReplacedRootStopNoOtherUnmountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		makeImage(t, "ext4", "/volumes/pvc.img")
		attachInAContainer(t, "/volumes:/data", "/data/pvc.img")
		h.Build(t, "tmpfs /a/v", "file /b/junk")
		replace := cleanup.Guard(func(context.Context) error { return errors.Join(os.Rename("/b", "/moved"), os.Mkdir("/b", 0o755)) })
		h.WantFailures(t, cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/a"}, {Path: "/b"}}, replace), "/b")
		h.WantMounts(t, "/a")
	})
}
