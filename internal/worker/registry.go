package worker

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// Work is what a task is doing, as far as other tasks need to know.
type Work struct {
	// Name says what is done, and to which path unless Mount does.
	Name string
	// Owner is the mounter that does it, or nil for the kernel.
	Owner *Owner
	// Mount is the one that is acted on, in this Mode.
	Mount mounttree.Mount
	Mode  mounttree.Mode
	// Via is the ID of a mount that the path runs through, or 0. The kernel does not reuse
	// that ID while a lookup is blocked in it, so a new mount on the same path has another.
	Via uint64

	// Site and Root are set by the unmount engine: where Mount sits, and whose tree it is in.
	Site mounttree.Site
	Root string
}

// Repeats reports whether both would make the same system call on the same thing.
func (w *Work) Repeats(other *Work) bool {
	return w.Name == other.Name && w.Mode == other.Mode && w.Mount.Is(&other.Mount) && (w.Mount.Path != "" || w.Via == other.Via)
}

// An Entry is one task's work in the registry.
type Entry struct {
	Work
	Task *Task

	inFlight bool          // the unmount of Mount has begun
	ended    chan struct{} // made by the first to wait for it
}

// The registry is all that calls share. It outlives them, because a blocked thread does.
var registry = struct {
	sync.Mutex
	entries map[*Task]*Entry
}{entries: map[*Task]*Entry{}}

// Register enters w as the task's work until Unregister, unless pick returns an entry
// that it has to yield to. pick is shown the others of the same view and owner.
func (t *Task) Register(w Work, pick func(others []*Entry) *Entry) (yieldTo *Entry) {
	registry.Lock()
	defer registry.Unlock()
	others := make([]*Entry, 0, len(registry.entries))
	for _, e := range registry.entries {
		if e.Task.View.ID == t.View.ID && e.Owner.Is(w.Owner) {
			others = append(others, e)
		}
	}
	if yieldTo = pick(others); yieldTo == nil {
		t.Beat()
		registry.entries[t] = &Entry{Work: w, Task: t}
	}
	return yieldTo
}

// Unregister ends the task's work, if it has any.
func (t *Task) Unregister() {
	registry.Lock()
	defer registry.Unlock()
	if e := registry.entries[t]; e != nil && e.ended != nil {
		close(e.ended)
	}
	delete(registry.entries, t)
	t.Beat()
}

// Ended returns a channel that is closed when the work has ended.
func (e *Entry) Ended() <-chan struct{} {
	registry.Lock()
	defer registry.Unlock()
	if e.ended == nil {
		if e.ended = make(chan struct{}); registry.entries[e.Task] != e {
			close(e.ended)
		}
	}
	return e.ended
}

// BeginUnmount must succeed right before each call that may unmount. From then until
// the work ends, the unmount is in flight. It fails if the task was abandoned: under the
// lock, so that whoever abandons a task and then finds nothing in flight can rely on that.
func (t *Task) BeginUnmount() error {
	t.Beat()
	registry.Lock()
	defer registry.Unlock()
	err := t.Err()
	if err == nil {
		registry.entries[t].inFlight = true
	}
	return err
}

// InFlight returns the unmounts at, below or above root that any call has begun, one for
// each path. A mounter other than the kernel's does not see those of other such mounters,
// so that fakes in parallel tests may use the same paths.
func (p *Pool) InFlight(root string, owner *Owner) []*Entry {
	registry.Lock()
	defer registry.Unlock()
	var unmounts []*Entry
	for t, e := range registry.entries {
		// A mount is in one namespace only, so this holds even where /proc cannot name that.
		if !e.inFlight || t.View.ID.Root != p.View.ID.Root {
			continue
		}
		inTree := mounttree.Overlap(e.Mount.Path, root) || e.Root != "" && !mounttree.Within(e.Mount.Path, e.Root) && mounttree.Overlap(e.Root, root)
		if inTree && (owner == nil || e.Owner == nil || e.Owner.Is(owner)) {
			unmounts = append(unmounts, e)
		}
	}
	slices.SortFunc(unmounts, func(a, b *Entry) int { return cmp.Compare(a.Mount.Path, b.Mount.Path) })
	return slices.CompactFunc(unmounts, func(a, b *Entry) bool { return a.Mount.Path == b.Mount.Path })
}

// Await waits for another task's work as Do would have.
func (p *Pool) Await(ctx context.Context, e *Entry) error {
	return e.Task.await(ctx, e.Ended(), p.Limit, nil)
}

// Blocked reports whether some task is doing the same as w, and for how long that has been silent.
func (p *Pool) Blocked(w Work) (silence time.Duration, running bool) {
	registry.Lock()
	defer registry.Unlock()
	for t, e := range registry.entries {
		if t.View.ID == p.View.ID && e.Repeats(&w) {
			return t.Silence(), true
		}
	}
	return 0, false
}

// borrow returns the pool of the call whose mounter has been asked to act on the same mount,
// if that call is in this thread's root. So a wrapper round the system's mounter need not pay
// for a view and a thread for each mount. The result is to be left, not closed.
func borrow(w *Work) *Pool {
	if w.Mount.Path == "" {
		return nil
	}
	root, known := sys.QuickRoot()
	registry.Lock()
	defer registry.Unlock()
	for t, e := range registry.entries {
		if known && e.Owner != nil && t.View.ID.Root == root && e.Mount.Is(&w.Mount) {
			t.workers.users.Add(1) // t's own worker keeps that above zero
			return &Pool{View: t.View, Limit: DefaultLimit, workers: t.workers}
		}
	}
	return nil
}
