package cleanup_test

import (
	"context"
	"errors"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// duringGuard runs change while the guard is asked for the nth time.
func duringGuard(nth int, change func()) cleanup.Option {
	return cleanup.Guard(func(context.Context) error {
		if nth--; nth == 0 {
			change()
		}
		return nil
	})
}

func duringEachGuard(t *testing.T, test func(t *testing.T, nth int)) {
	t.Helper()
	for nth, name := range []string{"first guard", "second guard"} {
		for kernel, restrict := range h.Kernels {
			t.Run(name+" "+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Must(t, restrict())
					test(t, nth+1)
				})
			})
		}
	}
}

func TestOnlyTheMountThatWasOnTheRootIsEmptied(t *testing.T) {
	for name, c := range map[string]struct {
		before  []string
		replace bool
	}{"on a directory": {}, "on the disk": {before: []string{"tmpfs /r"}}, "in its place": {[]string{"bind /disk /r"}, true}} {
		t.Run(name, func(t *testing.T) {
			duringEachGuard(t, func(t *testing.T, nth int) {
				h.Build(t, append(c.before, "file /r/junk", "file /volume/precious", "tmpfs /volume/inner")...)
				arrive := func() { h.Build(t, "rbind /volume /r") }
				h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot(), duringGuard(nth, func() {
					if c.replace {
						h.Replace(t, "/r", arrive)
					} else {
						arrive()
					}
				})), unix.ESTALE)
				h.WantFiles(t, "/volume/precious")
				h.WantMounts(t, "/r/inner", "/r/inner")
			})
		})
	}
	t.Run("without an unmount", func(t *testing.T) {
		onEachKernel(t, layout("tmpfs /r", "file /volume/precious"), func(t *testing.T) {
			h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.EmptyMountedRoot(), duringGuard(1, func() { h.Build(t, "bind /volume /r") })), unix.ESTALE)
			h.WantFiles(t, "/volume/precious")
		})
	})
}

// The newer tmpfs can inherit the mount ID, the device and the inode number.
func TestTmpfsThatReplacesATmpfsOnTheRootIsNotEmptied(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r")
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.EmptyMountedRoot(), duringGuard(1, func() {
			time.Sleep(20 * time.Millisecond) // a clock tick, for kernels without unique IDs
			h.Replace(t, "/r", func() { h.Build(t, "tmpfs /r", "file /r/precious") })
		})), unix.ESTALE)
		h.WantFiles(t, "/r/precious")
	})
}

func TestDirectoryThatTakesTheRootsNameIsLeftAlone(t *testing.T) {
	for name, swapped := range map[string][2]string{"the parent's": {"/a", "/b"}, "its own": {"/a/k", "/b/k"}} {
		t.Run(name, func(t *testing.T) {
			duringEachGuard(t, func(t *testing.T, nth int) {
				h.Build(t, "tmpfs /a/k/v", "tmpfs /b/k/volume", "file /b/k/precious")
				h.Expect("/a", "/old")
				h.WantError(t, cleanup.Teardown(t.Context(), "/a/k", duringGuard(nth, func() {
					h.Must(t, errors.Join(os.Rename(swapped[0], "/old"), os.Rename(swapped[1], swapped[0])))
				})), unix.ESTALE)
				h.WantMounts(t, "/a", "/a/k/volume")
				h.WantFiles(t, "/a/k/precious")
			})
		})
	}
}

func TestDirectoryThatTakesTheNameOfAnUnmountedRootIsLeftAlone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /a/r", "file /a/other/precious")
		swap := mount.OnEvent(func(mount.Event) { h.Must(t, unix.Rename("/a/other", "/a/r")) })
		h.WantError(t, cleanup.Teardown(t.Context(), "/a/r", cleanup.WithUnmount(swap)), unix.ESTALE)
		h.WantFiles(t, "/a/r/precious")
	})
}

func TestRootThatWasMissingIsNotWhatTurnsUpLater(t *testing.T) {
	duringEachGuard(t, func(t *testing.T, nth int) {
		h.Build(t, "file /b/precious")
		h.WantError(t, cleanup.Teardown(t.Context(), "/r", duringGuard(nth, func() { h.Must(t, os.Rename("/b", "/r")) })), unix.ESTALE)
		h.WantFiles(t, "/r/precious")
	})
}

func TestNewDirectoryWithTheRootsInodeNumberIsLeftAloneAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.MountImage(t, "ext4", "/disk")
		h.Build(t, "dir /disk/p/r")
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/disk/p/r", duringGuard(1, func() {
			time.Sleep(20 * time.Millisecond) // a clock tick
			h.Must(t, os.Remove("/disk/p/r"))
			h.Build(t, "file /disk/p/r/precious")
		})), unix.ESTALE)
		h.WantFiles(t, "/disk/p/r/precious")
	})
}

func TestRootThatWentWithItsFilesystemIsGone(t *testing.T) {
	duringEachGuard(t, func(t *testing.T, nth int) {
		h.Build(t, "tmpfs /k/v", "file /k/v/sub/f")
		h.Must(t, cleanup.Teardown(t.Context(), "/k/v/sub", duringGuard(nth, func() { h.Must(t, unix.Unmount("/k/v", 0)) })))
		h.WantMounts(t, "/k") // so the guard has run
	})
}

func TestRemoveMountPointTakesNoVolumeFromTheDirectory(t *testing.T) {
	t.Run("that arrives", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, "tmpfs /k/pod")
			h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/k/pod", duringGuard(1, func() {
				h.Must(t, unix.Unmount("/k/pod", 0))
				h.Build(t, "tmpfs /k/pod/v")
			})), mount.ErrMountsRemain)
			h.WantMounts(t, "/k", "/k/pod/v")
		})
	})
	t.Run("that was hidden", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, "tmpfs /k/pod/v", "tmpfs /k/pod")
			h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/k/pod"), mount.ErrMountsRemain)
			h.WantMounts(t, "/k", "/k/pod/v")
		})
	})
}

func TestKeptPathLeadsToTheSameDataAfterwards(t *testing.T) {
	for name, lines := range map[string][]string{
		"a relative link":        {"file /r/v3/precious", "link /r/current v3"},
		"a chain":                {"file /r/a/v3/precious", "link /r/b/stable ../a/v3", "link /r/current /r/b/stable"},
		"by way of the outside":  {"file /r/v3/precious", "link /etc/alternative /r/v3", "link /r/current /etc/alternative"},
		"through a linked dir":   {"file /r/a/v3/precious", "link /r/versions a", "link /r/current versions/v3"},
		"in and out again":       {"file /r/v3/precious", "file /r/passed/junk", "link /r/current passed/../v3"},
		"to a volume":            {"tmpfs /r/v3", "file /r/v3/precious", "link /r/current v3"},
		"by another name":        {"bind /r /view", "tmpfs /r/v3", "file /r/v3/precious", "link /r/current /view/v3"},
		"by a view of a part":    {"file /r/data/v3/precious", "bind /r/data /view", "link /r/current /view/v3"},
		"a bind of a part of it": {"file /r/v3/precious", "bind /r/v3 /r/current"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, append(lines, "file /r/v2/junk", "tmpfs /r/other")...)
				h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/current")))
				h.WantFiles(t, "/r/current/precious")
				h.WantGone(t, "/r/v2", "/r/other", "/r/passed/junk")
			})
		})
	}
}

func TestKeptLinkThatLeadsNowhereOrOutKeepsItselfAlone(t *testing.T) {
	onEachKernel(t, layout("link /r/loop loop", "link /r/dangling a/b", "link /r/up ..", "link /r/self .", "file /r/junk", "file /r/a/junk"), func(t *testing.T) {
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Keep("/r/loop", "/r/dangling", "/r/up", "/r/self")))
		h.WantEntries(t, "/r", "dangling", "loop", "self", "up")
	})
}

func TestKeptPathIsFollowedAgainAfterTheGuard(t *testing.T) {
	duringEachGuard(t, func(t *testing.T, nth int) {
		h.Build(t, "file /r/v3/precious", "file /r/v4/precious", "link /r/current v3", "link /r/next v4", "file /r/kept/precious", "file /r/junk")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/current", "/r/kept"), duringGuard(nth, func() {
			h.Must(t, errors.Join(os.Rename("/r/next", "/r/current"), os.Rename("/r/kept", "/r/renamed")))
		})))
		h.WantFiles(t, "/r/current/precious", "/r/v3/precious", "/r/renamed/precious")
		h.WantGone(t, "/r/junk")
	})
}

func TestKeptLinkIsFollowedAgainAfterAHandler(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/v4/precious", "link /r/current v3", "link /r/next v4", "tmpfs /r/v")
		retarget := sync.OnceFunc(func() { h.Must(t, os.Rename("/r/next", "/r/current")) })
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/current"), cleanup.WithUnmount(mount.OnEvent(func(mount.Event) { retarget() }))))
		h.WantFiles(t, "/r/current/precious")
	})
}

func TestLinkIntoAHungMountGoesAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/hung").Stall()
		h.Build(t, "link /link /hung/a/b")
		if mounted, err := mount.IsMountPoint(h.Deadline(t, 10*time.Second), "/link"); mounted || err != nil {
			t.Errorf("IsMountPoint: %v, %v", mounted, err)
		}
		h.Must(t, cleanup.SafeRemoveAll(h.Deadline(t, 10*time.Second), "/link"))
		h.WantGone(t, "/link")
	})
}

func TestRelativeRootInAHungDirectoryReturnsAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		server := fusetest.Mount(t, "/backing", "/hung")
		h.Must(t, errors.Join(os.Chdir("/hung"), h.Kernels["old"]()))
		server.Stall()
		defer time.AfterFunc(20*time.Second, server.Kill).Stop() // which turns a hang into the wrong error
		for _, call := range entryPoints {
			h.WantError(t, call(h.Deadline(t, 20*time.Millisecond), "r"), context.DeadlineExceeded)
		}
	})
}
