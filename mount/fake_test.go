package mount_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/multierr"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

const r = "/teardown-fake"

func callsOf(fake *mounttest.Mounter) []string {
	var calls []string
	for _, call := range fake.Calls() {
		text := strings.TrimPrefix(call.Path, r)
		if call.Mode != (mount.Mode{}) {
			text += fmt.Sprintf("%+v", call.Mode)
		}
		calls = append(calls, text)
	}
	return calls
}

func TestUnmountsComeInTheOrderOfList(t *testing.T) {
	fake := mounttest.New(r, r+"/b/hidden", r+"/b", r+"/b/c", r+"/a", r+"/a", r+"/a/x", r+"/z")
	listed, err := mount.List(t.Context(), r, mount.WithMounter(fake))
	h.Must(t, err)
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake)))
	var called []string
	for _, call := range fake.Calls() {
		called = append(called, call.Path)
	}
	if !slices.Equal(called, paths(listed)) {
		t.Errorf("called %q, listed %q", called, paths(listed))
	}
}

func TestNoAnswerOfTheMounterIsProof(t *testing.T) {
	for _, answer := range []error{nil, syscall.EINVAL, syscall.ENOENT, fs.ErrNotExist} {
		liar := intercepted{mounttest.New(r + "/v"), func(context.Context, mount.Mount, mount.Mode) error { return answer }}
		err := mount.UnmountTree(t.Context(), r, mount.WithMounter(liar), mount.RetryBusy(0))
		h.WantError(t, err, mount.ErrMountsRemain)
		h.WantFailures(t, err, r+"/v")
		if errno, ok := answer.(syscall.Errno); ok { //nolint:errorlint // the very value
			h.WantError(t, err, errno)
		}
	}
}

func TestErrorFromAMountThatWentIsNoFailure(t *testing.T) {
	fake := mounttest.New(r, r+"/v")
	grumbler := intercepted{fake, func(ctx context.Context, m mount.Mount, mode mount.Mode) error {
		return errors.Join(fake.Unmount(ctx, m, mode), syscall.EINVAL)
	}}
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(grumbler)))
	if left := fake.Paths(); len(left) > 0 {
		t.Errorf("left %q", left)
	}
}

func TestBusyMountsShareOneBudget(t *testing.T) {
	fake := mounttest.New()
	for i := range 50 {
		path := fmt.Sprint(r, "/", i)
		fake.Mount(path, "tmpfs").Busy(path, -1)
	}
	// A budget for each would run into the deadline.
	err := mount.UnmountTree(h.Deadline(t, 10*time.Second), r, mount.WithMounter(fake), mount.RetryBusy(300*time.Millisecond))
	if len(multierr.Errors(err)) != 50 || errors.Is(err, context.DeadlineExceeded) || len(fake.Calls()) < 100 {
		t.Errorf("%d calls gave %v", len(fake.Calls()), err)
	}
}

func TestOnlyBusyIsRetried(t *testing.T) {
	fake := mounttest.New(r+"/busy", r+"/denied").Busy(r+"/busy", 2).Fail(r+"/denied", syscall.EPERM)
	err := mount.UnmountTree(t.Context(), r, mount.WithMounter(fake), mount.Detach(mount.AsFallback))
	h.WantFailures(t, err, r+"/denied")
	if got, want := slices.Sorted(slices.Values(callsOf(fake))), []string{"/busy", "/busy", "/busy", "/denied"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBusyTriesDoNotUseUpThoseForALostRace(t *testing.T) {
	fake := mounttest.New(r + "/v")
	answers := []error{syscall.EBUSY, syscall.EBUSY, syscall.EBUSY, syscall.EINVAL, syscall.ENOENT}
	unlucky := intercepted{fake, func(ctx context.Context, m mount.Mount, mode mount.Mode) (err error) {
		if len(answers) == 0 {
			return fake.Unmount(ctx, m, mode)
		}
		err, answers = answers[0], answers[1:]
		return err
	}}
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(unlucky), mount.RetryBusy(time.Minute)))
	if left := fake.Paths(); len(left) > 0 {
		t.Errorf("left %q", left)
	}
}

func TestForceComesBeforeDetachAndOnlyOnNetworkMounts(t *testing.T) {
	fake := mounttest.New(r+"/local").Mount(r+"/nfs", "nfs4").Busy(r+"/local", -1).Busy(r+"/nfs", -1)
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake), mount.RetryBusy(0), mount.Force(mount.AsFallback), mount.Detach(mount.AsFallback)))
	for path, want := range map[string][]mount.Mode{
		r + "/local": {{}, {Detach: true}},
		r + "/nfs":   {{}, {Force: true}, {Detach: true}},
	} {
		var modes []mount.Mode
		for _, call := range fake.Calls() {
			if call.Path == path {
				modes = append(modes, call.Mode)
			}
		}
		if got := slices.Compact(modes); !slices.Equal(got, want) {
			t.Errorf("%s: got %+v, want %+v", path, got, want)
		}
	}
}

func TestErrorsPastAHundredAreCounted(t *testing.T) {
	fake := mounttest.New()
	for i := range 130 {
		path := fmt.Sprintf("%s/%03d", r, i)
		fake.Mount(path, "tmpfs").Fail(path, syscall.EPERM)
	}
	fake.Fail(r+"/129", syscall.EROFS)
	errs := multierr.Errors(mount.UnmountTree(t.Context(), r, mount.WithMounter(fake)))
	if len(errs) != 101 || !strings.Contains(errs[100].Error(), "30 more") {
		t.Fatalf("got %d errors, the last %v", len(errs), errs[len(errs)-1])
	}
	h.WantError(t, errs[100], mount.ErrMountsRemain, syscall.EROFS)
}

func TestMessagesQuotePathsAndOmitSources(t *testing.T) {
	fake, err := mounttest.Parse(strings.NewReader("5 1 0:9 / " + r + `/a\012b rw - cifs //me:secret@host rw,pass=secret`))
	h.Must(t, err)
	text := mount.UnmountTree(t.Context(), r, mount.WithMounter(fake.Fail(r+"/a\nb", syscall.EPERM))).Error()
	if !strings.Contains(text, `"`+r+`/a\nb"`) || strings.Contains(text, "secret") || !strings.Contains(text, "CAP_SYS_ADMIN") {
		t.Errorf("got %s", text)
	}
}

func TestHangHoldsUpNothingElseAndIsNotRepeated(t *testing.T) {
	fake := mounttest.New(r+"/a", r+"/b")
	release := fake.Hang(r + "/a")
	defer release()
	var events h.Events
	for range 5 {
		err := mount.UnmountTree(context.Background(), r, mount.WithMounter(fake), mount.StallTimeout(500*time.Millisecond), events.Option())
		h.WantError(t, err, mount.ErrInFlight, mount.ErrMountsRemain)
		h.WantFailures(t, err, r+"/a")
	}
	if got := callsOf(fake); !slices.Equal(got, []string{"/a", "/b"}) || !slices.Contains(events.Paths(mount.InFlight), r+"/a") {
		t.Errorf("calls %q, events %v", got, events)
	}
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(mounttest.New(r+"/a")))) // another fake is another world
}

func TestHangWithBothFallbacksEnds(t *testing.T) {
	fake := mounttest.New().Mount(r+"/nfs", "nfs")
	defer fake.Hang(r + "/nfs")()
	err := mount.UnmountTree(context.Background(), r, mount.WithMounter(fake), mount.StallTimeout(500*time.Millisecond),
		mount.RetryBusy(0), mount.Force(mount.AsFallback), mount.Detach(mount.AsFallback))
	h.WantError(t, err, mount.ErrInFlight)
	if calls := callsOf(fake); len(calls) != 3 {
		t.Errorf("got %q, want each way once", calls)
	}
}

// The last unmount of a dead NFSv4 server blocks after it has left the table.
func TestNoSuccessWhileAnUnmountIsInFlight(t *testing.T) {
	fake, flushed := mounttest.New(r, r+"/v"), make(chan struct{})
	flusher := intercepted{fake, func(ctx context.Context, m mount.Mount, mode mount.Mode) error {
		err := fake.Unmount(ctx, m, mode)
		if m.Path == r+"/v" {
			<-flushed
		}
		return err
	}}
	for range 3 {
		err := mount.UnmountTree(t.Context(), r, mount.WithMounter(flusher), mount.StallTimeout(500*time.Millisecond))
		h.WantError(t, err, mount.ErrInFlight)
		h.WantFailures(t, err, r+"/v")
	}
	if left := fake.Paths(); len(left) > 0 {
		t.Errorf("%q was held up", left)
	}
	close(flushed)
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(flusher)))
}

func TestNothingStartsAfterTheContextEnds(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	fake := mounttest.New(r+"/a", r+"/b", r+"/c").BeforeUnmount(r+"/b", cancel)
	h.WantError(t, mount.UnmountTree(ctx, r, mount.WithMounter(fake)), context.Canceled, mount.ErrMountsRemain)
	h.WantError(t, mount.UnmountTree(ctx, r, mount.WithMounter(fake)), context.Canceled)
	if got := callsOf(fake); !slices.Equal(got, []string{"/a", "/b"}) {
		t.Errorf("got %q", got)
	}
}

func TestMountThatArrivesMidRunGoesToo(t *testing.T) {
	fake := mounttest.New(r, r+"/a")
	fake.BeforeUnmount(r+"/a", func() { fake.Mount(r+"/a/late", "tmpfs").Mount(r+"/b", "tmpfs") })
	h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake), mount.RetryBusy(0)))
	if left := fake.Paths(); len(left) > 0 {
		t.Errorf("left %q", left)
	}
}

type failingMakeSlave struct{ mount.Mounter }

func (failingMakeSlave) MakeSlave(context.Context, mount.Mount) error { return syscall.EPERM }

func TestFailedMakeSlaveStopsTheUnmount(t *testing.T) {
	fake := mounttest.New("/host", "/host/pts").BindRecursive("/host", r+"/dev")
	err := mount.UnmountTree(t.Context(), r, mount.WithMounter(failingMakeSlave{fake}), mount.Detach(mount.AsFallback))
	h.WantError(t, err, mount.ErrPropagation, syscall.EPERM)
	if calls := fake.Calls(); len(calls) > 0 {
		t.Errorf("called %v", calls)
	}
}

type fixedList struct {
	mount.Mounter
	mounts []mount.Mount
}

func (f fixedList) List(context.Context, mount.Query) ([]mount.Mount, error) { return f.mounts, nil }

func TestBadOptionsAndListingsTouchNothing(t *testing.T) {
	fake := mounttest.New(r + "/v")
	for name, opts := range map[string][]mount.Option{
		"zero": {{}}, "nil mounter": {mount.WithMounter(nil)}, "nil keep": {mount.Keep(nil)}, "nil listener": {mount.OnEvent(nil)},
		"negative budget": {mount.RetryBusy(-1)}, "no stall time": {mount.StallTimeout(0)}, "unknown when": {mount.Force(7)},
	} {
		t.Run(name, func(t *testing.T) {
			h.WantError(t, mount.UnmountTree(t.Context(), r, append(opts, mount.WithMounter(fake))...), fs.ErrInvalid)
		})
	}
	for _, mounts := range [][]mount.Mount{{{Path: r + "/a"}, {Path: r + "/b"}}, {{Path: r + "/a/"}}, {{Path: "a"}}} {
		h.WantError(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fixedList{fake, mounts})), fs.ErrInvalid)
	}
	if calls := fake.Calls(); len(calls) > 0 {
		t.Errorf("called %v", calls)
	}
}

// plainOnly refuses to list for a call that may detach or force.
type plainOnly struct{ mount.Mounter }

func (p plainOnly) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	if q.Mode != (mount.Mode{}) {
		return nil, fs.ErrInvalid
	}
	return p.Mounter.List(ctx, q)
}

func TestQueriesIgnoreTheOptionsForUnmounting(t *testing.T) {
	opts := []mount.Option{
		mount.WithMounter(plainOnly{mounttest.New(r).Bind(r, "/elsewhere")}), mount.RetryBusy(0), mount.StrictIsolation(),
		mount.KeepRoot(), mount.Keep(func(mount.Mount) bool { return true }), mount.Detach(mount.FromStart), mount.Force(mount.FromStart),
	}
	if mounted, err := mount.IsMountPoint(t.Context(), r, opts...); !mounted || err != nil {
		t.Errorf("IsMountPoint: %v, %v", mounted, err)
	}
	if refs, err := mount.Refs(t.Context(), r, opts...); len(refs) != 1 || err != nil {
		t.Errorf("Refs: %v, %v", refs, err)
	}
	h.WantError(t, mount.UnmountTree(t.Context(), r, opts...), fs.ErrInvalid)
}

func TestClusterFilesystemsCountAsNetworkFilesystems(t *testing.T) {
	for fstype, want := range map[string]bool{"acfs": true, "vxfs": true, "ibrix": true, "fhgfs": true, "fakeowner": true, "xfs": false} {
		if got := (mount.Mount{FSType: fstype}).IsNetwork(); got != want {
			t.Errorf("%s: got %v", fstype, got)
		}
	}
}

// Devices of 0:0 do not make every mount a view of the root's own directory.
func TestListingWithoutDevicesHasNoOtherViews(t *testing.T) {
	bare := fixedList{mounts: []mount.Mount{{ID: 1, Path: r}, {ID: 2, Path: "/other"}, {ID: 3, ParentID: 2, Path: "/other/v"}}}
	if listed, err := mount.List(t.Context(), r, mount.WithMounter(bare)); !slices.Equal(paths(listed), []string{r}) || err != nil {
		t.Errorf("with the root: got %v, %v", listed, err)
	}
	if listed, err := mount.List(t.Context(), r, mount.WithMounter(bare), mount.KeepRoot()); len(listed) > 0 || err != nil {
		t.Errorf("got %v, %v", listed, err)
	}
}

func TestMountsInsideAStaleNetworkMountAreOneError(t *testing.T) {
	fake := mounttest.New().Mount(r+"/share", "nfs")
	for _, path := range []string{r + "/share/a", r + "/share/b", r + "/share/c", r + "/local"} {
		fake.Mount(path, "tmpfs").Fail(path, syscall.ESTALE)
	}
	failures := h.WantFailures(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake)), r+"/local", r+"/share/a")
	h.WantText(t, failures[1], "3 paths fail this way")
}

// idle reports success, and unmounts nothing.
type idle struct{ mount.Mounter }

func (idle) Unmount(context.Context, mount.Mount, mount.Mode) error { return nil }

func TestMounterThatUnmountsNothingIsBlamed(t *testing.T) {
	err := mount.UnmountTree(t.Context(), "/teardown-fake", mount.WithMounter(idle{mounttest.New("/teardown-fake/v")}), mount.RetryBusy(0))
	h.WantError(t, err, mount.ErrMountsRemain)
	h.WantFailures(t, err, "/teardown-fake/v")
	h.WantText(t, err, "the mounter reported success", "!keep arriving", "!kubelet")
}
