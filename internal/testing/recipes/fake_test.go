package recipes

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// These tests are what a maintainer would write for the recipes. They need neither Linux nor privileges.

var app = mount.Holder{How: mount.HowOpenFile, PID: 412, Command: "postgres", Pod: "11-22"}

// testOptions is one slice that serves every recipe.
func testOptions(fake mount.Mounter) []cleanup.Option {
	return []cleanup.Option{cleanup.WithMounter(fake), cleanup.WithUnmount(mount.RetryBusy(0), mount.StallTimeout(500*time.Millisecond))}
}

func makeDir(t *testing.T, elements ...string) string {
	t.Helper()
	dir := filepath.Join(elements...)
	h.Must(t, os.MkdirAll(dir, 0o755))
	return dir
}

func wantExists(t *testing.T, path string, want bool) {
	t.Helper()
	if _, err := os.Lstat(path); (err == nil) != want {
		t.Errorf("%s: got %v, want it to exist: %v", path, err, want)
	}
}

func TestUnpublishOnTheFake(t *testing.T) {
	target := makeDir(t, t.TempDir(), "target")
	fake := mounttest.New(target)
	for _, hold := range []func(string, mount.Holder) *mounttest.Mounter{fake.Hold, fake.HoldElsewhere} {
		hold(target, app)
		err := nodeUnpublishVolume(t.Context(), target, testOptions(fake)...)
		h.WantError(t, err, syscall.EBUSY)
		h.WantText(t, err, `"postgres" in pod 11-22`, "!Detach")
		wantExists(t, target, true)
		fake.Release(target)
	}
	h.Must(t, nodeUnpublishVolume(t.Context(), target, testOptions(fake)...))
	wantExists(t, target, false)
}

func TestUnpublishFromADeadServerOnTheFake(t *testing.T) {
	target := makeDir(t, t.TempDir(), "target")
	fake := mounttest.New().Mount(target, "nfs4")
	defer fake.HangServer(target)()
	h.WantError(t, nodeUnpublishVolume(t.Context(), target, testOptions(fake)...), syscall.EBUSY)
	h.Must(t, unpublishNetworkVolume(t.Context(), target, testOptions(fake)...))
	wantExists(t, target, false)
}

func TestDeleteBundleOnTheFake(t *testing.T) {
	dir := t.TempDir()
	bundle, rootfs, work := dir+"/bundle", makeDir(t, dir, "bundle", "rootfs"), makeDir(t, dir, "state", "work")
	h.Must(t, os.Symlink(work, bundle+"/work"))
	fake := mounttest.New().Overlay(rootfs, makeDir(t, dir, "layer")).Hold(rootfs, app)
	h.WantError(t, deleteBundle(t.Context(), bundle, testOptions(fake)...), syscall.EBUSY)
	wantExists(t, work, true)
	h.Must(t, deleteBundle(t.Context(), bundle, testOptions(fake.Release(rootfs))...))
	for path, stays := range map[string]bool{bundle: false, dir + "/.bundle": false, work: false, dir + "/layer": true} {
		wantExists(t, path, stays)
	}
}

func TestResetSparesALayerOnTheFake(t *testing.T) {
	dir := t.TempDir()
	layer := makeDir(t, dir, "layer")
	h.WantError(t, reset(t.Context(), dir, mounttest.New().Overlay("/elsewhere", layer)), cleanup.ErrMountBoundary)
	wantExists(t, layer, true)
}
