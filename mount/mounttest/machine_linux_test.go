package mounttest_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// The fakes' root. On the hosts, /m/var/run is to /m/run as a machine's /var/run is to /run.
const (
	spelled  = "/m/var/run/x"
	resolved = "/m/run/x"
)

var fakes = map[string]func() *mounttest.Mounter{
	"nothing":        func() *mounttest.Mounter { return mounttest.New() },
	"spelled":        func() *mounttest.Mounter { return mounttest.New(spelled, spelled+"/a").Bind(spelled, "/ref") },
	"below":          func() *mounttest.Mounter { return mounttest.New(spelled+"/a", spelled+"/kept") },
	"resolved":       func() *mounttest.Mounter { return mounttest.New(resolved, resolved+"/a") },
	"both":           func() *mounttest.Mounter { return mounttest.New(spelled+"/a", resolved+"/b") },
	"share above it": func() *mounttest.Mounter { return mounttest.New().Mount("/m/var/run", "nfs").Bind(spelled, "/ref") },
	"failing":        func() *mounttest.Mounter { return mounttest.New(spelled+"/a").Fail(spelled+"/a", syscall.EPERM) },
}

type (
	embedding struct{ *mounttest.Mounter }
	private   struct{ inner mount.Mounter }
)

func (p *private) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	return p.inner.List(ctx, q)
}

func (p *private) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	return p.inner.Unmount(ctx, m, mode)
}

func (p *private) MakeSlave(ctx context.Context, m mount.Mount) error {
	return p.inner.MakeSlave(ctx, m)
}

var wrappers = []func(*mounttest.Mounter) mount.Mounter{
	func(fake *mounttest.Mounter) mount.Mounter { return fake },
	func(fake *mounttest.Mounter) mount.Mounter { return embedding{fake} },
	func(fake *mounttest.Mounter) mount.Mounter { return &private{h.Wrapped{Mounter: fake}} },
}

type calls map[string]func(ctx context.Context, with mount.Option) string

var ofMount = calls{
	"UnmountTree": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(mount.UnmountTree(ctx, spelled, with))
	},
	"FollowRoot": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(mount.UnmountTree(ctx, spelled, with, mount.FollowRoot(), mount.KeepRoot()))
	},
	"List": func(ctx context.Context, with mount.Option) string { return fmt.Sprint(mount.List(ctx, spelled, with)) },
	"Refs": func(ctx context.Context, with mount.Option) string { return fmt.Sprint(mount.Refs(ctx, spelled, with)) },
	"IsMountPoint": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(mount.IsMountPoint(ctx, spelled, with))
	},
}

var ofCleanup = calls{
	"Teardown": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(cleanup.Teardown(ctx, spelled, cleanup.WithUnmount(with), cleanup.Keep(spelled+"/kept")))
	},
	"RemoveMountPoint": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(cleanup.RemoveMountPoint(ctx, spelled, cleanup.WithUnmount(with)))
	},
	"SafeRemoveAll": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(cleanup.SafeRemoveAll(ctx, spelled, cleanup.WithUnmount(with)))
	},
	"Preview": func(ctx context.Context, with mount.Option) string {
		return fmt.Sprint(cleanup.Preview(ctx, spelled, cleanup.WithUnmount(with), cleanup.EmptyIfMountedOrLinked()))
	},
	"TeardownAll beside a kept path": func(ctx context.Context, with mount.Option) string {
		targets := []cleanup.Target{{Path: spelled + "/a"}, {Path: spelled + "/kept/in"}}
		return fmt.Sprint(cleanup.TeardownAll(ctx, targets, cleanup.WithUnmount(with), cleanup.Keep(spelled+"/kept")))
	},
	"TeardownAll": func(ctx context.Context, with mount.Option) string {
		targets := []cleanup.Target{{Path: spelled + "/a"}, {Path: spelled}, {Path: spelled + "/kept/in"}}
		return fmt.Sprint(cleanup.TeardownAll(ctx, targets, cleanup.WithUnmount(with), cleanup.Keep(spelled+"/kept")))
	},
}

// results makes every call on every fake, and describes all that a test can see of it.
func (c calls) results(ctx context.Context) (lines []string) {
	for callName, call := range c {
		for fakeName, newFake := range fakes {
			for i, wrap := range wrappers {
				fake := newFake()
				result := call(ctx, mount.WithMounter(wrap(fake)))
				lines = append(lines, fmt.Sprintf("%s on %s, wrapper %d: %s, calls %v, left %q", callName, fakeName, i, result, fake.Calls(), fake.Paths()))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// wantFakesMatter keeps a comparison of results from passing because a call does the same whatever
// the fake holds.
func (c calls) wantFakesMatter(t *testing.T) {
	t.Helper()
	for name, call := range c {
		outcomes := map[string]bool{}
		for _, newFake := range fakes {
			fake := newFake()
			outcomes[fmt.Sprint(call(t.Context(), mount.WithMounter(fake)), len(fake.Calls()))] = true
		}
		if len(outcomes) < 2 {
			t.Errorf("%s gives %v on every fake", name, outcomes)
		}
	}
}

func TestResultIsTheSameOnEveryMachine(t *testing.T) {
	for name, c := range map[string]struct {
		layout []string
		// occupied is set if there is something for package cleanup to delete or refuse.
		occupied bool
	}{
		"plain parents":    {layout: []string{"dir /m/var/run"}},
		"symlinked parent": {layout: []string{"dir /m/run", "link /m/var/run ../run"}},
		"dangling parent":  {layout: []string{"link /m/var/run ../run"}},
		"file as a parent": {layout: []string{"file /m/var/run"}},
		"directory":        {layout: []string{"dir /m/run/x", "link /m/var/run ../run"}, occupied: true},
		"mount":            {layout: []string{"tmpfs /m/var/run/x"}, occupied: true},
		"file":             {layout: []string{"file /m/var/run/x"}, occupied: true},
		"symlink":          {layout: []string{"dir /m/run/x", "link /m/var/run/x /m/run/x"}, occupied: true},
		"symlink to /":     {layout: []string{"link /m/var/run/x /"}, occupied: true},
		"loop":             {layout: []string{"link /m/var/run run"}, occupied: true},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				results := func() []string {
					if c.occupied {
						return ofMount.results(t.Context())
					}
					return append(ofMount.results(t.Context()), ofCleanup.results(t.Context())...)
				}
				ofMount.wantFakesMatter(t)
				ofCleanup.wantFakesMatter(t)
				want := results()
				h.Build(t, c.layout...)
				for i, got := range results() {
					// What is really there exists, and is followed if that is asked for.
					asksDisk := c.occupied && strings.Contains(want[i], syscall.ENOENT.Error()) ||
						name == "symlink" && strings.HasPrefix(got, "FollowRoot") && strings.Contains(want[i], resolved)
					if got != want[i] && !asksDisk {
						t.Errorf("got  %s\nwant %s", got, want[i])
					}
				}
				if name == "mount" {
					h.Must(t, mount.UnmountTree(t.Context(), spelled))
				}
			})
		})
	}
}

var resultsProgram = h.Program{Name: "results", Main: func([]string) error {
	if _, err := os.Lstat(spelled); !errors.Is(err, fs.ErrPermission) {
		return errors.Join(errors.New("the path was to be out of reach"), err)
	}
	fmt.Print(ofMount.results(context.Background()))
	return nil
}}

func TestResultIsTheSameWithoutSearchPermission(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		ofMount.wantFakesMatter(t)
		want := fmt.Sprint(ofMount.results(t.Context()))
		h.Mkdir(t, spelled)
		h.Must(t, os.Chmod("/m/var", 0))
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			if got, err := resultsProgram.Command(t).CombinedOutput(); string(got) != want || err != nil {
				t.Errorf("got %v and\n%s\nwant\n%s", err, got, want)
			}
		})
	})
}

func TestPathExistsInTheFakeOrOnDisk(t *testing.T) {
	with := mount.WithMounter(mounttest.New("/node/pods/v"))
	for path, want := range map[string]error{"/": nil, "/node": nil, "/node/pods/v": nil, "/node/other": fs.ErrNotExist, "/proc": nil} {
		_, err := mount.IsMountPoint(t.Context(), path, with)
		_, refsErr := mount.Refs(t.Context(), path, with)
		if !errors.Is(err, want) || !errors.Is(refsErr, want) {
			t.Errorf("%s: got %v and %v, want %v", path, err, refsErr, want)
		}
	}
}

// As on macOS, where /var/folders is /private/var/folders.
func TestTemporaryDirectoryBehindASymlinkHasBothSpellings(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /private/tmp/d/sub", "link /via /private", "link /private/tmp/link d")
		t.Setenv("TMPDIR", "/via/tmp/")
		for _, c := range [][2]string{{"/via", "/via"}, {"/private", "/via"}, {"/private", "/private"}} {
			known, given := c[0]+"/tmp/d", c[1]+"/tmp/d"
			fake := mounttest.New(known, known+"/v").Bind(known+"/sub", "/ref")
			with := mount.WithMounter(fake)
			if refs, err := mount.Refs(t.Context(), given+"/sub", with); len(refs) != 1 || err != nil {
				t.Errorf("%q: got %v, %v", c, refs, err)
			}
			if mounted, err := mount.IsMountPoint(t.Context(), given, with); !mounted || err != nil {
				t.Errorf("%q: got %v, %v", c, mounted, err)
			}
			h.WantError(t, mount.UnmountTree(t.Context(), c[1]+"/tmp/link", with), fs.ErrInvalid)
			h.Must(t, mount.UnmountTree(t.Context(), given, with))
			if mounted, err := mount.IsMountPoint(t.Context(), given, with); mounted || err != nil || !slices.Equal(fake.Paths(), []string{"/ref"}) {
				t.Errorf("%q: got %v, %v, and %q are left", c, mounted, err, fake.Paths())
			}
		}
		t.Chdir("/via/tmp")
		fake := mounttest.New("d/v")
		if h.Must(t, cleanup.Teardown(t.Context(), "d", cleanup.WithUnmount(mount.WithMounter(fake)))); len(fake.Paths()) > 0 {
			t.Errorf("left %q", fake.Paths())
		}
		h.WantGone(t, "/private/tmp/d")
	})
}

func TestRemovalAfterAFakeGoesByTheDisk(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /m/run", "link /m/var/run ../run")
		tearDown := func(fake *mounttest.Mounter, opts ...cleanup.Option) error {
			return cleanup.Teardown(t.Context(), spelled, append(opts, cleanup.WithUnmount(mount.WithMounter(fake)))...)
		}
		arrives := mounttest.New(spelled+"/v").BeforeUnmount(spelled+"/v", func() { h.Write(t, resolved+"/data") })
		h.WantError(t, tearDown(arrives), syscall.ESTALE)
		for _, known := range []string{spelled, resolved} {
			h.WantError(t, tearDown(mounttest.New(known+"/v").Fail(known+"/v", syscall.EPERM)), mount.ErrMountsRemain)
		}
		h.Build(t, "tmpfs "+resolved+"/real", "file "+resolved+"/real/data")
		h.WantError(t, tearDown(mounttest.New(spelled+"/real")), mount.ErrMountsRemain)
		h.WantFiles(t, resolved+"/data", resolved+"/real/data")
		h.Must(t, mount.UnmountTree(t.Context(), spelled))
		h.Must(t, tearDown(mounttest.New(spelled+"/v")))
		h.WantGone(t, resolved)
	})
}

// beside is the system's mounter, with a fake to compare it to.
type beside struct {
	mount.Mounter
	model *mounttest.Mounter
}

func (b beside) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	_, before := b.model.List(ctx, q)
	mounts, err := b.Mounter.List(ctx, q)
	_, after := b.model.List(ctx, q)
	return mounts, errors.Join(before, err, after)
}

func TestWrappersRoundTheSystemResolveSymlinks(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /m/run", "link /m/var/run ../run", "link /m/link "+resolved)
		for _, m := range []mount.Mounter{&private{mount.System()}, beside{mount.System(), mounttest.New()}} {
			h.Build(t, "tmpfs "+resolved+"/v")
			h.WantError(t, mount.UnmountTree(t.Context(), "/m/link", mount.WithMounter(m)), fs.ErrInvalid)
			h.Must(t, mount.UnmountTree(t.Context(), spelled, mount.WithMounter(m)))
			h.WantMounts(t, resolved)
		}
	})
}
