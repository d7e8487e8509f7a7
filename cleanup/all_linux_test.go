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

func TestRootsThatOverlap(t *testing.T) {
	follow, keepDir, keepDisk, onlyDirs := cleanup.FollowRoot(), cleanup.KeepDir(), cleanup.EmptyMountedRoot(), cleanup.EmptyDirsOnly()
	type list = []string
	type all = []cleanup.Target
	for name, c := range map[string]struct {
		layout  list
		targets all
		opts    []cleanup.Option
		left    list // every path under /w, with the mount points marked
	}{
		"nested, repeated and missing": {
			layout:  list{"file /w/k/a/f", "tmpfs /w/k/a/v", "link /w/via ."},
			targets: targets("/w/k/a", "/w/k", "/w//k/", "/w/via/k", "/w/k/a/v", "/w/k/a/f", "/w/k/none", "/w/none"),
			left:    list{"via"},
		},
		"reached through a symlink that another deletes": {
			layout:  list{"file /w/out/x/f", "file /w/out/y", "link /w/k/pods /w/out"},
			targets: all{target("/w/k", keepDir), target("/w/k/pods/x")},
			left:    list{"k", "out", "out/y"},
		},
		"kept by the inner one": {
			layout:  list{"file /w/k/f", "file /w/k/a/f", "file /w/k/a/pki/ca", "tmpfs /w/k/a/v", "tmpfs /w/k/v"},
			targets: all{target("/w/k"), target("/w/k/a", cleanup.Keep("/w/k/a/pki", "/w/k/a/v"))},
			left:    list{"k", "k/a", "k/a/pki", "k/a/pki/ca", "k/a/v*"},
		},
		"kept by the outer one": {
			layout:  list{"file /w/k/a/f", "tmpfs /w/k/a/b/v", "file /w/k/c/f", "file /w/k/c/g"},
			targets: all{target("/w/k", cleanup.Keep("/w/k/a", "/w/k/c/f")), target("/w/k/a"), target("/w/k/a/b"), target("/w/k/c")},
			left:    list{"k", "k/a", "k/a/b", "k/a/b/v*", "k/a/f", "k/c", "k/c/f"},
		},
		"kept by its repetition": {
			layout:  list{"file /w/k/f", "file /w/k/g", "link /w/l k"},
			targets: all{target("/w/k"), target("/w/l", follow, cleanup.Keep("/w/l/f"))},
			left:    list{"k", "k/f", "l"},
		},
		"kept through a symlink into another": {
			layout:  list{"link /w/a/current /w/b/v3", "file /w/b/v3/f", "file /w/b/v2/f", "link /w/a/all /w/c", "file /w/c/f"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/current", "/w/a/all")), target("/w/b"), target("/w/c")},
			left:    list{"a", "a/all", "a/current", "b", "b/v3", "b/v3/f", "c", "c/f"},
		},
		"kept under another name of the disk": {
			layout:  list{"file /w/disk/k/f", "file /w/disk/k/g", "file /w/disk/k/d/f", "bind /w/disk/k /w/k"},
			targets: all{target("/w/k", keepDisk, cleanup.Keep("/w/k/f", "/w/k/d")), target("/w/disk/k"), target("/w/disk/k/d")},
			left:    list{"disk", "disk/k", "disk/k/d", "disk/k/d/f", "disk/k/f", "k*", "k/d", "k/d/f", "k/f"},
		},
		"kept by the call": {
			layout:  list{"file /w/a/f", "file /w/a/g", "file /w/b/f", "file /w/c/d/f", "file /w/e/f", "link /w/l e/f"},
			targets: targets("/w/a", "/w/b", "/w/c/d", "/w/e"),
			opts:    []cleanup.Option{cleanup.Keep("/w/a/f", "/w/c", "/w/l")},
			left:    list{"a", "a/f", "c", "c/d", "c/d/f", "e", "e/f", "l"},
		},
		"a kept symlink to above the roots": {
			layout:  list{"link /w/a/up /w", "file /w/a/f", "file /w/b/f"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/up")), target("/w/b")},
			left:    list{"a", "a/up"},
		},
		"a directory to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "file /w/k/a/d/f", "tmpfs /w/k/a/d/v", "file /w/k/b/f", "tmpfs /w/k/b"},
			targets: all{target("/w/k"), target("/w/k/a/d", keepDir), target("/w/k/b", keepDir)},
			left:    list{"k", "k/a", "k/a/d", "k/b"},
		},
		"a disk to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "tmpfs /w/k/disk", "file /w/k/disk/f", "tmpfs /w/k/disk/v"},
			targets: all{target("/w/k"), target("/w/k/disk", keepDisk)},
			left:    list{"k", "k/disk*"},
		},
		"a disk to be emptied and also removed": {
			layout:  list{"file /w/k/beneath", "tmpfs /w/k", "file /w/k/f", "tmpfs /w/k/v"},
			targets: all{target("/w/k"), target("/w/k", keepDisk)},
			left:    list{"k*"},
		},
		"a link to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "file /w/disk/f", "link /w/k/data /w/disk"},
			targets: all{target("/w/k"), target("/w/k/data", follow, keepDir)},
			left:    list{"disk", "k", "k/data"},
		},
		"a root on a volume of another": {
			layout:  list{"file /w/volume/d/precious", "file /w/k/v/d/beneath", "file /w/k/v/e/beneath", "bind /w/volume /w/k/v"},
			targets: targets("/w/k", "/w/k/v/d", "/w/k/v/d/precious", "/w/k/v/e"),
			left:    list{"volume", "volume/d", "volume/d/precious"},
		},
		"a root on the mount that another is": {
			layout:  list{"file /w/volume/d/precious", "bind /w/volume /w/k"},
			targets: targets("/w/k", "/w/k/d"),
			left:    list{"volume", "volume/d", "volume/d/precious"},
		},
		"a root inside a bind of the host's mounts": {
			layout:  list{"tmpfs /w/host", "tmpfs /w/host/d/pts", "rbind /w/host /w/k/dev"},
			targets: targets("/w/k/dev/d", "/w/k"),
			left:    list{"host*", "host/d", "host/d/pts*"},
		},
		"directories alone, around a root that is to go": {
			layout:  list{"file /w/etc/token", "file /w/etc/d/pki/ca"},
			targets: all{target("/w/etc", onlyDirs), target("/w/etc/token"), target("/w/etc/d/pki")},
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBothOrders(t, c.targets, func(t *testing.T, all []cleanup.Target) {
				h.Expect("/w")
				h.Build(t, c.layout...)
				for range 2 {
					h.Must(t, cleanup.TeardownAll(t.Context(), all, c.opts...))
					if got := contents(t, "/w"); !slices.Equal(got, c.left) {
						t.Fatalf("left %q, want %q", got, c.left)
					}
					all = slices.DeleteFunc(all, func(each cleanup.Target) bool { return each.Path == "/w/k/pods/x" })
				}
			})
		})
	}
}

// contents lists all below dir, with a star after each mount point.
func contents(t *testing.T, dir string) (paths []string) {
	t.Helper()
	mounts := h.Mounts(t, dir)
	h.Must(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, err error) error {
		if slices.Contains(mounts, dir+"/"+path) {
			path += "*"
		}
		paths = append(paths, path)
		return err
	}))
	return paths[1:]
}

func TestDiskThatHasToStayForAnotherTargetIsNotEmptied(t *testing.T) {
	inBothOrders(t, []cleanup.Target{target("/k"), target("/k/d", cleanup.KeepDir())}, func(t *testing.T, all []cleanup.Target) {
		h.Build(t, "tmpfs /k", "file /k/f", "file /k/d/f")
		h.WantError(t, cleanup.TeardownAll(t.Context(), all), cleanup.ErrMountBoundary)
		h.WantFiles(t, "/k/f", "/k/d/f")
	})
}

func TestFilesThatOneTargetLeavesNoOtherDeletes(t *testing.T) {
	for name, other := range map[string]string{"around it": "/w", "the same": "/w/d"} {
		t.Run(name, func(t *testing.T) {
			inBothOrders(t, []cleanup.Target{target(other), target("/w/d", cleanup.EmptyDirsOnly())}, func(t *testing.T, all []cleanup.Target) {
				h.Build(t, "file /w/d/f", "dir /w/d/empty")
				h.WantError(t, cleanup.TeardownAll(t.Context(), all), unix.ENOTEMPTY)
				h.WantEntries(t, "/w/d", "f")
			})
		})
	}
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

func TestKeptLinkThatTurnsToAnotherRootDuringTheGuard(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "link /a/current /b/v1", "file /b/v1/f", "file /b/v2/f", "file /c/f")
		turn := onSecondAsking(func() { h.Must(t, errors.Join(os.Remove("/a/current"), os.Symlink("/c", "/a/current"))) })
		h.Must(t, cleanup.TeardownAll(t.Context(), targets("/a", "/b", "/c"), cleanup.Keep("/a/current"), turn))
		h.WantFiles(t, "/c/f", "/b/v1/f")
		h.WantGone(t, "/b/v2")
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
		err := cleanup.TeardownAll(ctx, []cleanup.Target{target("/a"), target("/b", stop)}, cleanup.WithUnmount(mount.RetryBusy(0)))
		h.WantError(t, err, unix.EBUSY, context.Canceled)
		h.WantFiles(t, "/b/f")
	})
}
