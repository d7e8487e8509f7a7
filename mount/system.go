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
	var mounts []Mount
	err := worker.DoAlone(ctx, "list "+q.Root, func(t *worker.Task) error {
		table, err := kernel.Look(t, q.Root)
		for _, m := range table {
			mounts = append(mounts, Mount(m))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return mounts, nil
}

func (system) Unmount(ctx context.Context, m Mount, mode Mode) error {
	return runOnMount(ctx, "unmount ", m, func(t *worker.Task) error {
		return kernel.Unmount(t, mounttree.Mount(m), kernel.Mode(mode))
	})
}

func (system) MakeSlave(ctx context.Context, m Mount) error {
	return runOnMount(ctx, "cut ", m, func(t *worker.Task) error { return kernel.MakeSlave(t, mounttree.Mount(m)) })
}

func runOnMount(ctx context.Context, verb string, m Mount, run func(*worker.Task) error) error {
	if !path.IsAbs(m.Path) || path.Clean(m.Path) != m.Path || strings.ContainsRune(m.Path, 0) {
		return fault.Invalid("the mount's path is not absolute and clean")
	}
	return worker.DoAlone(ctx, verb+m.Path, run)
}
