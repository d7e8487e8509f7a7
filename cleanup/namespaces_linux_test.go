package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

var atOnce = cleanup.WithUnmount(mount.RetryBusy(0))

// removers remove /k/pod/v, or all of /k.
var removers = map[string]func(ctx context.Context, opts ...mount.Option) error{
	"Teardown": func(ctx context.Context, opts ...mount.Option) error {
		return cleanup.Teardown(ctx, "/k", atOnce, cleanup.WithUnmount(opts...))
	},
	"TeardownAll": func(ctx context.Context, opts ...mount.Option) error {
		return cleanup.TeardownAll(ctx, []cleanup.Target{{Path: "/other"}, {Path: "/k"}, {Path: "/k/pod"}}, atOnce, cleanup.WithUnmount(opts...))
	},
	"RemoveMountPoint": func(ctx context.Context, opts ...mount.Option) error {
		return cleanup.RemoveMountPoint(ctx, "/k/pod/v", atOnce, cleanup.WithUnmount(opts...))
	},
	"SafeRemoveAll": func(ctx context.Context, opts ...mount.Option) error {
		return cleanup.SafeRemoveAll(ctx, "/k", cleanup.WithUnmount(opts...))
	},
}

// kubeletsOwn mounts a volume in a namespace of its own, and has a file open there.
const kubeletsOwn = "mount --make-rslave /; mount -t tmpfs v /k/pod/v; exec 3>/k/pod/v/data"

func wantHeldElsewhere(t *testing.T, err error, nsPath string) {
	t.Helper()
	h.WantError(t, err, unix.EBUSY, cleanup.ErrMountBoundary)
	namespace, linkErr := os.Readlink(nsPath)
	h.Must(t, linkErr)
	h.WantText(t, err, namespace, "pass Detach")
	failure := h.WantFailures(t, err, "/k/pod/v")[0]
	if len(failure.Holders) == 0 || failure.Holders[0].Namespace != namespace {
		t.Errorf("got the holders %v", failure.Holders)
	}
}

func TestMountInUseInAnotherNamespaceIsNotDetached(t *testing.T) {
	for name, remove := range removers {
		for kernel, restrict := range h.Kernels {
			t.Run(name+"/"+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "dir /k/pod/v", "file /k/junk", "file /other/junk")
					kubelet, _ := h.Namespace(t, kubeletsOwn)
					h.Must(t, restrict())
					for range 2 {
						wantHeldElsewhere(t, remove(t.Context()), kubelet)
					}
					wantHeldElsewhere(t, cleanup.SafeRemoveAll(t.Context(), "/k/pod/v"), kubelet)
					h.In(t, kubelet, func() { h.WantMounts(t, "/k", "/k/pod/v") })
					if name == "SafeRemoveAll" {
						h.WantGone(t, "/k/junk")
					} else {
						h.WantFiles(t, "/k/junk")
					}
					h.Must(t, remove(t.Context(), mount.Detach(mount.AsFallback)))
					h.WantGone(t, "/k/pod/v")
				})
			})
		}
	}
}

// outOfMemoryProgram is a process of its own, because the test must still be able to read directories.
var outOfMemoryProgram = h.Program{Name: "out-of-memory", Main: func([]string) error {
	if err := h.Filter(unix.SECCOMP_RET_ERRNO|uint32(unix.ENOMEM), unix.SYS_GETDENTS64); err != nil {
		return err
	}
	fmt.Println(cleanup.RemoveMountPoint(context.Background(), "/k/pod/v", atOnce))
	return nil
}}

func TestScanThatRunsOutOfMemoryDetachesNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v")
		kubelet, _ := h.Namespace(t, kubeletsOwn)
		h.WantText(t, h.Printed(t, outOfMemoryProgram.Command(t)), "cannot tell whether a mount on it is in use", unix.ENOMEM.Error())
		h.In(t, kubelet, func() { h.WantMounts(t, "/k", "/k/pod/v") })
	})
}

// A unit with PrivateTmp= has a slave copy of the host's mounts.
func TestUnitWithItsOwnNamespaceLeavesTheHostsBusyVolume(t *testing.T) {
	for _, name := range []string{"Teardown", "TeardownAll", "RemoveMountPoint"} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/pod/v", "tmpfs /k/idle")
				stop := h.Start(t, h.Sleeper("exec 3>/k/pod/v/data"))
				unit, _ := h.Namespace(t, "mount --make-rslave /")
				var err error
				h.In(t, unit, func() { err = removers[name](t.Context()) })
				wantHeldElsewhere(t, err, "/proc/thread-self/ns/mnt")
				h.WantMounts(t, "/k/pod", "/k/pod/v")

				stop()
				h.In(t, unit, func() { h.Must(t, removers[name](t.Context())) })
				h.WantMounts(t, "/k/pod")
			})
		})
	}
}

func TestEveryKindOfEntryInUseElsewhereStays(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/hosts", "file /k/full/beneath", "dir /k/outer", "dir /k/idle", "dir /k/passed", "file /source", "dir /view")
		h.Namespace(t, `mount --make-rslave /
			mount --bind /source /k/hosts; exec 3</k/hosts
			mount -t tmpfs v /k/outer; mkdir /k/outer/inner; mount -t tmpfs v /k/outer/inner; exec 4>/k/outer/inner/f
			mount -t tmpfs v /k/idle
			mount -t tmpfs v /k/passed; exec 5>/k/passed/f
			mount --bind /k /view; mount -t tmpfs v /view/full; cd /view/full`)
		keep := cleanup.Keep("/k/passed/missing")
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/k", atOnce, keep), "/k/full", "/k/hosts", "/k/outer")
		err := cleanup.SafeRemoveAll(t.Context(), "/k", keep)
		h.WantFailures(t, err, "/k/full", "/k/hosts", "/k/outer", "/k/passed")
		h.WantEntries(t, "/k", "full", "hosts", "outer", "passed")
	})
}

func TestIdleAndStaleCopiesGoWithTheirMountPoints(t *testing.T) {
	for name, remove := range removers {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/pod/v")
				leaky, _ := h.Namespace(t, "mount --make-rprivate /; cd /k")
				h.Must(t, unix.Unmount("/k/pod/v", 0))
				h.Must(t, remove(t.Context()))
				h.In(t, leaky, func() { h.WantMounts(t, "/k") })
			})
		})
	}
}

func TestHolderElsewhereGetsTheRetryBudget(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v")
		_, stop := h.Namespace(t, kubeletsOwn)
		err := cleanup.Teardown(h.Deadline(t, 3*time.Second), "/k", cleanup.WithUnmount(mount.RetryBusy(time.Hour)))
		h.WantError(t, err, context.DeadlineExceeded)

		defer time.AfterFunc(200*time.Millisecond, stop).Stop()
		h.Must(t, cleanup.Teardown(t.Context(), "/k", cleanup.WithUnmount(mount.RetryBusy(time.Hour))))
	})
}

func TestNamespaceOfOneThreadIsSeen(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v")
		mounted, done := make(chan struct{}), make(chan struct{})
		defer close(done)
		go h.OnOwnThread(t, func() {
			if err := errors.Join(unix.Unshare(unix.CLONE_NEWNS), unix.Mount("", "/", "", unix.MS_SLAVE, ""),
				unix.Mount("v", "/k/pod/v", "tmpfs", 0, ""), unix.Chdir("/k/pod/v")); err != nil {
				t.Error(err)
			}
			close(mounted)
			<-done
		})
		<-mounted
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/k"), "/k/pod/v")
	})
}

func TestVolumesHiddenBeneathTheRootsDiskAreNamed(t *testing.T) {
	for name, with := range map[string]cleanup.Option{"by default": atOnce, "ignoring dependents": ignoring} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/pods/v", "tmpfs /k/pods/v/inner", "tmpfs /k", "tmpfs /k/on-the-first", "tmpfs /k", "file /k/junk")
				hidden := []string{"/k/on-the-first", "/k/pods/v"}
				plan, err := cleanup.Preview(t.Context(), "/k", with, cleanup.EmptyMountedRoot())
				h.Must(t, err)
				h.WantFailures(t, multierr.Combine(plan.Refused...), hidden...)
				err = cleanup.Teardown(t.Context(), "/k", with, cleanup.EmptyMountedRoot())
				h.WantError(t, err, mount.ErrMountsRemain)
				h.WantFailures(t, err, hidden...)
				h.WantFiles(t, "/k/junk")

				h.Must(t, cleanup.Teardown(t.Context(), "/k", with, cleanup.EmptyMountedRoot(), cleanup.Keep(hidden...)))
				h.WantEntries(t, "/k")

				// The hidden copies of a root that is bound on itself go anyway.
				h.Build(t, "bind /self /self", "tmpfs /self/pods/v", "tmpfs /self/pods/v/inner")
				h.Must(t, cleanup.Teardown(t.Context(), "/self", with, cleanup.EmptyMountedRoot()))
				h.WantMounts(t, "/self", "/self")
			})
		})
	}
}

func TestChrootedThreadHidesNoMountOfItsNamespace(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v", "dir /jail")
		kubelet, _ := h.Namespace(t, kubeletsOwn)
		jailed, done := make(chan error), make(chan struct{})
		defer close(done)
		go h.In(t, kubelet, func() { // the scan comes to our own threads first
			jailed <- unix.Chroot("/jail")
			<-done
		})
		h.Must(t, <-jailed)
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/k"), "/k/pod/v")
	})
}

func TestOuterRootsDetachSparesAnInnerRootThatForbidsIt(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v")
		kubelet, _ := h.Namespace(t, kubeletsOwn)
		never := []cleanup.Option{cleanup.WithUnmount(mount.Detach(mount.Never))}
		targets := []cleanup.Target{{Path: "/k"}, {Path: "/k/pod", Options: never}}
		wantHeldElsewhere(t, cleanup.TeardownAll(t.Context(), targets, atOnce, cleanup.WithUnmount(mount.Detach(mount.AsFallback))), kubelet)
		h.WantEntries(t, "/k/pod", "v")
	})
}
