// Package remove deletes a tree without ever entering another mount. It walks by
// descriptor and asks the kernel at every directory, so it depends on nothing
// that was checked before.
package remove

import (
	"context"
	"sync"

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
	Keep             rootpath.Route
	// AfterUnmount says that the tree's mounts have been taken, so one that is met is new.
	AfterUnmount bool
	// RootOnly removes the root itself, and fails if it holds anything.
	RootOnly bool
	// DryRun reports entries as removed, in the order of a single walker, without
	// removing them. Unmounted holds the mount points that would be free by then.
	DryRun    bool
	Unmounted map[string]bool

	// OnEvent, if set, is called on Run's goroutine.
	OnEvent  func(Event)
	Describe func(path string, cause error) error
}

// An Event is one entry removed or unlocked.
type Event struct {
	Path     string
	Unlocked bool
}

// A removal is the state that Run shares with its walkers, which may outlive it.
type removal struct {
	Request
	pool      *worker.Pool
	checkOnly bool

	mu       sync.Mutex
	failures fault.List // of the current round
}

// Run carries out a request. It returns nil only after a walk that found
// nothing more to remove.
func Run(ctx context.Context, pool *worker.Pool, request Request) error {
	r := &removal{Request: request, pool: pool, failures: fault.List{Describe: request.Describe}}
	if !r.DryRun && !r.awaitUnmounts(ctx) {
		return r.failures.Err(r.Root.Path)
	}
	return r.result(pool.Do(ctx, worker.Work{Name: "remove " + r.Root.Path, Via: r.Root.Via()}, r.run))
}

// RunOnLeftover removes a mount point of the request's tree that still has the leftover's mounts
// on it, with what it holds beneath them. The kernel then detaches them, in use or not.
func RunOnLeftover(ctx context.Context, pool *worker.Pool, request Request, leftover mounttree.Leftover) error {
	r := &removal{Request: request, pool: pool, failures: fault.List{Describe: request.Describe}}
	work := worker.Work{Name: "remove", Mount: mounttree.Mount{Path: leftover.Path}}
	if err := pool.Do(ctx, work, func(t *worker.Task) error { return r.runOnLeftover(t, leftover) }); err != nil {
		r.fail(leftover.Path, err)
	}
	return r.result(nil)
}

// Check returns the refusal that Run would make about the root itself, if any.
func Check(ctx context.Context, pool *worker.Pool, request Request) error {
	r := &removal{Request: request, pool: pool, checkOnly: true}
	if err := pool.Do(ctx, worker.Work{Name: "check " + r.Root.Path, Via: r.Root.Via()}, r.run); err != nil {
		return r.Describe(r.Root.Path, err)
	}
	return nil
}

// awaitUnmounts reports whether the tree is free of unmounts in flight. Such a
// mount may have left the table, while its filesystem is still being written.
func (r *removal) awaitUnmounts(ctx context.Context) bool {
	free := true
	for _, unmount := range r.pool.InFlight(r.Root.Path, nil) {
		if err := r.pool.Await(ctx, unmount); err != nil {
			r.fail(unmount.Mount.Path, err)
			free = false
		}
	}
	return free
}

func (r *removal) result(err error) error {
	if err != nil {
		r.fail(r.Root.Path, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failures.Err(r.Root.Path)
}

func (r *removal) fail(path string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures.Add(path, cause)
}

func (r *removal) failAlike(place, path string, cause error) { //nolint:unused // off Linux
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures.AddAlike(place, path, cause)
}
