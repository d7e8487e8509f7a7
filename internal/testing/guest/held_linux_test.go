//go:build guest

package guest_test

import (
	"io/fs"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func wantHolder(t *testing.T, path string, want mount.Holder, command string) {
	t.Helper()
	failure := h.WantBusy(t, path, path)
	if !slices.Contains(failure.Holders, want) {
		t.Errorf("got %v, want %v", failure, want)
	}
	h.WantText(t, failure, command, "!Detach")
}

func TestSwapFileIsNamedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const swap = "/r/v/my swap"
		h.MountImage(t, "ext4", "/r/v")
		h.Must(t, os.WriteFile(swap, make([]byte, 1<<20), 0o600))
		h.RunProgram(t, "mkswap", swap)
		h.RunProgram(t, "swapon", swap)
		wantHolder(t, "/r/v", mount.Holder{How: "swap file", Device: swap}, "swapoff")
		h.WantText(t, cleanup.SafeRemoveAll(t.Context(), swap), "swap file in use", "swapoff", "!Unlock")

		h.RunProgram(t, "swapoff", swap)
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
	})
}

func TestExportIsNamed(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/client")
		h.WantFiles(t, "/client/precious")
		wantHolder(t, "/export", mount.Holder{How: "NFS export", Device: "/export"}, "exportfs -u")

		h.Must(t, unix.Unmount("/client", 0))
		s.run("exportfs -u 127.0.0.1:/export")
		if s.version == "3" { // mounting a subdirectory leaves an unanswered entry, which no flush drops
			wantHolder(t, "/export", mount.Holder{How: "NFS export", Device: "/export/share"}, "stop the NFS server")
			s.kill()
		}
		h.Eventually(t, "the server to let go", func() bool { return mount.UnmountTree(t.Context(), "/export") == nil })
	})
}

func TestDeletedFileThatIsStillOpenOnNFS(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/v")
		h.Write(t, "/export/share/dir/open")
		release := h.Hold(t, "/v/dir/open")
		err := cleanup.SafeRemoveAll(t.Context(), "/v/dir", cleanup.AllowNetwork())
		h.WantError(t, err, unix.EBUSY)
		h.WantText(t, err, "/v/dir/.nfs", "a deleted file is still open", "!mount point")

		release()
		h.Eventually(t, "the file to go", func() bool { return cleanup.SafeRemoveAll(t.Context(), "/v/dir", cleanup.AllowNetwork()) == nil })
	})
}

func TestCgroupsAndDevicesAreNeverEmptied(t *testing.T) {
	for _, fstype := range []string{"cgroup2", "devtmpfs"} {
		t.Run(fstype, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Mount(t, fstype, "/k", "")
				h.Mkdir(t, "/k/idle")
				h.WantError(t, cleanup.Teardown(t.Context(), "/k", cleanup.EmptyMountedRoot()), fs.ErrInvalid)
				h.Must(t, os.Remove("/k/idle"))
			})
		})
	}
}
