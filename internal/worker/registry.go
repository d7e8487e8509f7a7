package worker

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

// Work is what a task is doing, as far as other tasks need to know.
type Work struct {
	// Name says what is done, and to which path unless Mount does.
	Name string
	// FakeName names the fake that it is done on. It is empty for the machine.
	FakeName string
	// Mount is the one that is acted on, in this Mode.
	Mount mounttree.Mount
	Mode  mounttree.Mode
	// ViaMountID is the ID of a mount that the path runs through, or 0. The kernel does not reuse
	// that ID while a lookup is blocked in it, so a new mount on the same path has another.
	ViaMountID uint64

	// The unmount engine sets the rest: where Mount sits, whose tree it is in, and that no
	// lookup of its path asks a server.
	Dentry    mounttree.Dentry
	Root      string
	LocalPath bool
}

// The registry is all that calls share. It outlives them, because a blocked thread does.
var registry struct {
	sync.Mutex
	tasks  []*Task // that have claimed some work
	others []*Task // saves register an allocation
}

// WithClaim returns a function that claims w and then calls run.
func WithClaim(w Work, run func(*Task) error) func(*Task) error {
	return func(t *Task) error {
		if err := t.Claim(w); err != nil {
			return err
		}
		return run(t)
	}
}

// Claim makes w the task's work, once no other task makes the same call on the same thing.
//
// Parallel tests use the same paths on different fakes, and a fake is known only after its first
// List. So a call that may have one waits for a lookup only if that has been left behind.
func (t *Task) Claim(w Work) error {
	return t.ClaimAfter(&w, func(others []*Task) *Task {
		for _, other := range others {
			theirs := &other.Work
			samePath := theirs.ViaMountID == w.ViaMountID && (!t.pool.HasCustomMounter || other.Ctx.Err() != nil)
			if theirs.Name == w.Name && theirs.Mode == w.Mode && theirs.Mount.Is(&w.Mount) && (w.Mount.Path != "" || samePath) {
				return other
			}
		}
		return nil
	})
}

// ClaimAfter makes w the task's work, once pick finds no task that has to end first. pick is
// shown the others of the same view and simulation.
func (t *Task) ClaimAfter(w *Work, pick func(others []*Task) *Task) error {
	for t.Ctx.Err() == nil {
		first := t.register(w, pick)
		if first == nil {
			return nil
		}
		if err := t.WaitFor(first); err != nil {
			return err
		}
	}
	return t.Ctx.Err()
}

// register gives up the task's earlier claim, so that no two tasks wait for each other.
// With a nil pick it does no more than that.
func (t *Task) register(w *Work, pick func(others []*Task) *Task) (first *Task) {
	t.NoteProgress()
	registry.Lock()
	defer registry.Unlock()
	registry.tasks = slices.DeleteFunc(registry.tasks, func(other *Task) bool { return other == t })
	if pick == nil {
		return nil
	}
	isForeign := func(other *Task) bool {
		return other.Namespace.ID != t.Namespace.ID || other.Work.FakeName != w.FakeName
	}
	registry.others = slices.DeleteFunc(append(registry.others[:0], registry.tasks...), isForeign)
	defer clear(registry.others)
	if first = pick(registry.others); first == nil {
		t.Work, registry.tasks = *w, append(registry.tasks, t)
	}
	return first
}

// BeginUnmount must succeed right before each call that may unmount. From then until
// the task ends, the unmount is in flight. It fails if the task was abandoned: under the
// lock, so that whoever abandons a task and then finds nothing in flight can rely on that.
func (t *Task) BeginUnmount() error {
	t.NoteProgress()
	registry.Lock()
	defer registry.Unlock()
	err := t.Ctx.Err()
	t.inFlight = t.inFlight || err == nil
	return err
}

// InFlight returns the unmounts at, below or above the roots that any call has begun, one for
// each path. A call with a mounter of its own does not see those on fakes other than the one named.
func (p *Pool) InFlight(simulation string, roots ...string) (unmounts []*Task) {
	registry.Lock()
	defer registry.Unlock()
	for _, t := range registry.tasks {
		w := &t.Work
		inTree := func(root string) bool {
			byOtherName := w.Root != "" && !mounttree.Within(w.Mount.Path, w.Root)
			return mounttree.Overlap(w.Mount.Path, root) || byOtherName && mounttree.Overlap(w.Root, root)
		}
		// A mount is in one namespace only, so the root's identity will do where /proc cannot name that.
		sameWorld := t.Namespace.ID.Root == p.Namespace.ID.Root && (w.FakeName == "" || w.FakeName == simulation || !p.HasCustomMounter)
		if t.inFlight && sameWorld && slices.ContainsFunc(roots, inTree) {
			unmounts = append(unmounts, t)
		}
	}
	slices.SortFunc(unmounts, func(a, b *Task) int { return cmp.Compare(a.Work.Mount.Path, b.Work.Mount.Path) })
	return slices.CompactFunc(unmounts, func(a, b *Task) bool { return a.Work.Mount.Path == b.Work.Mount.Path })
}

// Await waits for another call's task as Run would for one of its own.
func (p *Pool) Await(ctx context.Context, other *Task) error {
	return p.Run(ctx, func(t *Task) error { return t.WaitFor(other) })
}

// RunWithoutPool is Do for a caller that has no pool, such as the system's mounter inside a wrapper.
func RunWithoutPool(ctx context.Context, w Work, run func(*Task) error) (err error) {
	pool, limit := borrowPool(&w)
	if pool != nil {
		defer pool.release()
	} else if pool, err = Open(limit); err != nil {
		return fault.Wrap(err)
	} else {
		defer pool.Close()
	}
	if err := pool.RunExclusive(ctx, w, run); err != nil {
		return fault.Wrap(err)
	}
	return nil
}

// borrowPool finds the engine, if any, that has asked a wrapper to act on w's mount. That engine's
// watchdog has the caller's limit, so no other applies. If the wrapper is still in that call's root,
// borrowPool returns its pool, which saves a view and a thread for each mount. It is to be left, not closed.
func borrowPool(w *Work) (pool *Pool, limit time.Duration) {
	root, known := sys.StatxRootIdentity()
	registry.Lock()
	defer registry.Unlock()
	limit = DefaultStallTimeout
	for _, t := range registry.tasks {
		if !t.pool.HasCustomMounter || t.Work.Root == "" || t.Ctx.Err() != nil || !t.Work.Mount.Is(&w.Mount) {
			continue
		}
		limit, w.ViaMountID, w.Dentry, w.Root, w.LocalPath = math.MaxInt64, t.Work.ViaMountID, t.Work.Dentry, t.Work.Root, t.Work.LocalPath
		if known && t.Namespace.ID.Root == root {
			return newPool(t.Namespace, limit, t.pool.workers), limit // t's own worker keeps the view open
		}
	}
	return nil, limit
}
