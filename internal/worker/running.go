package worker

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

type key struct {
	view        sys.ViewID
	owner, name string
}

// running outlives calls, because a blocked thread does.
var running = struct {
	sync.Mutex
	tasks map[key]*Task
}{tasks: map[key]*Task{}}

// register claims the task's name, or returns the task that has it.
func register(t *Task) (earlier *Task) {
	running.Lock()
	defer running.Unlock()
	if earlier = running.tasks[t.key]; earlier == nil {
		t.Beat()
		running.tasks[t.key] = t
	}
	return earlier
}

func unregister(t *Task) {
	running.Lock()
	defer running.Unlock()
	delete(running.tasks, t.key)
	close(t.done)
}

// BeginUnmount must succeed right before the task unmounts path. From then until
// the task ends, the unmount is in flight. It fails if the task was abandoned.
func (t *Task) BeginUnmount(path string) error {
	running.Lock()
	defer running.Unlock()
	err := t.Err()
	if err == nil {
		t.unmounts = path
	}
	return err
}

// An Unmount is an unmount in flight.
type Unmount struct {
	Path string
	task *Task
}

// InFlight returns the unmounts at, below or above root that any call has begun.
// A mounter other than the kernel's does not see those of other such mounters,
// so that fakes in parallel tests may use the same paths.
func (p *Pool) InFlight(root, owner string) []Unmount {
	running.Lock()
	defer running.Unlock()
	var unmounts []Unmount
	for k, t := range running.tasks {
		// A mount is in one namespace only, so this holds even where /proc cannot name that.
		related := k.view.Root == p.View.ID.Root && (owner == "" || k.owner == "" || k.owner == owner)
		if path := t.unmounts; related && path != "" && (mounttree.Overlap(path, root) || t.root != "" && mounttree.Overlap(t.root, root)) {
			unmounts = append(unmounts, Unmount{path, t})
		}
	}
	slices.SortFunc(unmounts, func(a, b Unmount) int { return cmp.Compare(a.Path, b.Path) })
	return slices.CompactFunc(unmounts, func(a, b Unmount) bool { return a.Path == b.Path })
}

// Await waits for an unmount as Do would have.
func (p *Pool) Await(ctx context.Context, u Unmount) error { return u.task.wait(ctx, p.Limit) }

// Err describes the unmount as unfinished.
func (u Unmount) Err() error { return stillRunning(nil, u.task.silence()) }
