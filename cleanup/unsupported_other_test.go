//go:build !linux

package cleanup_test

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
	"github.com/teardown/teardown/sysctl"
)

func TestRealOperationsAreUnsupported(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	for _, path := range []string{dir, dir + "/missing"} {
		_, listErr := mount.List(ctx, path)
		_, pointErr := mount.IsMountPoint(ctx, path)
		_, refsErr := mount.Refs(ctx, path)
		_, previewErr := cleanup.Preview(ctx, path)
		_, systemErr := mount.System().List(ctx, mount.Query{Root: path})
		_, sysctlErr := sysctl.EnsureMayDetachMounts()
		for _, err := range []error{
			listErr, pointErr, refsErr, previewErr, systemErr, sysctlErr, mount.UnmountTree(ctx, path),
			mount.InNamespace(ctx, path, func(context.Context) error { return nil }),
			cleanup.SafeRemoveAll(ctx, path), cleanup.Teardown(ctx, path), cleanup.RemoveMountPoint(ctx, path), mount.WaitReleased(ctx, path),
		} {
			h.WantError(t, err, errors.ErrUnsupported)
		}
	}
}

func TestTeardownWithAFakeGetsAsFarAsTheRemoval(t *testing.T) {
	dir := t.TempDir()
	fake := mounttest.New(dir + "/v")
	h.WantError(t, cleanup.Teardown(t.Context(), dir, cleanup.WithUnmount(mount.WithMounter(fake))), errors.ErrUnsupported)
	if _, err := os.Stat(dir); err != nil || len(fake.Paths()) > 0 {
		t.Errorf("got %v, with %q left", err, fake.Paths())
	}
}
