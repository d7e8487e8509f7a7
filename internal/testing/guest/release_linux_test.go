//go:build guest

package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// mapLinearly sets a device-mapper device up on the first megabytes of another, as dmsetup would.
func mapLinearly(t *testing.T, name, device string) (node string, remove func()) {
	t.Helper()
	h.Must(t, unix.Mknod("/dev/dm-control", unix.S_IFCHR|0o600, int(unix.Mkdev(10, 236))))
	control, err := os.OpenFile("/dev/dm-control", os.O_RDWR, 0)
	h.Must(t, err)
	t.Cleanup(func() { control.Close() })
	call := func(request uintptr) uint64 {
		var message struct {
			unix.DmIoctl
			target unix.DmTargetSpec
			table  [64]byte
		}
		message.Version[0], message.Target_count = 4, 1
		message.Data_size, message.Data_start = uint32(unsafe.Sizeof(message)), unix.SizeofDmIoctl
		message.target.Length = 16 << 11
		copy(message.Name[:], name)
		copy(message.target.Target_type[:], "linear")
		copy(message.table[:], device+" 0")
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(unsafe.Pointer(&message))); errno != 0 {
			t.Fatal(errno)
		}
		return message.Dev
	}
	node = "/dev/mapper/" + name
	h.Mkdir(t, "/dev/mapper")
	h.Must(t, unix.Mknod(node, unix.S_IFBLK|0o600, int(call(unix.DM_DEV_CREATE))))
	call(unix.DM_TABLE_LOAD)
	call(unix.DM_DEV_SUSPEND) // which, without its flag, resumes
	return node, func() { call(unix.DM_DEV_REMOVE) }
}

func blankDisk(t *testing.T, image string) (device string) {
	t.Helper()
	h.Write(t, image)
	h.Must(t, os.Truncate(image, 32<<20))
	device, _ = h.Loop(t, image)
	return device
}

func wantClaim(t *testing.T, device string, want ...mount.Holder) {
	t.Helper()
	if failure := h.WantClaimed(t, device); !slices.Equal(failure.Holders, want) {
		t.Errorf("got %v, want %v", failure, want)
	}
}

func TestDeviceMapperOnALoopDeviceAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		device := blankDisk(t, "/r/image")
		mapped, remove := mapLinearly(t, "volume", device)
		stacked := mount.Holder{How: "stacked device", Device: mapped}
		wantClaim(t, device, stacked)

		h.RunProgram(t, "mkfs.ext4", "-q", mapped)
		h.Mkdir(t, "/live")
		h.Must(t, unix.Mount(mapped, "/live", "ext4", 0, ""))
		wantClaim(t, device, mount.Holder{How: "mount", Device: "/live"}, stacked)
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/image")

		h.Must(t, unix.Unmount("/live", 0))
		h.Must(t, mount.WaitReleased(t.Context(), mapped))
		remove()
		h.Must(t, mount.WaitReleased(t.Context(), device))
	})
}

func TestPartitionOfALoopDeviceAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		device := blankDisk(t, "/r/image")
		disk, err := os.Open(device)
		h.Must(t, err)
		defer disk.Close()
		change := func(op int32) {
			partition := unix.BlkpgPartition{Start: 1 << 20, Length: 16 << 20, Pno: 1}
			request := unix.BlkpgIoctlArg{Op: op, Datalen: int32(unsafe.Sizeof(partition)), Data: (*byte)(unsafe.Pointer(&partition))}
			if _, _, errno := unix.Syscall(unix.SYS_IOCTL, disk.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&request))); errno != 0 {
				t.Fatal(errno)
			}
		}
		change(unix.BLKPG_ADD_PARTITION)
		var major, minor uint32
		number, err := os.ReadFile("/sys/class/block/" + path.Base(device) + "p1/dev")
		h.Must(t, err)
		_, err = fmt.Sscanf(string(number), "%d:%d", &major, &minor)
		h.Must(t, errors.Join(err, unix.Mknod("/dev/part", unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor)))))
		h.RunProgram(t, "mkfs.ext4", "-q", "/dev/part")
		h.Mkdir(t, "/live")
		h.Must(t, unix.Mount("/dev/part", "/live", "ext4", 0, ""))
		wantClaim(t, device, mount.Holder{How: "mount", Device: "/live"})
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/image")

		h.Must(t, unix.Unmount("/live", 0))
		h.Must(t, mount.WaitReleased(t.Context(), device))
		change(unix.BLKPG_DEL_PARTITION)
		if err := mount.WaitReleased(t.Context(), "/dev/part"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v", err)
		}
	})
}

func TestSwapClaimsItsDeviceAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		device := blankDisk(t, "/image")
		h.RunProgram(t, "mkswap", device)
		h.RunProgram(t, "swapon", device)
		wantClaim(t, device, mount.Holder{How: "swap file", Device: device})
		h.RunProgram(t, "swapoff", device)
		h.Must(t, mount.WaitReleased(t.Context(), device))
	})
}

// The mount has left the table, and its filesystem waits for the disk.
func TestDeadDiskIsNotReleasedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		revive := deadDisk(t, "/volume")
		table := h.Table(t)
		device := table[slices.IndexFunc(table, func(m *mountinfo.Info) bool { return m.Mountpoint == "/volume" })].Source
		h.WantError(t, mount.UnmountTree(t.Context(), "/volume", mount.StallTimeout(2*time.Second)), mount.ErrInFlight)
		h.WantError(t, mount.WaitReleased(h.Deadline(t, 3*time.Second), device), context.DeadlineExceeded)
		revive()
		h.Must(t, mount.WaitReleased(t.Context(), device))
	})
}

// A block volume is a bind of its device's node.
func TestImageOfABlockVolumeIsNotDeletedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		device := blankDisk(t, "/r/image")
		h.Mount(t, "devtmpfs", "/devices", "")
		h.Build(t, "bind /devices/"+path.Base(device)+" /pod/volume")
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/image")
	})
}
