package cleanup_test

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// overlayFrom mounts an overlay with dir as the working directory.
func overlayFrom(t *testing.T, dir, path, options string) {
	t.Helper()
	h.OnOwnThread(t, func() {
		h.Must(t, os.Chdir(dir))
		overlay(t, path, options)
	})
}

// Each of these mounts an overlay on /live that has /store/1/fs as a layer, under no name that leads there.
var disguisedLayers = map[string]func(t *testing.T){
	"through a temporary bind": func(t *testing.T) {
		h.Build(t, "bind /store /tmp/idmapped")
		overlay(t, "/live", "lowerdir=/lower:/tmp/idmapped/1/fs")
		h.Must(t, errors.Join(unix.Unmount("/tmp/idmapped", 0), os.Remove("/tmp/idmapped")))
	},
	"through a temporary bind whose mount point is left": func(t *testing.T) {
		h.Build(t, "bind /store/1/fs /tmp/idmapped")
		overlay(t, "/live", "lowerdir=/lower:/tmp/idmapped")
		h.Must(t, unix.Unmount("/tmp/idmapped", 0))
	},
	"relative to an unrelated directory": func(t *testing.T) {
		h.Build(t, "link /links/X /store/1/fs")
		overlayFrom(t, "/links", "/live", "lowerdir=/lower:X")
	},
	"by descriptor": func(t *testing.T) {
		layer, err := os.Open("/store/1/fs")
		h.Must(t, err)
		defer layer.Close()
		overlayFrom(t, "/proc/self/fd", "/live", fmt.Sprint("lowerdir=/lower:", layer.Fd()))
	},
	"renamed": func(t *testing.T) {
		h.Must(t, os.Rename("/store/1", "/unpacking"))
		overlay(t, "/live", "lowerdir=/lower:/unpacking/fs")
		h.Must(t, os.Rename("/unpacking", "/store/1"))
	},
	"by a container that has ended": func(t *testing.T) {
		h.Build(t, "dir /live", "dir /data", "tmpfs /own", "private /own", "dir /own/store")
		h.Expect("/live")
		_, stop := h.Namespace(t, "mount --bind /store /own/store; mount -t overlay -o userxattr,lowerdir=/lower:/own/store/1/fs overlay /live")
		stop()
	},
}

func TestLayerIsKnownByIdentityAsRoot(t *testing.T) {
	for name, build := range disguisedLayers {
		for what, root := range map[string]string{"the store": "/store", "the layer": "/store/1/fs"} {
			t.Run(name+"/"+what, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.NeedRoot(t, "fanotify")
					h.Build(t, "file /store/1/fs/data", "file /store/2/fs/junk", "file /lower/data")
					build(t)
					h.Must(t, cleanup.Teardown(t.Context(), "/store/2"))
					h.WantGone(t, "/store/2")
					for range 2 {
						err := cleanup.SafeRemoveAll(t.Context(), root)
						h.WantFailures(t, err, "/store/1/fs")
						h.WantText(t, err, "held by mount /live;")
					}
					h.WantFiles(t, "/store/1/fs/data")
					h.Must(t, mount.UnmountTree(t.Context(), "/live", mount.RetryBusy(0))) // the survey has left it idle
					h.Must(t, cleanup.SafeRemoveAll(t.Context(), root))
					h.WantGone(t, root)
				})
			})
		}
	}
}

func TestLayerOfAContainersRootIsKnownByIdentityAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "fanotify")
		h.Build(t, "file /store/1/fs/data", "dir /c/upper", "dir /c/work", "bind /store /tmp/idmapped")
		overlay(t, "/rootfs", "lowerdir=/tmp/idmapped/1/fs,upperdir=/c/upper,workdir=/c/work")
		container, stop := h.Container(t, "/rootfs", "")
		h.Must(t, errors.Join(unix.Unmount("/tmp/idmapped", 0), unix.Unmount("/rootfs", 0)))
		wantStoredIn(t, cleanup.Teardown(t.Context(), "/store"), container, "/store/1/fs")
		stop()
		h.Must(t, cleanup.Teardown(t.Context(), "/store"))
	})
}

// Under a seccomp filter the kernel is not asked, so these go by the paths in the options.
func TestLayerIsFoundByItsSpellingOnEveryKernel(t *testing.T) {
	for name, build := range map[string]func(t *testing.T){
		"relative and read-only": func(t *testing.T) { overlayFrom(t, "/store", "/live", "lowerdir=1/fs:2/fs") },
		"mounted by a container for the host": func(t *testing.T) {
			h.Build(t, "dir /live", "dir /rootfs/out", "file /data/1/fs/lookalike", "file /data/2/fs/lookalike")
			container, _ := h.Container(t, "/rootfs", "", "/store:/data")
			h.In(t, container, func() { overlay(t, "/out", "lowerdir=/data/1/fs:/data/2/fs") })
			h.In(t, container, func() { h.Build(t, "bind /out /copy") })
		},
	} {
		for kernel, restrict := range h.Kernels {
			t.Run(name+"/"+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "file /store/1/fs/data", "file /store/2/fs/data", "file /store/3/fs/junk")
					build(t)
					h.Must(t, restrict())
					h.WantFailures(t, cleanup.Teardown(t.Context(), "/store/2"), "/store/2/fs")
					h.Must(t, cleanup.Teardown(t.Context(), "/store/3"))
				})
			})
		}
	}
}

func TestLinkThatNamesALayerStaysWithIt(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /docker/one/diff/data", "link /docker/l/ONE ../one/diff", "link /docker/l/TWO ../two/diff", "file /lower/data")
				overlay(t, "/live", "lowerdir=/lower:/docker/l/ONE")
				h.Must(t, restrict())
				for range 2 {
					h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/docker"), "/docker/one/diff")
					h.WantEntries(t, "/docker/l", "ONE")
				}
				h.WantFiles(t, "/docker/one/diff/data")
				h.Must(t, unix.Unmount("/live", 0))
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/docker"))
			})
		})
	}
}

// As in kind: the node's root has the host's snapshot 1 as a layer, and the node has a snapshot 1 of its own.
func TestNodeInAContainerDeletesItsOwnUnusedSnapshot(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /store/1/fs/data", "dir /store/7/fs", "dir /store/7/work", "file /volumes/node/1/fs/junk")
				overlay(t, "/node", "lowerdir=/store/1/fs,upperdir=/store/7/fs,workdir=/store/7/work")
				node, _ := h.Container(t, "/node", "", "/volumes/node:/store")
				h.Must(t, restrict())
				h.In(t, node, func() { h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/store/1")) })
				h.WantEntries(t, "/volumes/node")
				h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/store/1"), "/store/1/fs")
			})
		})
	}
}

func TestKernelsAnswerReplacesAWrongGuessAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "fanotify")
		h.Build(t, "file /theirs/1/data", "file /theirs/2/data", "file /ours/2/junk")
		overlayFrom(t, "/theirs", "/live", "lowerdir=1:2")
		h.Must(t, cleanup.Teardown(t.Context(), "/ours"))
		h.WantGone(t, "/ours")
	})
}

// While a descriptor that has listed the overlay is open, the kernel reads no layer for the next listing.
func TestOverlayThatNamesNoLayerDisprovesNone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /store/1/data", "file /lower/other")
		overlay(t, "/live", "lowerdir=/lower:/store/1")
		top, err := os.Open("/live")
		h.Must(t, err)
		defer top.Close()
		_, err = top.Readdirnames(1)
		h.Must(t, err)
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/store"), "/store/1")
	})
}

func TestOverlayOnAHungServerHoldsUpNoDeletionAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /backing/1/data", "file /backing/2/data", "file /lower/data")
		time.Sleep(30 * time.Millisecond) // times of birth tell /store/1 from the layer "1"
		h.Build(t, "file /store/1/fs/data")
		server := fusetest.Mount(t, "/backing", "/share")
		overlayFrom(t, "/share", "/bundle/rootfs", "lowerdir=1:2")
		disguisedLayers["through a temporary bind"](t)
		server.Stall()
		defer server.Resume()
		ctx := h.Deadline(t, time.Minute)
		descriptors := 0
		for i := range 5 {
			h.Build(t, "file /r/junk", "tmpfs /r/v")
			h.Must(t, cleanup.Teardown(ctx, "/r"))
			if i == 0 {
				descriptors = len(h.Descriptors())
			}
		}
		h.Eventually(t, "the later calls to have left nothing behind", func() bool { return len(h.Descriptors()) <= descriptors })
		h.WantFailures(t, cleanup.Teardown(ctx, "/store"), "/store/1/fs")

		// Our blocked read does not keep the overlay busy. But a test that runs outside any host may have
		// asked this overlay too. Its read does keep the overlay busy, and no scan from here can see it.
		if err := cleanup.Teardown(ctx, "/bundle", atOnce); err != nil {
			h.WantError(t, err, unix.EBUSY)
			if holders := h.WantFailures(t, err, "/bundle/rootfs")[0].Holders; len(holders) > 0 {
				t.Fatalf("the overlay is kept busy by %v", holders)
			}
			server.Resume()
			h.Must(t, cleanup.Teardown(ctx, "/bundle"))
		}
	})
}

func TestOwnOverlayWhoseLayerTheUnmountRevealsStopsNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/store/layer/junk", "file /lower/data")
		overlay(t, "/r/rootfs", "lowerdir=/lower:/r/store/layer")
		h.Build(t, "tmpfs /r/store", "file /r/store/layer/other")
		time.Sleep(20 * time.Millisecond) // so that a walk of the root would do for the last look
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r")
	})
}
