package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"testing"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// fill makes more files below dir than are ever listed one by one.
func fill(t *testing.T, dir string, subdirs int) {
	t.Helper()
	for i := range 120 {
		h.Write(t, fmt.Sprint(dir, "/", i%subdirs, "/", i))
	}
}

func TestReadOnlyFilesystemIsOneError(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /d", "tmpfs /d/r/v")
		fill(t, "/d/r", 7)
		h.Must(t, unix.Mount("", "/d", "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/d/r"), "/d/r", "/d/r/v")
		err := cleanup.Teardown(t.Context(), "/d/r", cleanup.Unlock())
		h.WantError(t, h.WantFailures(t, err, "/d/r")[0], unix.EROFS)
		h.WantText(t, err, "the filesystem is read-only", "121 paths", "!Unlock")
	})
}

func TestFailedFilesystemIsOneErrorAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.MountImage(t, "ext4", "/d", "-e", "remount-ro")
		fill(t, "/d/r", 7)
		h.Must(t, unix.Mount("", "/d", "", unix.MS_REMOUNT, "abort"))
		err := cleanup.SafeRemoveAll(t.Context(), "/d/r")
		if h.WantText(t, err, "kernel log"); len(multierr.Errors(err)) != 1 {
			t.Errorf("got %v, want one error", err)
		}
	})
}

func TestFailureOfEveryUnlinkIsOneError(t *testing.T) {
	for errno, hint := range map[unix.Errno]string{
		unix.EIO: "dmesg", unix.ENOMEM: "memory", unix.ENOSPC: "needs room", unix.EDQUOT: "quota",
		unix.EPERM: "seccomp", unix.EACCES: "security module",
	} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				fill(t, "/r", 7)
				h.Block(t, errno, unix.SYS_UNLINKAT)
				err := cleanup.SafeRemoveAll(t.Context(), "/r")
				h.WantError(t, h.WantFailures(t, err, "/r/0/0")[0], errno)
				h.WantText(t, err, hint, "120 paths", "!Unlock")
			})
		})
	}
}

func TestLockedDirectoryIsOneError(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fill(t, "/p/r", 1)
		h.Must(t, errors.Join(os.Chmod("/p/r/0", 0o555), os.Chmod("/p", 0o555)))
		h.WantText(t, errors.New(removeUnprivileged(t, 1, "/p/r")), "its directory has mode 555", "120 paths", "pass Unlock")
		h.Must(t, os.Chmod("/p/r/0", 0o755))
		h.WantText(t, errors.New(removeUnprivileged(t, 1, "/p/r")), "its directory has mode 555", "chmod", "!Unlock")
	})
}

func TestUnlockIsOfferedOnlyWhereItWorksAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.MountImage(t, "ext4", "/d")
		h.Build(t, "file /d/theirs/dir/f", "file /d/sticky/f", "file /d/flagged/f", "file /d/linked/f", "file /d/parent/r")
		h.Must(t, errors.Join(os.Chown("/d/theirs/dir", 7, 7), os.Chown("/d/sticky", 7, 7), os.Chown("/d/sticky/f", 8, 8),
			unix.Chmod("/d/sticky", 0o1777), os.Link("/d/linked/f", "/d/link")))
		for _, path := range []string{"/d/flagged/f", "/d/linked/f", "/d/parent"} {
			lockFlags(t, path, immutable)
		}
		for root, phrase := range map[string]string{"/d/theirs": "directory belongs to user 7", "/d/sticky": "sticky", "/d/flagged": "CAP_LINUX_IMMUTABLE"} {
			h.WantText(t, errors.New(removeUnprivileged(t, 1, root)), phrase, "!Unlock")
		}
		h.WantText(t, cleanup.SafeRemoveAll(t.Context(), "/d/flagged"), "it is immutable", "pass Unlock")
		h.WantText(t, cleanup.SafeRemoveAll(t.Context(), "/d/linked"), "other hard links", "chattr", "!Unlock")
		h.WantText(t, cleanup.SafeRemoveAll(t.Context(), "/d/parent/r"), "its directory is immutable", "chattr", "!Unlock")
	})
}

func TestReadOnlySnapshotAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.MountImage(t, "btrfs", "/d")
		h.RunProgram(t, "btrfs", "subvolume", "create", "/d/source")
		h.Build(t, "file /d/source/a/b/c/d/e/f", "file /d/source/a/b/c/d/e/g", "file /d/r/plain")
		for _, path := range []string{"/d/r/snapshot", "/d/outside", "/d/itself"} {
			h.RunProgram(t, "btrfs", "subvolume", "snapshot", "-r", "/d/source", path)
		}
		h.Build(t, "bind /d/outside /d/r/v")
		wantLocked := func() { h.WantError(t, os.Remove("/d/outside/a/b/c/d/e/f"), unix.EROFS) }

		failures := h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/d/r", cleanup.Keep("/d/r/v")), "/d/r/snapshot")
		h.WantError(t, failures[0], unix.EROFS)
		h.WantText(t, failures[0], "read-only btrfs snapshot", "pass Unlock")

		var unlocked []string
		err := cleanup.SafeRemoveAll(t.Context(), "/d/r", cleanup.Unlock(), cleanup.OnEvent(func(e cleanup.Event) {
			if e.Kind == cleanup.Unlocked {
				unlocked = append(unlocked, e.Path)
			}
		}))
		if h.WantFailures(t, err, "/d/r/v"); !slices.Equal(unlocked, []string{"/d/r/snapshot"}) {
			t.Errorf("unlocked %q", unlocked)
		}
		h.WantEntries(t, "/d/r", "v")
		wantLocked()

		err = cleanup.SafeRemoveAll(t.Context(), "/d/outside/a", cleanup.Unlock())
		h.WantText(t, h.WantFailures(t, err, "/d/outside/a")[0], "above the root", "!Unlock")
		wantLocked()

		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/d/itself", cleanup.Unlock()))
		h.WantEntries(t, "/d", "outside", "r", "source")
	})
}

func TestUnlockClimbsToNoOtherSubvolumeAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const outer, inner = "/d/outer", "/d/outer/r/inner"
		lock := func(path string) { h.RunProgram(t, "btrfs", "property", "set", "-ts", path, "ro", "true") }
		h.MountImage(t, "btrfs", "/d")
		h.RunProgram(t, "btrfs", "subvolume", "create", outer)
		h.Mkdir(t, outer+"/r")
		h.RunProgram(t, "btrfs", "subvolume", "create", inner)
		h.Build(t, "file "+inner+"/a/b/c/1", "file "+inner+"/a/b/c/2", "file "+inner+"/a/b/c/3")
		lock(inner)
		// The walker is now two levels nearer to outer than it knows.
		moveUp := sync.OnceFunc(func() {
			h.Must(t, os.Rename(inner+"/a/b/c", inner+"/c"))
			lock(inner)
			lock(outer)
		})
		err := cleanup.SafeRemoveAll(t.Context(), outer+"/r", cleanup.Unlock(), cleanup.OnEvent(func(cleanup.Event) { moveUp() }))
		h.WantError(t, err, unix.EROFS)
		h.WantError(t, os.Mkdir(outer+"/new", 0o755), unix.EROFS)
	})
}

func TestSymlinkedMountPointNamesBothWaysOut(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /shared", "file /shared/precious", "link /target /shared")
		err := cleanup.RemoveMountPoint(t.Context(), "/target")
		h.WantError(t, err, fs.ErrInvalid)
		h.WantText(t, err, "FollowRoot to unmount", "the link alone with SafeRemoveAll")
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/target"))
		h.WantGone(t, "/target")
		h.WantFiles(t, "/shared/precious")
	})
}

func TestKernelInterfaceIsNeverEmptied(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Mount(t, "proc", "/k", "")
		h.Build(t, "tmpfs /k/fs", "link /link /k", "file /other/f")
		for _, err := range []error{
			cleanup.Teardown(t.Context(), "/k", cleanup.EmptyMountedRoot()),
			cleanup.SafeRemoveAll(t.Context(), "/k", cleanup.EmptyMountedRoot()),
			cleanup.Teardown(t.Context(), "/k/tty", cleanup.EmptyMountedRoot()),
			cleanup.Teardown(t.Context(), "/link", cleanup.EmptyIfMountedOrLinked()),
			cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/other"}, {Path: "/k"}}, cleanup.EmptyIfMountedOrLinked()),
			cleanup.Teardown(t.Context(), "/other", cleanup.EmptyMountedRoot(), cleanup.WithUnmount(mount.WithMounter(mounttest.New().Mount("/other", "cgroup2")))),
		} {
			h.WantError(t, err, fs.ErrInvalid)
			h.WantText(t, err, "kernel interface")
		}
		h.WantMounts(t, "/k", "/k", "/k/fs")
		h.WantFiles(t, "/other/f")
		h.Must(t, cleanup.Teardown(t.Context(), "/k"))
	})
}

func TestTeardownNeverAdvisesItself(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		// The walk waits for the handler at its second event, so the directory is still there.
		h.Build(t, "file /r/late/a", "file /r/late/b")
		mountOnce := sync.OnceFunc(func() { h.Build(t, "tmpfs /r/late") })
		err := cleanup.Teardown(t.Context(), "/r", cleanup.OnEvent(func(cleanup.Event) { mountOnce() }))
		h.WantText(t, err, "has become a mount point", "stop whatever mounts", "!Teardown")
		h.WantText(t, cleanup.SafeRemoveAll(t.Context(), "/r"), "use Teardown")
	})
}

func TestGuardsErrnoGetsNoHint(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		err := cleanup.Teardown(t.Context(), "/r", cleanup.Guard(func(context.Context) error { return unix.EIO }))
		if hint := h.WantFailures(t, err, "/r")[0].Hint; hint != "" {
			t.Errorf("got the hint %q", hint)
		}
	})
}

func TestFilesOfSubordinateIDsAreOneErrorAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "chown")
		for i := range 40 {
			h.Write(t, fmt.Sprint("/store/", i, "/f"))
			h.Must(t, os.Chown(fmt.Sprint("/store/", i), 100_000+i, 100_000+i))
		}
		h.WantText(t, errors.New(removeUnprivileged(t, 1, "/store")), "40 paths fail this way", "user namespace")
	})
}
