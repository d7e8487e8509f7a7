package mounttest_test

// This is the second half of the contract test: each refusal that the fake acts out is held against the
// same layout on the kernel.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// A stage is a directory in which a layout is made: on the kernel, or in the fake if there is one. The
// directory has the root r, and the methods take paths relative to it.
type stage struct {
	*testing.T
	dir  string
	fake *mounttest.Mounter
}

func (s stage) at(path string) string { return s.dir + "/" + path }

func (s stage) tmpfs(path string) {
	if h.Mkdir(s, s.at(path)); s.fake == nil {
		h.Build(s, "tmpfs "+s.at(path))
	} else {
		s.fake.Mount(s.at(path), "tmpfs")
	}
}

func (s stage) bind(source, target string) {
	if h.Mkdir(s, s.at(target)); s.fake == nil {
		h.Bind(s, s.at(source), s.at(target), 0)
	} else {
		s.fake.Bind(s.at(source), s.at(target))
	}
}

func (s stage) overlay(path, top, bottom string) {
	if h.Mkdir(s, s.at(path)); s.fake == nil {
		h.Mount(s.T, "overlay", s.at(path), "lowerdir="+s.at(top)+":"+s.at(bottom))
	} else {
		s.fake.Overlay(s.at(path), s.at(top), s.at(bottom))
	}
}

var sleeper = mount.Holder{How: "working directory", PID: 7, Command: "sleep"}

func (s stage) hold(path string) {
	if s.fake == nil {
		h.Start(s, h.Sleeper("cd "+s.at(path)))
	} else {
		s.fake.Hold(s.at(path), sleeper)
	}
}

func (s stage) holdElsewhere(path string) {
	if s.fake == nil {
		h.Namespace(s, "mount --make-rslave /; mount -t tmpfs tmpfs "+s.at(path)+"; cd "+s.at(path))
	} else {
		s.fake.HoldElsewhere(s.at(path), sleeper)
	}
}

// hangServer mounts FUSE on path with the given mounts inside, and then has its server hang.
func (s stage) hangServer(path string, inside ...string) {
	if s.fake != nil {
		h.Mkdir(s, s.at(path))
		s.fake.Mount(s.at(path), "fuse")
		for _, name := range inside {
			s.fake.Mount(s.at(path+"/"+name), "tmpfs")
		}
		s.Cleanup(s.fake.HangServer(s.at(path)))
		return
	}
	h.Mkdir(s, "/backing/in")
	server := fusetest.Mount(s, "/backing", s.at(path))
	for _, name := range inside {
		s.tmpfs(path + "/" + name)
	}
	server.Stall()
	h.BlockIn(s, s.at(path))
}

// outcome describes what a caller can learn from err, and which files are left, without the stage's path.
func (s stage) outcome(err error) string {
	var lines []string
	for _, each := range multierr.Errors(err) {
		var failure *mount.Error
		var errno syscall.Errno
		if errors.As(each, &errno); !errors.As(each, &failure) {
			s.Fatalf("%q is no *mount.Error", each)
		}
		line := fmt.Sprintf("%s %s: errno %d", failure.Op, failure.Path, errno)
		for _, kind := range []error{mount.ErrMountsRemain, mount.ErrInFlight, mount.ErrPropagation, cleanup.ErrMountBoundary, fs.ErrInvalid} {
			if errors.Is(each, kind) {
				line += ", " + kind.Error()
			}
		}
		for _, holder := range failure.Holders {
			line += fmt.Sprintf(", held by %s %s", holder.How, holder.Device)
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	// Going no deeper keeps out of the mounts, which have other files than the fake's.
	for _, dir := range []string{"r", "r/data"} {
		entries, _ := os.ReadDir(s.at(dir))
		for _, entry := range entries {
			lines = append(lines, "left "+filepath.Join(dir, entry.Name()))
		}
	}
	return strings.ReplaceAll(strings.Join(lines, "\n"), s.dir+"/", "")
}

// A try is one call on a stage.
type try func(s stage, with cleanup.Option) error

func call(f func(context.Context, string, ...cleanup.Option) error, path string, opts ...cleanup.Option) try {
	return func(s stage, with cleanup.Option) error {
		return f(h.Deadline(s, time.Minute), s.at(path), append(slices.Clip(opts), with)...)
	}
}

func preview(ctx context.Context, path string, opts ...cleanup.Option) error {
	plan, err := cleanup.Preview(ctx, path, opts...)
	return multierr.Combine(append(plan.Refused, err)...)
}

func teardown(opts ...mount.Option) try {
	return call(cleanup.Teardown, "r", cleanup.WithUnmount(append(opts, mount.RetryBusy(0))...))
}

// A refusal is a layout, calls that may be refused in it, and a call that then succeeds.
type refusal struct {
	layout func(s stage)
	tries  []try
	want   string // a part of the outcome of the first try
	past   try
}

func (c refusal) check(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		var outcomes [2][]string
		for i, s := range []stage{{t, "/fake", mounttest.New()}, {t, "/kernel", nil}} {
			with := cleanup.WithUnmount()
			if s.fake != nil {
				with = cleanup.WithUnmount(mount.WithMounter(s.fake))
			}
			h.Build(t, "file "+s.at("r/junk"), "file "+s.at("r/data/f"), "file "+s.at("base/f"), "dir "+s.at("r/v"))
			c.layout(s)
			for _, try := range c.tries {
				outcomes[i] = append(outcomes[i], s.outcome(try(s, with)))
			}
			if err := c.past(s, with); err != nil {
				t.Errorf("%s: the way past gave %v", s.dir, err)
			}
			outcomes[i] = append(outcomes[i], s.outcome(nil))
		}
		for i, kernel := range outcomes[1] {
			if fake := outcomes[0][i]; fake != kernel {
				t.Errorf("call %d: the kernel gives\n%s\nand the fake\n%s", i, kernel, fake)
			}
		}
		if !strings.Contains(outcomes[1][0], c.want) {
			t.Errorf("got\n%s\nwant %q", outcomes[1][0], c.want)
		}
	})
}

func TestRefusalsAgreeWithTheKernel(t *testing.T) {
	now := cleanup.WithUnmount(mount.RetryBusy(0))
	detach := teardown(mount.Detach(mount.AsFallback))
	ignore := call(cleanup.Teardown, "r", now, cleanup.IgnoreDependentMounts())
	keep := func(s stage, with cleanup.Option) error {
		return call(cleanup.Teardown, "r", cleanup.Keep(s.at("r/data")))(s, with)
	}
	all := []try{teardown(), call(preview, "r"), call(cleanup.RemoveMountPoint, "r/v", now), call(cleanup.SafeRemoveAll, "r")}
	const (
		busy      = "errno 16, mounts remain, held by working directory"
		dependent = "verify r/data: errno 16, mounts remain, mount boundary, held by mount out"
		elsewhere = "errno 16, mounts remain, mount boundary, held by working directory"
	)
	for name, c := range map[string]refusal{
		"held":                   {func(s stage) { s.tmpfs("r/v"); s.hold("r/v") }, all, busy, detach},
		"held twin":              {func(s stage) { s.bind("r", "out"); s.tmpfs("r/v"); s.hold("out/v") }, all[:1], busy, detach},
		"bind":                   {func(s stage) { s.tmpfs("r/v"); s.bind("r/data", "out") }, all, dependent, ignore},
		"bind, kept":             {func(s stage) { s.bind("r/data", "out") }, all[:1], dependent, keep},
		"bind of the root":       {func(s stage) { s.bind("r", "out") }, all[1:2], "left", teardown()},
		"held bind of the root":  {func(s stage) { s.bind("r", "out"); s.hold("out") }, all, "verify r: errno 16", ignore},
		"bind inside the root":   {func(s stage) { s.bind("r/data", "r/v") }, all[1:2], "left", teardown()},
		"bind of a volume":       {func(s stage) { s.tmpfs("r/v"); s.bind("r/v", "out") }, all[1:2], "left", teardown()},
		"layer":                  {func(s stage) { s.tmpfs("r/v"); s.overlay("out", "r/data", "base") }, all, dependent, ignore},
		"layer, kept":            {func(s stage) { s.overlay("out", "base", "r/data") }, all[:1], dependent, keep},
		"layer is the root":      {func(s stage) { s.overlay("out", "r", "base") }, all, "verify r: errno 16", ignore},
		"overlay in the root":    {func(s stage) { s.overlay("r/v", "r/data", "base") }, all[3:], "remove r/data: errno 16", teardown()},
		"layer behind a symlink": {func(s stage) { h.Build(s, "link "+s.at("r/l")+" data"); s.overlay("out", "r/l", "base") }, all, dependent, ignore},
		"elsewhere":              {func(s stage) { s.holdElsewhere("r/v") }, append(all, ignore), "verify r/v: " + elsewhere, detach},
		"elsewhere, with files":  {func(s stage) { s.holdElsewhere("r/data") }, []try{ignore, all[3]}, elsewhere, detach},
		"elsewhere, kept":        {func(s stage) { s.holdElsewhere("r/data") }, all[:1], elsewhere, keep},
		"elsewhere, one entry": {
			func(s stage) { s.holdElsewhere("r/v") }, all[2:3], "remove r/v: " + elsewhere,
			call(cleanup.RemoveMountPoint, "r/v", cleanup.WithUnmount(mount.Detach(mount.FromStart))),
		},
	} {
		t.Run(name, c.check)
	}
}

// Without fanotify a layer goes by its spelling, which names the bare mount point once the volume is unmounted.
func TestLayerOnAVolumeAgreesWithTheKernelAsRoot(t *testing.T) {
	h.NeedRoot(t, "fanotify")
	layout := func(s stage) { s.tmpfs("r/v"); s.overlay("out", "r/v", "base") }
	refusal{layout, []try{call(preview, "r")}, "left", teardown()}.check(t)
}

func TestHungServerAgreesWithTheKernelAsRoot(t *testing.T) {
	soon := mount.StallTimeout(time.Second)
	for name, option := range map[string]func(mount.When) mount.Option{"Force": mount.Force, "Detach": mount.Detach} {
		// The holder is a thread that is blocked in a system call, which no scan can name.
		past, tries := teardown(soon, option(mount.IfBlocked)), []try{teardown(soon)}
		t.Run(name, refusal{func(s stage) { s.hangServer("r/v") }, tries, "unmount r/v: errno 16", past}.check)
		t.Run(name+" with a mount inside", refusal{func(s stage) { s.hangServer("r/v", "in") }, tries, "still in flight", past}.check)
	}
}

func TestParseKeepsTheLayersThatTheKernelLists(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/junk", "dir /r/upper", "dir /r/work", "file /base/f")
		h.Write(t, "/r/a b:c/f")
		h.Mount(t, "overlay", "/out", `lowerdir=/r/a b\:c:/base,upperdir=/r/upper,workdir=/r/work,userxattr`)
		for _, with := range []cleanup.Option{cleanup.WithUnmount(), cleanup.WithUnmount(mount.WithMounter(capture(t)))} {
			h.WantFailures(t, cleanup.Teardown(t.Context(), "/r", with), "/r/a b:c", "/r/upper", "/r/work")
			_ = syscall.Unmount("/out", 0) // The second time, only the fake has the overlay.
		}
		h.WantMounts(t, "/out")
	})
}
