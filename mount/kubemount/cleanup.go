package kubemount

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// CleanupMountPoint replaces mount-utils' function of that name. It unmounts mountPath and
// removes that one empty directory or file. A missing path is success. Of a symlink, the
// target is unmounted and the link is removed.
//
// What the kernel has mounted there goes as by [cleanup.RemoveMountPoint]: all layers and
// the mounts inside them, with no stat of a hung mount, sparing the host's twins. A busy one is
// retried for 2 seconds, and its error names the holders. A blocked system call is given
// 2 minutes. The unmounts are system calls if mounter is mount-utils' own, also inside
// SafeFormatAndMount, so no umount program or helper runs. Any other mounter's Unmount makes them.
//
// Where the kernel has no mount, as in a unit test or off Linux, any other mounter gets exactly
// the calls that mount-utils makes, and its errors come back as they are. A FakeMounter always does.
func CleanupMountPoint(mountPath string, mounter mountutils.Interface, extensiveMountPointCheck bool) error {
	return job{path: mountPath, extensive: extensiveMountPointCheck, byPath: byPath{mounter: unwrap(mounter)}, stallTimeout: worker.DefaultLimit}.run()
}

// CleanupMountWithForce is [CleanupMountPoint] with force for an unmount that has not answered
// after umountTimeout, or after a second if that is less. A busy mount has answered, and is never
// forced. Any mounter but mount-utils' own is called by UnmountWithForce, and decides that itself.
func CleanupMountWithForce(mountPath string, mounter mountutils.MounterForceUnmounter, extensiveMountPointCheck bool, umountTimeout time.Duration) error {
	j := job{
		path: mountPath, extensive: extensiveMountPointCheck, byPath: byPath{mounter, mounter, umountTimeout},
		stallTimeout: max(umountTimeout, umountTimeout+worker.DefaultLimit, worker.DefaultLimit), // the sum can overflow
	}
	if isReal(mounter) {
		j.stallTimeout, j.force = max(umountTimeout, time.Second), mount.IfBlocked
	}
	return j.run()
}

// A job is one call of either function.
type job struct {
	byPath
	path      string
	extensive bool

	stallTimeout time.Duration
	force        mount.When
}

// run leaves the hints out of our errors, since they name options that these functions lack.
func (j job) run() error {
	switch _, isFake := j.mounter.(*mountutils.FakeMounter); {
	case j.path == "":
		return nil // mount-utils finds no such file
	case !kernel.Supported, isFake: // a test may name /dev, and must leave the machine's alone
		return j.delegate()
	}
	ctx, limit := context.Background(), mount.StallTimeout(j.stallTimeout)
	mounted, err := mount.IsMountPoint(ctx, j.path, mount.FollowRoot(), limit)
	switch {
	case errors.Is(err, mount.ErrInFlight), err != nil && !errors.Is(err, fs.ErrNotExist) && isReal(j.mounter):
		return mount.WithoutHints(err)
	case mounted, err == nil && isReal(j.mounter) && !j.isLink():
		return mount.WithoutHints(j.removeMountPoint(ctx))
	}
	// This takes nothing. It waits for an earlier call's unmount, which may have left the
	// table and still be writing.
	keepAll := mount.Keep(func(mount.Mount) bool { return true })
	if err := mount.UnmountTree(ctx, j.path, mount.FollowRoot(), keepAll, limit); errors.Is(err, mount.ErrInFlight) {
		return mount.WithoutHints(err)
	}
	if isReal(j.mounter) {
		return j.removeLink()
	}
	return j.delegate()
}

func (j job) delegate() error {
	if exists, err := mountutils.PathExists(j.path); !exists && err == nil {
		return nil // mount-utils would print a warning
	}
	if err := j.requireMounter(); err != nil {
		return err
	}
	if j.forcer != nil {
		return mountutils.CleanupMountWithForce(j.path, j.forcer, j.extensive, j.umountTimeout)
	}
	return mountutils.CleanupMountPoint(j.path, j.mounter, j.extensive)
}

func (j job) requireMounter() error {
	if j.mounter == nil {
		return j.failure(fault.Invalid("the mounter is nil"))
	}
	return nil
}

func (j job) failure(cause error) error {
	return &mount.Error{Op: "remove mount point", Path: j.path, Err: fault.Wrap(cause)}
}

func (j job) isLink() bool {
	_, err := os.Readlink(strings.TrimRight(j.path, "/")) // which never asks a mount on it
	return err == nil
}

// removeLink leaves a link that leads nowhere, which mount-utils takes for a missing path.
func (j job) removeLink() error {
	if exists, err := mountutils.PathExists(j.path); !exists && err == nil {
		return nil
	}
	if err := os.Remove(strings.TrimRight(j.path, "/")); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return j.failure(errors.Unwrap(err))
	}
	return nil
}

var errKeepTarget = errors.New("only the link is to be removed")

func (j job) removeMountPoint(ctx context.Context) error {
	if err := j.requireMounter(); err != nil {
		return err
	}
	unmounting := []mount.Option{mount.StallTimeout(j.stallTimeout), mount.Force(j.force)}
	if !isReal(j.mounter) {
		unmounting = append(unmounting, mount.WithMounter(j.byPath))
	}
	isLink, unmounted := j.isLink(), false
	opts := []cleanup.Option{cleanup.WithUnmount(unmounting...)}
	if isLink {
		opts = append(opts, cleanup.FollowRoot())
	}
	if isLink || !isReal(j.mounter) {
		opts = append(opts, cleanup.Guard(func(context.Context) error { // asked before each half
			if !unmounted {
				unmounted = true
				return nil
			}
			if err := j.askMounter(); err != nil || !isLink {
				return err
			}
			return errKeepTarget
		}))
	}
	err := cleanup.RemoveMountPoint(ctx, j.path, opts...)
	if errors.Is(err, errKeepTarget) {
		return j.removeLink()
	}
	return err
}

// askMounter makes the check that mount-utils makes after the unmount. The mounter may work in
// another namespace, where the removal would detach what it still has.
func (j job) askMounter() (err error) {
	if isReal(j.mounter) || j.mounter.CanSafelySkipMountPointCheck() {
		return nil
	}
	var mounted, notMounted bool
	if j.extensive {
		mounted, err = j.mounter.IsMountPoint(j.path)
	} else {
		notMounted, err = j.mounter.IsLikelyNotMountPoint(j.path)
		mounted = !notMounted
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err == nil && mounted:
		return fault.New(mount.ErrMountsRemain, "the mounter says that it is still mounted", "")
	}
	return err
}
