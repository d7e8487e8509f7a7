package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

var noRetries = cleanup.WithUnmount(mount.RetryBusy(0))

func TestStuckMountStopsAllDeletion(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/precious", "bind /data /r/pod/v", "file /r/pod/vol_data.json", "file /r/other/f", "tmpfs /r/other/secret")
		release := h.Hold(t, "/r/pod/v")
		err := cleanup.Teardown(t.Context(), "/r", noRetries)
		h.WantError(t, err, mount.ErrMountsRemain, unix.EBUSY)
		h.WantFailures(t, err, "/r/pod/v")
		h.WantFiles(t, "/r/pod/vol_data.json", "/r/other/f")

		release()
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r")
		h.WantFiles(t, "/data/precious")
	})
}

func TestRootOptions(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/beneath", "file /disk/f", "bind /disk /r", "tmpfs /r/v")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.KeepDir()))
		h.WantEntries(t, "/r")
		h.WantFiles(t, "/disk/f")

		h.Build(t, "bind /disk /r", "tmpfs /r/v")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot()))
		h.WantMounts(t, "/r", "/r")
		h.WantEntries(t, "/disk")
	})
}

func TestKeptPathsAreNeitherUnmountedNorDeleted(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/kept/v", "tmpfs /r/holder", "file /r/holder/kept", "file /r/holder/beside", "tmpfs /r/holder/child", "tmpfs /r/v", "file /r/junk")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/kept", "/r/holder/kept")))
		h.WantMounts(t, "/r", "/r/holder", "/r/kept/v")
		h.WantEntries(t, "/r", "holder", "kept")
		h.WantFiles(t, "/r/holder/beside")
	})
}

func TestGuardIsAskedBeforeEachHalf(t *testing.T) {
	for refusesAt, mounts := range map[int][]string{1: {"/r/v"}, 2: nil} {
		t.Run(strconv.Itoa(refusesAt), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/f", "tmpfs /r/v")
				asked := 0
				err := cleanup.Teardown(t.Context(), "/r", cleanup.Guard(func(context.Context) error {
					if asked++; asked == refusesAt {
						return &fs.PathError{Op: "open", Path: "kubeconfig", Err: unix.ENOENT}
					}
					return nil
				}))
				h.WantError(t, err, cleanup.ErrGuardRefused, unix.ENOENT)
				h.WantMounts(t, "/r", mounts...)
				h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Guard(func(context.Context) error { return fs.ErrClosed })), cleanup.ErrGuardRefused)
				h.WantFiles(t, "/r/f")
			})
		})
	}
}

func TestMountThatLandsDuringTheGuardStopsAllDeletion(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/f")
		err := cleanup.Teardown(t.Context(), "/r", cleanup.Guard(func(context.Context) error {
			h.Build(t, "tmpfs /r/late")
			return nil
		}))
		h.WantError(t, err, mount.ErrMountsRemain)
		h.WantFiles(t, "/r/f")
	})
}

func TestFakeAndKernelMustBothAgree(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		with := func(fake *mounttest.Mounter, opts ...cleanup.Option) error {
			return cleanup.Teardown(t.Context(), "/p/r", append(opts, noRetries, cleanup.WithUnmount(mount.WithMounter(fake)))...)
		}
		h.Build(t, "file /p/r/f", "file /p/r/v/kept", "file /p/r/v/beside")
		h.WantError(t, with(mounttest.New("/p/r/v").Busy("/p/r/v", -1)), mount.ErrMountsRemain)
		h.WantError(t, with(mounttest.New().Mount("/p", "nfs")), cleanup.ErrNetworkFilesystem)
		h.WantError(t, with(mounttest.New("/p/r"), cleanup.Keep("/p/r/v")), cleanup.ErrMountBoundary)
		h.Build(t, "tmpfs /p/r/real")
		h.WantError(t, with(mounttest.New()), mount.ErrMountsRemain)
		h.WantFiles(t, "/p/r/f")

		h.Must(t, unix.Unmount("/p/r/real", 0))
		h.Must(t, with(mounttest.New("/p/r/v"), cleanup.Keep("/p/r/v/kept")))
		h.WantEntries(t, "/p/r", "v")
		h.WantFiles(t, "/p/r/v/beside")
	})
}

func TestNothingIsDeletedWhileAnUnmountIsInFlight(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/f", "file /r/v/f")
		fake := mounttest.New("/r/v")
		release := fake.Hang("/r/v")
		// On a slow machine the time can run out at an earlier step, so each call may need another try.
		const soon = 300 * time.Millisecond
		h.Eventually(t, "the unmount to begin", func() bool {
			h.WantError(t, mount.UnmountTree(t.Context(), "/r", mount.WithMounter(fake), mount.StallTimeout(soon)), mount.ErrInFlight)
			return len(fake.Calls()) > 0
		})
		for _, path := range []string{"/r", "/r/v/f"} {
			for _, remove := range []func(context.Context, string, ...cleanup.Option) error{cleanup.SafeRemoveAll, cleanup.Teardown} {
				h.Eventually(t, "a call to report the unmount", func() bool {
					err := remove(h.Deadline(t, soon), path)
					inFlight := errors.Is(err, mount.ErrInFlight)
					if h.WantError(t, err); !inFlight {
						h.WantError(t, err, context.DeadlineExceeded)
					}
					return inFlight
				})
			}
		}
		h.WantFiles(t, "/r/f", "/r/v/f")
		release()
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r"))
	})
}

// From the wrong namespace, the workers' rmdir and unlink would detach these mounts.
func TestRemovalWorkersFollowTheCaller(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/f")
		other, _ := h.Namespace(t, "mount --make-rprivate /")
		var points []string
		h.Must(t, mount.InNamespace(t.Context(), other, func(ctx context.Context) error {
			for i := range 30 {
				dir, file := fmt.Sprint("/r/", i, "/dir"), fmt.Sprint("/r/", i, "/file")
				h.Build(t, "bind /data "+dir, "bind /data/f "+file, fmt.Sprint("file /r/", i, "/junk"))
				points = append(points, dir, file)
			}
			h.WantFailures(t, cleanup.SafeRemoveAll(ctx, "/r"), points...)
			h.WantMounts(t, "/r", points...)
			return cleanup.Teardown(ctx, "/r")
		}))
		if len(points) == 0 {
			t.Fatal("the function did not run")
		}
		h.WantGone(t, "/r")
		h.WantFiles(t, "/data/f")
	})
}

func TestMountPointOfAnotherNamespaceIsDetachedWithItsDataWhole(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/precious", "dir /r/v")
		other, _ := h.Namespace(t, "mount --make-rprivate /; mount --bind /data /r/v")
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.In(t, other, func() { h.WantMounts(t, "/r") })
		h.WantFiles(t, "/data/precious")
	})
}

func TestPreview(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/f", "bind /data /r/a/v", "tmpfs /r/a/v/n", "bind /data/f /r/a/file", "file /r/b/kept", "file /r/b/junk", "dir /r/empty")
		before, opts := listing(t, "/r"), []cleanup.Option{cleanup.Keep("/r/b/kept"), cleanup.Guard(func(context.Context) error { return errors.New("asked") })}
		plan, err := cleanup.Preview(t.Context(), "/r", opts...)
		h.Must(t, err)
		slices.Sort(plan.Delete)
		if got := fmt.Sprint(len(plan.Unmount), plan.Unmount[1].Path, plan.Delete, plan.Entries, plan.Refused); got != "3/r/a/v/n[/r/a /r/b/junk /r/empty] 5 []" {
			t.Errorf("got %s", got)
		}
		if !slices.Equal(before, listing(t, "/r")) {
			t.Error("the preview changed the tree")
		}
		removed := 0
		h.Must(t, cleanup.Teardown(t.Context(), "/r", opts[0], cleanup.OnEvent(func(cleanup.Event) { removed++ })))
		if removed != plan.Entries {
			t.Errorf("removed %d entries, previewed %d", removed, plan.Entries)
		}
	})
}

func TestPreviewShowsRefusals(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /out", "bind /out /r", "tmpfs /out", "tmpfs /disk", "file /disk/kept")
		for root, kind := range map[string]error{"/r": mount.ErrPropagation, "/disk": cleanup.ErrMountBoundary} {
			stays := map[string]cleanup.Option{"/r": cleanup.KeepDir(), "/disk": cleanup.Keep("/disk/kept")}[root]
			plan, err := cleanup.Preview(t.Context(), root, stays)
			if err != nil || len(plan.Refused) != 1 || !errors.Is(plan.Refused[0], kind) || len(plan.Delete) > 0 {
				t.Errorf("%s: got %+v, %v", root, plan, err)
			}
		}
	})
}

func TestRemoveMountPoint(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/precious", "bind /data /p/stack", "tmpfs /p/stack", "rbind /dev /p/dev", "bind /dev/null /p/block", "dir /p/plain",
			"file /p/written/f", "tmpfs /p/written", "tmpfs /p/pod/v")
		for range 2 {
			for _, path := range []string{"/p/stack", "/p/dev", "/p/block", "/p/plain"} {
				h.Must(t, cleanup.RemoveMountPoint(t.Context(), path))
			}
			h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/p/written"), unix.ENOTEMPTY)
			h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/p/pod"), mount.ErrMountsRemain)
		}
		h.WantEntries(t, "/p", "pod", "written")
		h.WantMounts(t, "/p", "/p/pod/v")
		h.WantFiles(t, "/data/precious", "/p/written/f")
	})
}

// teardownProgram is killed a moment after its nth event, in the middle of other work.
var teardownProgram = h.Program{Name: "teardown", Main: func(args []string) error {
	left, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	step := func() {
		if left--; left == 0 {
			time.AfterFunc(rand.N(50*time.Microsecond), func() { _ = unix.Kill(os.Getpid(), unix.SIGKILL) })
		} else if left < -5 {
			time.Sleep(time.Minute)
		}
	}
	return cleanup.Teardown(context.Background(), "/r",
		cleanup.OnEvent(func(cleanup.Event) { step() }), cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { step() })))
}}

func TestSecondRunFinishesAfterAKill(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /data", "file /data/precious", "tmpfs /data/sub", "file /data/sub/precious")
		random := rand.New(rand.NewPCG(1, 0))
		for range scaled(100) {
			h.Build(t, "bind /r /r")
			for i := range 3 {
				pod := fmt.Sprint("/r/", i)
				h.Build(t, "rbind /data "+pod+"/v", "tmpfs "+pod+"/h/inner", "tmpfs "+pod+"/h", "file "+pod+"/a/b/junk")
			}
			if output, err := teardownProgram.Command(t, strconv.Itoa(1+random.IntN(45))).CombinedOutput(); err == nil || len(output) > 0 {
				t.Fatalf("the first run was not killed: %v %s", err, output)
			}
			h.Must(t, cleanup.Teardown(t.Context(), "/r"))
			h.WantGone(t, "/r")
			h.WantFiles(t, "/data/precious", "/data/sub/precious")
		}
	})
}
