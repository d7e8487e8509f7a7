package driver_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// onEachNode runs a test for each place of the kubelet's directory and each of the calls, on
// one throwaway host.
func onEachNode(t *testing.T, p pod, calls []string, test func(t *testing.T, driver *container, call string)) {
	t.Helper()
	h.Run(t, func(t *testing.T) {
		for i, dir := range kubeletDirs {
			for j, call := range calls {
				if testing.Short() && j != i%len(calls) {
					continue
				}
				remove, driver := buildNode(t, dir.layout), startContainer(t, p)
				test(t, driver, call)
				if t.Failed() {
					t.Fatalf("with %s, and the kubelet's directory %s", call, dir.name)
				}
				driver.stop()
				remove()
			}
		}
	})
}

var (
	usualPod   = pod{Volumes: []string{kubelet}}
	hostPIDPod = pod{Volumes: []string{kubelet}, HostPID: true}
	dropIns    = []string{dropIn, dropInWithForce, dropInOwnMounter}
	allCalls   = []string{removeMountPoint, teardown, dropIn, dropInWithForce, dropInOwnMounter}
)

func publish(driver *container, source string, pods ...int) {
	driver.t.Helper()
	for _, pod := range pods {
		driver.must("bind", target(pod), source)
	}
}

func wantShown(t *testing.T, name string, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if got := shows(path); got != name {
			t.Errorf("%s shows %q, want %q", path, got, name)
		}
	}
}

func wantCleared(t *testing.T, driver *container, call string, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if r := driver.ask(call, path, ""); r.Error != "" || !isGone(t, path) {
			t.Errorf("%s: got %q, and the host has %q", path, r.Error, mountsOf(t, path))
		}
	}
}

func TestTargetThatWasPublishedTwiceGoesAfterARestart(t *testing.T) {
	onEachNode(t, usualPod, allCalls, func(t *testing.T, driver *container, call string) {
		driver.must("tmpfs", staging, "first")
		publish(driver, staging, 0, 1, 0)
		driver.restart()
		wantCleared(t, driver, call, target(0))
		wantShown(t, "first", staging, target(1))
		wantCleared(t, driver, call, target(1), staging)
	})
}

func TestOthersKeepAFilesystemThatWasStagedLater(t *testing.T) {
	for _, stager := range []string{"driver", "host"} {
		t.Run(stager, func(t *testing.T) {
			onEachNode(t, usualPod, allCalls, func(t *testing.T, driver *container, call string) {
				driver.must("tmpfs", staging, "first")
				publish(driver, staging, 0, 1)
				if stager == "host" {
					h.Must(t, mountFilesystem(staging, "second"))
				} else {
					driver.must("tmpfs", staging, "second")
				}
				wantCleared(t, driver, call, target(0))
				wantShown(t, "second", staging, target(1))
				wantCleared(t, driver, call, target(1))
				wantShown(t, "second", staging)
				wantCleared(t, driver, call, staging)
			})
		})
	}
}

func TestOtherPodKeepsItsVolumeAfterAFUSERestartAsRoot(t *testing.T) {
	const fuse = kubelet + "/plugins/fuse"
	for deleted := range 2 {
		t.Run(fmt.Sprint("pod ", deleted), func(t *testing.T) {
			onEachNode(t, usualPod, allCalls, func(t *testing.T, driver *container, call string) {
				h.Must(t, errors.Join(os.MkdirAll("/backing/dir", 0o755), os.WriteFile("/backing/dir/data", []byte("served"), 0o644)))
				first := fusetest.Mount(t, "/backing", fuse)
				publish(driver, fuse+"/dir", 0, 1)
				first.Kill()
				h.Must(t, unix.Unmount(fuse, unix.MNT_DETACH))
				defer fusetest.Mount(t, "/backing", fuse).Kill()
				publish(driver, fuse+"/dir", 0, 1)

				wantCleared(t, driver, call, target(deleted))
				wantShown(t, "served", fuse+"/dir", target(1-deleted))
				wantCleared(t, driver, call, target(1-deleted))
				wantShown(t, "served", fuse+"/dir")
			})
		})
	}
}

func TestHostKeepsWhatItMountedOverASourceOutOfSight(t *testing.T) {
	onEachNode(t, usualPod, allCalls, func(t *testing.T, driver *container, call string) {
		const source = arena + "/data/vol"
		h.Build(t, "bind "+source+" "+target(0))
		h.Must(t, mountFilesystem(source, "the host's"))
		wantCleared(t, driver, call, target(0))
		wantShown(t, "the host's", source)
	})
}

func bindSourceWithSubmount(t *testing.T) (submount string) {
	t.Helper()
	const source = arena + "/data/vol"
	h.Must(t, mountFilesystem(source+"/inner", "the host's"))
	h.Build(t, "rbind "+source+" "+target(0))
	return source + "/inner"
}

func TestHostKeepsTheSubmountOfASourceOutOfSight(t *testing.T) {
	onEachNode(t, usualPod, []string{removeMountPoint}, func(t *testing.T, driver *container, call string) {
		submount := bindSourceWithSubmount(t)
		wantCleared(t, driver, call, target(0))
		wantShown(t, "the host's", submount)
	})
}

func TestDropInsRefuseAMountInside(t *testing.T) {
	onEachNode(t, usualPod, dropIns, func(t *testing.T, driver *container, call string) {
		bindSourceWithSubmount(t)
		h.Build(t, "link "+kubelet+"/link "+target(0))
		before := fmt.Sprint(h.Mounts(t, arena))
		for _, path := range []string{target(0), kubelet + "/link"} {
			if r := driver.ask(call, path, ""); !r.Busy || !strings.Contains(r.Error, `"`+target(0)+`/inner"`) {
				t.Errorf("%s: got %q", path, r.Error)
			}
		}
		if after := fmt.Sprint(h.Mounts(t, arena)); after != before {
			t.Errorf("%s became %s", before, after)
		}
		wantShown(t, "+the host's", kubelet+"/link")
	})
}

// wantHeld calls twice, since the first call may take what the container sees of the target.
func wantHeld(t *testing.T, driver *container, call, file string) {
	t.Helper()
	release := h.Hold(t, file)
	for range 2 {
		if r := driver.ask(call, target(0), ""); !r.Busy || !strings.Contains(r.Error, "held by PID 1 ") {
			t.Errorf("got %q", r.Error)
		}
	}
	if _, err := os.Stat(file); err != nil {
		t.Error(err)
	}
	release()
	wantCleared(t, driver, call, target(0))
}

func TestRemovalNeverDetachesTheHostsCopyWhileItIsInUse(t *testing.T) {
	for _, file := range []string{"data", "inner/data"} {
		t.Run("behind a make-rslave/"+file, func(t *testing.T) {
			onEachNode(t, hostPIDPod, []string{removeMountPoint}, func(t *testing.T, driver *container, call string) {
				driver.must("tmpfs", staging, "first")
				publish(driver, staging, 0)
				driver.must("tmpfs", target(0)+"/inner", "inner")
				wantHeld(t, driver, call, target(0)+"/"+file)
			})
		})
	}
	t.Run("in a stack", func(t *testing.T) {
		onEachNode(t, hostPIDPod, []string{removeMountPoint, teardown}, func(t *testing.T, driver *container, call string) {
			driver.must("tmpfs", staging, "first")
			publish(driver, staging, 0)
			driver.must("tmpfs", staging, "second")
			wantHeld(t, driver, call, target(0)+"/data")
		})
	})
}

func TestIdleTargetGoesThoughAnotherPodUsesItsCopyOfTheLayer(t *testing.T) {
	onEachNode(t, hostPIDPod, []string{removeMountPoint, teardown}, func(t *testing.T, driver *container, call string) {
		driver.must("tmpfs", staging, "first")
		publish(driver, staging, 0, 1, 0)
		defer h.Hold(t, target(1)+"/data")()
		wantCleared(t, driver, call, target(0))
		wantShown(t, "first", staging, target(1))
	})
}
