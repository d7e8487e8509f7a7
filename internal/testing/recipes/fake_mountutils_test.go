//go:build !wasm

package recipes

import (
	"path/filepath"
	"testing"

	mountutils "k8s.io/mount-utils"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestUnstageOnTheFakeOfMountUtils(t *testing.T) {
	staging, err := filepath.EvalSymlinks(makeDir(t, t.TempDir(), "staging"))
	h.Must(t, err)
	fake := mountutils.NewFakeMounter([]mountutils.MountPoint{{Path: staging}})
	h.Must(t, nodeUnstageVolume(staging, fake))
	wantExists(t, staging, false)
	if len(fake.MountPoints) > 0 {
		t.Errorf("%v is still mounted", fake.MountPoints)
	}
}
