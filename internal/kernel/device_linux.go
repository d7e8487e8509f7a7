package kernel

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// CheckDeviceUnused tests whether the block device at path is in use, and fails with EBUSY if it is. name is
// the kernel's name for the device, such as "sdb1", or "" if /sys does not show the device.
//
// A filesystem holds an exclusive claim on its device until the filesystem has shut down, in
// whichever mount namespace it was mounted. So do swap, device-mapper and md. Opening the device
// with O_EXCL asks for the same claim; see open(2). Nobody can mount the device while CheckDeviceUnused holds
// the claim, so CheckDeviceUnused closes the device at once. A loop device takes no claim on the
// device that backs it, so the caller has to look for those.
func CheckDeviceUnused(t *worker.Task, path string) (name string, err error) {
	// Check the file's type through an O_PATH descriptor first. Really opening another kind of
	// device, such as a tape or a watchdog, can have side effects.
	pathFD, err := sys.Open(sys.Cwd, path, unix.O_PATH)
	if err != nil {
		return "", err
	}
	defer pathFD.Close()
	st, err := sys.Stat(pathFD)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFBLK {
		return "", cmp.Or(err, fault.Invalid("it is not a block device"))
	}
	name = sys.BlockName(uint64(st.Rdev)) //nolint:unconvert // Rdev has 32 bits on MIPS.
	// Open the very file that was checked. path may be a symlink, such as one in /dev/disk/by-id,
	// that udev can point at another disk at any time.
	if procPath, err := t.Namespace.ProcFDPath(pathFD); err == nil {
		path = procPath
	}
	t.NoteProgress()
	device, err := sys.Open(sys.Cwd, path, unix.O_RDONLY|unix.O_EXCL|unix.O_NONBLOCK)
	if err != nil {
		return name, err
	}
	device.Close()
	return name, nil
}
