// Package holders finds what keeps mounts busy, from /proc and /sys alone. It asks the
// mounts' filesystems nothing.
package holders

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

const (
	scanTime   = time.Second
	maxHolders = 10 // for one mount
)

// Holder converts to mount.Holder, which documents the fields.
type Holder = struct {
	How       string
	PID       int
	Command   string
	Namespace string
	Device    string
}

// The holders that are no process.
const (
	LoopDevice = "loop device"
	SwapFile   = "swap file"
	NFSExport  = "NFS export"
)

// The reasons why a scan may miss a holder.
const (
	outerProcesses = "processes outside this PID namespace cannot be seen"
	noRight        = "there is no right to look at some processes"
	socketsByName  = "sockets could be told only by the names they were bound to"
	outOfTime      = "the scan's time ran out"
	noTable        = "the mount table could not be read"
)

// Findings can be read while an abandoned scan is still adding to them.
type Findings struct {
	mu      sync.Mutex
	byMount map[uint64][]Holder // no entry for a mount that the kernel does not list
	blind   []string
}

// Find makes one scan of bounded time.
func Find(ctx context.Context, pool *worker.Pool, root string, busy []mounttree.Mount) *Findings {
	found := &Findings{byMount: map[uint64][]Holder{}}
	if len(busy) == 0 {
		return found
	}
	for _, m := range busy {
		found.byMount[m.ID] = nil
	}
	ctx, cancel := context.WithTimeout(ctx, scanTime)
	defer cancel()
	switch err := pool.Do(ctx, worker.Work{Name: "holders " + root}, func(t *worker.Task) error { return find(t, root, busy, found) }); {
	case err == nil:
	case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
		found.mayMiss(outOfTime)
	default:
		found.mayMiss(noTable)
	}
	return found
}

// FindOn returns what uses the mounts that sit on each of the points, in every namespace that can be
// seen. The Findings are by index. A removal depends on them, so this scan has no time limit
// of its own, and fails if it cannot finish.
func FindOn(ctx context.Context, pool *worker.Pool, root string, points []mounttree.MountPoint) (*Findings, error) {
	found := &Findings{byMount: map[uint64][]Holder{}}
	err := pool.Do(ctx, worker.Work{Name: "holders on " + root}, func(t *worker.Task) error { return findOn(t, root, points, found) })
	return found, err
}

// A Finding is what a scan has to say about one mount.
type Finding struct {
	Holders []Holder
	// Searched is false if the kernel does not list the mount, as with a fake's.
	Searched bool
	// Blind has the reasons why the scan may have missed a holder.
	Blind []string
}

// For returns what has been found so far.
func (f *Findings) For(id uint64) Finding {
	f.mu.Lock()
	defer f.mu.Unlock()
	holders, searched := f.byMount[id]
	return Finding{holders, searched, slices.Clone(f.blind)}
}

func (f *Findings) add(id uint64, h Holder) { //nolint:unused // off Linux
	f.mu.Lock()
	defer f.mu.Unlock()
	if known := f.byMount[id]; len(known) < maxHolders && !slices.Contains(known, h) {
		f.byMount[id] = append(slices.Clip(known), h)
	}
}

func (f *Findings) skip(id uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byMount, id)
}

func (f *Findings) mayMiss(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Contains(f.blind, reason) {
		f.blind = append(f.blind, reason)
	}
}

type heldError struct {
	error
	holders []Holder
}

func (e heldError) Unwrap() error { return e.error }

// Attach returns err, with holders for Of to find.
func Attach(err error, holders []Holder) error { return heldError{err, holders} }

// Of returns the holders that were attached to err.
func Of[Exported ~Holder](err error) (holders []Exported) {
	var held heldError
	errors.As(err, &held)
	for _, h := range held.holders {
		holders = append(holders, Exported(h))
	}
	return holders
}
