package mount

import (
	"context"
	"strings"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/utab"
	"github.com/teardown/teardown/internal/worker"
)

// System returns the [Mounter] that makes real system calls. It is the default.
//
// Its Unmount and MakeSlave methods check that the mount's path still leads to exactly the mount
// that they were given, without following a symlink. Otherwise they fail with EINVAL.
//
// Before a lazy unmount, Unmount makes the mount a recursive slave, so that unmounting the mounts
// inside it does not propagate. The unmount of the mount itself does propagate, to the same mount
// point under the peers and slaves of its parent. Use [UnmountTree] to protect those mounts.
func System() Mounter { return system{} }

type system struct{}

func (system) List(ctx context.Context, q Query) ([]Mount, error) {
	// Declaring the zero Fake says that this mounter is real. A wrapper that calls both a fake and
	// System is then treated as real too.
	unmount.DeclareFake(ctx, unmount.Fake{})
	var listing kernel.Listing
	err := worker.RunWithoutPool(ctx, worker.Work{Name: "table for " + q.Root}, func(t *worker.Task) (err error) {
		listing, err = kernel.List(t, kernel.Scope{Roots: []*mounttree.Root{{Path: q.Root}}, Depth: kernel.WholeTable})
		return err
	})
	if err != nil {
		return nil, err
	}
	return convertMounts[Mount](listing.All), nil
}

func (system) Unmount(ctx context.Context, m Mount, mode Mode) error {
	work := worker.Work{Name: "unmount", Mount: mounttree.Mount(m), Mode: mounttree.Mode(mode)}
	return runOnMount(ctx, work, func(t *worker.Task) error {
		err := kernel.Unmount(t, work.Mount, work.Mode)
		if err == nil && t.Work.Root == "" { // The unmount loop updates the file once, for all its mounts.
			utab.Forget(t, func(target string) bool { return mounttree.Within(target, m.Path) })
		}
		return err
	})
}

func (system) MakeSlave(ctx context.Context, m Mount) error {
	work := worker.Work{Name: "make-rslave", Mount: mounttree.Mount(m)}
	return runOnMount(ctx, work, func(t *worker.Task) error { return kernel.MakeRslave(t, work.Mount) })
}

// runOnMount validates the path of work.Mount, which comes from the caller, and then calls run as a
// worker task, so that a blocked system call does not keep the caller waiting once ctx has ended.
func runOnMount(ctx context.Context, work worker.Work, run func(*worker.Task) error) error {
	if path := work.Mount.Path; !mounttree.IsClean(path) || strings.ContainsRune(path, 0) {
		return fault.Invalid("the mount's path is not absolute and clean")
	}
	return worker.RunWithoutPool(ctx, work, run)
}
