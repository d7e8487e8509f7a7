package cleanup_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

var ignoring = cleanup.IgnoreDependentMounts()

func overlay(t *testing.T, path, options string) {
	t.Helper()
	h.Mount(t, "overlay", path, options+",userxattr")
}

// mountLoop mounts a new filesystem that is stored in the file.
func mountLoop(t *testing.T, fstype, image, path string) {
	t.Helper()
	makeImage(t, fstype, image)
	device, detach := h.Loop(t, image)
	mountDevice(t, device, fstype, path)
	detach() // as after mount -o loop, the device goes with its last mount
}

// Each of these mounts something on /live that is stored in /r, and returns the entries that it needs.
var dependentMounts = map[string]func(t *testing.T) []string{
	"bind": func(t *testing.T) []string {
		h.Build(t, "bind /r/d/src /live")
		return []string{"/r/d/src"}
	},
	"bind through another name of the root": func(t *testing.T) []string {
		h.Build(t, "bind /r /view", "private /view", "bind /view/d/src /live")
		return []string{"/r/d/src"}
	},
	"bind that is hidden": func(t *testing.T) []string {
		h.Build(t, "bind /r/d/src /live", "private /live", "tmpfs /live")
		return []string{"/r/d/src"}
	},
	"upper layer": func(t *testing.T) []string {
		h.Build(t, "dir /lower", "dir /r/upper", "dir /r/work")
		overlay(t, "/live", "lowerdir=/lower,upperdir=/r/upper,workdir=/r/work")
		return []string{"/r/upper", "/r/work"}
	},
	"lower layers with odd names": func(t *testing.T) []string {
		h.Build(t, "dir /lower")
		odd := []string{"/r/a b", "/r/c:d", "/r/e,f", `/r/g\h`}
		for _, dir := range odd {
			h.Mkdir(t, dir)
		}
		overlay(t, "/live", `lowerdir=/lower:/r/a b:/r/c\:d:/r/e\,f:/r/g\\h`)
		return odd
	},
	"layers behind symlinks": func(t *testing.T) []string {
		h.Build(t, "dir /r/one/diff", "dir /r/two", "link /docker/l/X ../../r/one/diff", "link /data /r")
		overlay(t, "/live", "lowerdir=/docker/l/X:/data/two/")
		return []string{"/r/one/diff", "/r/two"}
	},
	"layers that are relative, as containerd gives them": func(t *testing.T) []string {
		h.Build(t, "dir /r/s/1/fs", "dir /r/s/2/fs", "dir /r/s/3/fs", "dir /r/s/3/work")
		h.OnOwnThread(t, func() {
			h.Must(t, os.Chdir("/r/s"))
			overlay(t, "/live", "lowerdir=2/fs:1/fs,upperdir=/r/s/3/fs,workdir=/r/s/3/work")
		})
		return []string{"/r/s/1/fs", "/r/s/2/fs", "/r/s/3/fs", "/r/s/3/work"}
	},
	"bind of an overlay that was unmounted": func(t *testing.T) []string {
		h.Build(t, "dir /lower", "dir /r/layer")
		overlay(t, "/gone", "lowerdir=/lower:/r/layer")
		h.Build(t, "bind /gone /live")
		h.Must(t, unix.Unmount("/gone", 0))
		return []string{"/r/layer"}
	},
	"FUSE that names its source AsRoot": func(t *testing.T) []string {
		h.NeedRoot(t, "FUSE")
		h.Build(t, "file /r/image")
		h.DeadFUSE(t, "/r/image", "/live")
		return []string{"/r/image"}
	},
	"ext4 on a loop device AsRoot": func(t *testing.T) []string {
		mountLoop(t, "ext4", "/r/disk.img", "/live")
		return []string{"/r/disk.img"}
	},
	"btrfs on a loop device AsRoot": func(t *testing.T) []string {
		mountLoop(t, "btrfs", "/r/disk.img", "/live")
		return []string{"/r/disk.img"}
	},
}

func TestNothingThatAMountDependsOnIsDeleted(t *testing.T) {
	ways := map[string]cleanup.Option{"system": cleanup.WithUnmount(), "wrapped": cleanup.WithUnmount(mount.WithMounter(h.Wrapped{Mounter: mount.System()}))}
	for name, build := range dependentMounts {
		for way, with := range ways {
			t.Run(name+"/"+way, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "file /r/junk", "file /other/junk", "tmpfs /r/v")
					needed := build(t)
					wantRefusal := func(err error) {
						t.Helper()
						h.WantError(t, err, cleanup.ErrMountBoundary)
						h.WantFailures(t, err, needed...)
						h.WantText(t, err, "held by mount /live;", "IgnoreDependentMounts")
					}
					plan, err := cleanup.Preview(t.Context(), "/r", with)
					h.Must(t, err)
					wantRefusal(multierr.Combine(plan.Refused...))
					wantRefusal(cleanup.Teardown(t.Context(), "/r", with))
					wantRefusal(cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/other"}, {Path: "/r"}}, with))
					h.WantFiles(t, "/r/junk", "/other/junk")
					h.WantMounts(t, "/r", "/r/v")

					h.Must(t, mount.UnmountTree(t.Context(), "/r"))
					wantRefusal(cleanup.SafeRemoveAll(t.Context(), "/r", with))
					h.WantGone(t, "/r/junk")
					h.Must(t, cleanup.Teardown(t.Context(), "/r", with, cleanup.Keep(needed...)))
					wantRefusal(cleanup.Teardown(t.Context(), "/r", with)) // so they are all there

					h.Must(t, cleanup.Teardown(t.Context(), "/r", with, ignoring))
					h.WantGone(t, "/r")
				})
			})
		}
	}
}

func TestSourceAndItsMountGoInOneCall(t *testing.T) {
	for name, build := range dependentMounts {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/junk")
				build(t)
				h.Must(t, cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/r"}, {Path: "/live"}}))
				h.WantGone(t, "/r", "/live")
			})
		})
	}
}

func TestWhatAKeptMountDependsOnIsKept(t *testing.T) {
	for name, call := range map[string]func(context.Context, string, ...cleanup.Option) error{"Teardown": cleanup.Teardown, "SafeRemoveAll": cleanup.SafeRemoveAll} {
		for option, with := range map[string]cleanup.Option{"by default": cleanup.WithUnmount(), "ignoring others": ignoring} {
			t.Run(name+" "+option, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "file /r/junk", "file /r/src", "bind /r/src /r/kept", "file /r/dir/data", "bind /r/dir /r/k/inner", "bind /r/dir /outside",
						"file /r/layer/data", "dir /lower")
					overlay(t, "/r/k/overlay", "lowerdir=/lower:/r/layer")
					h.Must(t, call(t.Context(), "/r", with, cleanup.Keep("/r/kept", "/r/k")))
					h.WantFiles(t, "/r/src", "/r/dir/data", "/r/layer/data")
					h.WantGone(t, "/r/junk")

					h.Build(t, "file /small/src", "bind /small/src /small/kept") // which a walk finds without the table
					h.Must(t, call(t.Context(), "/small", with, cleanup.Keep("/small/kept")))
					h.WantFiles(t, "/small/src")
				})
			})
		}
	}
}

func TestMountsThatLoseNothingStopNothing(t *testing.T) {
	for name, lines := range map[string][]string{
		"another name of the root":          {"bind /k/r /out"},
		"another name of its parent":        {"bind /k /out"},
		"a single file":                     {"file /k/r/hosts", "bind /k/r/hosts /out/etc/hosts"},
		"a sibling with the same prefix":    {"bind /k/r-backup/d /out"},
		"the same path on another disk":     {"tmpfs /disk", "bind /disk/k/r/d /out"},
		"a directory of a mount that goes":  {"tmpfs /k/r/v", "bind /k/r/v/d /out"},
		"a subPath":                         {"bind /k/r/d /k/r/subpath"},
		"a subPath with a copy":             {"bind /k /out", "bind /k/r/d /k/r/subpath"},
		"a subPath with a copy in a slave":  {"rbind /k /out", "slave /out", "bind /k/r/d /k/r/subpath"},
		"a subPath in a root that is bound": {"bind /k/r /k/r", "bind /k/r/d /k/r/subpath"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, append([]string{"file /k/r/d/junk"}, lines...)...)
				plan, err := cleanup.Preview(t.Context(), "/k/r")
				h.Must(t, errors.Join(append(plan.Refused, err)...))
				if !slices.Equal(plan.Delete, []string{"/k/r"}) {
					t.Errorf("the plan deletes %q", plan.Delete)
				}
				h.Must(t, cleanup.Teardown(t.Context(), "/k/r"))
				h.WantGone(t, "/k/r")
			})
		})
	}
}

func TestBindWhoseSourceWasDeletedDependsOnNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "bind /r/src /live")
		h.Must(t, os.Remove("/r/src"))
		h.Build(t, "file /r/src/deleted/junk")
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r")
	})
}

func TestRootThatIsALayerIsRefusedWhole(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/data", "dir /lower")
		overlay(t, "/live", "lowerdir=/lower:/r")
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r"), "/r")
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/r", cleanup.KeepDir()), "/r")
		h.WantFiles(t, "/r/data")
	})
}

func TestDependentThatArrivesDuringTheCall(t *testing.T) {
	for kernel, restrict := range h.Kernels {
		t.Run(kernel, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Must(t, restrict())
				h.Build(t, "file /r/src/data", "tmpfs /r/v")
				bind := mount.OnEvent(func(mount.Event) { h.Build(t, "bind /r/src /live") })
				h.WantFailures(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(bind)), "/r/src")

				h.Must(t, unix.Unmount("/live", 0))
				asked := 0
				h.WantFailures(t, cleanup.Teardown(t.Context(), "/r", cleanup.Guard(func(context.Context) error {
					if asked++; asked == 2 {
						h.Build(t, "bind /r/src /live")
					}
					return nil
				})), "/r/src")
				h.WantFiles(t, "/r/src/data")
			})
		})
	}
}

// The table has the host's spelling of a layer, and a pod sees the host under /host.
func TestLayerIsFoundFromAPod(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /var/lib", "file /var/lib/k0s/layer/data", "dir /lower", "tmpfs /pod", "private /pod")
		overlay(t, "/run/rootfs", "lowerdir=/lower:/var/lib/k0s/layer")
		h.Build(t, "rbind / /pod/host", "rbind /proc /pod/proc")
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Chroot("/pod"))
			h.WantFailures(t, cleanup.Teardown(t.Context(), "/host/var/lib/k0s"), "/host/var/lib/k0s/layer")
		})
		h.WantFiles(t, "/var/lib/k0s/layer/data")
	})
}

// A node that is a container has a store of its own, whose paths may be those of the host's.
func TestContainersOwnRootDoesNotDependOnALookalike(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /store/1", "dir /store/2/fs", "dir /store/2/work")
		overlay(t, "/node", "lowerdir=/store/1,upperdir=/store/2/fs,workdir=/store/2/work")
		time.Sleep(30 * time.Millisecond) // times of birth go by the clock's ticks
		h.Build(t, "tmpfs /node/store", "dir /node/store/1", "dir /node/store/2/fs", "rbind /proc /node/proc")
		inNode := func() (err error) {
			h.OnOwnThread(t, func() {
				h.Must(t, unix.Chroot("/node"))
				err = cleanup.Teardown(t.Context(), "/store", cleanup.EmptyMountedRoot())
			})
			return err
		}
		h.Must(t, inNode())
		h.WantEntries(t, "/node/store")

		h.Must(t, unix.Unmount("/node/store", 0))
		h.Build(t, "bind /store /node/store") // now it is the host's own
		h.WantFailures(t, inNode(), "/store/1", "/store/2/fs", "/store/2/work")
	})
}

func TestBindIsFoundInAChroot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /jail/r/src/data", "bind /jail/r/src /jail/live", "file /jail/other/junk")
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Chroot("/jail"))
			h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/src")
			h.Must(t, cleanup.Teardown(t.Context(), "/other"))
		})
	})
}

func TestLayerOnAHungNetworkMountHoldsUpNoOtherRootAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		server := fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "dir /backing/layer", "dir /lower", "link /via /share", "file /r/junk")
		overlay(t, "/live", "lowerdir=/lower:/via/layer")
		server.Stall()
		defer server.Resume()
		h.Must(t, cleanup.Teardown(h.Deadline(t, time.Minute), "/r"))
		h.WantGone(t, "/r")
	})
}

func TestSourceFileOfAMountThatStopsTheRemovalStays(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/src", "bind /r/src /r/mounted")
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/r"), "/r/mounted", "/r/src")
		h.WantFiles(t, "/r/src")
	})
}

func TestSourceThatAMountHidesIsForeseen(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/a/src/data", "bind /r/a/src /live", "tmpfs /r/a")
		plan, err := cleanup.Preview(t.Context(), "/r")
		h.Must(t, err)
		h.WantFailures(t, multierr.Combine(plan.Refused...), "/r/a/src")
		h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/a/src")
		h.WantMounts(t, "/r", "/r/a")
	})
}

func TestSourceInAnInnerRootOnAMountThatStays(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/disk", "file /r/disk/kept", "file /r/disk/inner/src/data", "bind /r/disk/inner/src /live")
		err := cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/r"}, {Path: "/r/disk/inner"}}, cleanup.Keep("/r/disk/kept"))
		h.WantFailures(t, err, "/r/disk/inner/src")
		h.WantFiles(t, "/r/disk/inner/src/data")
	})
}

// The kernel names a hidden layer at once. Its path leads there only after the unmount.
func TestLayerThatAMountHides(t *testing.T) {
	for name, lines := range map[string][]string{
		"the root":         {"tmpfs /r"},
		"its store":        {"tmpfs /r/store"},
		"with a lookalike": {"tmpfs /r/store", "file /r/store/layer/other"},
	} {
		for kernel, restrict := range h.Kernels {
			t.Run(name+"/"+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Expect("/r")
					h.Build(t, "file /r/store/layer/data", "file /lower/data")
					overlay(t, "/live", "lowerdir=/lower:/r/store/layer")
					h.Build(t, lines...)
					h.Must(t, restrict())
					time.Sleep(20 * time.Millisecond) // so that a walk of the root would do for the last look
					h.WantFailures(t, cleanup.Teardown(t.Context(), "/r"), "/r/store/layer")
					h.Must(t, mount.UnmountTree(t.Context(), "/r"))
					h.WantMounts(t, "/r")
					h.WantFiles(t, "/r/store/layer/data")
				})
			})
		}
	}
}
