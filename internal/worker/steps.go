package worker

// This file runs a list of steps for one task: one after another if any may block for ever, as
// reading a process's mappings may, or side by side for speed.

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Step is one read that may block. Name identifies it across calls, as in "mappings of 412".
type Step struct {
	Name string
	Run  func(*Task) error
}

// RunSteps runs the steps in order on another worker. Whenever a step blocks, one more worker goes on
// with the rest, so steps may overlap, and several blocked steps are waited for at the same time.
//
// RunSteps returns the indexes of the steps that have been blocked for as long as patience. Such a
// step may still finish later. A step is not started while an earlier task is blocked in a step of
// the same name, so that something that is stuck costs one thread, however many calls follow.
func (t *Task) RunSteps(steps []Step, patience time.Duration) (stuck []int, err error) {
	pool := newPool(t.Namespace, t.pool.StallTimeout, t.pool.workers)
	defer pool.release()
	var taken atomic.Int64
	finished := make([]atomic.Bool, len(steps))
	takeSteps := func(w *Task) error {
		for i := taken.Add(1) - 1; i < int64(len(steps)); i = taken.Add(1) - 1 {
			if err := w.runStep(steps[i]); err != nil {
				return err
			}
			finished[i].Store(true)
		}
		return nil
	}

	var workers []*Task
	pool.onPoll = func() {
		t.NoteProgress() // t is not blocked: it will stop waiting by itself.
		for _, each := range workers {
			each.StalledFor() // The time that a task is blocked counts only while it is sampled.
		}
	}
	wait := func(w *Task, limit time.Duration) error {
		if pool.Wait(t.Ctx, limit, w) != nil && w.HasEnded() {
			return w.Result()
		}
		return t.Ctx.Err()
	}
	for taken.Load() < int64(len(steps)) {
		w := pool.Start(t.Ctx, takeSteps)
		defer w.Abandon()
		workers = append(workers, w)
		if err := wait(w, pollInterval); err != nil {
			return nil, err
		}
	}
	for _, w := range workers {
		if err := wait(w, patience); err != nil {
			return nil, err
		}
	}
	for i := range finished {
		if !finished[i].Load() {
			stuck = append(stuck, i)
		}
	}
	return stuck, nil
}

// InParallel calls f for each index below n, on t and on up to three more workers, and waits for them.
// It is for work that keeps a processor busy. f must note its progress on t.
func (t *Task) InParallel(n int, f func(i int)) {
	const minShare = 16 // Fewer calls are not worth waking a thread for.
	var taken atomic.Int64
	work := func() {
		for i := taken.Add(1) - 1; i < int64(n); i = taken.Add(1) - 1 {
			f(int(i))
		}
	}
	var helpers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), 4, n/minShare) - 1 {
		helpers.Add(1)
		t.pool.Go(func(namespaceErr error) {
			defer helpers.Done()
			if namespaceErr == nil {
				work()
			}
		})
	}
	work()
	helpers.Wait()
}

// runStep runs one step, after waiting for any task that is blocked or was abandoned in the same step.
func (t *Task) runStep(step Step) error {
	err := t.ClaimAfter(&Work{Name: step.Name}, func(others []*Task) *Task {
		isBlockedInIt := func(other *Task) bool {
			return other.Work.Name == step.Name && (other.Ctx.Err() != nil || other.StalledFor() >= BlockedAfter)
		}
		if i := slices.IndexFunc(others, isBlockedInIt); i >= 0 {
			return others[i]
		}
		return nil
	})
	if err != nil {
		return err
	}
	return step.Run(t)
}
