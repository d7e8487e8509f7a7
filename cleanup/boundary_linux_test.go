package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestRemovalStopsAtEveryMount(t *testing.T) {
	onEachKernel(t, layout(
		"file /data/sub/precious", "file /data/f", "bind /data /r/a/same-disk", "bind /data/f /r/b/file", "tmpfs /r/empty",
		"file /r/a/junk", "file /r/c/d/junk", "link /r/c/link /data",
	), func(t *testing.T) {
		err := cleanup.SafeRemoveAll(t.Context(), "/r")
		for _, failure := range h.WantFailures(t, err, "/r/a/same-disk", "/r/b/file", "/r/empty") {
			h.WantError(t, failure, cleanup.ErrMountBoundary)
		}
		h.WantFiles(t, "/data/sub/precious", "/data/f", "/r/a/same-disk/f")
		h.WantEntries(t, "/r", "a", "b", "empty")
		h.WantEntries(t, "/r/a", "same-disk")
	})
}

func TestMountedRootIsRefused(t *testing.T) {
	onEachKernel(t, layout("file /data/precious", "bind /data /r"), func(t *testing.T) {
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r"), cleanup.ErrMountBoundary)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.KeepDir()), cleanup.ErrMountBoundary)
		h.WantFiles(t, "/data/precious")
	})
}

func TestEmptyMountedRoot(t *testing.T) {
	onEachKernel(t, layout("tmpfs /r", "file /r/a/junk", "tmpfs /r/v", "file /r/v/precious"), func(t *testing.T) {
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.EmptyMountedRoot()), "/r/v")
		h.WantEntries(t, "/r", "v")
		h.WantFiles(t, "/r/v/precious")
	})
}

func TestWithNoWayToTellMountsApartNothingIsDeleted(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/junk")
		h.HideProc(t)
		h.Block(t, unix.ENOSYS, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_NAME_TO_HANDLE_AT)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r"), errors.ErrUnsupported)
		h.WantFiles(t, "/r/junk")
	})
}

func TestOverlayFilesAreNoMounts(t *testing.T) {
	for _, kernel := range []string{"openat2", "fdinfo", "statx"} { // overlay has no file handles
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /lower", "file /lower/r/f", "tmpfs /rw", "dir /rw/upper", "dir /rw/work")
				h.Mount(t, "overlay", "/o", "lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work,userxattr,xino=off")
				h.Build(t, "file /o/r/d/e/f/g/h/new")
				kernels[kernel](t)
				// Removing a lower directory takes an xattr, which tmpfs lacks before Linux 6.6.
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/o/r", cleanup.KeepDir()))
				h.WantEntries(t, "/o/r")
				h.WantFiles(t, "/lower/r/f")
			})
		})
	}
}

func TestBtrfsSubvolumeIsNoMountAsRoot(t *testing.T) {
	onEachKernel(t, func(t *testing.T) {
		h.MountImage(t, "btrfs", "/disk")
		h.Mkdir(t, "/disk/r")
		h.RunProgram(t, "btrfs", "subvolume", "create", "/disk/r/sub")
		h.Write(t, "/disk/r/sub/d/f")
	}, func(t *testing.T) {
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/disk/r"))
		h.WantGone(t, "/disk/r")
	})
}

func TestRootOnANetworkMountIsRefusedAsRoot(t *testing.T) {
	onEachKernel(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "file /share/r/precious", "bind /share/r /bound")
	}, func(t *testing.T) {
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/share/r"), cleanup.ErrNetworkFilesystem)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/share/r/precious"), cleanup.ErrNetworkFilesystem)
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/bound", cleanup.EmptyMountedRoot()), cleanup.ErrNetworkFilesystem)
		h.WantFiles(t, "/backing/r/precious")
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/share/r", cleanup.AllowNetwork()))
		h.WantEntries(t, "/backing")
	})
}

func TestNetworkMountAtSlashIsAllowedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/diskless")
		h.Write(t, "/backing/r/junk")
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Chroot("/diskless"))
			h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r"))
		})
		h.WantEntries(t, "/backing")
	})
}

func TestSickMountsAreReportedWithoutBeingEnteredAsRoot(t *testing.T) {
	for _, kernel := range []string{"openat2", "fdinfo"} {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				fusetest.Mount(t, "/backing", "/r/hung").Stall()
				fusetest.Mount(t, "/backing", "/r/dead").Kill()
				h.Write(t, "/r/junk")
				kernels[kernel](t)
				h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r"), "/r/hung", "/r/dead")
				h.WantEntries(t, "/r", "dead", "hung")
				h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r/hung"), cleanup.ErrMountBoundary)
				h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r/hung", cleanup.EmptyMountedRoot()), cleanup.ErrNetworkFilesystem)
				h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r/dead/below"), unix.ENOTCONN)
				plan, err := cleanup.Preview(t.Context(), "/r")
				if len(plan.Unmount) != 2 || err != nil {
					t.Errorf("previewed %v, %v", plan, err)
				}
				h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/r/dead"))
				h.WantEntries(t, "/r", "hung")
				h.Must(t, cleanup.Teardown(t.Context(), "/r"))
				h.WantGone(t, "/r")
			})
		})
	}
}

func TestEveryEntryPointReturnsFromInsideHungFUSEAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/hung").Stall()
		threads := h.Threads()
		for range 100 {
			for _, call := range entryPoints {
				h.WantError(t, call(h.Deadline(t, time.Millisecond), "/hung/a/b"), context.DeadlineExceeded)
			}
		}
		if grown := h.Threads() - threads; grown > 10 {
			t.Errorf("%d more threads", grown)
		}
		err := cleanup.Teardown(context.Background(), "/hung/c", cleanup.WithUnmount(mount.StallTimeout(50*time.Millisecond)))
		h.WantError(t, err, mount.ErrInFlight)
	})
}

func TestNetworkMountThatHangsMidWalkAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		server := fusetest.Mount(t, "/backing", "/share")
		for i := range 50 {
			h.Write(t, fmt.Sprint("/backing/r/", i))
		}
		descriptors, stalled := len(h.Descriptors()), false
		ctx, cancel := context.WithCancel(t.Context())
		err := cleanup.SafeRemoveAll(ctx, "/share/r", cleanup.AllowNetwork(), cleanup.OnEvent(func(cleanup.Event) {
			if !stalled {
				stalled = true
				server.Stall()
				time.AfterFunc(200*time.Millisecond, cancel)
			}
		}))
		h.WantError(t, err, context.Canceled)
		before, _ := os.ReadDir("/backing/r")
		server.Resume()
		h.Eventually(t, "the walker to end", func() bool { return len(h.Descriptors()) == descriptors })
		if after, _ := os.ReadDir("/backing/r"); len(after) < len(before)-1 {
			t.Errorf("%d files went after the call had returned", len(before)-len(after))
		}
	})
}
