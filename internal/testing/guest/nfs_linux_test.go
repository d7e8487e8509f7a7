//go:build guest

package guest_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

const precious = "/export/share/precious"

// wantAnswers checks the calls that must never ask the server of /r/v anything.
func wantAnswers(t *testing.T) {
	t.Helper()
	ctx := h.Deadline(t, 30*time.Second)
	if mounted, err := mount.IsMountPoint(ctx, "/r/v"); !mounted || err != nil {
		t.Errorf("IsMountPoint: %v, %v", mounted, err)
	}
	if _, err := mount.Refs(ctx, "/r/v"); err != nil {
		t.Errorf("Refs: %v", err)
	}
	if plan, err := cleanup.Preview(ctx, "/r"); len(plan.Unmount) == 0 || len(plan.Refused) > 0 || err != nil {
		t.Errorf("Preview: %+v, %v", plan, err)
	}
	h.WantError(t, cleanup.SafeRemoveAll(ctx, "/r/v"), cleanup.ErrMountBoundary)
	err := cleanup.SafeRemoveAll(ctx, "/r")
	h.WantError(t, h.WantFailures(t, err, "/r/v")[0], cleanup.ErrMountBoundary)
}

func wantAnswersOnOldKernelsToo(t *testing.T) {
	t.Helper()
	wantAnswers(t)
	h.Block(t, unix.ENOSYS, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT)
	wantAnswers(t)
}

func TestLiveNFS(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/r/v")
		h.Build(t, "tmpfs /r/v/dir/inner")
		wantAnswers(t)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r/v/dir"), cleanup.ErrNetworkFilesystem)
		h.WantError(t, cleanup.Teardown(t.Context(), "/r/v", cleanup.EmptyMountedRoot()), cleanup.ErrNetworkFilesystem)
		h.WantMounts(t, "/r", "/r/v", "/r/v/dir/inner")
		h.Must(t, cleanup.Teardown(t.Context(), "/r/v/dir", cleanup.AllowNetwork()))
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r", "/export/share/dir")
		h.WantFiles(t, precious)
	})
}

func TestBusyNFS(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/r/v")
		h.Build(t, "file /r/vol_data.json")
		h.Hold(t, "/r/v/precious")
		err := cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(mount.RetryBusy(0)))
		if h.WantError(t, err, unix.EBUSY); len(h.WantFailures(t, err, "/r/v")[0].Holders) != 1 {
			t.Errorf("no holder in %v", err)
		}
		h.WantFiles(t, "/r/vol_data.json")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(mount.RetryBusy(0), mount.Detach(mount.AsFallback))))
		h.WantFiles(t, precious)
	})
}

func TestStaleNFS(t *testing.T) {
	t.Run("replaced", func(t *testing.T) {
		testRefusingServer(t, "exportfs -ua && mount -t tmpfs new /export && exportfs -r && exportfs -f", unix.ESTALE)
	})
	t.Run("withdrawn", func(t *testing.T) { testRefusingServer(t, "exportfs -ua", unix.ESTALE, unix.EACCES) })
}

func testRefusingServer(t *testing.T, script string, errnos ...error) {
	t.Helper()
	eachVersion(t, func(t *testing.T, s server) {
		for _, path := range []string{"/r/v", "/at-root", "/lazy", "/old-kernel"} {
			s.mount(path)
		}
		s.run(script)
		if _, err := os.Stat("/r/v"); !slices.Contains(errnos, errors.Unwrap(err)) {
			t.Fatalf("the mount is not stale: %v", err)
		}
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/at-root"))
		h.Must(t, cleanup.Teardown(t.Context(), "/lazy", cleanup.WithUnmount(mount.Detach(mount.FromStart))))
		wantAnswersOnOldKernelsToo(t)
		h.Must(t, cleanup.Teardown(t.Context(), "/old-kernel"))
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r", "/at-root", "/lazy", "/old-kernel")
	})
}

func TestDeadNFSIsNeverAsked(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/r/v")
		h.Build(t, "bind /r/v /at-root")
		s.kill()
		h.Must(t, cleanup.Teardown(h.Deadline(t, 30*time.Second), "/at-root"))
		h.WantError(t, cleanup.SafeRemoveAll(h.Deadline(t, 30*time.Second), "/r/v", cleanup.EmptyMountedRoot()), cleanup.ErrNetworkFilesystem)
		wantAnswersOnOldKernelsToo(t)
	})
}

func TestLastMountOfADeadNFSServer(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		h.Build(t, "file /r/vol_data.json", "tmpfs /r/pod", "tmpfs /r/other")
		s.mount("/r/pod/v")
		s.kill()
		err := cleanup.Teardown(h.Deadline(t, 5*time.Second), "/r")
		h.WantMounts(t, "/r")
		if s.version == "3" {
			h.Must(t, err)
			return
		}
		h.WantError(t, err, mount.ErrInFlight, context.DeadlineExceeded)
		threads := h.Threads()
		for range 100 {
			h.WantError(t, cleanup.Teardown(h.Deadline(t, 20*time.Millisecond), "/r"), context.DeadlineExceeded)
		}
		h.WantError(t, cleanup.SafeRemoveAll(h.Deadline(t, time.Second), "/r"), mount.ErrInFlight)
		if grown := h.Threads() - threads; grown > 10 {
			t.Errorf("%d more threads", grown)
		}
		h.WantFiles(t, "/r/vol_data.json")

		s.start()
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantFiles(t, precious)
	})
}

func TestMountInsideDeadNFS(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/r/v")
		h.Build(t, "tmpfs /r/v/dir/inner", "tmpfs /r/other")
		s.kill()
		h.WantError(t, mount.UnmountTree(h.Deadline(t, 2*time.Second), "/r"), mount.ErrInFlight, context.DeadlineExceeded)
		h.WantMounts(t, "/r", "/r/v", "/r/v/dir/inner")
		h.WantError(t, cleanup.SafeRemoveAll(h.Deadline(t, time.Second), "/r/v/dir"), context.DeadlineExceeded)

		h.Must(t, cleanup.Teardown(h.Deadline(t, 30*time.Second), "/r", cleanup.WithUnmount(mount.RetryBusy(0), mount.Detach(mount.AsFallback))))
		h.WantFiles(t, precious)
	})
}

func TestForceOnDeadNFS(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/r/v")
		h.Build(t, "bind /r/v /outside")
		s.kill()
		h.BlockIn(t, "/r/v/precious")
		force := []mount.Option{mount.RetryBusy(time.Second), mount.Force(mount.AsFallback), mount.StallTimeout(5 * time.Second)}
		h.WantError(t, mount.UnmountTree(t.Context(), "/r", force...), unix.EBUSY)

		h.Must(t, mount.UnmountTree(t.Context(), "/outside"))
		if err := mount.UnmountTree(t.Context(), "/r", force...); s.version == "3" || !errors.Is(err, mount.ErrInFlight) {
			h.Must(t, err)
		}
		h.WantMounts(t, "/r")
	})
}

func TestForceIfBlockedAsksTheNFSServer(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		var events h.Events
		force := []mount.Option{mount.RetryBusy(0), mount.Force(mount.IfBlocked), mount.StallTimeout(5 * time.Second), events.Option()}
		s.mount("/r/v")
		release := h.Hold(t, "/r/v")
		h.WantError(t, mount.UnmountTree(t.Context(), "/r", force...), unix.EBUSY)
		events.Want(t, mount.Forced)
		release()

		s.kill()
		h.BlockIn(t, "/r/v/precious")
		if err := mount.UnmountTree(t.Context(), "/r", force...); s.version == "3" || !errors.Is(err, mount.ErrInFlight) {
			h.Must(t, err)
		}
		h.WantMounts(t, "/r")
	})
}
