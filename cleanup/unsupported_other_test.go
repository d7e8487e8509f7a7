//go:build !linux

package cleanup_test

import (
	"context"
	"errors"
	"os"
	"sync"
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

// silent is a mounter that lists no mounts, and does not show itself to be a fake.
type silent struct{ mount.Mounter }

func (silent) List(context.Context, mount.Query) ([]mount.Mount, error) { return nil, nil }

// partlyReal asks the system as well as its fake, and hides the system's error.
type partlyReal struct{ mount.Mounter }

func (p partlyReal) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	mounts, err := p.Mounter.List(ctx, q)
	actual, _ := mount.System().List(ctx, q)
	return append(mounts, actual...), err
}

func TestNothingIsDeletedWithoutAFake(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/in/f empty/")
		for _, m := range []mount.Mounter{mount.System(), h.Wrapped{Mounter: mount.System()}, silent{}, partlyReal{mounttest.New()}} {
			ctx, with := s.Context(), cleanup.WithUnmount(mount.WithMounter(m))
			_, previewErr := cleanup.Preview(ctx, s.at("r"), with)
			for _, err := range []error{
				previewErr, cleanup.Teardown(ctx, s.at("r"), with), cleanup.SafeRemoveAll(ctx, s.at("r"), with),
				cleanup.RemoveMountPoint(ctx, s.at("empty"), with),
				// The outer root's fake says nothing about the inner root.
				cleanup.TeardownAll(ctx, []cleanup.Target{
					{Path: s.at("r"), Options: []cleanup.Option{s.with}}, {Path: s.at("r/in"), Options: []cleanup.Option{with}},
				}),
			} {
				h.WantError(s, err, errors.ErrUnsupported)
			}
			s.wantLeft("empty/ r/in/f")
		}
	})
}

// On Linux the walk holds descriptors, and the adversary tests this at every system call.
func TestDirectorySwappedForASymlinkIsNotFollowed(t *testing.T) {
	eachScratch(t, func(s scratch) {
		s.create("r/a/b/1 r/a/b/2 out/b/2")
		swap := sync.OnceFunc(func() {
			h.Must(s, errors.Join(os.Rename(s.at("r/a"), s.at("moved")), os.Symlink("../out", s.at("r/a"))))
		})
		h.Must(s, cleanup.Teardown(s.Context(), s.at("r"), s.with, cleanup.OnEvent(func(cleanup.Event) { swap() })))
		s.wantLeft("moved/b/2 out/b/2")
	})
}
