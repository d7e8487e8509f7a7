package cleanup_test

import (
	"io/fs"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestRootsThatOverlap(t *testing.T) {
	follow, keepDir, keepDisk, onlyDirs := cleanup.FollowRoot(), cleanup.KeepDir(), cleanup.EmptyMountedRoot(), cleanup.EmptyDirsOnly()
	type list = []string
	type all = []cleanup.Target
	for name, c := range map[string]struct {
		layout  list
		targets all
		opts    []cleanup.Option
		left    list // every path under /w, with the mount points marked
	}{
		"nested, repeated and missing": {
			layout:  list{"file /w/k/a/f", "tmpfs /w/k/a/v", "link /w/via ."},
			targets: targets("/w/k/a", "/w/k", "/w//k/", "/w/via/k", "/w/k/a/v", "/w/k/a/f", "/w/k/none", "/w/none"),
			left:    list{"via"},
		},
		"reached through a symlink that another deletes": {
			layout:  list{"file /w/out/x/f", "file /w/out/y", "link /w/k/pods /w/out"},
			targets: all{target("/w/k", keepDir), target("/w/k/pods/x")},
			left:    list{"k", "out", "out/y"},
		},
		"kept by the inner one": {
			layout:  list{"file /w/k/f", "file /w/k/a/f", "file /w/k/a/pki/ca", "tmpfs /w/k/a/v", "tmpfs /w/k/v"},
			targets: all{target("/w/k"), target("/w/k/a", cleanup.Keep("/w/k/a/pki", "/w/k/a/v"))},
			left:    list{"k", "k/a", "k/a/pki", "k/a/pki/ca", "k/a/v*"},
		},
		"kept by the outer one": {
			layout:  list{"file /w/k/a/f", "tmpfs /w/k/a/b/v", "file /w/k/c/f", "file /w/k/c/g"},
			targets: all{target("/w/k", cleanup.Keep("/w/k/a", "/w/k/c/f")), target("/w/k/a"), target("/w/k/a/b"), target("/w/k/c")},
			left:    list{"k", "k/a", "k/a/b", "k/a/b/v*", "k/a/f", "k/c", "k/c/f"},
		},
		"kept by its repetition": {
			layout:  list{"file /w/k/f", "file /w/k/g", "link /w/l k"},
			targets: all{target("/w/k"), target("/w/l", follow, cleanup.Keep("/w/l/f"))},
			left:    list{"k", "k/f", "l"},
		},
		"kept through a symlink into another": {
			layout:  list{"link /w/a/current /w/b/v3", "file /w/b/v3/f", "file /w/b/v2/f", "link /w/a/all /w/c", "file /w/c/f"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/current", "/w/a/all")), target("/w/b"), target("/w/c")},
			left:    list{"a", "a/all", "a/current", "b", "b/v3", "b/v3/f", "c", "c/f"},
		},
		"kept under another name of the disk": {
			layout:  list{"file /w/disk/k/f", "file /w/disk/k/g", "file /w/disk/k/d/f", "bind /w/disk/k /w/k"},
			targets: all{target("/w/k", keepDisk, cleanup.Keep("/w/k/f", "/w/k/d")), target("/w/disk/k"), target("/w/disk/k/d")},
			left:    list{"disk", "disk/k", "disk/k/d", "disk/k/d/f", "disk/k/f", "k*", "k/d", "k/d/f", "k/f"},
		},
		"inside what is kept under another name": {
			layout:  list{"file /w/a/d/sub/f", "file /w/a/g", "bind /w/a /w/b"},
			targets: all{target("/w/a", keepDir, cleanup.Keep("/w/a/d")), target("/w/b/d/sub")},
			left:    list{"a", "a/d", "a/d/sub", "a/d/sub/f", "b*", "b/d", "b/d/sub", "b/d/sub/f"},
		},
		"to be emptied under another name": {
			layout:  list{"file /w/a/k/f", "bind /w/a /w/b"},
			targets: all{target("/w/a/k", keepDir), target("/w/b/k")},
			left:    list{"a", "a/k", "b*", "b/k"},
		},
		"a bind of what is kept": {
			layout:  list{"file /w/a/data/f", "bind /w/a/data /w/m"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/data")), target("/w/m")},
			left:    list{"a", "a/data", "a/data/f"},
		},
		"kept by the call": {
			layout:  list{"file /w/a/f", "file /w/a/g", "file /w/b/f", "file /w/c/d/f", "file /w/e/f", "link /w/l e/f"},
			targets: targets("/w/a", "/w/b", "/w/c/d", "/w/e"),
			opts:    []cleanup.Option{cleanup.Keep("/w/a/f", "/w/c", "/w/l")},
			left:    list{"a", "a/f", "c", "c/d", "c/d/f", "e", "e/f", "l"},
		},
		"the only one, kept by the call": {
			layout:  list{"file /w/a/d/f"},
			targets: targets("/w/a/d"),
			opts:    []cleanup.Option{cleanup.Keep("/w/a")},
			left:    list{"a", "a/d", "a/d/f"},
		},
		"a kept symlink to a bind of its root": {
			layout:  list{"link /w/a/l m", "file /w/a/f", "private /", "bind /w/a /w/a/m"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/l"))},
			left:    list{"a", "a/l", "a/m*", "a/m/l", "a/m/m"},
		},
		"a kept symlink to above the roots": {
			layout:  list{"link /w/a/up /w", "file /w/a/f", "file /w/b/f"},
			targets: all{target("/w/a", cleanup.Keep("/w/a/up")), target("/w/b")},
			left:    list{"a", "a/up"},
		},
		"a directory to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "file /w/k/a/d/f", "tmpfs /w/k/a/d/v", "file /w/k/b/f", "tmpfs /w/k/b"},
			targets: all{target("/w/k"), target("/w/k/a/d", keepDir), target("/w/k/b", keepDir)},
			left:    list{"k", "k/a", "k/a/d", "k/b"},
		},
		"a disk to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "tmpfs /w/k/disk", "file /w/k/disk/f", "tmpfs /w/k/disk/v"},
			targets: all{target("/w/k"), target("/w/k/disk", keepDisk)},
			left:    list{"k", "k/disk*"},
		},
		"the source of a disk to be emptied, inside one to be removed": {
			layout:  list{"file /w/o/f", "file /w/o/src/f", "bind /w/o/src /w/k"},
			targets: all{target("/w/o"), target("/w/k", keepDisk)},
			left:    list{"k*", "o", "o/src"},
		},
		"a disk to be emptied and also removed": {
			layout:  list{"file /w/k/beneath", "tmpfs /w/k", "file /w/k/f", "tmpfs /w/k/v"},
			targets: all{target("/w/k"), target("/w/k", keepDisk)},
			left:    list{"k*"},
		},
		"a link to be emptied inside one to be removed": {
			layout:  list{"file /w/k/f", "file /w/disk/f", "link /w/k/data /w/disk"},
			targets: all{target("/w/k"), target("/w/k/data", follow, keepDir)},
			left:    list{"disk", "k", "k/data"},
		},
		"a root on a volume of another": {
			layout:  list{"file /w/volume/d/precious", "file /w/k/v/d/beneath", "file /w/k/v/e/beneath", "bind /w/volume /w/k/v"},
			targets: targets("/w/k", "/w/k/v/d", "/w/k/v/d/precious", "/w/k/v/e"),
			left:    list{"volume", "volume/d", "volume/d/precious"},
		},
		"a root on the mount that another is": {
			layout:  list{"file /w/volume/d/precious", "bind /w/volume /w/k"},
			targets: targets("/w/k", "/w/k/d"),
			left:    list{"volume", "volume/d", "volume/d/precious"},
		},
		"a root inside a bind of the host's mounts": {
			layout:  list{"tmpfs /w/host", "tmpfs /w/host/d/pts", "rbind /w/host /w/k/dev"},
			targets: targets("/w/k/dev/d", "/w/k"),
			left:    list{"host*", "host/d", "host/d/pts*"},
		},
		"directories alone, around a root that is to go": {
			layout:  list{"file /w/etc/token", "file /w/etc/d/pki/ca"},
			targets: all{target("/w/etc", onlyDirs), target("/w/etc/token"), target("/w/etc/d/pki")},
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBothOrders(t, c.targets, func(t *testing.T, all []cleanup.Target) {
				h.Expect("/w")
				h.Build(t, c.layout...)
				for range 2 { // a second call finds nothing to do
					h.Must(t, cleanup.TeardownAll(t.Context(), all, c.opts...))
					if got := contents(t, "/w"); !slices.Equal(got, c.left) {
						t.Fatalf("left %q, want %q", got, c.left)
					}
				}
			})
		})
	}
}

// contents lists all below dir, with a star after each mount point.
func contents(t *testing.T, dir string) (paths []string) {
	t.Helper()
	mounts := h.Mounts(t, dir)
	h.Must(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, err error) error {
		if slices.Contains(mounts, dir+"/"+path) {
			path += "*"
		}
		paths = append(paths, path)
		return err
	}))
	return paths[1:]
}

func TestDiskThatHasToStayForAnotherTargetIsNotEmptied(t *testing.T) {
	inBothOrders(t, []cleanup.Target{target("/k"), target("/k/d", cleanup.KeepDir())}, func(t *testing.T, all []cleanup.Target) {
		h.Build(t, "tmpfs /k", "file /k/f", "file /k/d/f")
		h.WantError(t, cleanup.TeardownAll(t.Context(), all), cleanup.ErrMountBoundary)
		h.WantFiles(t, "/k/f", "/k/d/f")
	})
}

func TestFilesThatOneTargetLeavesNoOtherDeletes(t *testing.T) {
	for name, other := range map[string]string{"around it": "/w", "the same": "/w/d"} {
		t.Run(name, func(t *testing.T) {
			inBothOrders(t, []cleanup.Target{target(other), target("/w/d", cleanup.EmptyDirsOnly())}, func(t *testing.T, all []cleanup.Target) {
				h.Build(t, "file /w/d/f", "dir /w/d/empty")
				h.WantError(t, cleanup.TeardownAll(t.Context(), all), unix.ENOTEMPTY)
				h.WantEntries(t, "/w/d", "f")
			})
		})
	}
}
