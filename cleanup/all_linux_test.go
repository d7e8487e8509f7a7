package cleanup_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func target(path string, opts ...cleanup.Option) cleanup.Target {
	return cleanup.Target{Path: path, Options: opts}
}

func targets(paths ...string) (all []cleanup.Target) {
	for _, path := range paths {
		all = append(all, target(path))
	}
	return all
}

// inBothOrders is for results that must not depend on the order of the targets.
func inBothOrders(t *testing.T, all []cleanup.Target, test func(t *testing.T, all []cleanup.Target)) {
	t.Helper()
	reversed := slices.Clone(all)
	slices.Reverse(reversed)
	for name, order := range map[string][]cleanup.Target{"given": all, "reversed": reversed} {
		t.Run(name, func(t *testing.T) { h.Run(t, func(t *testing.T) { test(t, order) }) })
	}
}

func TestOneStuckRootSavesTheFilesOfAll(t *testing.T) {
	inBothOrders(t, targets("/data", "/state", "/state/busy", "/other"), func(t *testing.T, all []cleanup.Target) {
		h.Build(t, "file /data/bin/tool", "tmpfs /data/v", "file /state/f", "tmpfs /state/busy", "tmpfs /other/busy")
		releases := []func(){h.Hold(t, "/state/busy"), h.Hold(t, "/other/busy")}
		err := cleanup.TeardownAll(t.Context(), all, cleanup.WithUnmount(mount.RetryBusy(0)))
		h.WantError(t, err, mount.ErrMountsRemain, unix.EBUSY)
		h.WantFailures(t, err, "/state/busy", "/other/busy")
		h.WantFiles(t, "/data/bin/tool", "/state/f")
		h.WantMounts(t, "/data")

		for _, release := range releases {
			release()
		}
		h.Must(t, cleanup.TeardownAll(t.Context(), all))
		h.WantGone(t, "/data", "/state", "/other")
	})
}

func TestOneBadTargetStopsAllBeforeAnyUnmountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "tmpfs /a/v", "link /link /a", "file /file", "file /backing/d/f")
		fusetest.Mount(t, "/backing", "/share")
		for _, c := range []struct {
			bad  cleanup.Target
			opts []cleanup.Option
			want error
		}{
			{bad: target(""), want: fs.ErrInvalid},
			{bad: target("/"), want: fs.ErrInvalid},
			{bad: target("/link"), want: fs.ErrInvalid},
			{bad: target("/file", cleanup.KeepDir()), want: fs.ErrInvalid},
			{bad: target("/b", cleanup.Option{}), want: fs.ErrInvalid},
			{bad: target("/b", cleanup.Keep("/a/f")), want: fs.ErrInvalid},
			{bad: target("/b"), opts: []cleanup.Option{cleanup.Keep("/c/f")}, want: fs.ErrInvalid},
			{bad: target("/b"), opts: []cleanup.Option{cleanup.Keep("/none/../a/f")}, want: fs.ErrInvalid},
			{bad: target("/b"), opts: []cleanup.Option{cleanup.Keep("")}, want: fs.ErrInvalid},
			{bad: target("/b"), opts: []cleanup.Option{cleanup.Guard(nil)}, want: fs.ErrInvalid},
			{bad: target("/share/d"), want: cleanup.ErrNetworkFilesystem},
			{bad: target("/share", cleanup.EmptyIfMountedOrLinked()), want: cleanup.ErrNetworkFilesystem},
		} {
			h.WantError(t, cleanup.TeardownAll(t.Context(), []cleanup.Target{target("/a"), c.bad}, c.opts...), c.want)
			h.WantMounts(t, "/a", "/a/v")
			h.WantFiles(t, "/a/f", "/file", "/share/d/f")
		}
		h.WantFailures(t, cleanup.TeardownAll(t.Context(), targets("", "/a", "/link")), "", "/link")
		h.Must(t, cleanup.TeardownAll(t.Context(), nil))
	})
}

func TestGuardsAreAskedBeforeEachHalfOfAll(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "tmpfs /a/v", "file /b/f", "tmpfs /b/v")
		var asked []string
		guard := func(name string, refuseAt int) cleanup.Option {
			return cleanup.Guard(func(context.Context) error {
				mounts := slices.Concat(h.Mounts(t, "/a"), h.Mounts(t, "/b"))
				if asked = append(asked, name+map[int]string{0: " after", 2: " before"}[len(mounts)]); len(asked) == refuseAt {
					return errors.New("back in service")
				}
				return nil
			})
		}
		err := cleanup.TeardownAll(t.Context(), []cleanup.Target{target("/a"), target("/b", guard("b", 4))}, guard("all", 0))
		h.WantError(t, err, cleanup.ErrGuardRefused)
		if want := []string{"all before", "b before", "all after", "b after"}; !slices.Equal(asked, want) {
			t.Errorf("asked %q, want %q", asked, want)
		}
		h.WantFiles(t, "/a/f", "/b/f")
	})
}

// onSecondAsking is a guard that acts between the halves.
func onSecondAsking(act func()) cleanup.Option {
	asked := 0
	return cleanup.Guard(func(context.Context) error {
		if asked++; asked == 2 {
			act()
		}
		return nil
	})
}

func TestChangeInOneRootSavesTheFilesOfAll(t *testing.T) {
	for name, c := range map[string]struct {
		change func(t *testing.T)
		want   error
	}{
		"a mount arrives": {layout("tmpfs /b/late"), mount.ErrMountsRemain},
		"it is replaced":  {func(t *testing.T) { h.Must(t, os.Rename("/b", "/away")); h.Build(t, "file /b/f", "file /b/in/f") }, unix.ESTALE},
		"an inner one is replaced": {
			func(t *testing.T) { h.Must(t, os.Rename("/b/in", "/away")); h.Build(t, "file /b/in/f") }, unix.ESTALE,
		},
	} {
		for when, option := range map[string]func(act func()) cleanup.Option{
			"during the guard": onSecondAsking,
			"during another's unmount": func(act func()) cleanup.Option {
				return cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { act() }))
			},
		} {
			t.Run(name+" "+when, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "file /a/f", "file /b/f", "file /b/in/f", "tmpfs /a/last/v")
					all := append(targets("/a", "/b", "/b/in"), target("/a/last", cleanup.KeepDir()))
					h.WantError(t, cleanup.TeardownAll(t.Context(), all, option(func() { c.change(t) })), c.want)
					h.WantFiles(t, "/a/f", "/b/f", "/b/in/f")
				})
			})
		}
	}
}

func TestKeptLinkThatTurnsToAnotherRoot(t *testing.T) {
	for when, option := range map[string]func(act func()) cleanup.Option{
		"during the first guard": func(act func()) cleanup.Option {
			return cleanup.Guard(func(context.Context) error { act(); return nil })
		},
		"during the second guard": onSecondAsking,
		"during the unmount": func(act func()) cleanup.Option {
			return cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { act() }))
		},
	} {
		t.Run(when, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "link /a/current /b/v1", "file /b/v1/f", "tmpfs /b/v2", "file /c/f", "tmpfs /c/v")
				turn := option(func() { h.Must(t, errors.Join(os.Remove("/a/current"), os.Symlink("/c", "/a/current"))) })
				h.Must(t, cleanup.TeardownAll(t.Context(), targets("/a", "/c", "/b"), cleanup.Keep("/a/current"), turn))
				h.WantFiles(t, "/c/f", "/b/v1/f")
				if h.WantGone(t, "/b/v2"); when == "during the first guard" {
					h.WantMounts(t, "/c", "/c/v")
				}
			})
		})
	}
}

func TestRootThatAnOutsideUnmountRevealsIsNotTakenForDone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "file /disk/d/beneath", "tmpfs /disk", "dir /disk/d")
		err := cleanup.TeardownAll(t.Context(), targets("/a", "/disk/d"), onSecondAsking(func() { h.Must(t, unix.Unmount("/disk", 0)) }))
		h.WantError(t, err, unix.ESTALE)
		h.WantFiles(t, "/a/f", "/disk/d/beneath")
	})
}

func TestTargetsOptionsWinOverTheCalls(t *testing.T) {
	lazily := cleanup.WithUnmount(mount.Detach(mount.AsFallback), mount.RetryBusy(0), mount.StallTimeout(time.Minute))
	inBothOrders(t, []cleanup.Target{target("/k"), target("/k/run", lazily)}, func(t *testing.T, all []cleanup.Target) {
		h.Build(t, "tmpfs /k/run/v", "tmpfs /k/v")
		h.Hold(t, "/k/run/v")
		release := h.Hold(t, "/k/v")
		strictly := cleanup.WithUnmount(mount.Detach(mount.Never), mount.RetryBusy(time.Millisecond))
		h.WantFailures(t, cleanup.TeardownAll(t.Context(), all, strictly), "/k/v")
		h.WantMounts(t, "/k", "/k/v")
		release()
		h.Build(t, "tmpfs /k/run/v")
		h.Hold(t, "/k/run/v")
		h.Must(t, cleanup.TeardownAll(t.Context(), all, strictly))
		h.WantGone(t, "/k")
	})
}

func TestAllWithAHungRootReturnsAndDeletesNothingAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "dir /backing/d")
		server := fusetest.Mount(t, "/backing", "/b/share")
		h.Build(t, "tmpfs /b/share/d/v")
		server.Stall()
		defer server.Resume()
		h.WantError(t, cleanup.TeardownAll(h.Deadline(t, 500*time.Millisecond), targets("/a", "/b")), context.DeadlineExceeded)
		h.WantFiles(t, "/a/f")
	})
}

func TestAllWithAFake(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "file /b/f", "file /b/disk/f")
		fake := mounttest.New("/a/v", "/b/v", "/b/disk", "/b/disk/v").Busy("/b/v", 1000)
		all := []cleanup.Target{target("/a"), target("/b"), target("/b/disk", cleanup.EmptyIfMountedOrLinked())}
		with := cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0))
		h.WantFailures(t, cleanup.TeardownAll(t.Context(), all, with), "/b/v")
		h.WantFiles(t, "/a/f", "/b/f", "/b/disk/f")

		fake.Busy("/b/v", 0)
		h.Must(t, cleanup.TeardownAll(t.Context(), all, with))
		if got := contents(t, "/b"); !slices.Equal(got, []string{"disk"}) || !slices.Equal(fake.Paths(), []string{"/b/disk"}) {
			t.Errorf("left %q and %q", got, fake.Paths())
		}
	})
}

func TestCancellationIsNotLostBehindAnEarlierFailure(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /a/busy", "tmpfs /b/v", "file /b/f")
		h.Hold(t, "/a/busy")
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		stop := cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { cancel() }))
		err := cleanup.TeardownAll(ctx, []cleanup.Target{target("/a", stop), target("/b")}, cleanup.WithUnmount(mount.RetryBusy(time.Hour)))
		h.WantError(t, err, unix.EBUSY, context.Canceled)
		h.WantFiles(t, "/b/f")
	})
}
