package cleanup_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestSlowRemovalsDelayNoOtherCall(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const removals, files = 48, 40
		for i := range removals * files {
			h.Write(t, fmt.Sprint("/r/", i/files, "/", i))
		}
		// Each keeps working, slowly, until all have begun and a question has been answered.
		ctx, answered := context.WithCancel(t.Context())
		var begun, ended sync.WaitGroup
		for i := range removals {
			begun.Add(1)
			ended.Add(1)
			go func() {
				defer ended.Done()
				begin := sync.OnceFunc(begun.Done)
				err := cleanup.SafeRemoveAll(ctx, fmt.Sprint("/r/", i), cleanup.OnEvent(func(cleanup.Event) {
					begin()
					select {
					case <-ctx.Done():
					case <-time.After(slowEvent()):
					}
				}))
				if begin(); ctx.Err() == nil {
					t.Errorf("removal %d has ended while others waited for it: %v", i, err)
				}
			}()
		}
		begun.Wait()
		mounted, err := mount.IsMountPoint(t.Context(), "/proc")
		answered()
		ended.Wait()
		if !mounted || err != nil {
			t.Errorf("IsMountPoint: %v, %v", mounted, err)
		}
	})
}

// slowEvent is too short to pass for a blocked call, except where everything is slow.
func slowEvent() time.Duration {
	if testing.Short() {
		return time.Second
	}
	return 70 * time.Millisecond
}

func TestSlowHandlerIsNoStall(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/a", "file /r/b")
		const limit = 500 * time.Millisecond
		sleep := sync.OnceFunc(func() { time.Sleep(2 * limit) })
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.WithUnmount(mount.StallTimeout(limit)), cleanup.OnEvent(func(cleanup.Event) { sleep() })))
		h.WantGone(t, "/r")
	})
}

func TestRootThatAnotherCallUnmountsMeanwhileIsGone(t *testing.T) {
	eachOuter := map[string]func(context.Context) error{
		"unmounts": func(ctx context.Context) error { return mount.UnmountTree(ctx, "/k/v") },
		"detaches": func(ctx context.Context) error { return mount.UnmountTree(ctx, "/k/v", mount.Detach(mount.FromStart)) },
		"removes":  func(ctx context.Context) error { return cleanup.Teardown(ctx, "/k") },
	}
	for name, outer := range eachOuter {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				for i := range scaled(400) {
					h.Build(t, "tmpfs /k/v", "file /k/v/sub/d/f", []string{"dir /k/v/sub", "tmpfs /k/v/sub/m", "tmpfs /k/v/sub"}[i%3])
					done := make(chan error)
					go func() {
						time.Sleep(time.Duration(i%40) * 10 * time.Microsecond)
						done <- cleanup.Teardown(t.Context(), "/k/v/sub")
					}()
					outerErr := outer(t.Context())
					h.Must(t, <-done)
					h.Must(t, outerErr)
					h.WantMounts(t, "/k")
				}
			})
		})
	}
}
