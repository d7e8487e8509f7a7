package mount_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// forceIfBlocked unmounts /r, and returns the paths that it forced.
func forceIfBlocked(ctx context.Context, way mount.Option) (forced []string, err error) {
	var events h.Events
	err = mount.UnmountTree(ctx, "/r", way, mount.Force(mount.IfBlocked), mount.StallTimeout(2*short), mount.RetryBusy(0), events.Option())
	return slices.Compact(events.Paths(mount.Forced)), err
}

func wantForced(t *testing.T, way mount.Option, want ...string) {
	t.Helper()
	forced, err := forceIfBlocked(t.Context(), way)
	if err != nil || !slices.Equal(forced, want) {
		t.Errorf("forced %q, want %q: %v", forced, want, err)
	}
	h.WantMounts(t, "/r")
}

func TestHungNetworkMountWithACallStuckInItIsForcedAsRoot(t *testing.T) {
	for name, stick := range map[string]func(t *testing.T){
		"somebody's stat": func(t *testing.T) { h.BlockIn(t, "/r/v") },
		"our own lookup": func(t *testing.T) {
			_, err := mount.IsMountPoint(h.Deadline(t, short), "/r/v/below")
			h.WantError(t, err, mount.ErrInFlight)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				fusetest.Mount(t, "/backing", "/r/v").Stall()
				stick(t)
				wantForced(t, way, "/r/v")
			})
		})
	}
}

func TestBusyNetworkMountThatAnswersIsNeverForcedAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "file /backing/f")
		server := fusetest.Mount(t, "/backing", "/r/v")
		h.Hold(t, "/r/v/f")
		for _, slow := range []bool{false, true} {
			if slow { // it answers late, but in time
				server.Stall()
				context.AfterFunc(h.Deadline(t, short), server.Resume)
			}
			err := mount.UnmountTree(t.Context(), "/r", way, mount.Force(mount.IfBlocked), mount.RetryBusy(0))
			h.WantError(t, err, unix.EBUSY)
			h.WantFiles(t, "/r/v/f")
		}
	})
}

// A question would keep it busy for good, since nothing may end that by force.
func TestHungFilesystemThatIsMountedOutsideIsNeitherForcedNorAskedAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		server := fusetest.Mount(t, "/backing", "/stage")
		h.Build(t, "file /stage/precious", "bind /stage /r/v")
		pin, err := unix.Open("/r/v", unix.O_PATH, 0)
		h.Must(t, err)
		server.Stall()
		_, err = forceIfBlocked(t.Context(), way)
		h.WantText(t, err, "also mounted outside the tree")
		h.Must(t, unix.Close(pin))
		wantForced(t, way)
		server.Resume()
		h.WantFiles(t, "/stage/precious")
	})
}

// The kubelet gives each call less time than the stall timeout, and calls again.
func TestWaitForAnAnswerAddsUpOverCallsAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/r/v").Stall()
		h.BlockIn(t, "/r/v")
		h.Eventually(t, "a call to force it", func() bool {
			_, err := forceIfBlocked(h.Deadline(t, short), mount.WithMounter(mount.System()))
			return err == nil
		})
		h.WantMounts(t, "/r")
	})
}

func TestHungNetworkMountsWithMountsInsideAreAllForcedAsRoot(t *testing.T) {
	for name, layout := range map[string][]string{"plain": nil, "bound from a disk": {"tmpfs /disk", "bind /disk/k /r"}} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, layout...)
				var shares []string
				var servers []*fusetest.Server
				for i := range 3 {
					shares = append(shares, fmt.Sprint("/r/", i))
					servers = append(servers, fusetest.Mount(t, "/backing", shares[i]))
					h.Build(t, "tmpfs "+shares[i]+"/dir/inner")
				}
				for _, server := range servers {
					server.Stall()
				}
				wantForced(t, way, shares...)
			})
		})
	}
}

func TestOnlyTheHungOneOfNestedNetworkMountsIsForcedAsRoot(t *testing.T) {
	const outer, inner = "/r/outer", "/r/outer/dir/inner"
	for name, c := range map[string]struct {
		hung  string
		stick func(t *testing.T)
	}{
		"inner, with a mount inside": {inner, nil},
		"inner, with a stuck call":   {inner, func(t *testing.T) { h.BlockIn(t, inner) }},
		"outer":                      {outer, nil},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				servers := map[string]*fusetest.Server{outer: fusetest.Mount(t, "/backing", outer, fusetest.Distant)}
				servers[inner] = fusetest.Mount(t, "/backing-inner", inner)
				if c.stick == nil {
					h.Build(t, "tmpfs "+inner+"/dir/m")
				}
				if servers[c.hung].Stall(); c.stick != nil {
					c.stick(t)
				}
				wantForced(t, way, c.hung)
			})
		})
	}
}

// Each lookup there takes long enough to count as blocked, and then ends.
func TestBusyMountInASlowNetworkMountIsGivenUpOnAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		fusetest.Mount(t, "/backing", "/share", fusetest.Distant)
		h.Build(t, "tmpfs /share/r/dir/busy")
		h.Hold(t, "/share/r/dir/busy")
		err := mount.UnmountTree(h.Deadline(t, time.Minute), "/share/r", way, mount.RetryBusy(0))
		h.WantError(t, err, unix.EBUSY)
		if errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("only the deadline ended it: %v", err)
		}
	})
}

// Many FUSE servers answer a statfs themselves, while their storage hangs.
func TestOuterMountThatHangsOnlyInLookupsIsTheOneDetachedAsRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		outer := fusetest.Mount(t, "/backing", "/r/outer")
		fusetest.Mount(t, "/backing-inner", "/r/outer/dir/inner")
		defer outer.HangLookups("dir")()
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.Detach(mount.IfBlocked), mount.StallTimeout(2*short), events.Option()))
		events.Want(t, mount.Detached, "/r/outer", "/r/outer/dir/inner")
	})
}
