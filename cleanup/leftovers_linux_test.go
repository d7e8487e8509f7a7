package cleanup_test

import (
	"context"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// restaged has a layer on /r/v that no unmount can take without taking the one on /stage.
var restaged = []string{"file /r/junk", "tmpfs /stage", "bind /stage /r/v", "tmpfs /stage", "file /stage/precious"}

func wantStageWhole(t *testing.T) {
	t.Helper()
	h.WantMounts(t, "/stage", "/stage", "/stage")
	h.WantFiles(t, "/stage/precious")
}

func wantUntouched(t *testing.T) {
	t.Helper()
	h.WantMounts(t, "/r", "/r/v", "/r/v")
	h.WantFiles(t, "/r/junk")
	wantStageWhole(t)
}

func TestLayerThatCannotBeUnmountedGoesWithItsMountPoint(t *testing.T) {
	for name, call := range map[string]func(context.Context, ...cleanup.Option) error{
		"Teardown": func(ctx context.Context, opts ...cleanup.Option) error { return cleanup.Teardown(ctx, "/r", opts...) },
		"RemoveMountPoint": func(ctx context.Context, opts ...cleanup.Option) error {
			return cleanup.RemoveMountPoint(ctx, "/r/v", opts...)
		},
		"TeardownAll": func(ctx context.Context, opts ...cleanup.Option) error {
			return cleanup.TeardownAll(ctx, []cleanup.Target{{Path: "/r/v"}, {Path: "/r"}}, opts...)
		},
		"wrapped, with a guard": func(ctx context.Context, opts ...cleanup.Option) error {
			wrapped := cleanup.WithUnmount(mount.WithMounter(h.Wrapped{Mounter: mount.System()}))
			return cleanup.Teardown(ctx, "/r", append(opts, wrapped, cleanup.Guard(func(context.Context) error { return nil }))...)
		},
	} {
		for kernel, restrict := range h.Kernels {
			t.Run(name+"/"+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, restaged...)
					h.Must(t, restrict())
					var events h.Events
					h.Must(t, call(t.Context(), cleanup.WithUnmount(events.Option())))
					h.WantGone(t, "/r/v")
					wantStageWhole(t)
					if name != "TeardownAll" { // each of its targets reports them
						events.Want(t, mount.Detached, "/r/v", "/r/v")
						events.Want(t, mount.CopyLeft, "/stage")
					}
					h.Build(t, "bind /stage /later", "tmpfs /stage/new")
					h.WantMounts(t, "/later", "/later", "/later/new") // the host's own propagation is as it was
				})
			})
		}
	}
}

func TestUnmountTreeRefusesThatLayerAndPointsToTeardown(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, restaged...)
		err := mount.UnmountTree(t.Context(), "/r")
		h.WantError(t, err, mount.ErrPropagation)
		h.WantText(t, err, "use Teardown", "!unshare")
		plan, err := cleanup.Preview(t.Context(), "/r")
		if err != nil || len(plan.Refused) > 0 || len(plan.Unmount) != 2 || plan.Entries != 3 {
			t.Errorf("got %+v, %v", plan, err)
		}
		wantUntouched(t)
	})
}

func TestFilesBeneathSuchALayer(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/v/a/written", "file /r/v/b/written", "file /data/precious", "bind /data /r/v/hidden")
		h.Build(t, restaged...)
		h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/r/v"), mount.ErrMountsRemain)
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r")
		h.WantFiles(t, "/data/precious")
		wantStageWhole(t)

		h.Build(t, "file /p/v/written", "tmpfs /second", "bind /second /p/v", "tmpfs /second")
		h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/p/v"), unix.ENOTEMPTY, mount.ErrMountsRemain)
		h.WantMounts(t, "/p", "/p/v", "/p/v")
	})
}

func TestSuchALayerStaysUntilEverythingElseAllowsTheRemoval(t *testing.T) {
	for name, fail := range map[string]func(t *testing.T){
		"it is in use": func(t *testing.T) {
			h.Hold(t, "/r/v/precious")
			err := cleanup.Teardown(t.Context(), "/r", noRetries)
			h.WantError(t, err, unix.EBUSY, mount.ErrMountsRemain)
			if len(h.WantFailures(t, err, "/r/v")[0].Holders) != 1 {
				t.Errorf("no holder in %v", err)
			}
		},
		"its copy in another namespace is in use": func(t *testing.T) {
			h.Namespace(t, "mount --make-rprivate /; cd /r/v")
			h.WantText(t, cleanup.Teardown(t.Context(), "/r", noRetries), "on a copy in namespace")
		},
		"another mount is busy": func(t *testing.T) {
			h.Build(t, "tmpfs /r/busy")
			release := h.Hold(t, "/r/busy")
			h.WantFailures(t, cleanup.Teardown(t.Context(), "/r", noRetries), "/r/busy")
			release()
			h.Must(t, unix.Unmount("/r/busy", 0))
		},
		"the second guard refuses": func(t *testing.T) {
			asked := 0
			h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.Guard(func(context.Context) error {
				if asked++; asked == 2 {
					return os.ErrPermission
				}
				return nil
			})), cleanup.ErrGuardRefused)
		},
		"its mount point is to stay": func(t *testing.T) {
			h.WantError(t, cleanup.Teardown(t.Context(), "/r/v", cleanup.KeepDir()), mount.ErrPropagation)
		},
		"unshare is forbidden": func(t *testing.T) {
			h.Block(t, unix.EPERM, unix.SYS_UNSHARE)
			h.WantError(t, cleanup.Teardown(t.Context(), "/r"), mount.ErrPropagation, mount.ErrMountsRemain, unix.EPERM)
		},
		// In a copy that is still a peer, each unmount would reach the host.
		"mount is forbidden": func(t *testing.T) {
			h.Block(t, unix.EPERM, unix.SYS_MOUNT)
			h.WantError(t, cleanup.Teardown(t.Context(), "/r"), mount.ErrPropagation, mount.ErrMountsRemain, unix.EPERM)
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, restaged...)
				fail(t)
				wantUntouched(t)
			})
		})
	}
}

func TestSuchALayerStaysIfItsRemovalWouldDetachAForeignMount(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /host/r/v", "file /host/r/v/precious", "bind /host /jail", "private /jail")
		h.Build(t, "tmpfs /stage", "bind /stage /jail/r/v", "tmpfs /stage", "file /stage/precious")
		h.WantError(t, cleanup.Teardown(t.Context(), "/jail/r"), mount.ErrMountsRemain)
		h.WantError(t, cleanup.RemoveMountPoint(t.Context(), "/jail/r/v"), mount.ErrMountsRemain)
		h.WantFiles(t, "/host/r/v/precious")
		wantStageWhole(t)
	})
}

func TestDetachTakesSuchALayerThoughItIsInUse(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, restaged...)
		h.Hold(t, "/r/v/precious")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(mount.Detach(mount.AsFallback))))
		h.WantGone(t, "/r")
		wantStageWhole(t)
	})
}

func TestMountThatArrivesOnSuchALayerStays(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, restaged...)
		// The first event comes when the first of two such mount points goes, after every look.
		h.Build(t, "tmpfs /other", "bind /other /r/a", "tmpfs /other")
		err := cleanup.Teardown(t.Context(), "/r", cleanup.OnEvent(func(e cleanup.Event) {
			if e.Path == "/r/a" {
				h.Build(t, "tmpfs /r/v/new")
			}
		}))
		h.WantError(t, err, mount.ErrMountsRemain)
		h.WantMounts(t, "/r", "/r/v", "/r/v", "/r/v/new")
		h.WantFiles(t, "/r/junk")
	})
}

func TestErrorSaysWhetherAStackedMountPointWasDeleted(t *testing.T) {
	for name, obstacle := range map[string][]string{
		"a new mount":       {"tmpfs /r/late"},
		"a dependent mount": {"file /r/source/data", "bind /r/source /elsewhere"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, restaged...)
				err := cleanup.Teardown(t.Context(), "/r", cleanup.OnEvent(func(e cleanup.Event) {
					if e.Path == "/r/v" {
						h.Build(t, obstacle...)
					}
				}))
				h.WantError(t, err, mount.ErrMountsRemain)
				h.WantText(t, err, "so nothing but stacked mount points was deleted")
				h.WantGone(t, "/r/v")
				h.WantFiles(t, "/r/junk")
			})
		})
	}
	t.Run("stopped earlier", func(t *testing.T) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, restaged...)
			h.Build(t, "file /r/source/data", "bind /r/source /elsewhere")
			h.WantText(t, cleanup.Teardown(t.Context(), "/r"), "so nothing was deleted")
			wantUntouched(t)
		})
	})
}

func TestSuchALayerOnANetworkMountIsNotDeletedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "file /share/r/v/precious", "tmpfs /stage", "bind /stage /share/r/v", "tmpfs /stage")
		h.WantError(t, cleanup.Teardown(t.Context(), "/share/r"), cleanup.ErrNetworkFilesystem)
		h.WantFiles(t, "/backing/r/v/precious")
	})
}

func TestRedundantLayersAreUnmountedWithTheirCopies(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /stage", "file /stage/precious", "bind /stage /r/v", "bind /stage /other", "bind /stage /other")
		h.Must(t, mount.UnmountTree(t.Context(), "/r"))
		h.WantMounts(t, "/r")
		h.WantFiles(t, "/stage/precious", "/other/precious")

		// This one is not redundant: it hides a mount.
		h.Build(t, "bind /stage /r/v", "tmpfs /stage/inner", "bind /stage /other")
		h.Must(t, cleanup.Teardown(t.Context(), "/r"))
		h.WantGone(t, "/r")
		if h.MountID("/other/inner") != h.MountID("/other") {
			t.Error("the other path shows a mount that was hidden")
		}
	})
}

func TestRemoveMountPointRefusesAFileThatHasData(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /p/plain", "file /p/beneath", "bind /dev/null /p/beneath", "file /data", "bind /data /p/empty")
		for range 2 {
			for _, path := range []string{"/p/plain", "/p/beneath"} {
				err := cleanup.RemoveMountPoint(t.Context(), path)
				h.WantError(t, err, unix.ENOTEMPTY)
				h.WantText(t, err, "may be the only copy")
			}
		}
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/p/empty"))
		h.WantFiles(t, "/p/plain", "/p/beneath", "/data")
		if mounts := strings.Join(h.Mounts(t, "/p"), " "); mounts != "" {
			t.Errorf("still mounted: %s", mounts)
		}
	})
}
