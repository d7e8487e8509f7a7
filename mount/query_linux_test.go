package mount_test

import (
	"errors"
	"io/fs"
	"slices"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestIsMountPoint(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /src/d /r/same-disk", "file /src/f", "bind /src/f /r/file", "tmpfs /r/v/hidden", "tmpfs /r/v", "dir /r/v/hidden",
			"link /r/link same-disk", "link /r/dangling nowhere", "link /via /r")
		for path, want := range map[string]bool{
			"/r/same-disk": true, "/r/file": true, "/via//v/": true, "/": true, ".": true, "/r/..": true, "/r/v/hidden/..": true, "/r/link/.": true,
			"/r": false, "/src/d": false, "/src/f": false, "/r/v/hidden": false, "/r/link": false, "/r/dangling": false,
		} {
			if got, err := mount.IsMountPoint(t.Context(), path, way); got != want || err != nil {
				t.Errorf("%q: got %v, %v", path, got, err)
			}
		}
		if got, err := mount.IsMountPoint(t.Context(), "/r/link", way, mount.FollowRoot()); !got || err != nil {
			t.Errorf("followed link: got %v, %v", got, err)
		}
		for _, path := range []string{"/r/missing", "/missing/a/b", "/src/f/below", "/r/dangling", "/missing/../r/v"} {
			_, err := mount.IsMountPoint(t.Context(), path, way, mount.FollowRoot())
			_, refsErr := mount.Refs(t.Context(), path, way, mount.FollowRoot())
			if !errors.Is(err, fs.ErrNotExist) || !errors.Is(refsErr, fs.ErrNotExist) {
				t.Errorf("%q: got %v and %v", path, err, refsErr)
			}
		}
	})
}

func TestMountIsNoReferenceToItself(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /disk/k /k", "tmpfs /k/stage", "bind /self /self", "tmpfs /self/stage")
		for _, path := range []string{"/k/stage", "/disk/k/stage", "/self/stage"} {
			if refs, err := mount.Refs(t.Context(), path, way); len(refs) > 0 || err != nil {
				t.Errorf("%q: got %q, %v", path, paths(refs), err)
			}
		}
		h.Build(t, "bind /k/stage /k/pod")
		if refs, err := mount.Refs(t.Context(), "/k/stage", way); !slices.Equal(slices.Sorted(slices.Values(paths(refs))), []string{"/disk/k/pod", "/k/pod"}) || err != nil {
			t.Errorf("got %q, %v", paths(refs), err)
		}
	})
}

func TestRefs(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /stage", "tmpfs /unrelated", "bind /stage /pod/whole", "bind /stage/sub/dir /pod/subpath",
			"bind /stage/subway /pod/subway", "bind /data/local /pod/local", "link /link /stage")
		for path, want := range map[string][]string{
			"/stage":       {"/pod/whole", "/pod/subpath", "/pod/subway"},
			"/pod/whole":   {"/stage", "/pod/subpath", "/pod/subway"},
			"/stage/sub":   {"/pod/subpath"},
			"/pod/subpath": nil,
			"/unrelated":   nil,
			"/data":        {"/pod/local"},
			"/pod/local":   nil,
		} {
			if refs, err := mount.Refs(t.Context(), path, way); !slices.Equal(paths(refs), want) || err != nil {
				t.Errorf("%q: got %q, %v, want %q", path, paths(refs), err, want)
			}
		}
		_, err := mount.Refs(t.Context(), "/link", way)
		h.WantError(t, err, fs.ErrInvalid)
	})
}
