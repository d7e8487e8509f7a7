package mount_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

const short = 300 * time.Millisecond

func TestSickFUSEIsUnmountedWithoutBeingAskedAsRoot(t *testing.T) {
	for name, sicken := range map[string]func(*fusetest.Server){"hung": (*fusetest.Server).Stall, "dead": (*fusetest.Server).Kill} {
		for where, root := range map[string]string{"at the root": "/r/fuse", "below it": "/r"} {
			t.Run(name+" "+where, func(t *testing.T) {
				eachWay(t, func(t *testing.T, way mount.Option) {
					server := fusetest.Mount(t, "/backing", "/r/fuse")
					h.Build(t, "bind /r/fuse /ref")
					sicken(server)
					h.Build(t, "tmpfs /r/fuse-sibling")
					if mounted, err := mount.IsMountPoint(t.Context(), "/r/fuse", way); !mounted || err != nil {
						t.Errorf("IsMountPoint: %v, %v", mounted, err)
					}
					if refs, err := mount.Refs(t.Context(), "/r/fuse", way); !slices.Equal(paths(refs), []string{"/ref"}) || err != nil {
						t.Errorf("Refs: %v, %v", refs, err)
					}
					h.Must(t, unix.Unmount("/ref", 0)) // so that the library unmounts the last one
					h.Must(t, mount.UnmountTree(t.Context(), root, way))
					h.WantMounts(t, root)
				})
			})
		}
	}
}

// hungWithInner leaves a mount that no lookup can reach.
func hungWithInner(t *testing.T) *fusetest.Server {
	t.Helper()
	server := fusetest.Mount(t, "/backing", "/r/fuse")
	h.Build(t, "tmpfs /r/fuse/dir/inner", "tmpfs /r/other")
	server.Stall()
	return server
}

func TestMountInsideHungFUSEAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		hungWithInner(t)
		err := mount.UnmountTree(context.Background(), "/r", way, mount.StallTimeout(2*short))
		h.WantError(t, err, mount.ErrInFlight, mount.ErrMountsRemain)
		h.WantFailures(t, err, "/r/fuse/dir/inner")
		h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/dir/inner")
	})
}

func TestBlockedThreadsDoNotPileUpAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		hungWithInner(t)
		calls := []func(context.Context) error{
			func(ctx context.Context) error { return mount.UnmountTree(ctx, "/r", way) },
			func(ctx context.Context) error { return mount.UnmountTree(ctx, "/r/fuse/a/b", way) },
			func(ctx context.Context) error { _, err := mount.List(ctx, "/r/fuse/c", way); return err },
			func(ctx context.Context) error { _, err := mount.IsMountPoint(ctx, "/r/fuse/d", way); return err },
			func(ctx context.Context) error { _, err := mount.Refs(ctx, "/r/fuse/e", way); return err },
		}
		threads := h.Threads()
		for range 100 {
			for _, call := range calls {
				h.WantError(t, call(h.Deadline(t, 2*time.Millisecond)), context.DeadlineExceeded)
			}
		}
		if grown := h.Threads() - threads; grown > 20 {
			t.Errorf("%d more threads", grown)
		}
	})
}

func TestLateCallTakesNothingAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server := hungWithInner(t)
		descriptors := len(h.Descriptors())
		h.WantError(t, mount.UnmountTree(h.Deadline(t, 2*short), "/r", way), context.DeadlineExceeded, mount.ErrInFlight)
		server.Resume()
		h.Eventually(t, "the blocked call to end", func() bool { return len(h.Descriptors()) == descriptors })
		h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/dir/inner")
	})
}

func listedInsideFUSE(t *testing.T) (*fusetest.Server, mount.Mount) {
	t.Helper()
	server := fusetest.Mount(t, "/backing", "/r/fuse")
	h.Build(t, "tmpfs /r/fuse/inner")
	listed, err := mount.List(t.Context(), "/r/fuse/inner")
	h.Must(t, err)
	return server, listed[0]
}

// The server answers the lookups that check the mount, and hangs in one of those
// that umount2 itself makes.
func TestUnmountThatWakesLateSparesANewerMountAsRoot(t *testing.T) {
	for name, lookup := range map[string]int{"while marking": 2, "while taking": 3} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				server, inner := listedInsideFUSE(t)
				release := server.HangLookup("inner", lookup)
				h.WantError(t, mount.System().Unmount(h.Deadline(t, 3*short), inner, mount.Mode{}), mount.ErrInFlight)

				h.Must(t, unix.Unmount("/r/fuse/inner", 0))
				h.WantError(t, mount.UnmountTree(h.Deadline(t, short), "/r/fuse/inner"), mount.ErrInFlight)
				h.Build(t, "tmpfs /r/fuse/inner")
				release()
				h.Must(t, mount.UnmountTree(t.Context(), "/r/fuse/inner", mount.KeepRoot())) // waits for it
				h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/inner")
			})
		})
	}
}

// Here the caller is still waiting when the lookup wakes.
func TestDelayedCallSparesANewerMountAsRoot(t *testing.T) {
	unmount := func(mode mount.Mode) func(context.Context, mount.Mount) error {
		return func(ctx context.Context, m mount.Mount) error { return mount.System().Unmount(ctx, m, mode) }
	}
	for name, delayed := range map[string]struct {
		call   func(context.Context, mount.Mount) error
		lookup int
	}{
		"while checking":     {unmount(mount.Mode{}), 1},
		"while marking":      {unmount(mount.Mode{}), 2},
		"while taking":       {unmount(mount.Mode{}), 3},
		"before force":       {unmount(mount.Mode{Force: true}), 1},
		"before detach":      {unmount(mount.Mode{Detach: true}), 1},
		"before make-rslave": {mount.System().MakeSlave, 1},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				server, inner := listedInsideFUSE(t)
				release := server.HangLookup("inner", delayed.lookup)
				result := make(chan error, 1)
				go func() { result <- delayed.call(t.Context(), inner) }()
				server.AwaitHang("inner")

				// The newer mount is likely to get the ID of the older.
				h.Must(t, unix.Unmount("/r/fuse/inner", 0))
				h.Build(t, "bind /newer /r/fuse/inner")
				time.Sleep(short)
				release()
				h.WantError(t, <-result, unix.EINVAL)
				h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/inner")
			})
		})
	}
}

func TestMountInsideSlowFUSEIsUnmountedAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		fusetest.Mount(t, "/backing", "/r/fuse", fusetest.Distant)
		h.Build(t, "tmpfs /r/fuse/inner")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
	})
}

func TestDetachFreesAMountInsideHungFUSEAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server := fusetest.Mount(t, "/backing", "/r/fuse")
		before := h.Mounts(t, "/dev")
		h.Build(t, "tmpfs /r/fuse/dir/inner", "rbind /dev /r/fuse/dir/dev")
		server.Stall()
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(0), mount.Detach(mount.AsFallback), events.Option()))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/dev", before...)
		events.Want(t, mount.Unmounted)
		events.Want(t, mount.PropagationCut, "/r/fuse")
	})
}

func TestDetachSparesAKeptMountInsideHungFUSEAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		server := fusetest.Mount(t, "/backing", "/r/fuse")
		h.Build(t, "tmpfs /r/fuse/dir/inner", "tmpfs /r/fuse/kept")
		server.Stall()
		err := mount.UnmountTree(t.Context(), "/r", keep("/r/fuse/kept"), mount.RetryBusy(0), mount.Detach(mount.AsFallback), mount.StallTimeout(short))
		h.WantError(t, err, mount.ErrInFlight)
		h.WantMounts(t, "/r", "/r/fuse", "/r/fuse/dir/inner", "/r/fuse/kept")
	})
}

func TestForceFreesAHungMountAsRoot(t *testing.T) {
	for name, when := range map[string]mount.When{"as a fallback": mount.AsFallback, "from the start": mount.FromStart} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				fusetest.Mount(t, "/backing", "/r/fuse").Stall()
				h.Build(t, "tmpfs /r/local")
				h.BlockIn(t, "/r/fuse/file")
				h.WantError(t, mount.UnmountTree(t.Context(), "/r/fuse", mount.RetryBusy(0)), unix.EBUSY)
				var events h.Events
				h.Must(t, mount.UnmountTree(t.Context(), "/r", mount.RetryBusy(short), mount.Force(when), events.Option()))
				events.Want(t, mount.Unmounted, "/r/local")
				if len(events.Paths(mount.Forced)) == 0 {
					t.Errorf("no force was reported: %v", events)
				}
			})
		})
	}
}

func TestForceSparesAFilesystemMountedOutsideAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		fusetest.Mount(t, "/backing", "/out")
		h.Build(t, "file /out/precious", "bind /out /r/busy", "bind /out /r/free")
		h.Hold(t, "/r/busy")
		err := mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(0), mount.Force(mount.FromStart))
		h.WantFailures(t, err, "/r/busy")
		h.WantFiles(t, "/out/precious")
	})
}

// flushing is the system's mounter with an unmount that blocks once its mount has left the table.
type flushing struct {
	mount.Mounter
	done chan struct{}
}

func (f *flushing) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	defer func() { <-f.done }()
	return f.Mounter.Unmount(ctx, m, mode)
}

func TestUnmountIsInFlightWhicheverWrapperAsks(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		done := make(chan struct{})
		for range 2 {
			anew := mount.WithMounter(&flushing{mount.System(), done})
			h.WantError(t, mount.UnmountTree(t.Context(), "/r", anew, mount.StallTimeout(short)), mount.ErrInFlight)
		}
		h.WantMounts(t, "/r")
		close(done)
		h.Must(t, mount.UnmountTree(t.Context(), "/r"))
	})
}

func TestChangesElsewhereRepeatNoLookupInANetworkMountAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server := fusetest.Mount(t, "/backing", "/r/fuse", fusetest.Distant)
		h.Build(t, "tmpfs /r/fuse/inner", "dir /churn")
		defer churn(t, 10*time.Millisecond)()
		lookups := server.CountLookups("inner")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
		if got := lookups(); got == 0 || got > 3 {
			t.Errorf("%d lookups, want at most one each to check, mark and take the mount", got)
		}
	})
}

// os.Getwd stats the working directory if $PWD is set.
func TestRelativePathFromAHungWorkingDirectoryAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server := fusetest.Mount(t, "/backing", "/fuse")
		h.Build(t, "tmpfs /r/v")
		t.Chdir("/fuse")
		server.Stall()
		defer server.Resume()
		h.Must(t, mount.UnmountTree(t.Context(), "../r", way))
		h.WantMounts(t, "/r")
	})
}
