package cleanup_test

import (
	"context"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

const utab = "/run/mount/utab"

// mountWithLines mounts a tmpfs on each path with the mount program, which gives it a line in utab.
func mountWithLines(t *testing.T, paths ...string) {
	t.Helper()
	h.NeedRoot(t, "libmount's utab")
	for _, path := range paths {
		h.Mkdir(t, path)
		h.Expect(path)
		h.RunProgram(t, "mount", "-t", "tmpfs", "-o", "_netdev", "tmpfs", path)
	}
}

func wantLines(t *testing.T, targets ...string) {
	t.Helper()
	text, err := os.ReadFile(utab)
	h.Must(t, err)
	var got []string
	for _, match := range regexp.MustCompile(`TARGET=(\S+)`).FindAllStringSubmatch(string(text), -1) {
		got = append(got, match[1])
	}
	if !slices.Equal(got, targets) {
		t.Errorf("utab has %q, want %q", got, targets)
	}
}

func TestEveryUnmountRemovesItsLineFromUtabAsRoot(t *testing.T) {
	const target = "/r/a b"
	for name, call := range map[string]func(context.Context) error{
		"UnmountTree":      func(ctx context.Context) error { return mount.UnmountTree(ctx, "/r") },
		"lazily":           func(ctx context.Context) error { return mount.UnmountTree(ctx, "/r", mount.Detach(mount.FromStart)) },
		"RemoveMountPoint": func(ctx context.Context) error { return cleanup.RemoveMountPoint(ctx, target) },
		"Teardown":         func(ctx context.Context) error { return cleanup.Teardown(ctx, "/r") },
		"a wrapper": func(ctx context.Context) error {
			return cleanup.Teardown(ctx, "/r", cleanup.WithMounter(h.Wrapped{Mounter: mount.System()}))
		},
		"System": func(ctx context.Context) error {
			mounts, err := mount.List(ctx, "/r")
			for _, m := range mounts {
				h.Must(t, mount.System().Unmount(ctx, m, mount.Mode{}))
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				mountWithLines(t, "/r-other", target, target, target+"/inner")
				h.Must(t, call(t.Context()))
				wantLines(t, "/r-other")
			})
		})
	}
}

func TestUtabKeepsTheLinesOfMountsThatStayAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		mountWithLines(t, "/r/busy/hidden", "/r/busy", "/r/kept", "/r/idle")
		h.Hold(t, "/r/busy")
		h.Must(t, cleanup.Teardown(t.Context(), "/r/kept/x", cleanup.WithMounter(mounttest.New("/r/kept/x"))))
		_, err := cleanup.Preview(t.Context(), "/r")
		h.Must(t, err)
		wantLines(t, "/r/busy/hidden", "/r/busy", "/r/kept", "/r/idle")
		h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/kept"), cleanup.WithUnmount(mount.RetryBusy(0))), unix.EBUSY)
		wantLines(t, "/r/busy/hidden", "/r/busy", "/r/kept")
	})
}

func TestStackedMountPointLosesItsLineInUtabAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /staging", "dir /pod/target")
		h.NeedRoot(t, "libmount's utab")
		h.RunProgram(t, "mount", "-o", "bind,_netdev", "/staging", "/pod/target")
		mountWithLines(t, "/staging")
		wantLines(t, "/pod/target", "/staging")
		h.Must(t, cleanup.Teardown(t.Context(), "/pod"))
		wantLines(t, "/staging")
	})
}

func TestUtabIsUpdatedAsLibmountDoesAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		mountWithLines(t, "/r/a", "/r/b")
		h.Must(t, os.Remove(utab+".lock"))
		h.Must(t, os.WriteFile(utab+".event", nil, 0o644))
		monitor, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		h.Must(t, err)
		defer unix.Close(monitor)
		_, err = unix.InotifyAddWatch(monitor, utab+".event", unix.IN_CLOSE_WRITE)
		h.Must(t, err)

		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/r/a"))
		if _, err := unix.Read(monitor, make([]byte, 256)); err != nil {
			t.Errorf("a monitor was not woken: %v", err)
		}
		for path, want := range map[string]os.FileMode{utab: 0o644, utab + ".lock": 0o600} {
			if info, err := os.Stat(path); err != nil || info.Mode() != want {
				t.Errorf("%s: %v, %v, want mode %v", path, info, err, want)
			}
		}

		// While another program has the lock, the line stays, and the call ends with its context.
		lock, err := os.Open(utab + ".lock")
		h.Must(t, err)
		h.Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
		h.Must(t, mount.UnmountTree(h.Deadline(t, 500*time.Millisecond), "/r/b"))
		wantLines(t, "/r/b")
		h.Must(t, lock.Close())
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/r/b"))
		wantLines(t)
	})
}
