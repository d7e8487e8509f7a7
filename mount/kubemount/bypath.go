package kubemount

import (
	"cmp"
	"context"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/mount"
)

// byPath is the system's mounter, with another's way to unmount. Unlike New it never calls
// List, which mount-utils does not. It is a plain value, so that a later call with the same
// mounter waits for an unmount that is still blocked.
type byPath struct {
	mounter       mountutils.Interface
	forcer        mountutils.MounterForceUnmounter // the same, for CleanupMountWithForce
	umountTimeout time.Duration
}

func (byPath) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	return mount.System().List(ctx, q)
}

func (byPath) MakeSlave(ctx context.Context, m mount.Mount) error {
	return mount.System().MakeSlave(ctx, m)
}

func (b byPath) Unmount(ctx context.Context, m mount.Mount, _ mount.Mode) error {
	if err := cmp.Or(checkPath(ctx, m), ctx.Err()); err != nil {
		return err
	}
	if b.forcer != nil {
		return withErrno(b.forcer.UnmountWithForce(m.Path, b.umountTimeout), m.Path)
	}
	return withErrno(b.mounter.Unmount(m.Path), m.Path)
}
