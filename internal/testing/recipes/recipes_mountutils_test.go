//go:build !wasm

// mount-utils does not build for WebAssembly, so its recipes have this file.

package recipes

import (
	"errors"
	"syscall"
	"testing"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/mount/kubemount"
)

func nodeUnstageVolume(stagingPath string, mounter mountutils.Interface) error {
	return kubemount.CleanupMountPoint(stagingPath, mounter, true)
}

func TestWithMountUtils(t *testing.T) {
	dir := t.TempDir()
	fake := mountutils.NewFakeMounter([]mountutils.MountPoint{{Path: dir + "/data"}})
	fake.UnmountFunc = func(string) error { return syscall.EIO }

	if err := reset(t.Context(), dir, kubemount.New(fake)); !errors.Is(err, syscall.EIO) {
		t.Errorf("got %v", err)
	}
}
