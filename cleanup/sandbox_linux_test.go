package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestFilterThatKillsForStatmountIsNeverProvoked(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Must(t, cleanup.Teardown(t.Context(), "/before-the-filter"))
		h.Must(t, h.Kernels["filtered"]())
		for name, call := range entryPoints {
			h.Build(t, "tmpfs /"+name, "rbind /dev /"+name+"/dev")
			if err := call(t.Context(), "/"+name); name == "SafeRemoveAll" {
				h.WantError(t, err, cleanup.ErrMountBoundary)
			} else if err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
		h.WantGone(t, "/Teardown", "/RemoveMountPoint")
		h.WantMounts(t, "/UnmountTree")
		listed, listErr := mount.List(t.Context(), "/List")
		plan, planErr := cleanup.Preview(t.Context(), "/List")
		if want := len(h.Mounts(t, "/List")); len(listed) != want || len(plan.Unmount) != want {
			t.Errorf("listed %v, %v and previewed %v, %v, want %d mounts", listed, listErr, plan.Unmount, planErr, want)
		}
	})
}

func TestWithoutMountIDsOnlyFakesWork(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/junk", "link /link /r")
		h.HideProc(t)
		h.Must(t, h.Kernels["old"]())
		for name, call := range entryPoints {
			if err := call(t.Context(), "/r"); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "mount ID") {
				t.Errorf("%s: got %v", name, err)
			}
		}
		fake := mounttest.New("/r/v", "/r/w", "/missing/v")
		with := mount.WithMounter(fake)
		if mounted, err := mount.IsMountPoint(t.Context(), "/r/v", with); !mounted || err != nil {
			t.Errorf("IsMountPoint: %v, %v", mounted, err)
		}
		h.Must(t, mount.UnmountTree(t.Context(), "/link", with, mount.FollowRoot()))
		h.Must(t, cleanup.Teardown(t.Context(), "/missing", cleanup.WithUnmount(with)))
		if left := fake.Paths(); len(left) > 0 {
			t.Errorf("left %q", left)
		}
		// Deletion is never faked.
		h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(with)), errors.ErrUnsupported)
		h.WantFiles(t, "/r/junk")
	})
}

func TestOverlayDirectoryThatLeavesTheCacheIsStillTheRoot(t *testing.T) {
	withAndWithoutHandles(t, func(t *testing.T) {
		h.Build(t, "tmpfs /lower", "tmpfs /rw", "dir /rw/upper", "dir /rw/work")
		h.Mount(t, "overlay", "/o", "lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work,userxattr,xino=off")
		// A remount drops this one filesystem's unused entries from the cache.
		evict := func(context.Context) error { return unix.Mount("", "/o", "", unix.MS_REMOUNT, "") }
		h.Build(t, "file /o/p/r/junk")
		var before, after unix.Stat_t
		h.Must(t, errors.Join(unix.Stat("/o/p", &before), evict(t.Context()), unix.Stat("/o/p", &after)))
		if before.Ino == after.Ino {
			t.Fatal("the inode number did not change")
		}
		h.Must(t, cleanup.Teardown(t.Context(), "/o/p/r", cleanup.Guard(evict)))
		h.Build(t, "file /o/p/r/junk", "tmpfs /o/p/r")
		h.Must(t, cleanup.Teardown(t.Context(), "/o/p/r", cleanup.Guard(evict)))
		h.WantGone(t, "/o/p/r")
		h.Must(t, unix.Unmount("/o", 0))
	})
}

// detachProgram binds a tree whose mounts are locked to each other, and tears it down.
var detachProgram = h.Program{Name: "detach", Main: func([]string) error {
	if err := unix.Mount("/host", "/r/pod/v", "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	err := cleanup.Teardown(context.Background(), "/r")
	if !errors.Is(err, unix.EINVAL) || !strings.Contains(err.Error(), "pass Detach") {
		return fmt.Errorf("without Detach: %w", err)
	}
	return cleanup.Teardown(context.Background(), "/r", cleanup.WithUnmount(mount.Detach(mount.AsFallback)))
}}

func TestDetachTakesLockedMountsWithTheOneAroundThem(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /host/a", "tmpfs /host/a/deep", "tmpfs /host/a/deep", "tmpfs /host/b", "file /host/b/precious", "dir /r/pod/v")
		cmd := detachProgram.Command(t)
		self := []syscall.SysProcIDMap{{Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS, UidMappings: self, GidMappings: self}
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		h.WantGone(t, "/r")
		h.WantFiles(t, "/host/b/precious")
	})
}

func TestShutDownXFSIsUnmountedAsRoot(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.MountImage(t, "xfs", "/xfs")
				h.Build(t, "dir /xfs/lower", "dir /xfs/upper", "dir /xfs/work", "bind /xfs /r/v", "bind /xfs /lazy", "bind /xfs /kept")
				h.Mount(t, "overlay", "/o", "lowerdir=/xfs/lower,upperdir=/xfs/upper,workdir=/xfs/work")
				shutDown(t, "/xfs")
				h.Must(t, restrict())
				h.WantError(t, cleanup.Teardown(t.Context(), "/kept", cleanup.EmptyMountedRoot()), unix.EIO)
				h.Must(t, cleanup.Teardown(t.Context(), "/lazy", cleanup.WithUnmount(mount.Detach(mount.FromStart))))
				h.Must(t, cleanup.Teardown(t.Context(), "/r"))
				h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/o"))
				h.Must(t, mount.UnmountTree(t.Context(), "/xfs"))
				h.WantGone(t, "/lazy", "/r", "/o")
				h.WantMounts(t, "/xfs")
			})
		})
	}
}

func shutDown(t *testing.T, xfs string) {
	t.Helper()
	const goingDown, noLogFlush = 0x8004587d, 2 // XFS_IOC_GOINGDOWN
	root, err := os.Open(xfs)
	h.Must(t, err)
	h.Must(t, errors.Join(unix.IoctlSetPointerInt(int(root.Fd()), goingDown, noLogFlush), root.Close()))
	if _, err := os.Stat(xfs); !errors.Is(err, unix.EIO) {
		t.Fatalf("stat gives %v", err)
	}
}

func TestMountsBelowADirectoryOfAShutDownXFSGoAsRoot(t *testing.T) {
	eachKernel := func(t *testing.T, kernel string) {
		h.MountImage(t, "xfs", "/xfs")
		h.Build(t, "dir /xfs/lower", "dir /xfs/upper", "dir /xfs/work", "tmpfs /xfs/bundle/shm", "tmpfs /xfs/other", "link /via /xfs")
		h.Mount(t, "overlay", "/xfs/bundle/rootfs", "lowerdir=/xfs/lower,upperdir=/xfs/upper,workdir=/xfs/work")
		shutDown(t, "/xfs")
		h.Must(t, h.Kernels[kernel]())
		h.Must(t, mount.UnmountTree(t.Context(), "/via/bundle"))
		h.WantMounts(t, "/xfs", "/xfs", "/xfs/other")
		h.WantError(t, cleanup.Teardown(t.Context(), "/xfs/other"), unix.EIO) // nothing can be deleted there
		h.WantMounts(t, "/xfs", "/xfs")
	}
	for kernel := range h.Kernels {
		t.Run(kernel, func(t *testing.T) { h.Run(t, func(t *testing.T) { eachKernel(t, kernel) }) })
	}
}

// oldKernelProgram runs where uname says 2.6, under a filter that kills for every newer call.
var oldKernelProgram = h.Program{Name: "old-kernel", Main: func([]string) error {
	err := h.Filter(unix.SECCOMP_RET_KILL_PROCESS, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT, unix.SYS_LISTMOUNT,
		unix.SYS_OPEN_TREE, unix.SYS_PIDFD_OPEN, unix.SYS_PIDFD_GETFD, unix.SYS_FACCESSAT2, unix.SYS_KCMP)
	ctx, atOnce := context.Background(), mount.RetryBusy(0)
	if busy := mount.UnmountTree(ctx, "/busy", atOnce); !errors.Is(busy, unix.EBUSY) {
		return fmt.Errorf("the busy mount gave %w", busy)
	}
	return errors.Join(err, cleanup.Teardown(ctx, "/r"), cleanup.RemoveMountPoint(ctx, "/target"), cleanup.SafeRemoveAll(ctx, "/files"))
}}

// On RHEL 8, systemd's filter kills the process for openat2.
func TestNoCallIsTriedThatIsNewerThanTheKernel(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "rbind /dev /r/x/dev", "file /r/junk", "tmpfs /target", "file /files/d/junk", "tmpfs /busy")
		h.Hold(t, "/busy")
		h.OnOwnThread(t, func() {
			const uname26 = 0x20000 // see personality(2)
			if _, _, errno := unix.Syscall(unix.SYS_PERSONALITY, uname26, 0, 0); errno != 0 {
				t.Error(errno)
			} else if output, err := oldKernelProgram.Command(t).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, output)
			}
		})
		h.WantGone(t, "/r", "/target", "/files")
	})
}
