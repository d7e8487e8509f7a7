package kubemount

import (
	"context"
	"errors"
	"io/fs"
	"os"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// This file handles a custom mounter on a path where the kernel has no mount. Such a mounter may be
// a test's mock, or may work in another mount namespace, so it can know of a mount that the kernel
// does not show here. Its answers are therefore trusted.

// delegate passes the job on to mount-utils, on a worker, and returns mount-utils' error unchanged.
// It is for a path on which the kernel shows no mount.
func (j *job) delegate() error {
	// A mount leaves the mount table before umount2 has finished flushing it. Wait for any unmount that
	// an earlier call still has in flight, so that a retry does not report success too early.
	if j.resolved.Path != "" {
		for _, unmount := range j.pool.UnmountsInFlight("", j.resolved.Path) {
			if err := j.pool.Await(context.Background(), unmount); err != nil {
				return j.failure(err)
			}
		}
	}
	var result error
	err := j.runOnWorker("clean up", func(t *worker.Task) error {
		// mount-utils would delete a file that contains data. That includes the case where an earlier
		// call unmounted the file and refused to delete it, and this call is the retry.
		if info, err := os.Lstat(j.absolute); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
			return engine.ErrHasData
		}
		result = j.callMountUtils(t.Ctx, j.pathForWorker())
		return nil
	})
	if err != nil {
		return j.failure(err)
	}
	return result
}

// pathForWorker returns the path to give to the mounter, and must be called on the worker. That is
// normally the path as the caller gave it, which is what a mock expects. But a relative path would
// name another file if the worker's working directory differs from that of the caller's thread. In
// that case pathForWorker returns the absolute path.
func (j *job) pathForWorker() string {
	if absolute, _ := rootpath.Absolute(j.path, rootpath.Rules{ReadOnly: true}); absolute != j.absolute {
		return j.absolute
	}
	return j.path
}

// callMountUtils calls mount-utils' CleanupMountWithForce or CleanupMountPoint, whichever the job
// replaces. It does not call either if path is missing or ctx has ended.
func (j *job) callMountUtils(ctx context.Context, path string) error {
	switch exists, err := mountutils.PathExists(path); {
	case !exists && err == nil:
		return nil // mount-utils would also return nil, but would log a warning
	case ctx.Err() != nil: // the stat was blocked for so long that the caller has stopped waiting
		return ctx.Err()
	case j.mounter == nil:
		return j.failure(errNoMounter)
	case j.forcer != nil:
		return mountutils.CleanupMountWithForce(path, j.forcer, j.extensive, j.umountTimeout)
	}
	return mountutils.CleanupMountPoint(path, j.mounter, j.extensive)
}

// requireMounterAgrees returns an error if the kernel has no mount on the path, but the custom mounter
// says that the path is still mounted. mount-utils makes the same check after its unmount. The mounter
// may see a mount in another namespace, which removing the mount point would detach.
func (j *job) requireMounterAgrees() error {
	if isStockMounter(j.mounter) {
		return nil
	}
	// While the kernel has a mount on the path, there is nothing to ask. This is the case for a stacked
	// mount that is to be detached by removing its mount point.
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

// mounterSaysMounted reports whether the mounter considers path a mount point. It chooses the check as
// mount-utils does, and returns false without asking if the mounter says that the check can be skipped.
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
