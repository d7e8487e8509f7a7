package worker

// This file holds the process-wide registry of tasks, through which concurrent and repeated calls
// into the library avoid doing the same work twice and learn of unmounts that have not returned.

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// Work describes what a task is doing, so that other tasks can tell whether they would repeat it.
type Work struct {
	// Name names the operation, such as "unmount". If Mount is not set, Name also includes the path
	// that the operation is for, if there is one, as in "list /var/lib/kubelet".
	Name string
	// FakeName is the name of the fake mounter that the task works on. It is empty for work on the
	// machine's real mounts.
	FakeName string
	// Mount is the mount that the task acts on, if any.
	Mount mounttree.Mount
	// Mode says whether an unmount of Mount is lazy or forced.
	Mode mounttree.Mode
	// ViaMountID is the mountinfo ID of a mount that the task's path passes through, or 0. The kernel
	// does not reuse that ID while a lookup is blocked in the mount. So if a hung mount is detached
	// and a healthy mount takes over its path, work on the new mount has another ViaMountID and does
	// not wait for the blocked lookup.
	ViaMountID uint64

	// The remaining fields are set only for work that the unmount loop has started.

	// Dentry identifies Mount's mount point. It is equal for mounts that propagation can unmount
	// together, even if their paths differ.
	Dentry mounttree.Dentry
	// Root is the directory whose mounts the unmount loop is unmounting.
	Root string
	// CallsMounter is set if the task hands the work to a custom mounter. That may wrap mount.System,
	// which then starts a second task for the same work.
	CallsMounter bool
}

// PathIsLocal reports whether Mount's path is known to pass through no network or FUSE mount, so that
// looking the path up does not wait for a server.
func (w *Work) PathIsLocal() bool { return w.Root != "" && w.ViaMountID == 0 }

// registry records what the tasks of all calls in the process are doing. It is global because a
// blocked thread outlives the call that started it.
var registry struct {
	mu     sync.Mutex
	tasks  []*Task // the tasks that have claimed work and have not ended
	others []*Task // scratch space that register reuses to avoid an allocation
}

// WithClaim returns a task function that first claims w, as Task.Claim does, and then calls run.
func WithClaim(w Work, run func(*Task) error) func(*Task) error {
	return func(t *Task) error {
		if err := t.Claim(w); err != nil {
			return err
		}
		return run(t)
	}
}

// Claim waits until no other task is doing the same work as w, and then records w as t's work. It
// returns an error if t is abandoned first.
//
// Two tasks do the same work if Name, Mode and Mount match. Work that has no Mount, such as a path
// lookup, must also have the same ViaMountID.
func (t *Task) Claim(w Work) error {
	return t.ClaimAfter(&w, func(others []*Task) *Task {
		for _, other := range others {
			theirs := &other.Work
			// A task that calls a custom mounter may be waiting for t itself.
			sameOperation := !theirs.CallsMounter && theirs.Name == w.Name && theirs.Mode == w.Mode && theirs.Mount.Is(&w.Mount)
			// A custom mounter may be a fake, which is not known until its first List. Parallel tests
			// use the same paths on different fakes, and must not wait for each other. So a call with
			// a custom mounter waits for another task's lookup only if that task has been abandoned.
			sameLookup := theirs.ViaMountID == w.ViaMountID && (!t.pool.HasCustomMounter || other.Ctx.Err() != nil)
			if sameOperation && (w.Mount.Path != "" || sameLookup) {
				return other
			}
		}
		return nil
	})
}

// ClaimAfter is like Claim, but pick decides which task t must wait for. pick receives the other
// registered tasks that have the same mount namespace, root directory and FakeName. If pick returns
// one of them, ClaimAfter waits for that task to end and calls pick again. If pick returns nil, w
// becomes t's work. pick runs with the registry locked, and must not keep the slice.
func (t *Task) ClaimAfter(w *Work, pick func(others []*Task) *Task) error {
	for t.Ctx.Err() == nil {
		conflicting := t.register(w, pick)
		if conflicting == nil {
			return nil
		}
		if err := t.waitUntil(conflicting.ended, conflicting); err != nil {
			return err
		}
	}
	return t.Ctx.Err()
}

// register removes t from the registry, and then adds t again with the work w, unless pick returns a
// conflicting task. register returns that task, or nil. If pick is nil, register only removes t.
//
// Because t is removed first, a waiting task is never in the registry, and so two tasks can never
// wait for each other.
func (t *Task) register(w *Work, pick func(others []*Task) *Task) (conflicting *Task) {
	t.NoteProgress()
	registry.mu.Lock()
	defer registry.mu.Unlock()
	registry.tasks = slices.DeleteFunc(registry.tasks, func(other *Task) bool { return other == t })
	if pick == nil {
		return nil
	}
	isUnrelated := func(other *Task) bool {
		return other.Namespace.ID != t.Namespace.ID || other.Work.FakeName != w.FakeName
	}
	registry.others = slices.DeleteFunc(append(registry.others[:0], registry.tasks...), isUnrelated)
	defer clear(registry.others)
	conflicting = pick(registry.others)
	if conflicting == nil {
		t.Work = *w
		registry.tasks = append(registry.tasks, t)
	}
	return conflicting
}

// BeginUnmount records that the task has an unmount in flight, from now until the task ends. The
// task must call BeginUnmount right before each call that may unmount, and must not make that call
// if BeginUnmount fails, which it does once the task has been abandoned.
//
// The context is checked under the registry's lock. So a caller that abandons the task, and then
// does not find the task in Pool.UnmountsInFlight, knows that the task will never begin an unmount.
func (t *Task) BeginUnmount() error {
	t.NoteProgress()
	registry.mu.Lock()
	defer registry.mu.Unlock()
	err := t.Ctx.Err()
	t.inFlight = t.inFlight || err == nil
	return err
}

// UnmountsInFlight returns the tasks, from any call in the process, that have begun an unmount at, below or
// above one of roots and have not ended. The result is sorted by path, with one task for each path.
// Such a mount may already be gone from the mount table while its filesystem is still being flushed.
//
// fakeName names the caller's fake mounter, if any. A call with a custom mounter does not see the
// unmounts on other fakes.
func (p *Pool) UnmountsInFlight(fakeName string, roots ...string) (unmounts []*Task) {
	registry.mu.Lock()
	defer registry.mu.Unlock()
	for _, t := range registry.tasks {
		w := &t.Work
		affects := func(root string) bool {
			// The task's mount may be an alias: a mount on an entry of w.Root that is listed under a
			// path outside w.Root. Such a mount also counts as being in w.Root.
			isAlias := w.Root != "" && !mounttree.Within(w.Mount.Path, w.Root)
			return mounttree.Overlap(w.Mount.Path, root) || isAlias && mounttree.Overlap(w.Root, root)
		}
		// Compare only the identity of "/", because the namespace's inode number is unknown without
		// /proc. That is enough: the identity includes a mount ID, and a mount is in one namespace.
		sameNamespace := t.Namespace.ID.Root == p.Namespace.ID.Root
		onOtherFake := p.HasCustomMounter && w.FakeName != "" && w.FakeName != fakeName
		if t.inFlight && sameNamespace && !onOtherFake && slices.ContainsFunc(roots, affects) {
			unmounts = append(unmounts, t)
		}
	}
	slices.SortFunc(unmounts, func(a, b *Task) int { return cmp.Compare(a.Work.Mount.Path, b.Work.Mount.Path) })
	return slices.CompactFunc(unmounts, func(a, b *Task) bool { return a.Work.Mount.Path == b.Work.Mount.Path })
}

// RunWithoutPool is Pool.RunExclusive for code that has no pool, such as the methods of
// mount.System(). If the unmount loop is calling that code through a custom mounter, RunWithoutPool
// borrows the loop's workers where it can. Otherwise it opens a pool for this one task.
func RunWithoutPool(ctx context.Context, w Work, run func(*Task) error) (err error) {
	pool, stallTimeout := borrowPool(&w)
	if pool != nil {
		defer pool.release()
	} else {
		pool, err = Open(stallTimeout)
		if err != nil {
			return fault.Wrap(err)
		}
		defer pool.Close()
	}
	if err := pool.RunExclusive(ctx, w, run); err != nil {
		return fault.Wrap(err)
	}
	return nil
}

// borrowPool handles a custom mounter that wraps mount.System(). It looks for a task in which the
// unmount loop has asked a custom mounter to act on w.Mount. If there is no such task, borrowPool
// returns nil and DefaultStallTimeout.
//
// If there is such a task, borrowPool copies the fields that only the unmount loop knows into w. The
// returned stallTimeout is then unlimited, because the loop already applies the user's timeout. If
// the calling thread also has the same "/" as that task, borrowPool returns a pool that uses the
// task's workers, which saves opening a Namespace and starting a thread for each mount. The caller
// must call release on that pool, and not Close.
func borrowPool(w *Work) (pool *Pool, stallTimeout time.Duration) {
	rootDir, rootDirKnown := sys.StatxRootIdentity()
	registry.mu.Lock()
	defer registry.mu.Unlock()
	stallTimeout = DefaultStallTimeout
	for _, t := range registry.tasks {
		if !t.Work.CallsMounter || t.Ctx.Err() != nil || !t.Work.Mount.Is(&w.Mount) {
			continue
		}
		stallTimeout = math.MaxInt64
		w.ViaMountID, w.Dentry, w.Root = t.Work.ViaMountID, t.Work.Dentry, t.Work.Root
		if rootDirKnown && t.Namespace.ID.Root == rootDir {
			// t.Namespace is still open, because t's worker is running and counts as a user of it.
			return newPool(t.Namespace, stallTimeout, t.pool.workers), stallTimeout
		}
	}
	return nil, stallTimeout
}
