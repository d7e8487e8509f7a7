package sysctl_test

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/sysctl"
)

func TestMain(m *testing.M) { h.Main(m) }

const (
	setting = "/proc/sys/fs/may_detach_mounts"
	dropIn  = "/etc/sysctl.d/99-teardown-may-detach-mounts.conf"
	// What every release has written. A later one has to accept it as it stands.
	storedDropIn = "# Allow removing a directory that is a mount point in another mount namespace.\nfs.may_detach_mounts = 1\n"
)

func rhel7(t *testing.T, root, value string) {
	t.Helper()
	h.Must(t, errors.Join(os.MkdirAll(root+"/proc/sys/fs", 0o755), os.WriteFile(root+setting, []byte(value), 0o644)))
}

func want(t *testing.T, want sysctl.Status, opts ...sysctl.Option) {
	t.Helper()
	if got, err := sysctl.EnsureMayDetachMounts(opts...); got != want || err != nil {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
}

func wantContent(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("%s: got %q, %v", path, got, err)
	}
}

func TestAbsentCreatesNothing(t *testing.T) {
	root := t.TempDir()
	h.Must(t, os.MkdirAll(root+"/proc/sys/fs", 0o755))
	want(t, sysctl.Absent, sysctl.WithRoot(root+"/overridden"), sysctl.WithRoot(root), sysctl.Persist())
	h.WantEntries(t, root, "proc")
	h.WantEntries(t, root+"/proc/sys/fs")
}

func TestChangedOnceAndPersistedOnRequest(t *testing.T) {
	root := t.TempDir()
	rhel7(t, root, "0\n")
	want(t, sysctl.Changed, sysctl.WithRoot(root))
	wantContent(t, root+setting, "1\n")
	h.WantEntries(t, root, "proc")

	want(t, sysctl.AlreadySet, sysctl.WithRoot(root), sysctl.Persist())
	wantContent(t, root+dropIn, storedDropIn)
	first, _ := os.Stat(root + dropIn)
	want(t, sysctl.AlreadySet, sysctl.WithRoot(root), sysctl.Persist())
	if second, _ := os.Stat(root + dropIn); !os.SameFile(first, second) || second.Mode() != 0o644 {
		t.Errorf("the drop-in was written again, or has mode %v", second.Mode())
	}
	h.WantEntries(t, root+"/etc/sysctl.d", first.Name())
}

func TestPersistReplacesALinkAndStaysInTheRoot(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	rhel7(t, root, "0\n")
	h.Must(t, os.Symlink(outside, root+"/etc"))
	if status, err := sysctl.EnsureMayDetachMounts(sysctl.WithRoot(root), sysctl.Persist()); status != sysctl.Changed || err == nil {
		t.Errorf("got %v, %v, want Changed and an error", status, err)
	}
	h.Must(t, errors.Join(os.Remove(root+"/etc"), os.MkdirAll(root+"/etc/sysctl.d", 0o755), os.Symlink(outside+"/victim", root+dropIn)))
	want(t, sysctl.AlreadySet, sysctl.WithRoot(root), sysctl.Persist())
	wantContent(t, root+dropIn, storedDropIn)
	h.WantEntries(t, outside)
}

func TestMissingProcSysIsNotAbsent(t *testing.T) {
	for _, root := range []string{t.TempDir(), t.TempDir() + "/missing\n"} {
		_, err := sysctl.EnsureMayDetachMounts(sysctl.WithRoot(root))
		h.WantError(t, err, unix.ENOENT)
		if pathErr := new(fs.PathError); !errors.As(err, &pathErr) || !strings.HasPrefix(pathErr.Path, root) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %#v", err)
		}
	}
}

func TestBadOptions(t *testing.T) {
	for _, opts := range [][]sysctl.Option{{{}}, {sysctl.WithRoot("")}, {sysctl.WithRoot("a\x00")}} {
		_, err := sysctl.EnsureMayDetachMounts(opts...)
		h.WantError(t, err, fs.ErrInvalid)
	}
}

func TestOnTheHostsOwnProc(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		want(t, sysctl.Absent, sysctl.Persist())
		h.WantGone(t, dropIn)

		h.Build(t, "tmpfs /proc/sys")
		rhel7(t, "", "0\n")
		want(t, sysctl.Changed, sysctl.Persist())
		wantContent(t, dropIn, storedDropIn)

		h.Must(t, unix.Mount("", "/proc/sys", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
		want(t, sysctl.AlreadySet)

		h.Build(t, "bind /dev/null "+setting) // takes any write, and keeps none
		_, err := sysctl.EnsureMayDetachMounts()
		if h.WantError(t, err); !strings.Contains(err.Error(), "after 1 was written") {
			t.Errorf("got %v", err)
		}
	})
}
