package remove

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A Request says what to remove. Most fields mirror options of package cleanup.
type Request struct {
	// Root is the directory or file to remove.
	Root rootpath.Root
	// KeepDir removes the contents of the root, but not the root directory itself.
	KeepDir bool
	// EmptyMountedRoot allows the root to be a mount point, and empties the filesystem mounted there.
	EmptyMountedRoot bool
	// AllowNetwork allows the root to be on a network or FUSE filesystem.
	AllowNetwork bool
	// EmptyDirsOnly removes only directories. Each file stays and is reported as a failure.
	EmptyDirsOnly bool
	// Unlock lets the removal clear the modes and flags that forbid deleting an entry.
	Unlock bool
	// Keep holds the entries that must not be removed. It must not be nil.
	Keep *rootpath.Marks
	// AfterUnmount says that the mounts at and below the root have already been unmounted. Errors
	// then describe a mount that the walk meets as one that arrived during the call.
	AfterUnmount bool
	// RootOnly removes the root without recursing. The removal fails if the root is a directory that
	// has entries, or a regular file that has data.
	RootOnly bool
	// DryRun changes nothing, but reports each entry to OnEvent as if it had been removed. The events
	// come in depth-first order, with each directory right after its contents.
	DryRun bool
	// Unmounted holds the paths of the mount points that a real run would have unmounted first. A dry
	// run reports these mount points as removed instead of failing on them.
	Unmounted map[string]bool
	// Gone, if set, is shared by the dry runs of several roots.
	Gone *Gone
	// MountsAreFake says that every mounter of the call has declared itself a fake. On other systems than
	// Linux, nothing is removed without it.
	MountsAreFake bool

	// InUseElsewhere lists, by path, the entries on which another mount namespace has a mount that is in use.
	// Such an entry stays, and its error from the map is reported.
	//
	// A nil map means that the caller has not yet searched the other namespaces, which is expensive.
	// Run then stops at the first entry that may be a mount point there, and asks for the map.
	InUseElsewhere map[string]error
	// Surveyed says that a search has just found no mount of another namespace in the root. With a nil
	// InUseElsewhere, Run then checks only directories for a mount that has arrived since.
	Surveyed bool

	// OnEvent, if set, is called for each Event, on the goroutine that called Run.
	OnEvent func(Event)
}

// An Event reports that the entry at Path was removed or, if Unlocked is set, made deletable. Only a dry
// run sets Kept, for an entry that it leaves because of a mark.
type Event struct {
	Path           string
	Unlocked, Kept bool
}

// A removal is the state of one call of Run, List or RunOnDeferred. The walkers use it from worker
// goroutines, and a walker that is blocked in a system call may still use it after Run has returned.
type removal struct {
	Request
	pool *worker.Pool
	task *worker.Task
	// isDeferred is set by RunOnDeferred. Every failure then leaves a mount point mounted, and the walk
	// runs in a temporary copy of the mount namespace.
	isDeferred bool
	top        topEntry

	// needsScan stops all walkers, so that the caller can scan /proc for users of other namespaces'
	// mounts. A walker sets it at an entry that may be a mount point in another namespace, unless
	// InUseElsewhere already has the result of such a scan.
	needsScan   atomic.Bool
	removedAny  atomic.Bool  // a walker has removed an entry in this round
	treeChanged atomic.Bool  // a walker has found an entry added, replaced, moved or gone in this round
	helperCount atomic.Int32 // the number of helper walkers that are running

	mu       sync.Mutex
	ofRound  fault.List // the failures of the current round, guarded by mu
	failures fault.List // those of the last round on each top entry, guarded by mu
}

// A topEntry is the entry at which a round starts: the root, or a deferred mount point.
type topEntry struct {
	parentFD sys.FD // an O_PATH descriptor of the directory that contains the entry
	name     string // the entry's name in that directory
	pathFD   sys.FD // an O_PATH descriptor of the entry itself
	id       sys.FileID
	stays    bool // whether the entry is only to be emptied
}

// Run removes request.Root and adds whatever goes wrong to failures.
//
// Run returns true, and adds no failure, if it stopped early because it needs request.InUseElsewhere. The
// caller must then fill in that map and call Run again. If Run returns false and has added no
// failure, then a final walk of the tree found nothing left to remove.
func Run(ctx context.Context, pool *worker.Pool, request Request, failures *fault.List) (needsScan bool) {
	r := &removal{Request: request, pool: pool}
	work := worker.Work{Name: "remove " + request.Root.Path, ViaMountID: request.Root.ViaMountID}
	err := pool.RunExclusive(ctx, work, r.run)
	if err == nil && r.needsScan.Load() {
		return true
	}
	r.report(request.Root.Path, err, failures)
	return false
}

// List calls visit, on the calling goroutine, with the path of each file in root that a removal can reach.
func List(ctx context.Context, pool *worker.Pool, root rootpath.Root, visit func(path string)) error {
	request := Request{Root: root, Keep: new(rootpath.Marks), DryRun: true, KeepDir: root.Mounted}
	request.OnEvent = func(e Event) { visit(e.Path) }
	r := &removal{Request: request, pool: pool}
	err := pool.RunExclusive(ctx, worker.Work{Name: "search " + root.Path, ViaMountID: root.ViaMountID}, r.run)
	// What stops this walk at an entry stops a removal too, unless it is a passing shortage.
	var failures fault.List
	r.report("", nil, &failures)
	failed := failures.Err("", func(_, _ string, cause error) error { return cause })
	if err == nil && fault.IsAny(failed, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.EIO) {
		return failed
	}
	if fault.IsAny(err, fault.ErrMountBoundary, rootpath.ErrReplaced) { // A removal would not enter this root either.
		return nil
	}
	return err
}

// RunOnDeferred removes deferred mount points: mount points at or below the root whose mounts were
// not unmounted, because the unmount would have propagated to mounts that must stay. The files
// hidden under those mounts are removed as in Run. Whatever goes wrong is added to failures.
//
// Removing a mount point makes the kernel detach the mounts even if they are in use, so the caller
// must first check that no process is using them.
func RunOnDeferred(
	ctx context.Context, pool *worker.Pool, request Request, points []mounttree.DeferredMountPoint, failures *fault.List,
) {
	request.InUseElsewhere = map[string]error{} // The caller has already checked for mounts that are in use.
	// The work covers the innermost directory that contains all the mount points.
	dir := points[0].Path
	for _, point := range points {
		dir = mounttree.CommonDir(dir, point.Path)
	}
	r := &removal{Request: request, pool: pool, isDeferred: true}
	work := worker.Work{Name: "remove", Mount: mounttree.Mount{Path: dir}}
	r.report(dir, pool.RunExclusive(ctx, work, func(t *worker.Task) error { return r.runOnDeferred(t, points) }), failures)
}

// report adds the failures of the last round to the caller's list. If the removal as a whole ended
// with an error, report also adds err as a failure for path.
func (r *removal) report(path string, err error, failures *fault.List) {
	if err != nil {
		r.addFailure(path, err)
	}
	r.endRound(true)
	r.mu.Lock()
	defer r.mu.Unlock()
	failures.Merge(&r.failures)
}

// endRound forgets the round's failures, unless the round was the last on its top entry. The next round
// finds again those that still apply.
func (r *removal) endRound(isLast bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if isLast {
		r.failures.Merge(&r.ofRound)
	}
	r.ofRound = fault.List{}
}

// addFailure records that path could not be removed. Failures with a common cause are grouped, so
// that a thousand files without permission give one error with a count.
func (r *removal) addFailure(path string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isDeferred {
		cause = stillMountedError(cause)
	}
	switch {
	case fault.Errno(cause) == 0, fault.IsAny(cause, syscall.ENOTEMPTY, rootpath.ErrReplaced, fault.ErrMountBoundary):
		// These failures are not grouped, because the user needs the path of each mount point and of
		// each file that the removal refused to delete.
		r.ofRound.Add(fault.OpRemove, path, cause)
	case errors.Is(cause, syscall.EROFS):
		// Here path names the read-only filesystem or btrfs snapshot, and each of those gets one error.
		r.ofRound.AddGrouped(fault.OpRemove, path, path, cause)
	default:
		r.ofRound.AddGrouped(fault.OpRemove, "", path, cause)
	}
}
