package kubemount_test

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
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

const r = "/teardown-fake"

func fakeWith(paths ...string) (*mountutils.FakeMounter, mount.Option) {
	fake := &mountutils.FakeMounter{}
	for _, path := range paths {
		fake.MountPoints = append(fake.MountPoints, mountutils.MountPoint{Path: path, Device: "tmpfs", Type: "tmpfs"})
	}
	return fake, mount.WithMounter(kubemount.New(fake))
}

func TestFakeIsUnmountedDeepestFirstAndOncePerPath(t *testing.T) {
	fake, with := fakeWith(r+"/a/b", r+"/a", r+"/a", r, r+`/c\040d`, r+"-backup")
	h.Must(t, mount.UnmountTree(t.Context(), r, with))
	var got []string
	for _, action := range fake.GetLog() {
		got = append(got, strings.TrimPrefix(action.Target, r))
	}
	if want := []string{"/a/b", "/a", `/c\040d`, ""}; !slices.Equal(got, want) || len(fake.MountPoints) != 1 {
		t.Errorf("unmounted %q, want %q; left %v", got, want, fake.MountPoints)
	}
}

func TestBothSpellingsOfASpace(t *testing.T) {
	for _, listed := range []string{r + `/a\040b/v`, r + "/a b/v"} {
		fake, with := fakeWith(listed)
		if h.Must(t, mount.UnmountTree(t.Context(), r+"/a b", with)); len(fake.MountPoints) > 0 {
			t.Errorf("%q was left", listed)
		}
	}
}

func TestFailedUnmountsComeBackAndNothingIsDeleted(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	h.Must(t, err)
	data := filepath.Join(root, "nfs", "data")
	h.Must(t, errors.Join(os.Mkdir(filepath.Dir(data), 0o755), os.WriteFile(data, nil, 0o644)))
	fake, with := fakeWith(root, filepath.Dir(data), filepath.Join(root, "csi"), filepath.Join(root, "secret"))
	failures := map[string]error{"nfs": errors.New("server gone"), "csi": syscall.EIO}
	fake.UnmountFunc = func(path string) error { return failures[filepath.Base(path)] }

	err = cleanup.Teardown(t.Context(), root, cleanup.WithUnmount(with))
	h.WantError(t, err, failures["nfs"], failures["csi"], mount.ErrMountsRemain)
	if _, statErr := os.Stat(data); statErr != nil || len(multierr.Errors(err)) != 2 || len(fake.MountPoints) != 3 {
		t.Errorf("got %v and %v; left %v", err, statErr, fake.MountPoints)
	}
}

func TestErrnoIsRecoveredFromTheMessage(t *testing.T) {
	const path = r + "/is busy\n"
	for output, want := range map[string]error{"target is busy.": syscall.EBUSY, "must be superuser to unmount.": syscall.EPERM} {
		fake, with := fakeWith(path)
		fake.UnmountFunc = func(string) error { return errors.New("unmount failed\nOutput: umount: " + path + ": " + output) }
		err := mount.UnmountTree(t.Context(), r, with, mount.RetryBusy(0))
		if h.WantError(t, err, want); strings.Contains(err.Error(), "\n") {
			t.Errorf("a raw newline in %q", err)
		}
	}
}

// The hook runs under the fake's lock, so calling List from it never returns.
func TestHookThatDeadlocksDoesNotHangTheCall(t *testing.T) {
	fake, with := fakeWith(r + "/v")
	fake.UnmountFunc = func(string) error { _, err := fake.List(); return err }
	h.WantError(t, mount.UnmountTree(context.Background(), r, with, mount.StallTimeout(300*time.Millisecond)), mount.ErrInFlight)
}

func TestDetachAndForceAreRefusedBeforeAnythingIsTouched(t *testing.T) {
	fake, with := fakeWith(r + "/v")
	for _, option := range []mount.Option{mount.Detach(mount.AsFallback), mount.Force(mount.FromStart)} {
		h.WantError(t, mount.UnmountTree(t.Context(), r, with, option), fs.ErrInvalid)
	}
	h.WantError(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(kubemount.New(nil))), fs.ErrInvalid)
	if log := fake.GetLog(); len(log) > 0 {
		t.Errorf("got %v", log)
	}
}

func TestQuestionsAboutAFake(t *testing.T) {
	fake, with := fakeWith(r+"/tmp1", r+"/tmp2")
	h.Must(t, errors.Join(fake.Mount("/dev/sdb", r+"/stage", "ext4", nil), fake.Mount(r+"/stage", r+"/pod", "", []string{"bind"})))
	if mounted, err := mount.IsMountPoint(t.Context(), r+"/pod", with); !mounted || err != nil {
		t.Errorf("got %v, %v", mounted, err)
	}
	for path, want := range map[string]int{"/stage": 1, "/tmp1": 0} {
		if refs, err := mount.Refs(t.Context(), r+path, with); len(refs) != want || err != nil {
			t.Errorf("%s: got %v, %v", path, refs, err)
		}
	}
}

func TestDeletionStopsAtTheMountsOfAFakeMounter(t *testing.T) {
	dir := t.TempDir() + "/r"
	h.Must(t, errors.Join(os.MkdirAll(dir+"/v/precious", 0o755), os.Mkdir(dir+"/junk", 0o755)))
	fake, with := fakeWith(dir + "/v")
	h.WantError(t, cleanup.SafeRemoveAll(t.Context(), dir, cleanup.WithUnmount(with)), cleanup.ErrMountBoundary)
	if left, _ := filepath.Glob(dir + "/*"); len(left) != 1 {
		t.Errorf("left %q", left)
	}
	_, err := os.Stat(dir + "/v/precious")
	h.Must(t, errors.Join(err, cleanup.Teardown(t.Context(), dir, cleanup.WithUnmount(with))))
	if _, err := os.Stat(dir); !os.IsNotExist(err) || len(fake.MountPoints) > 0 {
		t.Errorf("got %v, with %v left", err, fake.MountPoints)
	}
}
