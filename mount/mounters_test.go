package mount_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// methods is a mounter that == cannot compare.
type methods struct {
	list      func(context.Context, mount.Query) ([]mount.Mount, error)
	unmount   func(context.Context, mount.Mount, mount.Mode) error
	makeSlave func(context.Context, mount.Mount) error
}

func methodsOf(m mount.Mounter) methods { return methods{m.List, m.Unmount, m.MakeSlave} }

func (m methods) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	return m.list(ctx, q)
}

func (m methods) Unmount(ctx context.Context, target mount.Mount, mode mount.Mode) error {
	return m.unmount(ctx, target, mode)
}

func (m methods) MakeSlave(ctx context.Context, target mount.Mount) error {
	return m.makeSlave(ctx, target)
}

func TestFakesMadeOfMethodValuesAreToldApart(t *testing.T) {
	hanging, healthy := mounttest.New(r+"/v"), mounttest.New(r+"/v")
	defer hanging.Hang(r + "/v")()
	first, stall := methodsOf(hanging), mount.StallTimeout(300*time.Millisecond)
	for range 2 { // wrapped anew, it is still the same
		h.WantError(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(h.Wrapped{Mounter: first}), stall), mount.ErrInFlight)
	}
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(h.Wrapped{Mounter: methodsOf(healthy)})))
	if len(hanging.Calls()) != 1 || len(healthy.Paths()) > 0 {
		t.Errorf("one got %v, and the other has %q left", hanging.Calls(), healthy.Paths())
	}
}

func TestPanicOfAMounterReachesTheCaller(t *testing.T) {
	boom := errors.New("boom")
	for name, spoil := range map[string]func(*methods){
		"List": func(m *methods) { m.list = func(context.Context, mount.Query) ([]mount.Mount, error) { panic(boom) } },
		"Unmount": func(m *methods) {
			m.unmount = func(context.Context, mount.Mount, mount.Mode) error { panic(boom) }
		},
		"slow Unmount": func(m *methods) {
			m.unmount = func(context.Context, mount.Mount, mount.Mode) error { time.Sleep(300 * time.Millisecond); panic(boom) }
		},
		"MakeSlave": func(m *methods) { m.makeSlave = func(context.Context, mount.Mount) error { panic(boom) } },
	} {
		t.Run(name, func(t *testing.T) {
			m := methodsOf(mounttest.New("/host", "/host/pts").BindRecursive("/host", r+"/dev"))
			spoil(&m)
			defer func() {
				if got := recover(); got != boom { //nolint:errorlint // the very value
					t.Errorf("recovered %v", got)
				}
			}()
			t.Errorf("returned %v", mount.UnmountTree(t.Context(), r, mount.WithMounter(m)))
		})
	}
}

// t.Fatal in a mock does that.
func TestMounterThatEndsItsGoroutineFailsThatMountAlone(t *testing.T) {
	fake := mounttest.New()
	var fatal []string
	for _, name := range []string{"/a", "/b", "/c", "/d", "/e"} {
		fatal = append(fatal, r+name)
		fake.Mount(r+name, "tmpfs").BeforeUnmount(r+name, runtime.Goexit)
	}
	h.WantFailures(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake.Mount(r+"/z", "tmpfs"))), fatal...)
}
