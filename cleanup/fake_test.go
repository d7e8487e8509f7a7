package cleanup_test

// These tests run on every system, so that a fake gives the same results elsewhere as on Linux.

import (
	"context"
	"errors"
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
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// A scratch is a temporary directory with a fake mounter. Its methods take paths relative to it.
type scratch struct {
	*testing.T
	given, real string
	fake        *mounttest.Mounter
	with        cleanup.Option
}

// eachScratch runs test with the fake itself, and again with a wrapper and behind a symlink, where macOS
// has its temporary directory.
func eachScratch(t *testing.T, test func(s scratch)) {
	for _, name := range []string{"real", "link"} {
		t.Run(name, func(t *testing.T) {
			top, err := filepath.EvalSymlinks(t.TempDir())
			h.Must(t, errors.Join(err, os.Mkdir(top+"/real", 0o755), os.Symlink("real", top+"/link")))
			s := scratch{T: t, given: top + "/" + name, real: top + "/real", fake: mounttest.New()}
			var mounter mount.Mounter = s.fake
			if name == "link" {
				mounter = h.Wrapped{Mounter: mounter}
			}
			s.with = cleanup.WithUnmount(mount.WithMounter(mounter))
			test(s)
		})
	}
}

func (s scratch) at(path string) string { return s.given + "/" + path }

// create makes entries such as "dir/", "file", "file.empty" and "link>target".
func (s scratch) create(entries string) {
	for entry := range strings.FieldsSeq(entries) {
		name, target, isLink := strings.Cut(entry, ">")
		h.Must(s, os.MkdirAll(filepath.Dir(s.at(name)), 0o755))
		switch {
		case isLink:
			h.Must(s, os.Symlink(target, s.at(name)))
		case strings.HasSuffix(name, ".empty"):
			h.Must(s, os.WriteFile(s.at(name), nil, 0o644))
		case !strings.HasSuffix(name, "/"):
			h.Must(s, os.WriteFile(s.at(name), []byte("data"), 0o644))
		}
	}
}

func (s scratch) relative(paths ...string) string {
	return strings.ReplaceAll(strings.Join(paths, " "), s.real+"/", "")
}

// wantLeft checks the files, symlinks and empty directories that there are.
func (s scratch) wantLeft(want string) {
	s.Helper()
	var left []string
	h.Must(s, filepath.WalkDir(s.real, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			left = append(left, path)
		} else if inside, _ := os.ReadDir(path); len(inside) == 0 && path != s.real {
			left = append(left, path+"/")
		}
		return err
	}))
	if got := s.relative(left...); got != want {
		s.Errorf("left %q, want %q", got, want)
	}
}

// wantFailed checks the paths of the failures, and what each of them matches.
func (s scratch) wantFailed(err error, want string, kinds ...error) {
	s.Helper()
	var paths []string
	for _, each := range multierr.Errors(err) {
		var failure *mount.Error
		if h.WantError(s, each, kinds...); errors.As(each, &failure) {
			paths = append(paths, strings.Replace(failure.Path, s.given, s.real, 1))
		}
	}
	if slices.Sort(paths); s.relative(paths...) != want {
		s.Errorf("got %v, want failures at %q", err, want)
	}
}

func TestDeletionWithAFake(t *testing.T) {
	type options = []cleanup.Option
	safe, point := cleanup.SafeRemoveAll, cleanup.RemoveMountPoint
	for name, c := range map[string]struct {
		call          func(context.Context, string, ...cleanup.Option) error // Teardown if nil
		root          string                                                 // "r" if empty
		files, mounts string
		keep          string
		options       options
		left, failed  string
		kind          error
	}{
		"missing root":          {},
		"missing parent":        {root: "a/b/r"},
		"root below a file":     {root: "f/r", files: "f", left: "f"},
		"tree":                  {files: "r/a/b/f r/v/under r/e/ r-backup/f", mounts: "r r/v r/v", left: "r-backup/f"},
		"file":                  {files: "r"},
		"symlinks below":        {files: "out/f r/dir>../out r/a/file>../../out/f r/none>x r/loop>loop", left: "out/f"},
		"symlink as root":       {files: "out/f r>out", left: "out/f r", failed: "r", kind: fs.ErrInvalid},
		"dangling root":         {files: "r>none"},
		"dot-dot after a link":  {root: "l/../r", files: "a/b/ a/r/f r/f l>a/b", left: "a/b/ l r/f"},
		"dot-dot after nothing": {root: "none/../r", files: "r/f", left: "r/f"},
		"FollowRoot, loop":      {files: "r>r", options: options{cleanup.FollowRoot()}, left: "r", failed: "r", kind: syscall.ELOOP},
		"FollowRoot":            {files: "out/v/f r>out", mounts: "out/v", options: options{cleanup.FollowRoot()}, left: "r"},
		"FollowRoot, dangling":  {files: "r>none", options: options{cleanup.FollowRoot()}, left: "r"},
		"FollowRoot to a file":  {files: "f r>f", options: options{cleanup.FollowRoot()}, left: "f r", failed: "f", kind: fs.ErrInvalid},
		"KeepDir":               {files: "r/a/f", mounts: "r", options: options{cleanup.KeepDir()}, left: "r/"},
		"KeepDir on a file":     {files: "r", options: options{cleanup.KeepDir()}, left: "r", failed: "r", kind: fs.ErrInvalid},
		"EmptyMountedRoot":      {files: "r/v/f", mounts: "r r/v", options: options{cleanup.EmptyMountedRoot()}, left: "r/"},
		"empty if mounted":      {files: "r/f", mounts: "r", options: options{cleanup.EmptyIfMountedOrLinked()}, left: "r/"},
		"empty if linked":       {files: "out/f r>out", options: options{cleanup.EmptyIfMountedOrLinked()}, left: "out/ r"},
		"EmptyDirsOnly":         {files: "r/a/f r/b/c/ r/l>b", options: options{cleanup.EmptyDirsOnly()}, left: "r/a/f r/l", failed: "r/a/f r/l", kind: syscall.ENOTEMPTY},
		"Keep":                  {files: "r/a/k/f r/a/f r/file r/g", keep: "r/a/k r/file r/b/none", left: "r/a/k/f r/file"},
		"Keep of nothing":       {files: "r/a/f", keep: "r/a/none"},
		"Keep inside a mount":   {files: "r/v/k r/v/f r/f", mounts: "r/v", keep: "r/v/k", left: "r/v/f r/v/k"},
		"Keep through links":    {files: "r/d/k r/d/f r/m>d r/l>m r/f", keep: "r/l/k", left: "r/d/k r/l r/m"},
		"Keep of a link":        {files: "r/d/f r/m>d r/l>m r/f", keep: "r/l", left: "r/d/f r/l r/m"},
		"Keep of a loop":        {files: "r/a>b r/b>a r/f", keep: "r/a", left: "r/a r/b"},
		"Keep of a link upward": {files: "r/l>. r/f", keep: "r/l", left: "r/l"},
		"Keep with dot-dot":     {files: "r/a/f r/k r/f", keep: "r/a/../k", left: "r/a/ r/k"},
		"Keep outside":          {files: "r/f", keep: "k", left: "r/f", failed: "r", kind: fs.ErrInvalid},

		"SafeRemoveAll":         {call: safe, files: "r/a/v/f r/a/f r/b/f r/file", mounts: "r/a/v r/file", left: "r/a/v/f r/file", failed: "r/a/v r/file", kind: cleanup.ErrMountBoundary},
		"SafeRemoveAll, mount":  {call: safe, files: "r/f", mounts: "r", left: "r/f", failed: "r", kind: cleanup.ErrMountBoundary},
		"SafeRemoveAll, link":   {call: safe, files: "out/f r>out", left: "out/f"},
		"mount point":           {call: point, files: "r/", mounts: "r r"},
		"mount point, missing":  {call: point},
		"mount point, file":     {call: point, root: "r.empty", files: "r.empty", mounts: "r.empty"},
		"mount point with data": {call: point, files: "r", mounts: "r", left: "r", failed: "r", kind: syscall.ENOTEMPTY},
		"mount point, full":     {call: point, files: "r/d/", mounts: "r", left: "r/d/", failed: "r", kind: syscall.ENOTEMPTY},
	} {
		t.Run(name, func(t *testing.T) {
			eachScratch(t, func(s scratch) {
				s.create(c.files)
				for path := range strings.FieldsSeq(c.mounts) {
					s.fake.Mount(s.at(path), "tmpfs")
				}
				opts := append(options{s.with}, c.options...)
				for path := range strings.FieldsSeq(c.keep) {
					opts = append(opts, cleanup.Keep(s.at(path)))
				}
				call, root := cleanup.Teardown, "r"
				if c.call != nil {
					call = c.call
				}
				if c.root != "" {
					root = c.root
				}
				s.wantFailed(call(s.Context(), s.at(root), opts...), c.failed, c.kind)
				s.wantLeft(c.left)
			})
		})
	}
}

func TestSeveralRootsWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("a/f a/disk/f b/v/f b/k c/f")
		s.fake.Mount(s.at("a/disk"), "ext4").Mount(s.at("b/v"), "tmpfs")
		h.Must(s, cleanup.TeardownAll(s.Context(), []cleanup.Target{
			{Path: s.at("a")}, {Path: s.at("a/disk"), Options: []cleanup.Option{cleanup.EmptyMountedRoot()}}, {Path: s.at("b")}, {Path: s.at("c")},
		}, s.with, cleanup.Keep(s.at("b/k"))))
		s.wantLeft("a/disk/ b/k")
	})
}

func TestPreviewAndEventsWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/a/v/f r/k")
		s.fake.Mount(s.at("r/a/v"), "tmpfs")
		plan, err := cleanup.Preview(s.Context(), s.at("r"), s.with, cleanup.Keep(s.at("r/k")))
		if err != nil || len(plan.Unmount) != 1 || s.relative(plan.Delete...) != "r/a" || plan.Entries != 3 || plan.Refused != nil {
			s.Errorf("got %+v, %v", plan, err)
		}
		s.wantLeft("r/a/v/f r/k")

		var removed []string
		record := cleanup.OnEvent(func(e cleanup.Event) { removed = append(removed, e.Path) })
		h.Must(s, cleanup.Teardown(s.Context(), s.at("r"), s.with, cleanup.Keep(s.at("r/k")), record))
		if got := s.relative(removed...); got != "r/a/v/f r/a/v r/a" {
			s.Errorf("removed %q", got)
		}
	})
}

func TestGuardWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/f other/precious")
		refuse := cleanup.Guard(func(context.Context) error { return errors.New("no") })
		s.wantFailed(cleanup.Teardown(s.Context(), s.at("r"), s.with, refuse), "r", cleanup.ErrGuardRefused)

		replace := cleanup.Guard(func(context.Context) error {
			return errors.Join(os.Rename(s.at("r"), s.at("old")), os.Rename(s.at("other"), s.at("r")))
		})
		h.WantError(s, cleanup.SafeRemoveAll(s.Context(), s.at("r"), s.with, replace), syscall.ESTALE)
		s.wantLeft("old/f r/precious")
	})
}

func TestDeletionWithAFakeEndsWithItsContext(t *testing.T) {
	eachScratch(t, func(s scratch) {
		const files = 2000 // more than there can be events on their way to the handler
		for i := range files {
			s.create("r/" + strings.Repeat("a", i/50+1) + "-" + strings.Repeat("b", i%50))
		}
		ctx, cancel := context.WithCancel(s.Context())
		defer cancel()
		err := cleanup.Teardown(ctx, s.at("r"), s.with, cleanup.OnEvent(func(cleanup.Event) { cancel() }))
		h.WantError(s, err, context.Canceled)
		time.Sleep(time.Second) // A walk that ignored the context would go on after the call has returned.
		if left, _ := os.ReadDir(s.at("r")); len(left) < files/2 {
			s.Errorf("only %d files are left", len(left))
		}
	})
}

func TestUnlockWithAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/sealed/in/f r/read-only/f")
		h.Must(s, errors.Join(os.Chmod(s.at("r/sealed"), 0), os.Chmod(s.at("r/read-only"), 0o500)))
		if os.Geteuid() > 0 { // No mode is in root's way.
			h.WantError(s, cleanup.Teardown(s.Context(), s.at("r"), s.with), fs.ErrPermission)
		}
		h.Must(s, cleanup.Teardown(s.Context(), s.at("r"), s.with, cleanup.Unlock()))
		s.wantLeft("")
	})
}
