package cleanup_test

import (
	"context"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

var entryPoints = map[string]func(ctx context.Context, path string) error{
	"SafeRemoveAll":    func(ctx context.Context, path string) error { return cleanup.SafeRemoveAll(ctx, path) },
	"Teardown":         func(ctx context.Context, path string) error { return cleanup.Teardown(ctx, path) },
	"RemoveMountPoint": func(ctx context.Context, path string) error { return cleanup.RemoveMountPoint(ctx, path) },
	"Preview":          func(ctx context.Context, path string) error { _, err := cleanup.Preview(ctx, path); return err },
	"UnmountTree":      func(ctx context.Context, path string) error { return mount.UnmountTree(ctx, path) },
	"List":             func(ctx context.Context, path string) error { _, err := mount.List(ctx, path); return err },
	"following": func(ctx context.Context, path string) error {
		return cleanup.Teardown(ctx, path, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())
	},
}

func TestInvalidPathsTouchNothing(t *testing.T) {
	for _, kernel := range []string{"openat2", "fdinfo"} {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/d/f", "tmpfs /r/v", "bind / /bound", "link /slash /", "link /up r/d/../..")
				other, _ := h.Namespace(t, "")
				elsewhere := strings.TrimSuffix(other, "ns/mnt") + "root/r"
				h.Must(t, os.Symlink(elsewhere, "/elsewhere"))
				kernels[kernel](t)
				for name, call := range entryPoints {
					for _, path := range []string{"", "/r\x00", "/", "//", ".", "..", "/r/.", "/r/d/..", "/r/./", "/bound", "/slash/bound/", elsewhere} {
						if err := call(t.Context(), path); err == nil {
							t.Errorf("%s accepts %q", name, path)
						} else {
							h.WantError(t, err, fs.ErrInvalid)
						}
					}
				}
				for _, link := range []string{"/slash", "/up", "/proc/self/root", "/elsewhere"} {
					h.WantError(t, entryPoints["following"](t.Context(), link), fs.ErrInvalid)
				}
				h.WantFiles(t, "/r/d/f")
				h.WantMounts(t, "/r", "/r/v")
			})
		})
	}
}

func TestMissingPathsAreSuccess(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/f", "tmpfs /r/v")
		for name, call := range entryPoints {
			for _, path := range []string{"/missing", "/missing/a/b", "/r/f/below", "/r/f/below/more", "/missing/../r"} {
				if err := call(t.Context(), path); err != nil {
					t.Errorf("%s(%q): %v", name, path, err)
				}
			}
		}
		h.WantGone(t, "/missing")
		h.WantFiles(t, "/r/f")
		h.WantMounts(t, "/r", "/r/v")
	})
}

func TestSpellingsOfOnePath(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /a/b/c", "link /link a/b/c", "link /a/abs /a/b", "file /r/decoy")
		h.Must(t, os.Chdir("/a"))
		for _, path := range []string{"b/r", "./b//r//", "/link/../r", "abs/r/", "../a/b/c/../r", "/proc/self/cwd/b/r"} {
			h.Build(t, "tmpfs /a/b/r/v", "file /a/b/r/f")
			h.Must(t, cleanup.Teardown(t.Context(), path))
			h.WantGone(t, "/a/b/r")
		}
		h.WantFiles(t, "/r/decoy")
	})
}

func TestWorkingDirectoryHiddenByAMountIsRefused(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/r/junk", "file /data/r/precious")
		h.Must(t, os.Chdir("/a"))
		h.Build(t, "bind /data /a")
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "r"), fs.ErrInvalid)
		h.WantFiles(t, "/data/r/precious")
	})
}

func TestSymlinkedRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /disk/k/f", "tmpfs /disk/k/v", "link /link disk/k", "link /dangling nowhere", "link /loop loop")
		for _, path := range []string{"/link", "/link/"} {
			for _, name := range []string{"Teardown", "RemoveMountPoint", "Preview", "UnmountTree", "List"} {
				h.WantError(t, entryPoints[name](t.Context(), path), fs.ErrInvalid)
			}
			h.WantError(t, cleanup.SafeRemoveAll(t.Context(), path, cleanup.KeepDir()), fs.ErrInvalid)
		}
		h.WantError(t, entryPoints["following"](t.Context(), "/loop"))
		h.Must(t, entryPoints["following"](t.Context(), "/dangling"))
		h.Must(t, cleanup.Teardown(t.Context(), "/dangling"))
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/link/"))
		h.WantGone(t, "/link", "/dangling")
		h.WantFiles(t, "/disk/k/f")

		h.Build(t, "link /link disk/k", "file /disk/k/kept")
		h.Must(t, cleanup.Teardown(t.Context(), "/link", cleanup.FollowRoot(), cleanup.Keep("/link/kept")))
		h.WantEntries(t, "/link", "kept")
		h.Must(t, cleanup.Teardown(t.Context(), "/link", cleanup.FollowRoot()))
		h.WantGone(t, "/disk/k")
		if _, err := os.Readlink("/link"); err != nil {
			t.Errorf("the link should stay: %v", err)
		}
	})
}

func TestOptionsThatCannotBeHonoured(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/f", "tmpfs /r/v", "link /link /r/f")
		ctx := t.Context()
		for _, err := range []error{
			cleanup.RemoveMountPoint(ctx, "/r/v", cleanup.Keep("/r/v/f")),
			cleanup.RemoveMountPoint(ctx, "/r/v", cleanup.EmptyMountedRoot()),
			cleanup.RemoveMountPoint(ctx, "/r/v", cleanup.EmptyDirsOnly()),
			cleanup.Teardown(ctx, "/r", cleanup.WithMounter(nil)),
			cleanup.SafeRemoveAll(ctx, "/r", cleanup.WithUnmount(mount.RetryBusy(-1), mount.RetryBusy(0))),
			cleanup.SafeRemoveAll(ctx, "/r", cleanup.WithUnmount(mount.FollowRoot())),
			cleanup.RemoveMountPoint(ctx, "/r/v", cleanup.EmptyIfMountedOrLinked()),
			cleanup.SafeRemoveAll(ctx, "/r/f", cleanup.KeepDir()),
			cleanup.SafeRemoveAll(ctx, "/link", cleanup.FollowRoot()),
			cleanup.RemoveMountPoint(ctx, "/r/v", cleanup.KeepDir()),
			cleanup.Teardown(ctx, "/r", cleanup.Option{}),
			cleanup.Teardown(ctx, "/r", cleanup.Guard(nil)),
			cleanup.Teardown(ctx, "/r", cleanup.OnEvent(nil)),
			cleanup.Teardown(ctx, "/r", cleanup.WithUnmount(mount.KeepRoot())),
			cleanup.Teardown(ctx, "/r", cleanup.WithUnmount(mount.FollowRoot())),
			cleanup.Teardown(ctx, "/r", cleanup.WithUnmount(mount.Keep(func(mount.Mount) bool { return false }))),
			cleanup.Teardown(ctx, "/r", cleanup.WithUnmount(mount.StallTimeout(-1))),
		} {
			h.WantError(t, err, fs.ErrInvalid)
		}
		h.WantFiles(t, "/r/f")
		h.WantMounts(t, "/r", "/r/v")
	})
}

func TestOneSliceOfOptionsServesEveryCall(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		var events h.Events
		opts := []cleanup.Option{
			cleanup.WithUnmount(mount.RetryBusy(time.Hour), mount.Detach(mount.FromStart)), cleanup.WithMounter(mounttest.New()),
			cleanup.WithUnmount(mount.RetryBusy(0), mount.Detach(mount.Never), mount.Force(mount.AsFallback), mount.StrictIsolation(), events.Option()),
			cleanup.WithMounter(mount.System()), cleanup.IgnoreDependentMounts(), cleanup.AllowNetwork(),
		}
		h.Build(t, "tmpfs /r/a", "tmpfs /r/b/v", "tmpfs /r/busy", "file /r/c/f")
		h.Hold(t, "/r/busy")
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/r/a", opts...))
		h.Must(t, cleanup.Teardown(t.Context(), "/r/b", opts...))
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", opts...), cleanup.ErrMountBoundary)
		h.WantError(t, cleanup.Teardown(t.Context(), "/r", opts...), unix.EBUSY)
		h.WantEntries(t, "/r", "busy")
		events.Want(t, mount.Unmounted, "/r/a", "/r/b/v")
	})
}
