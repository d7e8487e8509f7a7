package main

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount/mounttest"
)

// newStore needs no root: the mounts are fake, and the files are in a temporary directory.
func newStore(t *testing.T, ids ...string) (store, *mounttest.Mounter) {
	t.Helper()
	dir, fake := t.TempDir(), mounttest.New("/dev", "/dev/pts")
	for _, id := range ids {
		if err := os.MkdirAll(dir+"/"+id+"/rootfs", 0o755); err != nil {
			t.Fatal(err)
		}
		fake.Mount(dir+"/"+id+"/rootfs", "overlay").BindRecursive("/dev", dir+"/"+id+"/rootfs/dev")
	}
	return store{dir: dir, mounter: fake, running: func(id string) bool { return id == "running" }}, fake
}

func (s store) has(id string) bool {
	_, err := os.Stat(s.dir + "/" + id + "/rootfs")
	return err == nil
}

func TestRemoveOutwaitsAnExitingProcessAndSparesDev(t *testing.T) {
	s, fake := newStore(t, "a")
	s.exitGrace = time.Minute
	fake.Busy(s.dir+"/a/rootfs", 3)
	if err := s.remove(t.Context(), "a"); err != nil || s.has("a") {
		t.Errorf("got %v", err)
	}
	if left := fake.Paths(); !slices.Equal(left, []string{"/dev", "/dev/pts"}) {
		t.Errorf("left %q", left)
	}
}

func TestFilesBeneathTheRootfsAreNotDeleted(t *testing.T) {
	s, _ := newStore(t, "a")
	if err := os.WriteFile(s.dir+"/a/rootfs/precious", nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if err := s.remove(t.Context(), "a"); !errors.Is(err, syscall.ENOTEMPTY) || !s.has("a") {
		t.Errorf("got %v", err)
	}
}

func TestRunningContainerIsNotTouched(t *testing.T) {
	s, fake := newStore(t, "running")
	if err := s.remove(t.Context(), "running"); !errors.Is(err, cleanup.ErrGuardRefused) || len(fake.Calls()) > 0 {
		t.Errorf("got %v after %v", err, fake.Calls())
	}
}

func TestSweepGoesOnPastAStuckBundle(t *testing.T) {
	s, fake := newStore(t, "a-stuck", "b", "running")
	fake.Busy(s.dir+"/a-stuck/rootfs", -1)
	removed, err := s.sweep(t.Context())
	if !slices.Equal(removed, []string{"b"}) || !errors.Is(err, syscall.EBUSY) || !s.has("a-stuck") || !s.has("running") {
		t.Errorf("removed %q with %v", removed, err)
	}
}

func TestIDCannotNameAnotherDirectory(t *testing.T) {
	s, _ := newStore(t, "a")
	for _, id := range []string{"", ".", "..", "a/..", "a/rootfs"} {
		if err := s.remove(t.Context(), id); !errors.Is(err, fs.ErrInvalid) || !s.has("a") {
			t.Errorf("%q: got %v", id, err)
		}
	}
}
