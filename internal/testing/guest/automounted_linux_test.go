//go:build guest

package guest_test

import (
	"os"
	"sync"
	"testing"
	"time"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// automounted returns a mount that the kernel made by itself, as NFS does for a nested
// export. umount2 takes such a child, or a bind of one, along instead of failing.
func automounted(t *testing.T) string {
	t.Helper()
	h.Mount(t, "debugfs", "/debug", "")
	_, err := os.ReadDir("/debug/tracing")
	h.Must(t, err)
	h.WantMounts(t, "/debug", "/debug", "/debug/tracing")
	return "/debug/tracing"
}

func TestAutomountedChildOfASmallTreeKeepsItsOriginal(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /out", "bind "+automounted(t)+" /out/child", "rbind /out /r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/r"))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/out", "/out", "/out/child")
	})
}

func TestAutomountedChildThatArrivesMidRunKeepsItsOriginal(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		source := automounted(t)
		h.Build(t, "tmpfs /out", "dir /out/child", "bind /out /r/v")
		arrive := sync.OnceFunc(func() { h.Build(t, "bind "+source+" /out/child") })
		afterTheLook := mount.Keep(func(mount.Mount) bool { arrive(); return false })
		h.Must(t, mount.UnmountTree(t.Context(), "/r", afterTheLook))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/out/child", "/out/child")
	})
}

func TestForceSparesTheOriginalsOfAutomountedChildrenAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		source := automounted(t)
		server := fusetest.Mount(t, "/backing", "/r/fuse")
		h.Build(t, "bind "+source+" /out", "private /out", "shared /out", "bind "+source+" /out/events", "rbind /out /r/fuse/dir/v")
		server.Stall()
		_ = mount.UnmountTree(t.Context(), "/r", mount.RetryBusy(0), mount.Force(mount.AsFallback), mount.StallTimeout(5*time.Second))
		h.WantMounts(t, "/out", "/out", "/out/events")
	})
}
