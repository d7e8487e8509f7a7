package mount_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// long is a deadline that only a hang runs into.
const long = 30 * time.Second

func replaceHungByHealthy(t *testing.T) {
	t.Helper()
	h.Must(t, unix.Unmount("/r/fuse", unix.MNT_DETACH))
	h.Build(t, "tmpfs /r/fuse", "tmpfs /r/fuse/dir/inner")
}

func TestBlockedCallDoesNotHoldUpNewMountsOnItsPathsAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		hungWithInner(t)
		h.Build(t, "link /link /r/fuse/dir")
		roots := []string{"/link/inner", "/r/fuse/dir/inner", "/r"}
		for range 3 {
			for _, root := range roots {
				h.WantError(t, mount.UnmountTree(context.Background(), root, way, mount.StallTimeout(2*short)), mount.ErrInFlight)
			}
		}
		replaceHungByHealthy(t)
		for _, root := range roots {
			h.Build(t, "tmpfs /r/fuse/dir/inner")
			h.Must(t, mount.UnmountTree(h.Deadline(t, long), root, way))
			h.WantMounts(t, "/r/fuse/dir")
		}
	})
}

func TestCallThatIsStillWaitingDoesNotHoldThemUpEitherAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		hungWithInner(t)
		replaced, first := make(chan struct{}), make(chan error)
		blocked, proceed := make(chan struct{}), sync.OnceFunc(func() { close(replaced) })
		defer proceed()
		stop := sync.OnceFunc(func() { close(blocked); <-replaced })
		go func() {
			first <- mount.UnmountTree(h.Deadline(t, long), "/r", way, mount.OnEvent(func(e mount.Event) {
				if e.Kind == mount.InFlight && e.Mount.Path == "/r/fuse/dir/inner" {
					stop()
				}
			}))
		}()
		<-blocked
		replaceHungByHealthy(t)
		proceed()
		h.Must(t, mount.UnmountTree(h.Deadline(t, long), "/r/fuse/dir", way))
		h.Must(t, <-first)
		h.WantMounts(t, "/r")
	})
}

func TestManyMountsInsideHungFUSECostFewThreadsAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server, mounts := fusetest.Mount(t, "/backing", "/r/fuse"), 600
		if testing.Short() {
			mounts = 80
		}
		for i := range mounts {
			h.Build(t, fmt.Sprint("tmpfs /r/fuse/", i))
		}
		h.Build(t, "tmpfs /r/local", "tmpfs /other/v")
		server.Stall()
		threads := h.Threads()
		for range 10 {
			h.WantError(t, mount.UnmountTree(context.Background(), "/r", way, mount.StallTimeout(2*short)), mount.ErrInFlight, mount.ErrMountsRemain)
		}
		if grown := h.Threads() - threads; grown > 20 {
			t.Errorf("%d more threads", grown)
		}
		h.WantMounts(t, "/r/local")
		h.Must(t, mount.UnmountTree(h.Deadline(t, long), "/other", way))
		h.Must(t, mount.UnmountTree(h.Deadline(t, long), "/r", way, mount.RetryBusy(0), mount.Detach(mount.AsFallback)))
		h.WantMounts(t, "/r")
	})
}

// monitorProgram calls statfs for as long as it lives.
var monitorProgram = h.Program{Name: "monitor", Main: func(args []string) error {
	runtime.LockOSThread()
	fmt.Println("ready")
	for fs := new(unix.Statfs_t); ; {
		if err := unix.Statfs(args[0], fs); errors.Is(err, os.ErrPermission) {
			return err
		}
	}
}}

func TestMountThatAMonitorKeepsTouchingIsUnmounted(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /kept /r/v", "private /r/v")
		h.Start(t, monitorProgram.Command(t, "/r/v"))
		rounds := 100
		if testing.Short() {
			rounds = 5
		}
		for range rounds {
			h.Build(t, "tmpfs /r/v")
			h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.Keep(func(m mount.Mount) bool { return m.FSRoot == "/kept" })))
			h.WantMounts(t, "/r", "/r/v")
		}
	})
}
