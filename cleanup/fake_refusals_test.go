package cleanup_test

// The contract test of package mounttest holds these refusals against the kernel. Here they run on every
// system, and behind a symlink.

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

var database = mount.Holder{How: "open file", PID: 412, Command: "postgres"}

func (s scratch) teardown(opts ...mount.Option) error {
	return cleanup.Teardown(s.Context(), s.at("r"), s.with, cleanup.WithUnmount(append(opts, mount.RetryBusy(0))...))
}

func (s scratch) wantHolder(err error, want mount.Holder) {
	s.Helper()
	if failure := new(mount.Error); !errors.As(err, &failure) || !slices.Equal(failure.Holders, []mount.Holder{want}) {
		s.Errorf("got %v, want the holder %v", err, want)
	}
}

func TestHolderWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/v/ r/f")
		s.fake.Mount(s.at("r/v"), "ext4").Hold(s.at("r/v"), database)
		err := s.teardown()
		s.wantFailed(err, "r/v", syscall.EBUSY, mount.ErrMountsRemain)
		s.wantHolder(err, database)
		s.wantLeft("r/f r/v/")

		s.fake.Release(s.at("r/v"))
		h.Must(s, s.teardown())
		s.wantLeft("")
	})
}

func TestEntryInUseElsewhereWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/v/ r/d/f r/f r/file")
		s.fake.Mount(s.at("r/v"), "ext4")
		for _, entry := range []string{"r/v", "r/d", "r/file", "r/missing"} {
			s.fake.HoldElsewhere(s.at(entry), database)
		}
		s.wantFailed(s.teardown(), "r/d r/file r/v", syscall.EBUSY, mount.ErrMountsRemain, cleanup.ErrMountBoundary)
		s.wantHolder(cleanup.RemoveMountPoint(s.Context(), s.at("r/v"), s.with, cleanup.WithUnmount(mount.RetryBusy(0))), database)
		s.wantLeft("r/d/f r/f r/file r/v/")

		s.fake.Release(s.at("r/v"))
		s.wantFailed(cleanup.SafeRemoveAll(s.Context(), s.at("r"), s.with, cleanup.IgnoreDependentMounts()), "r/d r/file", syscall.EBUSY)
		s.wantLeft("r/d/f r/file")

		h.Must(s, s.teardown(mount.Detach(mount.AsFallback)))
		s.wantLeft("")
	})
}

func TestDependentMountsWithAFake(t *testing.T) {
	parse := func(table string) func(*scratch) {
		return func(s *scratch) {
			fake, err := mounttest.Parse(strings.NewReader(strings.ReplaceAll(table, "DIR", s.given)))
			h.Must(s, err)
			s.with = cleanup.WithUnmount(mount.WithMounter(fake))
		}
	}
	const slash = "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
	for name, setUp := range map[string]func(*scratch){
		"Bind": func(s *scratch) {
			s.fake.Bind(s.at("r/layer"), "/out").Bind(s.at("r/f"), "/file").Bind(s.at("r/none"), "/none")
		},
		"Overlay":          func(s *scratch) { s.fake.Overlay("/out", "/base", s.at("r/layer")) },
		"on a disk":        func(s *scratch) { s.fake.Mount(s.given, "xfs").Overlay("/out", s.at("r/layer")) },
		"parsed":           parse(slash + "2 1 0:9 / /out rw - overlay overlay rw,lowerdir=/base,upperdir=DIR/r/layer"),
		"parsed relative":  parse(slash + "2 1 0:9 / /out rw - overlay overlay rw,lowerdir=r/layer,upperdir=DIR/snapshots/2/fs"),
		"parsed one line":  parse("2 1 0:9 / /out rw - overlay overlay ro,lowerdir+=DIR/r/layer,lowerdir+=/base"),
		"parsed lone bind": parse("2 1 8:1 DIR/r/layer /out rw - ext4 /dev/sda rw"),
		"parsed FUSE":      parse(slash + "2 1 0:9 / /out rw - fuse.gocryptfs DIR/r/layer rw"),
	} {
		t.Run(name, func(t *testing.T) {
			eachScratch(t, func(s scratch) {
				s.create("r/layer/f r/f")
				setUp(&s)
				err := s.teardown()
				s.wantFailed(err, "r/layer", syscall.EBUSY, mount.ErrMountsRemain, cleanup.ErrMountBoundary)
				s.wantHolder(err, mount.Holder{How: "mount", Device: "/out"})
				s.wantLeft("r/f r/layer/f")

				s.wantFailed(cleanup.SafeRemoveAll(s.Context(), s.at("r"), s.with), "r/layer", cleanup.ErrMountBoundary)
				s.wantLeft("r/layer/f")

				h.Must(s, cleanup.Teardown(s.Context(), s.at("r"), s.with, cleanup.IgnoreDependentMounts()))
				s.wantLeft("")
			})
		})
	}
}

func TestHungServerWithAFake(t *testing.T) {
	soon := mount.StallTimeout(200 * time.Millisecond)
	for name, past := range map[string]mount.Option{"Force": mount.Force(mount.IfBlocked), "Detach": mount.Detach(mount.IfBlocked)} {
		t.Run(name, func(t *testing.T) {
			eachScratch(t, func(s scratch) {
				s.create("r/a/ r/b/")
				s.fake.Mount(s.at("r/a"), "nfs4").Mount(s.at("r/b"), "fuse").Mount(s.at("r/b/in"), "tmpfs")
				defer s.fake.HangServer(s.at("r/a"))()
				defer s.fake.HangServer(s.at("r/b"))()
				err := s.teardown(soon)
				s.wantFailed(err, "r/a r/b/in", mount.ErrMountsRemain)
				h.WantError(s, err, syscall.EBUSY, mount.ErrInFlight)
				s.wantLeft("r/a/ r/b/")

				h.Must(s, s.teardown(soon, past))
				s.wantLeft("")
			})
		})
	}
}

func TestServerThatAnswersAgainIsNotForcedWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/v/")
		s.fake.Mount(s.at("r/v"), "nfs4").Hold(s.at("r/v"), database).HangServer(s.at("r/v"))()
		s.wantFailed(s.teardown(mount.Force(mount.IfBlocked), mount.Detach(mount.IfBlocked)), "r/v", syscall.EBUSY)
		if slices.ContainsFunc(s.fake.Calls(), func(c mounttest.Call) bool { return c.Mode != mount.Mode{} }) {
			s.Errorf("it made the calls %v", s.fake.Calls())
		}
	})
}
