// Package remove deletes a tree without ever entering another mount. It walks by
// descriptor and asks the kernel at every directory, so it depends on nothing
// that was checked before.
package remove

import (
	"context"
	"errors"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Request says what to remove. The fields follow cleanup's options.
type Request struct {
	Root             rootpath.Root
	KeepDir          bool
	EmptyMountedRoot bool
	AllowNetwork     bool
	EmptyDirsOnly    bool
	Unlock           bool
	Keep             *rootpath.KeepSet
	// AfterUnmount says that the tree's mounts have been taken, so one that is met is new.
	AfterUnmount bool
	// RootOnly removes the root itself, and fails if it holds anything.
	RootOnly bool
	// DryRun reports entries as removed, in the order of a single walker, without
	// removing them. Unmounted holds the mount points that would be free by then.
	DryRun    bool
	Unmounted map[string]bool

	// InUse has the error for each entry that is a mount point in another namespace and is in use
	// there. While it is nil, the removal ends at the first entry that may be a mount point.
	InUse map[string]error

	// OnEvent, if set, is called on Run's goroutine.
	OnEvent func(Event)
}

// An Event is one entry removed or unlocked.
type Event struct {
	Path     string
	Unlocked bool
}

// A removal is the state that Run shares with its walkers, which may outlive it.
type removal struct {
	Request
	pool  *worker.Pool
	kinds []error // that each failure matches

	needsInUse atomic.Bool

	mu       sync.Mutex
	failures fault.List // of the current round
}

// Run carries out a request. It adds no failure only after a walk that found nothing more to remove,
// or if it needs InUse: then it is to be run again with that.
func Run(ctx context.Context, pool *worker.Pool, request Request, failures *fault.List) (needsInUse bool) {
	r := &removal{Request: request, pool: pool}
	err := pool.RunExclusive(ctx, worker.Work{Name: "remove " + r.Root.Path, ViaMountID: r.Root.ViaMountID}, r.run)
	if err == nil && r.needsInUse.Load() {
		return true
	}
	r.finish(r.Root.Path, err, failures)
	return false
}

// RunOnDeferred removes a mount point of the request's tree that still has the leftover's mounts
// on it, with what it holds beneath them. The kernel then detaches them, in use or not.
func RunOnDeferred(ctx context.Context, pool *worker.Pool, request Request, leftover mounttree.DeferredMountPoint, failures *fault.List) {
	request.InUse = map[string]error{} // the caller has looked for holders
	r := &removal{Request: request, pool: pool, kinds: []error{fault.ErrMountsRemain}}
	work := worker.Work{Name: "remove", Mount: mounttree.Mount{Path: leftover.Path}}
	err := pool.RunExclusive(ctx, work, func(t *worker.Task) error { return r.runOnLeftover(t, leftover) })
	r.finish(leftover.Path, err, failures)
}

func (r *removal) finish(path string, err error, failures *fault.List) {
	if err != nil {
		r.fail(path, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	failures.Merge(&r.failures)
}

// fail reports a mount, or a file that was not to be deleted, by its own path. Any other cause is reported once, for all that it stops.
func (r *removal) fail(path string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	cause = fault.Wrap(cause, r.kinds...)
	switch {
	case fault.Errno(cause) == 0, fault.IsAny(cause, syscall.ENOTEMPTY, rootpath.ErrReplaced, fault.ErrMountBoundary):
		r.failures.Add("remove", path, cause)
	case errors.Is(cause, syscall.EROFS): // path is that of the filesystem or snapshot
		r.failures.AddGrouped("remove", path, path, cause)
	default:
		r.failures.AddGrouped("remove", "", path, cause)
	}
}

// No refusal advises unmounting by hand, which can take the host's own mounts along.

// ErrHasData is the refusal for a mount point that is a regular file, and is not empty.
var ErrHasData = fault.New(syscall.ENOTEMPTY, "it is a file that is not empty",
	"check the path; if it is right, its data was written while nothing was mounted there, and may be the only copy")

// CheckRoot returns what no unmount will mend, or nil. The root is on a filesystem of that type.
// The very mount at / is excepted, so that a diskless machine can clean up after itself.
func (r *Request) CheckRoot(fstype string, onSlash bool) error {
	switch {
	case r.EmptyMountedRoot && mounttree.IsKernelInterface(fstype):
		return fault.New(fs.ErrInvalid, "it is a kernel interface ("+fstype+") and no data disk, so emptying it would change the machine", "check the path")
	case mounttree.IsNetwork(fstype) && !onSlash && !r.AllowNetwork && !r.Root.Missing:
		return fault.New(fault.ErrNetworkFilesystem, "it lies on a network or FUSE filesystem ("+fault.Quote(fstype)+")",
			"pass AllowNetwork to delete on a share")
	case r.Root.NotDir && (r.KeepDir || r.Root.Followed):
		return fault.Invalid("it is not a directory")
	}
	return nil
}

// MountedRootError is the refusal for a root that is a mount point.
func (r *Request) MountedRootError() error {
	hint := "use Teardown to unmount it, or pass EmptyMountedRoot if it is a disk to be emptied"
	switch {
	case r.EmptyMountedRoot:
		hint = "it cannot be opened to be emptied: check that its server still exports it"
	case r.AfterUnmount && r.Keep.Paths[r.Root.Path] != 0:
		hint = "a mount that holds a kept path stays whole; if it is a disk to be emptied of the rest, pass EmptyMountedRoot"
	case r.AfterUnmount:
		return r.BoundaryError()
	}
	return fault.New(fault.ErrMountBoundary, "it is a mount point", hint)
}

// BoundaryError is the refusal for a mount below the root.
func (r *Request) BoundaryError() error {
	if r.AfterUnmount {
		return fault.New(fault.ErrMountBoundary, "it has become a mount point during the call", diagnose.StopMounting)
	}
	return fault.New(fault.ErrMountBoundary, "it is a mount point", "use Teardown to unmount it, or pass Keep with this path")
}
