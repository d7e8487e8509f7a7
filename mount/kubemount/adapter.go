// Package kubemount is for code that uses k8s.io/mount-utils. It has that package's two
// cleanup functions, and lets its mounters, real or fake, do the unmounting for this
// module. No other package here links Kubernetes code.
package kubemount

import (
	"context"
	"io/fs"
	"syscall"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

// New adapts m for [mount.WithMounter].
//
// For mounts that the kernel lists, IDs and peer groups come from the kernel, the
// path is checked to lead to the right mount before m is called, and propagation is
// cut with the system call. What it cannot promise:
//
//   - m.Unmount takes a path and runs a program. A symlink or a mount that appears
//     after the check can mislead it, also if it wakes late from a dead server.
//   - m.Unmount takes no context. One that hangs is left behind, and is in flight.
//   - The errno is recovered from the program's message, if that is in English.
//   - mount.Detach and mount.Force are refused with [io/fs.ErrInvalid].
//
// What m lists under the root always counts as mounted. Mounts that only m lists, as a
// fake's or another namespace's, nest by path and do not propagate. They share a
// filesystem if they share a device path such as /dev/sdb.
// Off Linux the real mounter gives [errors.ErrUnsupported], never an empty list.
func New(m mountutils.Interface) mount.Mounter { return adapter{unwrap(m)} }

type adapter struct{ inner mountutils.Interface }

var errUnsupportedMode = fault.New(fs.ErrInvalid, "mount-utils cannot detach or force", "use mount.System for that")

func (a adapter) List(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	switch {
	case a.inner == nil:
		return nil, fault.Invalid("kubemount.New was given nil")
	case q.Mode != mount.Mode{}:
		return nil, errUnsupportedMode
	}
	return a.listMounts(ctx, q)
}

func (a adapter) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	if mode != (mount.Mode{}) {
		return errUnsupportedMode
	}
	path, err := a.checkStillMounted(ctx, m)
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return withErrno(a.inner.Unmount(path), path)
}

func (adapter) MakeSlave(ctx context.Context, m mount.Mount) error {
	if isSynthetic(m) {
		return nil
	}
	return mount.System().MakeSlave(ctx, m)
}

// checkStillMounted checks that m is still there, and returns its path as the mounter spells it.
func (a adapter) checkStillMounted(ctx context.Context, m mount.Mount) (string, error) {
	if !isSynthetic(m) {
		return m.Path, checkPath(ctx, m)
	}
	// FakeMounter drops all layers at once, and would log a second unmount as done.
	points, err := a.inner.List()
	for _, point := range points {
		if pathOf(point) == m.Path {
			return point.Path, nil
		}
	}
	if err == nil {
		err = syscall.EINVAL
	}
	return "", err
}

// checkPath checks that the path of a mount of the kernel's leads to it, through no symlink.
func checkPath(ctx context.Context, m mount.Mount) error {
	work := worker.Work{Name: "check", Mount: mounttree.Mount(m)}
	return worker.RunWithoutPool(ctx, work, func(t *worker.Task) error { return kernel.CheckPath(t, work.Mount) })
}
