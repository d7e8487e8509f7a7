package mount

import (
	"context"
	"path"
	"strings"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// System returns the kernel's own [Mounter], which is the default. Its Unmount and
// MakeSlave check that the path leads to the very mount they were given, through
// no symlink, and otherwise fail with EINVAL. A lazy Unmount first makes the mount
// a recursive slave, so that the mounts inside it take no twin along. The mount's own
// twins go with it: sparing those is for [UnmountTree].
func System() Mounter { return system{} }

type system struct{}

func (system) List(ctx context.Context, q Query) ([]Mount, error) {
	var mounts []mounttree.Mount
	err := worker.DoAlone(ctx, worker.Work{Name: "table for " + q.Root}, func(t *worker.Task) (err error) {
		mounts, _, err = kernel.Look(t, kernel.Scope{Root: q.Root, Depth: kernel.Everything})
		return err
	})
	if err != nil {
		return nil, err
	}
	return convert[Mount](mounts), nil
}

func (system) Unmount(ctx context.Context, m Mount, mode Mode) error {
	work := worker.Work{Name: "unmount", Mount: mounttree.Mount(m), Mode: mounttree.Mode(mode)}
	return runOnMount(ctx, work, func(t *worker.Task) error { return kernel.Unmount(t, work.Mount, work.Mode) })
}

func (system) MakeSlave(ctx context.Context, m Mount) error {
	work := worker.Work{Name: "cut", Mount: mounttree.Mount(m)}
	return runOnMount(ctx, work, func(t *worker.Task) error { return kernel.MakeSlave(t, work.Mount) })
}

func runOnMount(ctx context.Context, work worker.Work, run func(*worker.Task) error) error {
	if p := work.Mount.Path; !path.IsAbs(p) || path.Clean(p) != p || strings.ContainsRune(p, 0) {
		return fault.Invalid("the mount's path is not absolute and clean")
	}
	return worker.DoAlone(ctx, work, run)
}
