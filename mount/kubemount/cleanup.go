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

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// CleanupMountPoint replaces mount-utils' function of that name. It unmounts mountPath and
// removes that one empty directory or empty file. A missing path is success. Of a symlink, the
// target is unmounted and the link is removed.
//
// What the kernel has mounted there goes as by [cleanup.RemoveMountPoint]: all layers, with no
// stat of a hung mount, and without changing what the staging path or another pod's target shows.
// But a mount inside is refused with EBUSY before anything is touched, as by mount-utils. A busy
// mount is retried for 2 seconds, and its error names the holders. A blocked system call is given
// 2 minutes. The unmounts are system calls if mounter is mount-utils' own, also inside
// SafeFormatAndMount, so no umount program or helper runs. Any other mounter's Unmount makes them.
// Either way the path's lines leave /run/mount/utab, if that can be written.
//
// Where the kernel has no mount, as in a unit test or off Linux, any other mounter gets exactly
// the calls that mount-utils makes, and its errors come back as they are. Only a file that has
// data is refused first. A FakeMounter is always handed to mount-utils.
func CleanupMountPoint(mountPath string, mounter mountutils.Interface, extensiveMountPointCheck bool) error {
	j := job{
		path: mountPath, mounter: unwrap(mounter), extensive: extensiveMountPointCheck,
		lookupTimeout: worker.DefaultStallTimeout, stallTimeout: worker.DefaultStallTimeout,
	}
	return j.run()
}

// CleanupMountWithForce is [CleanupMountPoint] with force for a share that has not answered after
// umountTimeout, or after a second if that is less. A share that is busy and answers is never
// forced, and neither is one that is also mounted elsewhere, such as on its staging path. Any
// mounter but mount-utils' own is called by UnmountWithForce, and decides that itself.
func CleanupMountWithForce(mountPath string, mounter mountutils.MounterForceUnmounter, extensiveMountPointCheck bool, umountTimeout time.Duration) error {
	j := job{
		path: mountPath, mounter: mounter, extensive: extensiveMountPointCheck, forcer: mounter, umountTimeout: umountTimeout,
		lookupTimeout: max(umountTimeout, time.Second),
		stallTimeout:  max(umountTimeout, umountTimeout+worker.DefaultStallTimeout, worker.DefaultStallTimeout), // the sum can overflow
	}
	if isStockMounter(mounter) {
		j.stallTimeout, j.force = j.lookupTimeout, mount.IfBlocked
	}
	return j.run()
}

// A job is one call of either function.
type job struct {
	path      string
	mounter   mountutils.Interface
	extensive bool
	// These are CleanupMountWithForce's.
	forcer        mountutils.MounterForceUnmounter
	umountTimeout time.Duration
	force         mount.When

	// How long a blocked lookup is waited for, and how long a blocked unmount.
	lookupTimeout, stallTimeout time.Duration

	pool     *worker.Pool
	absolute string        // the path, with its symlinks left in
	resolved rootpath.Root // where it leads
}

func (j *job) run() (err error) {
	switch _, isFake := j.mounter.(*mountutils.FakeMounter); {
	case j.path == "":
		return nil // mount-utils finds no such file
	case !kernel.Supported, isFake: // a test may name /dev, and must leave the machine's alone
		return j.callMountUtils(context.Background(), j.path)
	case isStockMounter(j.mounter): // the usual case, which needs no lookup here
		if err := j.removeMountPoint(); !errors.Is(err, rootpath.ErrLink) {
			return withoutOptionAdvice(err)
		}
	}
	if j.pool, err = worker.Open(j.stallTimeout); err != nil {
		return j.failure(err)
	}
	defer j.pool.Close()
	if j.absolute, err = rootpath.Absolute(j.path, rootpath.Rules{ReadOnly: true}); err == nil {
		j.resolved, err = j.resolve()
	}
	switch {
	case err != nil && (isStockMounter(j.mounter) || errors.Is(err, fault.ErrInFlight)):
		return j.failure(err)
	case err != nil, !j.resolved.Mounted && !isStockMounter(j.mounter):
		return j.delegate()
	case j.mounter == nil:
		return j.failure(errNoMounter)
	}
	if j.resolved.Followed {
		return withoutOptionAdvice(j.unmountTargetAndRemoveLink())
	}
	return withoutOptionAdvice(j.removeMountPoint())
}

var errNoMounter = fault.Invalid("the mounter is nil")

func (j *job) resolve() (rootpath.Root, error) {
	return rootpath.Resolve(context.Background(), j.pool.WithStallTimeout(j.lookupTimeout), j.path, rootpath.Rules{Follow: true, ReadOnly: true})
}

// runOnWorker runs whatever may block on a worker. Retries wait for the same work on the same path.
func (j *job) runOnWorker(name string, work func(*worker.Task) error) error {
	return j.pool.RunExclusive(context.Background(), worker.Work{Name: name + " " + j.absolute}, work)
}

func (j *job) failure(cause error) error {
	return withoutOptionAdvice(&mount.Error{Op: "remove mount point", Path: j.path, Err: fault.Wrap(cause), Hint: fault.Hint(cause)})
}

// options has what no exported option can say.
func (j *job) options() []mount.Option {
	asMountUtils := unmount.NewOption("kubemount", true, func(c *unmount.Config) error {
		c.MountPointOnly, c.AsMountUtils, c.Finally = true, true, updateUtab
		// The end of a symlink stays, but other pods' layers are to be spared there too.
		c.Removes = func(string) bool { return false }
		return nil
	})
	mounter := mount.System()
	if !isStockMounter(j.mounter) {
		mounter = customUnmounter{mounter, j}
	}
	return []mount.Option{mount.Option(asMountUtils), mount.WithMounter(mounter), mount.StallTimeout(j.stallTimeout), mount.Force(j.force)}
}

// customUnmounter is the system's mounter, with the driver's own in the place of umount2.
type customUnmounter struct {
	mount.Mounter
	job *job
}

func (d customUnmounter) Unmount(ctx context.Context, m mount.Mount, _ mount.Mode) error {
	switch err := cmp.Or(checkPath(ctx, m), ctx.Err()); {
	case err != nil:
		return err
	case d.job.forcer != nil:
		return withErrno(d.job.forcer.UnmountWithForce(m.Path, d.job.umountTimeout), m.Path)
	}
	return withErrno(d.job.mounter.Unmount(m.Path), m.Path)
}

func (j *job) removeMountPoint() error {
	opts := []cleanup.Option{cleanup.WithUnmount(j.options()...)}
	if !isStockMounter(j.mounter) {
		opts = append(opts, cleanup.Guard(func(context.Context) error { return j.requireMounterAgrees() }))
	}
	return cleanup.RemoveMountPoint(context.Background(), j.path, opts...)
}

func (j *job) unmountTargetAndRemoveLink() error {
	defer updateUtab(j.pool, j.resolved.Path)
	if err := mount.UnmountTree(context.Background(), j.path, append(j.options(), mount.FollowRoot())...); err != nil {
		return err
	}
	if j.resolved.Missing {
		return nil // mount-utils takes a link that leads nowhere for a missing path
	}
	err := j.requireMounterAgrees()
	if err == nil {
		err = j.runOnWorker("unlink", func(t *worker.Task) error {
			if t.Ctx.Err() != nil {
				return t.Ctx.Err()
			}
			return errors.Unwrap(os.Remove(strings.TrimRight(j.absolute, "/")))
		})
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return j.failure(err)
	}
	return nil
}
