package kubemount

import (
	"context"
	"errors"
	"io/fs"
	"os"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// This file has what a driver's own mounter is asked. It may be a test's fake, or work in
// another namespace, so its word counts where the kernel has no mount.

// delegate hands a path on which the kernel has no mount to mount-utils.
func (j *job) delegate() error {
	// An earlier call's unmount may have left the table, and still be writing.
	if j.resolved.Path != "" {
		for _, unmount := range j.pool.InFlight("", j.resolved.Path) {
			if err := j.pool.Await(context.Background(), unmount); err != nil {
				return j.failure(err)
			}
		}
	}
	var result error
	err := j.runOnWorker("clean up", func(t *worker.Task) error {
		// mount-utils would delete it, also on the retry of a call that had refused to.
		if info, err := os.Lstat(j.absolute); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
			return remove.ErrHasData
		}
		result = j.callMountUtils(t.Ctx, j.pathForWorker())
		return nil
	})
	if err != nil {
		return j.failure(err)
	}
	return result
}

// pathForWorker is the path as it was given, which a mock expects, unless it is relative and the
// worker has another working directory than the caller.
func (j *job) pathForWorker() string {
	if absolute, _ := rootpath.Absolute(j.path, rootpath.Rules{ReadOnly: true}); absolute != j.absolute {
		return j.absolute
	}
	return j.path
}

func (j *job) callMountUtils(ctx context.Context, path string) error {
	switch exists, err := mountutils.PathExists(path); {
	case !exists && err == nil:
		return nil // mount-utils would print a warning
	case ctx.Err() != nil: // the stat was blocked, and the call has returned
		return ctx.Err()
	case j.mounter == nil:
		return j.failure(errNoMounter)
	case j.forcer != nil:
		return mountutils.CleanupMountWithForce(path, j.forcer, j.extensive, j.umountTimeout)
	}
	return mountutils.CleanupMountPoint(path, j.mounter, j.extensive)
}

// requireMounterAgrees makes the check that mount-utils makes after its unmount, once the kernel
// has no mount on the path. The removal would detach what the mounter still has elsewhere.
func (j *job) requireMounterAgrees() error {
	if isStockMounter(j.mounter) {
		return nil
	}
	if now, err := j.resolve(); err != nil || now.Mounted {
		return err
	}
	return j.runOnWorker("ask the mounter about", func(*worker.Task) error {
		mounted, err := j.mounterSaysMounted(j.pathForWorker())
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err == nil && mounted:
			return fault.New(mount.ErrMountsRemain, "the mounter says that it is still mounted", "")
		}
		return err
	})
}

func (j *job) mounterSaysMounted(path string) (bool, error) {
	switch {
	case j.mounter.CanSafelySkipMountPointCheck():
		return false, nil
	case j.extensive:
		return j.mounter.IsMountPoint(path)
	}
	notMounted, err := j.mounter.IsLikelyNotMountPoint(path)
	return !notMounted, err
}
