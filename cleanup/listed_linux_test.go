package cleanup_test

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestRemovalStopsAtWhatAFakeLists(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/junk", "file /r/a/nfs/precious", "file /r/a/nfs/in/precious", "file /r/kept/precious", "tmpfs /r/real", "file /r/real/precious", "link /via /")
		fake := mounttest.New("/r/kept", "/r/not-on-disk", "/r-backup").Mount("/r/a/nfs", "nfs4").Mount("/r/a/nfs", "nfs4").Mount("/r/a/nfs/in", "tmpfs")
		err := cleanup.SafeRemoveAll(t.Context(), "/via/r", cleanup.WithUnmount(mount.WithMounter(fake)), cleanup.Keep("/r/kept"))
		h.WantError(t, err, cleanup.ErrMountBoundary)
		h.WantFailures(t, err, "/r/a/nfs", "/r/not-on-disk", "/r/real")
		h.WantFiles(t, "/r/a/nfs/precious", "/r/a/nfs/in/precious", "/r/kept/precious", "/r/real/precious")
		if h.WantGone(t, "/r/junk"); len(fake.Calls()) > 0 {
			t.Errorf("it made the calls %v", fake.Calls())
		}
	})
}

func TestRemovalOfARootThatAFakeHasMounted(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /disk/f", "file /disk/v/f", "file /share/d/f")
		with := cleanup.WithUnmount(mount.WithMounter(mounttest.New("/disk", "/disk/v").Mount("/share", "nfs")))
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/disk", with), "/disk")
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/share/d", with), cleanup.ErrNetworkFilesystem)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/share", with, cleanup.EmptyMountedRoot()), cleanup.ErrNetworkFilesystem)
		h.WantFiles(t, "/disk/f", "/share/d/f")

		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/disk", with, cleanup.EmptyMountedRoot()), "/disk/v")
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/share/d", with, cleanup.AllowNetwork()))
		h.WantGone(t, "/disk/f", "/share/d")
		h.WantFiles(t, "/disk/v/f")
	})
}

func TestRemovalThroughAWrapperNamesEachMountOnce(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/junk", "tmpfs /r/v/hidden", "tmpfs /r/v", "tmpfs /r/v/in", "link /link /r")
		with := cleanup.WithUnmount(mount.WithMounter(h.Wrapped{Mounter: mount.System()}))
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/link", with))
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r", with), "/r/v")
		h.WantMounts(t, "/r", "/r/v/hidden", "/r/v", "/r/v/in")
		h.WantGone(t, "/r/junk", "/link")
	})
}

func TestRemovalTakesAStallTimeoutAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /backing/d/f")
		server := fusetest.Mount(t, "/backing", "/share")
		server.Stall()
		defer server.Resume()
		err := cleanup.SafeRemoveAll(h.Deadline(t, time.Minute), "/share/d", cleanup.AllowNetwork(), cleanup.WithUnmount(mount.StallTimeout(200*time.Millisecond)))
		if h.WantError(t, err, mount.ErrInFlight); errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("it waited for the deadline: %v", err)
		}
	})
}

func TestMountPointOnANetworkMountIsRemovedButNeverEmptiedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /backing/target", "file /backing/full/precious")
		fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "tmpfs /share/target", "tmpfs /share/full")
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/share/target"))
		h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/share/full"), syscall.ENOTEMPTY)
		h.WantEntries(t, "/backing", "full")
		h.WantFiles(t, "/backing/full/precious")

		h.Build(t, "dir /faked/target")
		fake := mounttest.New().Mount("/faked", "nfs").Mount("/faked/target", "tmpfs")
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/faked/target", cleanup.WithUnmount(mount.WithMounter(fake))))
		h.WantEntries(t, "/faked")
	})
}
