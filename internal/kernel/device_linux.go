package kernel

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// TryClaim returns the kernel's name for the block device at path, or "" if /sys does not have it.
// It fails with EBUSY while the device is in use.
//
// Every filesystem holds an exclusive claim on its device until it has shut down, in whichever
// namespace it was mounted, and so do swap, device-mapper and md. An open with O_EXCL asks for
// that claim: see open(2). No mount of the device can succeed meanwhile, so it is closed at once.
func TryClaim(t *worker.Task, path string) (name string, err error) {
	// To open a file of another kind can have effects, as on a tape or a watchdog.
	pin, err := sys.Open(unix.AT_FDCWD, path, unix.O_PATH)
	if err != nil {
		return "", err
	}
	defer sys.Close(pin)
	st, err := sys.Stat(pin)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFBLK {
		return "", cmp.Or(err, fault.Invalid("it is not a block device"))
	}
	name = sys.BlockName(uint64(st.Rdev)) //nolint:unconvert // 32 bits on MIPS
	if pinned, err := t.Namespace.ProcFDPath(pin); err == nil {
		path = pinned // udev may point a symlink at another disk at any time
	}
	t.NoteProgress()
	device, err := sys.Open(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_EXCL|unix.O_NONBLOCK)
	if err != nil {
		return name, err
	}
	sys.Close(device)
	stack, stackErr := sys.StackOn(name)
	loops, loopsErr := sys.LoopsOn(stack)
	if len(loops) > 0 { // a filesystem on one of those writes to the device too
		return name, unix.EBUSY
	}
	return name, cmp.Or(stackErr, loopsErr)
}
