//go:build go1.25

package unmount_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/mounttree"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

const r = "/teardown-fake"

// A timeline is a fake that notes when it is called. Its clock is virtual.
type timeline struct {
	*mounttest.Mounter
	t     *testing.T
	start time.Time

	mu     sync.Mutex
	calls  []string         // the unmounts, as in "/v force"
	times  []time.Duration  // when each began
	errs   map[string]error // what such a call returns, without reaching the fake
	events h.Events
}

func onVirtualClock(t *testing.T, test func(*testing.T, *timeline)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, &timeline{Mounter: mounttest.New(), t: t, start: time.Now()}) })
}

func (l *timeline) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	how := map[mount.Mode]string{{Detach: true}: " detach", {Force: true}: " force", {Detach: true, Force: true}: " both"}[mode]
	l.mu.Lock()
	call := strings.TrimPrefix(m.Path, r) + how
	l.calls, l.times = append(l.calls, call), append(l.times, time.Since(l.start))
	l.mu.Unlock()
	if err := l.errs[call]; err != nil {
		return err
	}
	return l.Mounter.Unmount(ctx, m, mode)
}

func (l *timeline) hang(path, fstype string) (release func()) {
	release = l.Mount(r+path, fstype).Hang(r + path)
	l.t.Cleanup(release)
	return release
}

func (l *timeline) run(ctx context.Context, opts ...mount.Option) error {
	return mount.UnmountTree(ctx, r, append(opts, mount.WithMounter(l), l.events.Option())...)
}

// want checks the unmounts so far.
func (l *timeline) want(calls ...string) {
	l.t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(l.calls, calls) {
		l.t.Errorf("got the calls %q, want %q", l.calls, calls)
	}
}

// slack is how late the loop may act. It covers the time to notice that a few calls are blocked.
const slack = time.Second

// wantAt checks that the first such call began soon after the given time, and not before.
func (l *timeline) wantAt(call string, due time.Duration) {
	l.t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.calls, call); i < 0 || l.times[i] < due || l.times[i] > due+slack {
		l.t.Errorf("got the calls %q at %v, want %q at %v", l.calls, l.times, call, due)
	}
}

// wantNow checks that the given time has just passed.
func (l *timeline) wantNow(due time.Duration) {
	l.t.Helper()
	if now := time.Since(l.start); now < due || now > due+slack {
		l.t.Errorf("it is %v, want %v", now, due)
	}
}

func TestRetriesBackOffAndEndWithTheBudget(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		const budget = 3 * time.Second
		l.Mount(r+"/v", "tmpfs").Busy(r+"/v", -1)
		h.WantError(t, l.run(t.Context(), mount.RetryBusy(budget)), syscall.EBUSY)
		var pauses []time.Duration
		for i := 1; i < len(l.times)-1; i++ {
			pauses = append(pauses, l.times[i]-l.times[i-1])
		}
		if len(pauses) < 5 || len(pauses) > 50 || !slices.IsSorted(pauses) || pauses[0] > 20*time.Millisecond || slices.Max(pauses) > slack {
			t.Errorf("the pauses are %v", pauses)
		}
		if last := slices.Max(l.times); last != budget || time.Since(l.start) != budget {
			t.Errorf("the last try is at %v, and the call ends at %v", last, time.Since(l.start))
		}
	})
}

func TestBusyNetworkMountIsForcedWithPausesAndThenDetached(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/v", "nfs").Busy(r+"/v", -1)
		h.Must(t, l.run(t.Context(), mount.RetryBusy(0), mount.Force(mount.AsFallback), mount.Detach(mount.AsFallback)))
		l.wantNow(0)
		if len(l.times) < 4 || l.times[2] == l.times[1] {
			t.Errorf("the calls %q at %v give the aborted processes no time", l.calls, l.times)
		}
		l.calls = slices.Compact(l.calls)
		l.want("/v", "/v force", "/v detach")
	})
}

func TestBlockedMountIsLeftBehindAndWaitedForOnce(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.hang("/a", "tmpfs")
		l.Mount(r+"/b", "tmpfs")
		for range 2 {
			err := l.run(t.Context())
			h.WantFailures(t, err, r+"/a")
			h.WantText(t, err, "after 2m")
			l.want("/a", "/b")
			l.wantAt("/b", 0)
			l.wantNow(2 * time.Minute)
		}
	})
}

func TestCallEndsAsSoonAsItsBlockedMountDoes(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r, "tmpfs")
		time.AfterFunc(77*time.Second, l.hang("/v", "tmpfs"))
		h.Must(t, l.run(t.Context()))
		l.want("/v", "")
		l.wantNow(77 * time.Second)
		l.events.Want(t, mount.InFlight, r+"/v")
		l.events.Want(t, mount.Unmounted, r, r+"/v")
	})
}

func TestCallGoesOnOnceAnEarlierCallsBlockedUnmountHasFailed(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/v", "tmpfs").Busy(r+"/v", 1)
		l.BeforeUnmount(r+"/v", func() { time.Sleep(time.Until(l.start.Add(30 * time.Second))) })
		h.WantError(t, l.run(h.Deadline(t, time.Second)), mount.ErrInFlight)
		h.Must(t, l.run(t.Context()))
		l.want("/v", "/v")
		l.wantNow(30 * time.Second)
	})
}

func TestBlockedNetworkMountIsOvertakenOnceInEachWay(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.hang("/v", "nfs")
		for range 2 {
			h.WantError(t, l.run(t.Context(), mount.Force(mount.AsFallback), mount.Detach(mount.AsFallback)), mount.ErrInFlight)
		}
		l.want("/v", "/v force", "/v detach")
		l.wantAt("/v force", 2*time.Second)
		l.wantAt("/v detach", 4*time.Second)
		l.wantNow(2*time.Minute + 4*time.Second)
	})
}

func TestBlockedMountIsOvertakenAtAStallTimeoutShorterThanTheBudget(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.hang("/v", "tmpfs")
		h.WantError(t, l.run(t.Context(), mount.RetryBusy(time.Hour), mount.StallTimeout(5*time.Second), mount.Detach(mount.AsFallback)), mount.ErrInFlight)
		l.wantAt("/v detach", 5*time.Second)
	})
}

func TestFewThreadsBlockInsideOneNetworkMount(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/share", "nfs").Mount(r+"/z", "tmpfs")
		for i := range 600 {
			l.hang(fmt.Sprintf("/share/%03d", i), "tmpfs")
		}
		// A fake's unmounts ignore their context, so those that were tried are still in flight in the end.
		errs := multierr.Errors(l.run(t.Context(), mount.Detach(mount.AsFallback)))
		if len(errs) == 0 || len(errs) > 4 || len(l.calls) != len(errs)+2 || len(l.Paths()) > 0 {
			t.Errorf("the calls %q gave %v", l.calls, errs)
		}
		l.wantAt("/z", 0)
		l.wantAt("/share detach", 2*time.Second)
	})
}

func TestMountThatWaitsForAThreadIsNotDetached(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		time.AfterFunc(time.Minute, l.hang("/hung/first", "tmpfs"))
		for i := range 39 {
			l.hang(fmt.Sprint("/hung/", i), "tmpfs")
		}
		l.Mount(r+"/z/v", "tmpfs")
		drastic := cleanup.WithUnmount(mount.Detach(mount.AsFallback))
		targets := []cleanup.Target{{Path: r}, {Path: r + "/z", Options: []cleanup.Option{drastic}}}
		h.WantError(t, cleanup.TeardownAll(t.Context(), targets, cleanup.WithUnmount(mount.WithMounter(l))), mount.ErrInFlight)
		l.wantAt("/z/v", time.Minute)
	})
}

func TestBlockedThreadsOfATreeAreCapped(t *testing.T) {
	for fstype, limit := range map[string]int{"nfs": 24, "tmpfs": 40} {
		onVirtualClock(t, func(t *testing.T, l *timeline) {
			var releases []func()
			for i := range 90 {
				releases = append(releases, l.hang(fmt.Sprint("/", i), fstype))
			}
			for range 2 {
				if errs := multierr.Errors(l.run(t.Context())); len(errs) != 90 || len(l.calls) < 10 || len(l.calls) > limit || !errors.Is(errs[89], mount.ErrInFlight) {
					t.Errorf("%s: %d calls gave %v", fstype, len(l.calls), errs)
				}
			}
			for _, release := range releases {
				release()
			}
			synctest.Wait()
			h.Must(t, l.run(t.Context()))
		})
	}
}

func TestTimeInAHandlerIsNoStall(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		for i := range 24 {
			l.Mount(fmt.Sprint(r, "/", i), "tmpfs").BeforeUnmount(fmt.Sprint(r, "/", i), func() { time.Sleep(60 * time.Millisecond) })
		}
		h.Must(t, l.run(t.Context(), mount.OnEvent(func(mount.Event) { time.Sleep(150 * time.Millisecond) })))
		l.events.Want(t, mount.InFlight)
	})
}

func TestDeadlineEndsEveryWait(t *testing.T) {
	for name, c := range map[string]struct {
		deadline time.Duration
		hangs    bool
	}{
		"between retries": {time.Second, false},
		"for a blocked":   {time.Minute, true},
		// It has to find out whether the call is about to end.
		"for a running": {10 * time.Millisecond, true},
	} {
		onVirtualClock(t, func(t *testing.T, l *timeline) {
			if l.Busy(r+"/v", -1); c.hangs {
				l.hang("/v", "tmpfs")
			} else {
				l.Mount(r+"/v", "tmpfs")
			}
			err := l.run(h.Deadline(t, c.deadline))
			h.WantError(t, err, context.DeadlineExceeded, mount.ErrMountsRemain)
			if took := time.Since(l.start); took < c.deadline || took > c.deadline+slack/4 || errors.Is(err, mount.ErrInFlight) != c.hangs {
				t.Errorf("%s: %v after %s", name, err, took)
			}
		})
	}
}

func TestUnmountsOfTwinsNeverOverlap(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Bind("/a", "/b").Mount("/a/v", "tmpfs")
		var running atomic.Int32
		slow := func() {
			if running.Add(1) > 1 {
				t.Error("a mount and its twin are unmounted at once")
			}
			time.Sleep(60 * time.Millisecond)
			running.Add(-1)
		}
		l.BeforeUnmount("/a/v", slow).BeforeUnmount("/b/v", slow)
		other := make(chan error)
		go func() { other <- mount.UnmountTree(t.Context(), "/a/v", mount.WithMounter(l)) }()
		h.Must(t, errors.Join(mount.UnmountTree(t.Context(), "/b/v", mount.WithMounter(l)), <-other))
	})
}

// replaced lists a new mount with the same reusable ID after each unmount.
type replaced struct{ *timeline }

func (l replaced) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	mounts, err := l.timeline.List(ctx, q)
	for i := range mounts {
		mounts[i].UniqueID = uint64(1 + len(l.Calls()))
	}
	return mounts, err
}

func TestSuccessorIsNotDetachedForItsPredecessor(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/v", "tmpfs").Busy(r+"/v", 1)
		h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(replaced{l}), mount.RetryBusy(0), mount.Detach(mount.AsFallback)))
		l.want("/v", "/v")
	})
}

func TestIfBlockedWaitsForTheStallTimeoutAndSparesWhatIsBusy(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.hang("/hung", "nfs")
		l.Mount(r+"/busy", "fuse").Busy(r+"/busy", -1)
		err := l.run(t.Context(), mount.RetryBusy(0), mount.StallTimeout(time.Minute), mount.Force(mount.IfBlocked))
		h.WantFailures(t, err, r+"/busy", r+"/hung")
		l.want("/busy", "/hung", "/busy", "/hung force") // Asking its server may have kept /busy busy.
		l.wantAt("/hung force", time.Minute)
		l.wantNow(2 * time.Minute)
	})
}

// wokenByForce has a plain unmount that returns a moment after a forced one, as on NFS.
type wokenByForce struct {
	*mounttest.Mounter
	forced chan struct{}
}

func (w wokenByForce) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	if mode.Force {
		defer close(w.forced)
		return w.Mounter.Unmount(ctx, m, mode)
	}
	<-w.forced
	time.Sleep(300 * time.Millisecond)
	return syscall.EIO
}

func TestAttemptThatForceHasWokenIsWaitedFor(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		woken := wokenByForce{l.Mount(r+"/v", "nfs"), make(chan struct{})}
		h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(woken), mount.StallTimeout(time.Minute), mount.Force(mount.IfBlocked)))
		l.wantNow(time.Minute)
	})
}

func TestAllRootsDrawOnOneRetryBudget(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		var targets []cleanup.Target
		for i := range 150 {
			targets = append(targets, cleanup.Target{Path: fmt.Sprint(r, "/", i)})
			l.Mount(targets[i].Path+"/v", "tmpfs").Busy(targets[i].Path+"/v", -1)
		}
		h.Must(t, cleanup.TeardownAll(t.Context(), targets, cleanup.WithUnmount(mount.WithMounter(l), mount.Detach(mount.AsFallback))))
		if took := time.Since(l.start); took < 2*time.Second || took > 2*time.Second+slack || len(l.Paths()) > 0 {
			t.Errorf("%d mounts are left after %v", len(l.Paths()), took)
		}
	})
}

func TestInnerTargetsDetachDoesNotReachTheNetworkMountAroundIt(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/share", "nfs").Mount(r+"/share/in/v", "tmpfs").Fail(r+"/share/in/v", syscall.ESTALE)
		targets := []cleanup.Target{{Path: r}, {Path: r + "/share/in", Options: []cleanup.Option{cleanup.WithUnmount(mount.Detach(mount.AsFallback))}}}
		h.WantFailures(t, cleanup.TeardownAll(t.Context(), targets, cleanup.WithUnmount(mount.WithMounter(l))), r+"/share/in/v")
		l.want("/share/in/v", "/share/in/v detach")
	})
}

// viaSystem has a fake's mounts, and blocks on a worker as the system's mounter does.
type viaSystem struct{ *timeline }

func (v viaSystem) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	work := worker.Work{Name: "unmount", Mount: mounttree.Mount(m), Mode: mounttree.Mode(mode)}
	return worker.RunWithoutPool(ctx, work, func(t *worker.Task) error {
		if mode.Detach {
			return v.timeline.Unmount(t.Ctx, m, mode)
		}
		<-t.Ctx.Done()
		return t.Ctx.Err()
	})
}

func TestWrapperRoundTheSystemHasTheCallersStallTimeout(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/v", "tmpfs")
		_ = mount.UnmountTree(t.Context(), r, mount.WithMounter(viaSystem{l}), mount.StallTimeout(10*time.Minute), mount.Detach(mount.IfBlocked))
		l.wantAt("/v detach", 10*time.Minute)
	})
}

func TestHungFakeHoldsUpNoOtherFake(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.hang("/v", "tmpfs")
		h.WantError(t, l.run(t.Context()), mount.ErrInFlight)
		for _, healthy := range []mount.Mounter{mounttest.New(r + "/v"), h.Wrapped{Mounter: mounttest.New(r + "/v")}} {
			h.Must(t, cleanup.Teardown(t.Context(), r, cleanup.WithUnmount(mount.WithMounter(healthy))))
		}
		h.WantError(t, cleanup.SafeRemoveAll(t.Context(), r, cleanup.WithUnmount(mount.WithMounter(&h.Wrapped{Mounter: l}))), mount.ErrInFlight)
	})
}

func TestOneTargetsDetachOrForceReachesNoMountOfAnother(t *testing.T) {
	drastic := []cleanup.Option{cleanup.WithUnmount(mount.Detach(mount.FromStart), mount.Force(mount.FromStart))}
	for _, other := range []string{r + "/b", r + "/a/in"} {
		onVirtualClock(t, func(t *testing.T, l *timeline) {
			l.Mount(r+"/a/pods", "tmpfs").Mount(r+"/a/pods/v", "nfs").BindRecursive(r+"/a/pods", other+"/x").Busy(r+"/a/pods/v", -1)
			targets := []cleanup.Target{{Path: r + "/a"}, {Path: other, Options: drastic}}
			h.WantFailures(t, cleanup.TeardownAll(t.Context(), targets, cleanup.WithUnmount(mount.WithMounter(l))), r+"/a/pods/v")
			forced := slices.ContainsFunc(l.Calls(), func(call mounttest.Call) bool { return call.Mode.Force })
			if want := []string{r + "/a/pods", r + "/a/pods/v"}; !slices.Equal(l.Paths(), want) || forced {
				t.Errorf("left %q after %v", l.Paths(), l.Calls())
			}
		})
	}
}
