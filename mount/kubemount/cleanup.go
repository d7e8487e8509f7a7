package kubemount

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// CleanupMountPoint replaces the mount-utils function of the same name. It unmounts mountPath, and
// then removes that one empty directory or empty file. A file that contains data is refused. A missing
// path is success. If mountPath is a symlink, its target is unmounted and the link is removed.
//
// Mounts that the kernel has on mountPath are handled as by
// [github.com/teardown/teardown/cleanup.RemoveMountPoint]:
//
//   - All mounts that are stacked on the path are unmounted.
//   - A hung mount is never passed to stat.
//   - The staging path and other pods' targets show the same files afterwards.
//   - A busy mount is retried for 2 seconds. The error then names what is using the mount.
//   - A blocked system call is waited for up to 2 minutes.
//
// Unlike RemoveMountPoint, and like mount-utils, CleanupMountPoint fails with EBUSY if there is a
// mount inside mountPath. Nothing has been touched in that case.
//
// With mount-utils' stock mounter, also inside a SafeFormatAndMount, the unmounts are system calls,
// and no umount program or helper runs. With a custom mounter, its Unmount is called for each mount.
// Either way, the path's lines are removed from /run/mount/utab, as the umount program would do, if
// that file can be written.
//
// If the kernel has no mount on the path, as in a unit test, a custom mounter gets exactly the calls
// that mount-utils makes, and its errors come back unchanged. The one difference is that a file that
// contains data is refused first. With a FakeMounter, and with any mounter on a system other than
// Linux, the call is always passed on to mount-utils, without that check.
//
// extensiveMountPointCheck means the same as in mount-utils. On Linux it has no effect with the stock
// mounter.
func CleanupMountPoint(mountPath string, mounter mountutils.Interface, extensiveMountPointCheck bool) error {
	j := job{
		path:          mountPath,
		mounter:       unwrap(mounter),
		extensive:     extensiveMountPointCheck,
		lookupTimeout: worker.DefaultStallTimeout,
		stallTimeout:  worker.DefaultStallTimeout,
	}
	return j.run()
}

// CleanupMountWithForce replaces the mount-utils function of the same name. It is like
// [CleanupMountPoint], but can force the unmount of a network or FUSE mount whose server is hung.
//
// With mount-utils' stock mounter, it uses MNT_FORCE only if the mount has not answered for
// umountTimeout, or for one second if umountTimeout is shorter. A mount that is busy but answers is
// never forced. Neither is a mount whose filesystem is also mounted elsewhere, such as on a staging
// path, because MNT_FORCE fails I/O on every mount of the filesystem.
//
// With a custom mounter, its UnmountWithForce is called with umountTimeout, and that method decides
// when to force.
func CleanupMountWithForce(
	mountPath string, mounter mountutils.MounterForceUnmounter, extensiveMountPointCheck bool, umountTimeout time.Duration,
) error {
	j := job{
		path:          mountPath,
		mounter:       mounter,
		extensive:     extensiveMountPointCheck,
		forcer:        mounter,
		umountTimeout: umountTimeout,
		lookupTimeout: max(umountTimeout, time.Second),
		// A custom mounter may wait for umountTimeout before it forces, so it gets the default timeout on
		// top of that. The other two arguments of max cover a sum that overflows and a negative timeout.
		stallTimeout: max(umountTimeout, umountTimeout+worker.DefaultStallTimeout, worker.DefaultStallTimeout),
	}
	if isStockMounter(mounter) {
		j.stallTimeout = j.lookupTimeout
		j.force = mount.IfBlocked
	}
	return j.run()
}

// A job holds the arguments and state of one call to CleanupMountPoint or CleanupMountWithForce.
type job struct {
	path      string // as the caller gave it
	mounter   mountutils.Interface
	extensive bool // the extensiveMountPointCheck argument

	// The next three fields are set only by CleanupMountWithForce.
	forcer        mountutils.MounterForceUnmounter // the same value as mounter
	umountTimeout time.Duration
	force         mount.When // when to use MNT_FORCE; set only for the stock mounter

	lookupTimeout time.Duration // how long resolve waits for a blocked path lookup
	stallTimeout  time.Duration // how long to wait for any other blocked call, such as an unmount

	pool     *worker.Pool  // runs the calls that may block
	absolute string        // path made absolute, with its symlinks unresolved
	resolved rootpath.Root // what path leads to when all symlinks are followed
}

// run decides whether this library or mount-utils handles the job, and carries it out.
func (j *job) run() (err error) {
	_, isFake := j.mounter.(*mountutils.FakeMounter)
	switch {
	case j.path == "":
		return nil // mount-utils treats an empty path as missing, which is success
	case !kernel.Supported, isFake:
		// A test with a FakeMounter may use a path such as /dev, whose real mount must be left alone.
		return j.callMountUtils(context.Background(), j.path)
	case isStockMounter(j.mounter):
		// This is the usual case, and removeMountPoint resolves the path itself. Only a symlink, which
		// removeMountPoint refuses, needs the code below.
		if err := j.removeMountPoint(); !errors.Is(err, rootpath.ErrSymlink) {
			return err
		}
	}
	j.pool, err = worker.Open(j.stallTimeout)
	if err != nil {
		return j.failure(err)
	}
	defer j.pool.Close()
	j.absolute, err = rootpath.Absolute(j.path, rootpath.Rules{ReadOnly: true})
	if err == nil {
		j.resolved, err = j.resolve()
	}
	switch {
	case err != nil && (isStockMounter(j.mounter) || errors.Is(err, fault.ErrInFlight)):
		// A path whose lookup is blocked is not passed on to mount-utils, whose stat would block too.
		return j.failure(err)
	case err != nil, !j.resolved.Mounted && !isStockMounter(j.mounter):
		// The mounter is a custom one, and either the kernel shows no mount on the path or the lookup
		// failed without blocking.
		return j.delegate()
	case j.mounter == nil:
		return j.failure(errNoMounter)
	}
	if j.resolved.Followed {
		return j.unmountTargetAndRemoveLink()
	}
	return j.removeMountPoint()
}

var errNoMounter = fault.Invalid("the mounter is nil")

// resolve looks up j.path, following symlinks. The result says whether the kernel has a mount there.
func (j *job) resolve() (rootpath.Root, error) {
	rules := rootpath.Rules{Follow: true, ReadOnly: true}
	return rootpath.Resolve(context.Background(), j.pool.WithStallTimeout(j.lookupTimeout), j.path, rules)
}

// runOnWorker calls f on another thread, and stops waiting if f is blocked for longer than the pool's
// stall timeout. If an earlier call with the same name and path is still blocked, runOnWorker waits
// for that call before it starts f. So the kubelet's retries do not each block another thread.
func (j *job) runOnWorker(name string, f func(*worker.Task) error) error {
	return j.pool.RunExclusive(context.Background(), worker.Work{Name: name + " " + j.absolute}, f)
}

// failure wraps cause in a *mount.Error for j.path.
func (j *job) failure(cause error) error { return newError(mount.OpRemoveMountPoint, j.path, cause) }

// request returns what package engine is to do with a mount point, so that the result is that of
// mount-utils. That fails on a target with another mount inside, and does not remove a dangling symlink.
func (j *job) request(op string) engine.Request {
	request := engine.Request{
		Op:                 op,
		NewError:           newError,
		MountPointOnly:     true,
		RefuseInnerMounts:  true,
		RefuseDanglingLink: true,
	}
	request.Unmount = []unmount.Option{unmount.Option(mount.StallTimeout(j.stallTimeout)), unmount.Option(mount.Force(j.force))}
	if !isStockMounter(j.mounter) {
		request.Unmount = append(request.Unmount, unmount.Option(mount.WithMounter(customUnmounter{mount.System(), j})))
		request.Confirm = j.requireMounterAgrees
	}
	return request
}

// customUnmounter is a mount.Mounter that unmounts through the job's custom mounter. It lists mounts
// and changes propagation with system calls, so the kernel decides whether an unmount has worked.
type customUnmounter struct {
	mount.Mounter // mount.System
	job           *job
}

// Unmount has the custom mounter unmount m. That mounter is given only a path, so Unmount first checks
// that the path still leads to m, and that ctx has not ended during the check.
func (c customUnmounter) Unmount(ctx context.Context, m mount.Mount, _ mount.Mode) error {
	if err := cmp.Or(checkPath(ctx, m), ctx.Err()); err != nil {
		return err
	}
	if c.job.forcer != nil {
		return withErrno(c.job.forcer.UnmountWithForce(m.Path, c.job.umountTimeout), m.Path)
	}
	return withErrno(c.job.mounter.Unmount(m.Path), m.Path)
}

// removeMountPoint unmounts and removes j.path, as cleanup.RemoveMountPoint does.
func (j *job) removeMountPoint() error {
	return j.request(mount.OpRemoveMountPoint).TearDown(context.Background(), engine.Target{Path: j.path})
}

// unmountTargetAndRemoveLink handles a j.path that is a symlink, as mount-utils does: it unmounts the
// link's target and removes the link. The target directory or file stays.
func (j *job) unmountTargetAndRemoveLink() error {
	target := engine.Target{Path: j.path, Options: engine.Options{Flags: engine.FollowRoot}}
	if err := j.request(mount.OpUnmount).UnmountOnly(context.Background(), target); err != nil {
		return err
	}
	if j.resolved.Missing {
		return nil // mount-utils treats a dangling symlink as a missing path, and leaves the link
	}
	err := j.requireMounterAgrees()
	if err == nil {
		err = j.runOnWorker("unlink", func(t *worker.Task) error {
			if t.Ctx.Err() != nil {
				return t.Ctx.Err()
			}
			// With a trailing slash, the path would not name the link itself. Unwrap reduces the
			// *fs.PathError to its errno, since j.failure adds the path.
			return errors.Unwrap(os.Remove(strings.TrimRight(j.absolute, "/")))
		})
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return j.failure(err)
	}
	return nil
}
