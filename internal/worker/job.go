package worker

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
)

const (
	// Patience is how long a silent job holds up other work. A healthy unmount
	// takes well under a millisecond.
	Patience = 100 * time.Millisecond
	// longestTurn is how long a lively job holds up other work.
	longestTurn = 2 * time.Second
)

// turns bounds the threads that the process has in healthy system calls.
var turns = make(chan struct{}, 16)

// A Job is work that may block.
type Job struct {
	// Name says what the job works on. Jobs of one name and owner never overlap.
	Name string
	// Owner identifies the mounter that does the work. It is empty for the kernel.
	Owner string
	// Root, if set, is a tree that the job's unmount counts for, though it lies elsewhere.
	Root string
	// Run does the work. What it stores may be read only if Do returns nil.
	Run func(*Task) error
}

// A Task is a running job. Its context ends when nobody waits for it any more.
type Task struct {
	context.Context
	View *sys.View

	key      key
	root     string
	done     chan struct{}
	err      error
	lastBeat atomic.Int64 // time since epoch
	unmounts string       // guarded by running
}

var epoch = time.Now()

// Beat tells those who wait that the task is not blocked.
func (t *Task) Beat() { t.lastBeat.Store(int64(time.Since(epoch))) }

func (t *Task) silence() time.Duration { return time.Since(epoch) - time.Duration(t.lastBeat.Load()) }

// Do runs a job on a worker and waits until it ends, ctx ends, or the job has
// been silent for the pool's limit.
func (p *Pool) Do(ctx context.Context, job Job) error {
	taskCtx, abandon := context.WithCancel(ctx)
	defer abandon()
	task := &Task{Context: taskCtx, View: p.View, key: key{p.View.ID, job.Owner, job.Name}, root: job.Root, done: make(chan struct{})}
	endTurn, err := p.admit(ctx, task)
	if err != nil {
		return err
	}
	p.Go(func(err error) { task.run(job, err) })
	task.useTurn(ctx, min(Patience, p.Limit))
	endTurn()
	if err := task.wait(ctx, p.Limit); err != nil {
		return err
	}
	return task.err
}

// DoAlone is Do for a caller that has no pool, and a job that is the kernel's.
func DoAlone(ctx context.Context, name string, run func(*Task) error) error {
	pool, err := Open(DefaultLimit)
	if err == nil {
		defer pool.Close()
		err = pool.Do(ctx, Job{Name: name, Run: run})
	}
	if err != nil {
		return fault.Wrap(err)
	}
	return nil
}

// admit waits until the task has a turn and no other task has its name.
func (p *Pool) admit(ctx context.Context, task *Task) (endTurn func(), err error) {
	for {
		if endTurn, err = takeTurn(ctx, task.key.owner); err != nil {
			return nil, err
		}
		earlier := register(task)
		if earlier == nil {
			return endTurn, nil
		}
		endTurn()
		if err := earlier.wait(ctx, p.Limit); err != nil {
			return nil, err
		}
	}
}

func takeTurn(ctx context.Context, owner string) (end func(), err error) {
	// Another mounter may call the system's own, which would wait for its caller's turn.
	if err := ctx.Err(); err != nil || owner != "" {
		return func() {}, err
	}
	select {
	case turns <- struct{}{}:
		return func() { <-turns }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

var errGoexit = errors.New("the mounter ended its goroutine")

func (t *Task) run(job Job, entryErr error) {
	defer unregister(t)
	if t.err = entryErr; t.err == nil {
		t.err = errGoexit
		t.err = job.Run(t)
	}
}

func (t *Task) useTurn(ctx context.Context, patience time.Duration) {
	for start := time.Now(); t.silence() < patience && time.Since(start) < longestTurn; {
		if t.finishesWithin(ctx, patience-t.silence()) || ctx.Err() != nil {
			return
		}
	}
}

func (t *Task) wait(ctx context.Context, limit time.Duration) error {
	for !t.finishesWithin(ctx, limit-t.silence()) {
		if ctx.Err() != nil {
			return t.windDown(ctx)
		}
		if silence := t.silence(); silence >= limit {
			return stillRunning(nil, silence)
		}
	}
	return nil
}

// windDown gives a task that is not blocked a moment to notice that ctx has ended,
// so that it does nothing after its caller has returned.
func (t *Task) windDown(ctx context.Context) error {
	if t.finishesWithin(context.WithoutCancel(ctx), Patience-t.silence()) {
		return nil
	}
	if silence := t.silence(); silence >= Patience {
		return stillRunning(ctx.Err(), silence)
	}
	return ctx.Err()
}

func (t *Task) finishesWithin(ctx context.Context, d time.Duration) bool {
	if t.finished() {
		return true
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-t.done:
	case <-ctx.Done():
	case <-timer.C:
	}
	return t.finished()
}

func (t *Task) finished() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func stillRunning(ctxErr error, silence time.Duration) error {
	text := fmt.Sprintf("a system call is still running after %v", silence.Round(time.Millisecond))
	if ctxErr != nil {
		text += ": " + ctxErr.Error()
	}
	hint := "its filesystem is flushing or its server does not answer; try again later"
	return fault.Wrap(fault.New(ctxErr, text, hint), fault.ErrInFlight)
}
