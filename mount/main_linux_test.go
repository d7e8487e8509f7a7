package mount_test

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestMain(m *testing.M) {
	h.Main(m, fusetest.Program, unmountProgram, h.Holder, explainProgram, racerProgram, monitorProgram)
}

// eachWay runs a test with the system's mounter, which may probe and works in
// parallel, and with a wrapper, which reads the table and goes in order.
func eachWay(t *testing.T, test func(t *testing.T, way mount.Option)) {
	t.Helper()
	for name, mounter := range map[string]mount.Mounter{"system": mount.System(), "wrapped": h.Wrapped{Mounter: mount.System()}} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) { test(t, mount.WithMounter(mounter)) })
		})
	}
}

// churn mounts and unmounts the directory /churn until it is stopped.
func churn(t *testing.T, pause time.Duration) func() {
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for ctx.Err() == nil && unix.Mount("tmpfs", "/churn", "tmpfs", 0, "") == nil && unix.Unmount("/churn", unix.MNT_DETACH) == nil {
			time.Sleep(pause)
		}
	}()
	return func() { stop(); <-done }
}
