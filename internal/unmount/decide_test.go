//go:build go1.25

package unmount_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestWhatFollowsAFailedUnmount(t *testing.T) {
	type errs = map[string]error
	var (
		detach  = []mount.Option{mount.Detach(mount.AsFallback)}
		force   = []mount.Option{mount.Force(mount.AsFallback)}
		both    = slices.Concat(detach, force)
		atOnce  = []mount.Option{mount.Detach(mount.FromStart), mount.Force(mount.FromStart)}
		ifHung  = []mount.Option{mount.Detach(mount.IfBlocked), mount.Force(mount.IfBlocked)}
		unknown = errors.New("no")
	)
	const busy, denied, invalid = syscall.EBUSY, syscall.EPERM, syscall.EINVAL
	for name, c := range map[string]struct {
		types   string // of the mounts on /v, /v/v and so on
		options []mount.Option
		errs    errs
		calls   string // with repeats left out
		want    error
	}{
		"no failure":                   {"nfs", both, nil, "/v", nil},
		"from the start":               {"nfs", atOnce, nil, "/v both", nil},
		"from the start, and local":    {"ext4", atOnce, nil, "/v detach", nil},
		"not permitted":                {"nfs", both, errs{"/v": denied}, "/v", denied},
		"some other error":             {"nfs", both, errs{"/v": unknown}, "/v", unknown},
		"busy":                         {"nfs", nil, errs{"/v": busy}, "/v", busy},
		"busy, so forced":              {"nfs", both, errs{"/v": busy}, "/v, /v force", nil},
		"force is not permitted":       {"nfs", both, errs{"/v": busy, "/v force": denied}, "/v, /v force, /v detach", nil},
		"forced in vain":               {"nfs", force, errs{"/v": busy, "/v force": busy}, "/v, /v force", busy},
		"busy and local, so detached":  {"ext4", both, errs{"/v": busy}, "/v, /v detach", nil},
		"busy and local, not forced":   {"ext4", force, errs{"/v": busy}, "/v", busy},
		"busy though detached":         {"ext4", detach, errs{"/v": busy, "/v detach": busy}, "/v, /v detach", busy},
		"never found":                  {"ext4 ext4", both, errs{"/v/v": syscall.ENOENT}, "/v/v", mount.ErrMountsRemain},
		"locked":                       {"ext4 ext4", nil, errs{"/v/v": invalid}, "/v/v", invalid},
		"locked, with Detach":          {"ext4 ext4", detach, errs{"/v/v": invalid}, "/v/v, /v detach", nil},
		"locked, with nothing around":  {"ext4", detach, errs{"/v": invalid}, "/v", invalid},
		"locked in a locked mount":     {"ext4 ext4 ext4", detach, errs{"/v/v/v": invalid, "/v/v detach": invalid}, "/v/v/v, /v/v detach, /v detach", nil},
		"locked, and detaching fails":  {"ext4 ext4 ext4", detach, errs{"/v/v/v": invalid, "/v/v detach": denied}, "/v/v/v, /v/v detach", invalid},
		"unreachable":                  {"nfs ext4", nil, errs{"/v/v": syscall.ENOTCONN}, "/v/v", syscall.ENOTCONN},
		"unreachable, so forced":       {"nfs", both, errs{"/v": syscall.ESTALE}, "/v, /v force", nil},
		"unreachable inside NFS":       {"nfs ext4", both, errs{"/v/v": syscall.EIO}, "/v/v, /v both", nil},
		"inside NFS that resists":      {"nfs ext4", detach, errs{"/v/v": syscall.EIO, "/v detach": busy}, "/v/v, /v detach", syscall.EIO},
		"only if blocked, and busy":    {"nfs", ifHung, errs{"/v": busy}, "/v", busy},
		"only if blocked, and refused": {"nfs ext4", ifHung, errs{"/v/v": syscall.EACCES}, "/v/v", syscall.EACCES},
		"the mounter has timed out":    {"nfs", ifHung, errs{"/v": mount.ErrInFlight}, "/v, /v force", nil},
	} {
		t.Run(name, func(t *testing.T) {
			onVirtualClock(t, func(t *testing.T, l *timeline) {
				for i, fstype := range strings.Fields(c.types) {
					l.Mount(r+strings.Repeat("/v", i+1), fstype)
				}
				l.errs = c.errs
				if err := l.run(t.Context(), c.options...); !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
				l.calls = slices.Compact(l.calls)
				l.want(strings.Split(c.calls, ", ")...)
			})
		})
	}
}

// racing fails its first unmounts, as if the mounts had changed since they were listed.
type racing struct {
	*timeline
	errs chan error
}

func (l racing) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	if len(l.errs) > 0 {
		return <-l.errs
	}
	return l.timeline.Unmount(ctx, m, mode)
}

func TestUnmountThatLostARaceIsRepeated(t *testing.T) {
	onVirtualClock(t, func(t *testing.T, l *timeline) {
		l.Mount(r+"/v", "tmpfs")
		loser := racing{l, make(chan error, 2)}
		loser.errs <- syscall.ENOENT
		loser.errs <- syscall.EINVAL
		h.Must(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(loser), mount.RetryBusy(0)))
		l.want("/v")
	})
}

// slow takes long enough over each change to count as blocked, and then fails.
type slow struct {
	*timeline
	err error
}

func (l slow) Unmount(context.Context, mount.Mount, mount.Mode) error {
	time.Sleep(time.Second)
	return l.err
}

func (l slow) MakeSlave(ctx context.Context, m mount.Mount) error {
	return l.Unmount(ctx, m, mount.Mode{})
}

func TestSlowFailureEndsTheCall(t *testing.T) {
	for _, failure := range []error{syscall.EBUSY, syscall.EPERM, syscall.EINVAL, context.DeadlineExceeded} {
		for _, needsRslave := range []bool{false, true} {
			onVirtualClock(t, func(t *testing.T, l *timeline) {
				if l.Mount("/dev", "devtmpfs").Mount("/dev/pts", "devpts"); needsRslave {
					l.BindRecursive("/dev", r+"/dev")
				} else {
					l.Mount(r+"/v", "tmpfs")
				}
				err := mount.UnmountTree(h.Deadline(t, time.Hour), r, mount.WithMounter(slow{l, failure}))
				if !errors.Is(err, mount.ErrMountsRemain) || errors.Is(err, mount.ErrInFlight) || time.Since(l.start) > time.Minute {
					t.Errorf("%v, make-rslave %v: %v after %v", failure, needsRslave, err, time.Since(l.start))
				}
			})
		}
	}
}
