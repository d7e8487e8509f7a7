package mount

import (
	"context"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
)

// IsMountPoint reports whether something is mounted on path. It is right for a
// bind from the same disk and for a file, and answers for a dead mount without
// asking it. A symlink is no mount point, dangling or not, unless [FollowRoot]
// asks about its target. A missing path gives an error matching [io/fs.ErrNotExist].
//
// It takes the options FollowRoot, [WithMounter] and [StallTimeout].
func IsMountPoint(ctx context.Context, path string, opts ...Option) (bool, error) {
	const op = "check mount point"
	c, err := begin(ctx, path, opts, unmount.ForAll, rootpath.Rules{ReadOnly: true, LinkAlone: true})
	if err != nil {
		return false, newError(op, path, err)
	}
	defer c.end()
	mounted, err := unmount.IsMounted(ctx, c.pool, c.request)
	if err != nil {
		return false, newError(op, path, err)
	}
	if mounted || !c.request.Root.Missing {
		return mounted, nil
	}
	if c.request.Root.Literal {
		switch table, spelled, err := unmount.Table(ctx, c.pool, c.request); {
		case err != nil:
			return false, newError(op, path, err)
		case table.HasMountWithin(spelled):
			return false, nil
		}
	}
	return false, notExist(op, path)
}

// Refs returns the other mounts of the data at path, oldest first: those of the
// same filesystem that show path's directory or something below it, as the binds
// for a kubelet subPath do. A mount that shows a parent directory is not one, or
// every bind from the root disk would name /. Nor is the mount at path under another
// name of its mount point, as where a parent directory is bound from a data disk.
// Only this namespace is searched.
// A missing path gives an error matching [io/fs.ErrNotExist].
//
// It takes the options [FollowRoot], without which a symlink is refused,
// [WithMounter] and [StallTimeout].
func Refs(ctx context.Context, path string, opts ...Option) ([]Mount, error) {
	const op = "find references"
	c, err := begin(ctx, path, opts, unmount.ForAll, rootpath.Rules{ReadOnly: true})
	if err != nil {
		return nil, newError(op, path, err)
	}
	defer c.end()
	if c.request.Root.Link {
		return nil, newError(op, path, rootpath.ErrLink)
	}
	table, spelled, err := unmount.Table(ctx, c.pool, c.request)
	if err != nil {
		return nil, newError(op, path, err)
	}
	refs, listed := table.Refs(spelled)
	top := table.At(spelled)
	switch {
	case c.request.Root.Literal && (spelled == "/" || table.HasMountWithin(spelled)):
	case c.request.Root.Missing && (c.request.Mounter == nil || len(refs) == 0 && (top == nil || top.Path != spelled)):
		return nil, notExist(op, path)
	case !listed && c.request.Mounter == nil:
		return nil, newError(op, path, errUnlistedMount)
	}
	return exportMounts(refs), nil
}

var errUnlistedMount = fault.New(syscall.EINVAL, "it lies on the mount of a chroot, which the table does not list",
	"bind the chroot's directory on itself before entering it")

func notExist(op, path string) error { return &Error{Op: op, Path: path, Err: syscall.ENOENT} }
