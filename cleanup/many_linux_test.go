package cleanup_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// numbered builds n roots below dir, each from lines in which %s is its path.
func numbered(t *testing.T, dir string, n int, lines ...string) (all []cleanup.Target) {
	t.Helper()
	for i := range n {
		all = append(all, target(fmt.Sprintf("%s/%03d", dir, i)))
		for _, line := range lines {
			h.Build(t, fmt.Sprintf(line, all[i].Path))
		}
	}
	return all
}

func TestHungMountInOneRootHoldsUpNoOtherAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		all := numbered(t, "/r", 20, "tmpfs %s/v", "file %s/f")
		server := fusetest.Mount(t, "/backing", "/r/000/share")
		h.Build(t, "tmpfs /r/000/share/d/v")
		server.Stall()
		defer server.Resume()
		ctx, cancel := context.WithCancel(h.Deadline(t, time.Minute))
		left := len(all)
		untilTheRestHaveGone := mount.OnEvent(func(e mount.Event) {
			if e.Kind == mount.Unmounted {
				left--
			}
			if left == 0 {
				cancel()
			}
		})
		h.WantError(t, cleanup.TeardownAll(ctx, all, cleanup.WithUnmount(untilTheRestHaveGone)), context.Canceled)
		h.WantMounts(t, "/r", "/r/000/share", "/r/000/share/d/v")
		h.WantFiles(t, "/r/019/f")
	})
}

func TestCapOnErrorsAppliesToAllRootsTogether(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		all := numbered(t, "/r", 150, "tmpfs %s/v")
		var releases []func()
		for _, each := range all {
			releases = append(releases, h.Hold(t, each.Path+"/v"))
		}
		wantCapped := func(err, kind error) {
			errs := multierr.Errors(err)
			if len(errs) != 101 {
				t.Fatalf("got %d errors", len(errs))
			}
			h.WantText(t, errs[100], "50 more failures")
			h.WantError(t, errs[100], kind)
		}
		wantCapped(cleanup.TeardownAll(t.Context(), all, cleanup.WithUnmount(mount.RetryBusy(0))), unix.EBUSY)
		for i, release := range releases {
			release()
			h.Write(t, all[i].Path+"/f")
		}
		wantCapped(cleanup.TeardownAll(t.Context(), all, cleanup.EmptyDirsOnly()), unix.ENOTEMPTY)
	})
}

type countingLists struct {
	mount.Mounter
	lists  atomic.Int32
	before map[int32]func() // the nth List
}

func (c *countingLists) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	if act := c.before[c.lists.Add(1)]; act != nil {
		act()
	}
	return c.Mounter.List(ctx, q)
}

func TestManyRootsCostNoMoreListingsThanOne(t *testing.T) {
	for name, option := range map[string]func(root string) cleanup.Option{
		"KeepDir": func(string) cleanup.Option { return cleanup.KeepDir() },
		"Keep":    func(root string) cleanup.Option { return cleanup.Keep(root + "/kept") },
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				listings := func(dir string, roots int) int32 {
					all, counter := numbered(t, dir, roots, "tmpfs %s/v", "file %s/kept", "file %s/f"), &countingLists{Mounter: mount.System()}
					for i := range all {
						all[i].Options = []cleanup.Option{option(all[i].Path), cleanup.WithUnmount(mount.WithMounter(counter))}
					}
					h.Must(t, cleanup.TeardownAll(t.Context(), all))
					h.WantEntries(t, all[roots-1].Path, map[string][]string{"Keep": {"kept"}}[name]...)
					return counter.lists.Load()
				}
				if one, many := listings("/one", 1), listings("/many", 50); many == 0 || many > one {
					t.Errorf("the mounts were listed %d times for one root, and %d times for many", one, many)
				}
			})
		})
	}
}

func TestEndOfTheContextIsOneErrorForAllRoots(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		all := numbered(t, "/r", 50, "tmpfs %s/v", "file %s/f")
		for _, endsAt := range []func(context.CancelFunc) cleanup.Option{
			func(cancel context.CancelFunc) cleanup.Option { cancel(); return cleanup.Unlock() },
			func(cancel context.CancelFunc) cleanup.Option {
				return cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { cancel() }))
			},
			func(cancel context.CancelFunc) cleanup.Option {
				return cleanup.OnEvent(func(cleanup.Event) { cancel() })
			},
		} {
			ctx, cancel := context.WithCancel(t.Context())
			err := cleanup.TeardownAll(ctx, all, endsAt(cancel))
			if h.WantError(t, err, context.Canceled); len(multierr.Errors(err)) != 1 {
				t.Errorf("got %v", err)
			}
			h.WantFiles(t, "/r/025/f")
		}
	})
}

// mountOverlay has its layers on two filesystems, so that its directories' inode numbers do not last.
func mountOverlay(t *testing.T, path string) {
	t.Helper()
	h.Build(t, "tmpfs /lower", "dir /upper", "dir /work")
	h.Mount(t, "overlay", path, "userxattr,xino=off,lowerdir=/lower,upperdir=/upper,workdir=/work")
}

// Without handles, as before Linux 6.6, a root on an overlay is known by a descriptor.
func withAndWithoutHandles(t *testing.T, test func(t *testing.T)) {
	t.Helper()
	t.Run("as it is", func(t *testing.T) { h.Run(t, test) })
	t.Run("no handles", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Block(t, unix.ENOSYS, unix.SYS_NAME_TO_HANDLE_AT)
			test(t)
		})
	})
}

func TestRootOnTheOverlayOfAnotherDoesNotKeepItBusy(t *testing.T) {
	withAndWithoutHandles(t, func(t *testing.T) {
		mountOverlay(t, "/bundle/rootfs")
		h.Build(t, "file /bundle/rootfs/run/x/f")
		h.Must(t, cleanup.TeardownAll(t.Context(), targets("/bundle", "/bundle/rootfs/run/x")))
		h.WantGone(t, "/bundle")
		h.WantFiles(t, "/upper/run/x/f")
	})
}

func TestManyRootsOnAnOverlayNeedFewDescriptors(t *testing.T) {
	withAndWithoutHandles(t, func(t *testing.T) {
		mountOverlay(t, "/o")
		all := numbered(t, "/o", 150, "file %s/f")
		h.Must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: 256}))
		h.Must(t, cleanup.TeardownAll(t.Context(), all))
		h.WantEntries(t, "/o")
	})
}

func TestRootThatIsMadeAnewOnAnOverlayIsLeftAlone(t *testing.T) {
	withAndWithoutHandles(t, func(t *testing.T) {
		mountOverlay(t, "/o")
		h.Build(t, "file /o/r/f")
		err := cleanup.Teardown(t.Context(), "/o/r", onSecondAsking(func() {
			h.Must(t, os.RemoveAll("/o/r"))
			h.Build(t, "file /o/r/new")
		}))
		h.WantError(t, err, unix.ESTALE)
		h.WantFiles(t, "/o/r/new")
	})
}

func TestTargetsOwnKeepIsAsGoodAsTheCalls(t *testing.T) {
	const kept = "/k/a/m/f" // is /k/f
	for name, inner := range map[string]cleanup.Target{"own": target("/k/a", cleanup.Keep(kept)), "the call's": target("/k/a")} {
		t.Run(name, func(t *testing.T) {
			inBothOrders(t, []cleanup.Target{target("/k"), inner}, func(t *testing.T, all []cleanup.Target) {
				h.Build(t, "file /k/f", "file /k/g", "private /", "bind /k /k/a/m")
				var opts []cleanup.Option
				if inner.Options == nil {
					opts = append(opts, cleanup.Keep(kept))
				}
				h.Must(t, cleanup.TeardownAll(t.Context(), all, opts...))
				h.WantFiles(t, kept)
				h.WantGone(t, "/k/g")
			})
		})
	}
}

func TestRootOnANetworkMountIsRefusedBeforeTheUnmountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "tmpfs /share/r/v")
		h.WantError(t, cleanup.Teardown(t.Context(), "/share/r"), cleanup.ErrNetworkFilesystem)
		h.WantError(t, cleanup.TeardownAll(t.Context(), targets("/share/r")), cleanup.ErrNetworkFilesystem)
		h.WantMounts(t, "/share/r", "/share/r/v")
		h.Must(t, cleanup.Teardown(t.Context(), "/share/r", cleanup.AllowNetwork()))
		h.WantGone(t, "/share/r")
	})
}

func TestRootsSideBySideAreDeletedInTheOrderGiven(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /b", "dir /c/in", "dir /a")
		var removed []string
		h.Must(t, cleanup.TeardownAll(t.Context(), targets("/b", "/c", "/a", "/c/in"), cleanup.OnEvent(func(e cleanup.Event) { removed = append(removed, e.Path) })))
		if want := []string{"/c/in", "/b", "/c", "/a"}; !slices.Equal(removed, want) {
			t.Errorf("removed %q, want %q", removed, want)
		}
	})
}

func TestListingThatFindsOneRootReplacedChecksTheOthersAgain(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /p/r/d/f", "tmpfs /volume/r/v")
		mounter := &countingLists{Mounter: mount.System(), before: map[int32]func(){
			1: func() { h.Must(t, os.Rename("/p/r/d", "/away")); h.Mkdir(t, "/p/r/d") },
			2: func() { h.Build(t, "rbind /volume /p") },
		}}
		h.WantError(t, cleanup.TeardownAll(t.Context(), targets("/p/r", "/p/r/d"), cleanup.WithUnmount(mount.WithMounter(mounter))), unix.ESTALE)
		h.WantMounts(t, "/p", "/p", "/p/r/v")
	})
}
