package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// wantStoredIn checks that err refuses these entries for the sake of mounts in the namespace.
func wantStoredIn(t *testing.T, err error, nsPath string, entries ...string) {
	t.Helper()
	namespace, linkErr := os.Readlink(nsPath)
	h.Must(t, linkErr)
	h.WantError(t, err, unix.EBUSY, cleanup.ErrMountBoundary)
	for _, failure := range h.WantFailures(t, err, entries...) {
		h.WantText(t, failure, namespace, "IgnoreDependentMounts")
	}
}

func TestRunningPodKeepsItsEmptyDir(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				const scratch = "/k/pod/volumes/scratch"
				h.Build(t, "file "+scratch+"/data", "tmpfs /k/pod/volumes/secret", "file /k/pod/etc-hosts", "file /k/ended/junk")
				pod, stop := h.Container(t, "/rootfs", "", scratch+":/data", "/k/pod/volumes/secret:/secret", "/k/pod/etc-hosts:/etc/hosts")
				h.Must(t, restrict())

				plan, err := cleanup.Preview(t.Context(), "/k/pod")
				h.Must(t, err)
				wantStoredIn(t, multierr.Combine(plan.Refused...), pod, scratch)
				err = cleanup.Teardown(t.Context(), "/k/pod")
				wantStoredIn(t, err, pod, scratch)
				h.WantError(t, err, mount.ErrMountsRemain)
				h.WantMounts(t, "/k", "/k/pod/volumes/secret")
				h.Must(t, cleanup.Teardown(t.Context(), "/k/ended"))

				h.Must(t, cleanup.Teardown(t.Context(), "/k/pod", cleanup.Keep(scratch)))
				wantStoredIn(t, cleanup.SafeRemoveAll(t.Context(), "/k/pod"), pod, scratch)
				h.WantFiles(t, scratch+"/data")
				stop()
				h.Must(t, cleanup.Teardown(t.Context(), "/k/pod"))
			})
		})
	}
}

func TestRunningContainerKeepsItsImageAndItsHostsOverlay(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /store/image/program", "dir /store/c/upper", "dir /store/c/work")
				overlay(t, "/store/c/merged", "lowerdir=/store/image,upperdir=/store/c/upper,workdir=/store/c/work")
				container, _ := h.Container(t, "/store/c/merged", "exec 3>/database")
				h.Must(t, restrict())
				reset := func(opts ...cleanup.Option) error {
					return cleanup.Teardown(t.Context(), "/store", append(opts, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())...)
				}
				wantStoredIn(t, reset(), container, "/store/image", "/store/c/upper", "/store/c/work")
				h.WantMounts(t, "/store", "/store/c/merged")

				h.Must(t, mount.UnmountTree(t.Context(), "/store"))
				h.WantMounts(t, "/store")
				wantStoredIn(t, reset(), container, "/store/image", "/store/c/upper", "/store/c/work")
				h.WantFiles(t, "/store/image/program")
				h.Must(t, reset(ignoring))
				h.WantEntries(t, "/store")
			})
		})
	}
}

func TestContainerThatStartsDuringTheUnmountKeepsItsFiles(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/scratch/data", "tmpfs /k/v")
		var pod string
		start := mount.OnEvent(func(mount.Event) { pod, _ = h.Container(t, "/rootfs", "", "/k/scratch:/data") })
		err := cleanup.Teardown(t.Context(), "/k", cleanup.WithUnmount(start))
		wantStoredIn(t, err, pod, "/k/scratch")
	})
}

func TestBindOfTheWholeRootCountsWhileAnotherProcessUsesIt(t *testing.T) {
	for name, use := range map[string]func(t *testing.T) (stop func()){
		"on the host": func(t *testing.T) func() { return h.Start(t, h.Sleeper("exec 3</pod/target/data")) },
		"in a container": func(t *testing.T) func() {
			_, stop := h.Container(t, "/rootfs", "exec 3</data/data", "/pod/target:/data")
			return stop
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /volumes/v/data", "bind /volumes/v /pod/target")
				stop := use(t)
				for _, remove := range []func(context.Context, string, ...cleanup.Option) error{cleanup.SafeRemoveAll, cleanup.Teardown} {
					err := remove(t.Context(), "/volumes/v")
					h.WantFailures(t, err, "/volumes/v")
					h.WantText(t, err, "(open file", "IgnoreDependentMounts")
				}
				h.WantFiles(t, "/volumes/v/data")
				stop()

				h.Hold(t, "/pod/target/data") // the caller knows of its own files
				h.Container(t, "/idle", "", "/pod/target:/data")
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/volumes/v"))
			})
		})
	}
}

func TestDiskThatIsEmptiedIsNoBindOfItself(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /k", "file /k/junk")
		h.Start(t, h.Sleeper("cd /k"))
		h.Namespace(t, "mount --make-rslave /; cd /k")
		h.Must(t, cleanup.Teardown(t.Context(), "/k", cleanup.EmptyMountedRoot()))
		h.WantEntries(t, "/k")
	})
}

func TestMountInAnotherNamespaceCountsByItsKind(t *testing.T) {
	const bind = "mount --bind /r/src /live; "
	for name, c := range map[string]struct {
		script string
		counts bool
	}{
		"a service's, idle":             {"mount --make-rslave /; " + bind, false},
		"a service's, read":             {"mount --make-rslave /; " + bind + "exec 3</live/data", true},
		"a stale copy, read":            {"mount --make-rprivate /; " + bind + "exec 3</live/data", false},
		"a stale copy, written":         {"mount --make-rprivate /; " + bind + "exec 3>>/live/data", true},
		"a stale copy, with a shell in": {"mount --make-rprivate /; " + bind + "cd /live", true},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/src/data", "dir /live")
				other, stop := h.Namespace(t, c.script)
				if c.counts {
					wantStoredIn(t, cleanup.Teardown(t.Context(), "/r"), other, "/r/src")
					h.WantFiles(t, "/r/src/data")
					stop()
				}
				h.Must(t, cleanup.Teardown(t.Context(), "/r"))
				h.WantGone(t, "/r")
			})
		})
	}
}

func TestHostsMountCountsFromAUnitThatLacksIt(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		unit, _ := h.Namespace(t, "mount --make-rprivate /")
		h.Build(t, "file /r/src/data", "bind /r/src /live", "file /r/d/junk", "bind /r/d /r/subpath")
		tearDown := func(opts ...cleanup.Option) (err error) {
			h.In(t, unit, func() { err = cleanup.Teardown(t.Context(), "/r", opts...) })
			return err
		}
		wantStoredIn(t, tearDown(), "/proc/thread-self/ns/mnt", "/r/src")
		h.Must(t, unix.Unmount("/live", 0))

		// The idle subPath goes with its mount point. If that is kept, so is its source.
		h.Must(t, tearDown(cleanup.Keep("/r/subpath")))
		h.WantFiles(t, "/r/d/junk")
		h.WantGone(t, "/r/src")
		h.Must(t, tearDown())
	})
}

func TestHostsMountIsNoStaleCopyEvenWithAPrivateParent(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /disk", "private /disk", "tmpfs /disk/v", "file /disk/v/data")
		stop := h.Start(t, h.Sleeper("exec 3</disk/v/data"))
		unit, _ := h.Namespace(t, "")
		h.In(t, unit, func() { h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/disk/v", atOnce), unix.EBUSY) })
		h.WantFiles(t, "/disk/v/data")
		stop()
		h.In(t, unit, func() { h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/disk/v", atOnce)) })
	})
}

func TestSourceOfABusyMountOnAnEntryStaysWithIt(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/src/data", "dir /r/subpath", "file /r/junk")
		// The bind's parent is private, but that is inside a mount which is no stale copy.
		h.Namespace(t, `mount --make-rslave /; mount -t tmpfs v /r/subpath
			mkdir /r/subpath/inner; mount --bind /r/src /r/subpath/inner; exec 3</r/subpath/inner/data`)
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r"), "/r/src", "/r/subpath")
		h.WantFiles(t, "/r/src/data")
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.WithUnmount(mount.Detach(mount.AsFallback))))
	})
}

func TestAgentWithAStaleCopyStopsTheRemovalOnlyByWriting(t *testing.T) {
	const copied = "/host/k/pod/v"
	for name, remove := range removers {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/pod/v", "file /k/pod/v/f")
				h.Container(t, "/reader", "exec 3<"+copied+"/f", "/:/host")
				writer, stopWriter := h.Container(t, "/writer", "exec 3>>"+copied+"/f", "/:/host")
				shell, stopShell := h.Container(t, "/shell", "cd "+copied, "/:/host")
				mapping := h.Holder.Command(t, "map-to-write", "/k/pod/v")
				mapping.SysProcAttr = &unix.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
				stopMapping := h.Start(t, mapping)
				reading := h.Holder.Command(t, "map", "/k/pod/v")
				reading.SysProcAttr = mapping.SysProcAttr
				h.Start(t, reading)
				h.Must(t, unix.Unmount("/k/pod/v", 0))

				wantHeldElsewhere(t, remove(t.Context()), writer)
				stopWriter()
				wantHeldElsewhere(t, remove(t.Context()), shell)
				stopShell()
				h.WantText(t, remove(t.Context()), "(mapping")
				stopMapping()
				h.Must(t, remove(t.Context()))
				h.WantGone(t, "/k/pod/v")
			})
		})
	}
}

func TestContainersThatLoseNothingStopNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/pod/image/f", "dir /k/pod/upper", "dir /k/pod/work", "file /k/pod/d/f", "bind /k/pod/d /k/pod/subpath", "file /k/pod/hosts")
		overlay(t, "/run/merged", "lowerdir=/k/pod/image,upperdir=/k/pod/upper,workdir=/k/pod/work")
		h.Container(t, "/agent", "exec 3</host/run/merged/f 4</host/k/pod/subpath/f", "/:/host")
		h.Container(t, "/parent", "cd /pods", "/k:/pods")
		h.Container(t, "/file", "exec 3>>/etc/hosts", "/k/pod/hosts:/etc/hosts", "/k/pod/hosts:/k/pod/hosts")
		h.Must(t, unix.Unmount("/run/merged", 0))
		plan, err := cleanup.Preview(t.Context(), "/k/pod")
		h.Must(t, errors.Join(append(plan.Refused, err)...))
		if !slices.Equal(plan.Delete, []string{"/k/pod"}) {
			t.Errorf("the plan deletes %q", plan.Delete)
		}
		h.Must(t, cleanup.Teardown(t.Context(), "/k/pod"))
		h.WantGone(t, "/k/pod")
	})
}

// The upper bind on /r/v is copied onto /data, and the driver's namespace has both. Its unmount takes all four.
func TestHostsCopyThatTheUnmountTakesStopsNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/src/junk", "dir /r/v", "dir /data")
		h.Expect("/r", "/data")
		h.Bind(t, "/data", "/r/v", 0)
		h.Bind(t, "/r/src", "/r/v", 0)
		driver, _ := h.Namespace(t, "true")
		h.WantMounts(t, "/data", "/data")
		h.In(t, driver, func() { h.Must(t, cleanup.Teardown(t.Context(), "/r")) })
		h.WantGone(t, "/r")
	})
}

func TestCallsThatShareASurveyEachGetTheirOwnAnswer(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		pods := 6 + scaled(60)
		pod := func(i int) string { return fmt.Sprint("/k/", i) }
		h.Build(t, "file /lower/data")
		for i := range pods {
			h.Build(t, "file "+pod(i)+"/used/data", "tmpfs "+pod(i)+"/v")
			switch i % 3 {
			case 1:
				h.Container(t, fmt.Sprint("/rootfs/", i), "", pod(i)+"/used:/data")
			case 2:
				overlay(t, fmt.Sprint("/live/", i), "lowerdir=/lower:"+pod(i)+"/used")
			}
		}
		errs := make([]error, 2*pods)
		var calls sync.WaitGroup
		for i := range errs {
			calls.Add(1)
			go func() {
				defer calls.Done()
				errs[i] = cleanup.Teardown(t.Context(), pod(i%pods))
			}()
		}
		calls.Wait()
		for i, err := range errs {
			if i%pods%3 == 0 {
				h.Must(t, err)
				h.WantGone(t, pod(i%pods))
			} else {
				h.WantFailures(t, err, pod(i%pods)+"/used")
				h.WantFiles(t, pod(i%pods)+"/used/data")
			}
		}
	})
}

func TestVolumeThatIsAlsoAnInnerRootIsStillInTheOuterOne(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/scratch/data")
		pod, stop := h.Container(t, "/rootfs", "", "/k/scratch:/data")
		targets := []cleanup.Target{{Path: "/k"}, {Path: "/k/scratch"}}
		wantStoredIn(t, cleanup.TeardownAll(t.Context(), targets), pod, "/k/scratch")
		stop()
		h.Must(t, cleanup.TeardownAll(t.Context(), targets))
	})
}
