package cleanup_test

import (
	"errors"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

var boundFromADisk = []string{"tmpfs /disk", "bind /disk/kubelet /r", "file /r/junk"}

func TestRemoveMountPointNeverTakesItsBindForADataDisk(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "bind /srv/source /pod/subpath", "tmpfs /srv/source/late", "tmpfs /pod/subpath/container")
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/pod/subpath"))
		h.WantGone(t, "/pod/subpath")
		h.WantMounts(t, "/srv", "/srv/source/container", "/srv/source/late")
	})
}

func TestOneCallFinishesUnderARootBoundFromADisk(t *testing.T) {
	for name, c := range map[string]struct {
		call func(*testing.T) error
		gone string
	}{
		"emptied": {func(t *testing.T) error { return cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot()) }, "/r/junk"},
		"emptied lazily": {func(t *testing.T) error {
			return cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot(), cleanup.WithUnmount(mount.Detach(mount.FromStart)))
		}, "/r/junk"},
		"emptied strictly": {func(t *testing.T) error {
			return cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot(), cleanup.WithUnmount(mount.StrictIsolation()))
		}, "/r/junk"},
		"by the other name": {func(t *testing.T) error { return cleanup.Teardown(t.Context(), "/disk/kubelet", cleanup.KeepDir()) }, "/r/junk"},
		"one pod":           {func(t *testing.T) error { return cleanup.Teardown(t.Context(), "/r/pod") }, "/r/pod"},
		"one by one": {func(t *testing.T) error {
			return errors.Join(cleanup.RemoveMountPoint(t.Context(), "/r/pod/subpath"), cleanup.RemoveMountPoint(t.Context(), "/r/pod/dev"))
		}, "/r/pod/dev"},
	} {
		t.Run(name, func(t *testing.T) {
			for kernel, restrict := range h.Kernels {
				t.Run(kernel, func(t *testing.T) {
					h.Run(t, func(t *testing.T) {
						h.Build(t, boundFromADisk...)
						h.Build(t, "bind /srv/source /r/pod/subpath", "tmpfs /srv/source/late", "rbind /dev /r/pod/dev")
						h.Must(t, restrict())
						h.Must(t, c.call(t))
						h.WantGone(t, c.gone, "/r/pod/subpath")
						h.WantMounts(t, "/disk", "/disk")
						h.WantMounts(t, "/srv", "/srv/source/late")
					})
				})
			}
		})
	}
}

func TestCopyThatAKilledRunStrandedGoesToo(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, boundFromADisk...)
		h.Build(t, "rbind /dev /r/dev")
		h.Must(t, errors.Join(unix.Mount("", "/r/dev", "", unix.MS_REC|unix.MS_SLAVE, ""), unix.Unmount("/r/dev", unix.MNT_DETACH)))
		h.WantMounts(t, "/r", "/r")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot()))
		h.WantEntries(t, "/r")
		h.WantMounts(t, "/disk", "/disk")
	})
}

func TestKeptPathIsKeptByItsOtherNameToo(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, boundFromADisk...)
		h.Build(t, "tmpfs /r/kept", "bind /disk/kubelet /view", "private /view", "tmpfs /view/also/v", "tmpfs /view/gone")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot(), cleanup.Keep("/r/kept", "/r/also")))
		h.WantEntries(t, "/r", "also", "kept")
		h.WantMounts(t, "/disk", "/disk", "/disk/kubelet/kept")
		h.WantMounts(t, "/view", "/view", "/view/also/v")
	})
}

func TestMountThatHasToStayIsNamedBeforeAnythingIsDeleted(t *testing.T) {
	for name, c := range map[string]struct {
		layout []string
		stays  string
	}{
		"hidden by the root's own bind": {[]string{"bind /r /r", "rbind /dev /r/v"}, "/r/v"},
		"in a hidden view":              {[]string{"bind /r /top/view", "private /top/view", "tmpfs /top/view/v", "tmpfs /top"}, "/top/view/v"},
		"on a file":                     {[]string{"file /r/v", "bind /r /top/view", "private /top/view", "bind /dev/null /top/view/v", "tmpfs /top"}, "/top/view/v"},
		"older than the bind":           {[]string{"tmpfs /disk/kubelet/v", "bind /disk/kubelet /r"}, "/disk/kubelet/v"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, append(c.layout, "file /r/junk")...)
				for range 2 { // the second time nothing shows under the root's own path
					plan, err := cleanup.Preview(t.Context(), "/r", cleanup.EmptyMountedRoot())
					if err != nil || len(plan.Refused) != 1 || len(plan.Delete) > 0 {
						t.Fatalf("previewed %+v, %v", plan, err)
					}
					err = cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot())
					h.WantError(t, err, mount.ErrMountsRemain, cleanup.ErrMountBoundary, unix.EBUSY)
					if h.WantFailures(t, err, "/r/v"); !strings.Contains(err.Error(), `of "`+c.stays+`"`) {
						t.Errorf("got %v", err)
					}
					h.WantFiles(t, "/r/junk")
				}
				h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyMountedRoot(), cleanup.Keep("/r/v")))
				h.WantEntries(t, "/r", "v")
			})
		})
	}
}
