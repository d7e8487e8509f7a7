// Package holders finds what keeps mounts busy, from /proc and /sys alone.
package holders

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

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

// findings can be read while an abandoned scan is still adding to them.
type findings struct {
	sync.Mutex
	byMount map[uint64][]Holder
}

func (f *findings) add(id uint64, h Holder) { //nolint:unused // off Linux
	f.Lock()
	defer f.Unlock()
	if known := f.byMount[id]; len(known) < maxHolders && !slices.Contains(known, h) {
		f.byMount[id] = append(slices.Clip(known), h)
	}
}

// Find returns holders by mount ID: as many as one scan of bounded time finds.
// Mounts that the kernel does not list, such as a fake's, have none.
func Find(ctx context.Context, pool *worker.Pool, root string, busy []mounttree.Mount) map[uint64][]Holder {
	if len(busy) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, scanTime)
	defer cancel()
	found := &findings{byMount: map[uint64][]Holder{}}
	_ = pool.Do(ctx, worker.Work{Name: "holders " + root}, func(t *worker.Task) error { return find(t, root, busy, found) })
	found.Lock()
	defer found.Unlock()
	return maps.Clone(found.byMount)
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
