//go:build guest

package guest_test

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func mountCaseFolding(t *testing.T, dir string) {
	t.Helper()
	const casefold = 0x40000000 // FS_CASEFOLD_FL
	h.MountImage(t, "ext4", "/disk", "-O", "casefold")
	h.Mkdir(t, dir)
	file, err := os.Open(dir)
	h.Must(t, err)
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	h.Must(t, errors.Join(err, unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|casefold)), file.Close()))
}

func TestKeptPathInAnotherCaseIsKeptAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const r = "/disk/f/r"
		mountCaseFolding(t, "/disk/f")
		h.Build(t, "file "+r+"/data/precious", "file "+r+"/etc/file", "file "+r+"/etc/junk", "file "+r+"/caf\u00e9", "dir "+r+"/empty",
			"tmpfs "+r+"/volume", "file "+r+"/volume/precious", "tmpfs "+r+"/other")
		// The cache keeps the spelling of the first lookup, so drop it.
		h.Must(t, unix.Mount("", "/disk", "", unix.MS_REMOUNT, ""))
		h.Must(t, cleanup.Teardown(t.Context(), r, cleanup.Keep(r+"/Data", r+"/ETC/File", r+"/cafe\u0301", r+"/Empty", r+"/Volume")))
		h.WantEntries(t, r, "caf\u00e9", "data", "empty", "etc", "volume")
		h.WantEntries(t, r+"/etc", "file")
		h.WantFiles(t, r+"/data/precious", r+"/volume/precious")
	})
}

func TestRootInAnotherCaseHasItsMountsTakenAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		mountCaseFolding(t, "/disk/f")
		h.Build(t, "tmpfs /disk/f/pods/r/v", "tmpfs /disk/f/pods/r/v/nested")
		h.Must(t, mount.UnmountTree(t.Context(), "/disk/f/Pods/R"))
		h.WantMounts(t, "/disk/f")
	})
}
