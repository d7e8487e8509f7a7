package mount_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestCallingThreadsNamespaceIsUsed(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/a", "tmpfs /r/a/b", "rbind /dev /r/dev")
		ours := h.Mounts(t, "/r")
		other, _ := h.Namespace(t, "mount --make-rprivate /")
		h.In(t, other, func() {
			h.Must(t, os.Chdir("/r"))
			h.Must(t, mount.UnmountTree(t.Context(), "a", way))
			h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
			h.WantMounts(t, "/r")
		})
		h.WantMounts(t, "/r", ours...)
	})
}

func TestInNamespaceWithoutAUsableProc(t *testing.T) {
	for name, script := range map[string]string{
		"missing":                 "mount -t tmpfs none /proc",
		"another PID namespace's": "unshare --pid --fork mount -t proc proc /proc",
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, "tmpfs /r/a", "tmpfs /r/a/b")
				other, _ := h.Namespace(t, "mount --make-rprivate /; "+script)
				h.Must(t, mount.InNamespace(t.Context(), other, func(ctx context.Context) error {
					h.Must(t, mount.UnmountTree(ctx, "/r", way))
					h.WantEntries(t, "/r/a")
					if _, err := mount.IsMountPoint(ctx, "/r/a/b", way); !errors.Is(err, fs.ErrNotExist) {
						t.Errorf("IsMountPoint of a missing path: %v", err)
					}
					return nil
				}))
				h.In(t, other, func() { h.WantEntries(t, "/r/a") })
				h.WantMounts(t, "/r", "/r/a", "/r/a/b")
			})
		})
	}
}

func TestInNamespaceLeavesNoThreadBehind(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		other, _ := h.Namespace(t, "mount --make-rprivate /")
		home, err := os.Readlink("/proc/self/ns/mnt")
		h.Must(t, err)
		for range 200 {
			h.Must(t, mount.InNamespace(t.Context(), other, func(ctx context.Context) error {
				if unix.Gettid() == os.Getpid() {
					t.Error("f runs on the main thread")
				}
				return mount.UnmountTree(ctx, "/r")
			}))
		}
		h.In(t, other, func() { h.WantMounts(t, "/r") })
		h.WantMounts(t, "/r", "/r/v")
		h.Eventually(t, "every thread to be at home", func() bool {
			tasks, _ := os.ReadDir("/proc/self/task")
			for _, task := range tasks {
				if ns, _ := os.Readlink("/proc/self/task/" + task.Name() + "/ns/mnt"); ns != home {
					return false
				}
			}
			return true
		})
	})
}

func TestInNamespacePassesOnHowItsFunctionEnds(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const self = "/proc/self/ns/mnt"
		if err := mount.InNamespace(t.Context(), self, func(context.Context) error { return fs.ErrClosed }); !errors.Is(err, fs.ErrClosed) {
			t.Errorf("got %v", err)
		}
		defer func() {
			if got := recover(); got != "boom" {
				t.Errorf("recovered %v", got)
			}
		}()
		_ = mount.InNamespace(t.Context(), self, func(context.Context) error { panic("boom") })
	})
}

func TestInNamespaceRefusesBadPaths(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Must(t, unix.Mkfifo("/fifo", 0o600))
		for path, kind := range map[string]error{
			"": fs.ErrInvalid, "/proc/self/ns/net": fs.ErrInvalid, "/etc/passwd": fs.ErrInvalid, "/fifo": fs.ErrInvalid, "/missing": unix.ENOENT,
		} {
			h.WantError(t, mount.InNamespace(t.Context(), path, func(context.Context) error { return nil }), kind)
		}
	})
}

func TestThreadThatCannotBeFollowedIsRefused(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		other, _ := h.Namespace(t, "mount --make-rprivate /")
		h.In(t, other, func() {
			h.Block(t, unix.EPERM, unix.SYS_SETNS)
			h.WantError(t, mount.UnmountTree(t.Context(), "/r"), unix.EPERM)
		})
		h.WantMounts(t, "/r", "/r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/r")) // at home there is nothing to switch
	})
}

func TestProcessInAChroot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "rbind /proc /jail/proc", "tmpfs /jail/r/v/hidden", "tmpfs /jail/r/v", "tmpfs /jail/r/v/n", "tmpfs /r/v")
		slash, err := os.Open("/")
		h.Must(t, err)
		defer slash.Close()
		h.Must(t, unix.Chroot("/jail"))
		err = mount.UnmountTree(t.Context(), "/r", way)
		h.Must(t, errors.Join(err, slash.Chdir(), unix.Chroot(".")))
		h.WantMounts(t, "/jail/r")
		h.WantMounts(t, "/r", "/r/v")
	})
}

func TestConcurrentCalls(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, fakeDev...)
		var roots []string
		for i := range 12 {
			pod := fmt.Sprint("/r/", i)
			// A second unmount of the cover's path would take the layer that is kept.
			h.Build(t, "tmpfs "+pod, "rbind /out "+pod+"/dev", "bind /kept "+pod+"/v", "private "+pod+"/v", "tmpfs "+pod+"/v")
			roots = append(roots, pod, pod, pod+"/v", "/r")
		}
		keepBinds := mount.Keep(func(m mount.Mount) bool { return m.FSRoot == "/kept" })
		var group sync.WaitGroup
		for _, root := range roots {
			group.Add(1)
			go func() {
				defer group.Done()
				if err := mount.UnmountTree(t.Context(), root, way, keepBinds); err != nil {
					t.Error(err)
				}
			}()
		}
		group.Wait()
		if left := h.Mounts(t, "/r"); len(left) != 24 {
			t.Errorf("left %q, want each pod and its kept bind", left)
		}
		h.WantMounts(t, "/out", "/out", "/out/pts", "/out/pts")
	})
}
