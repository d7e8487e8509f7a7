// Package worker runs calls that may block for ever, so that the caller can
// always return. They run in the caller's mount namespace and root, and one that
// is left behind is remembered, so that calling again does not block another thread.
package worker

import (
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/sys"
)

// DefaultLimit is how long one blocked system call is waited for. A healthy
// overlay can flush for over a minute.
const DefaultLimit = 2 * time.Minute

// A Pool is the workers of one call into the library.
type Pool struct {
	View *sys.View
	// Limit is how long a task may go without a sign of life before it is left behind.
	Limit time.Duration
	*workers
}

type workers struct {
	idle   chan func(error)
	closed chan struct{}
	users  atomic.Int32 // of View: the caller, and every worker
}

// Open starts a pool in the view of the calling thread.
func Open(limit time.Duration) (*Pool, error) {
	view, err := sys.Capture()
	if err != nil {
		return nil, err
	}
	p := &Pool{View: view, Limit: limit, workers: &workers{idle: make(chan func(error)), closed: make(chan struct{})}}
	p.users.Store(1)
	return p, nil
}

// WithLimit returns the same workers with another limit. Only p is to be closed.
func (p *Pool) WithLimit(limit time.Duration) *Pool { return &Pool{p.View, limit, p.workers} }

// Patience is how long a silent task may hold up other work.
func (p *Pool) Patience() time.Duration { return min(Patience, p.Limit) }

// Tick is how often whoever waits for a task has to ask for its silence.
func (p *Pool) Tick() time.Duration { return min(tick, p.Limit) }

// Close ends the workers; a blocked one ends when it wakes.
func (p *Pool) Close() {
	close(p.closed)
	p.leave()
}

func (p *Pool) leave() {
	if p.users.Add(-1) == 0 {
		p.View.Close()
	}
}

// Go calls f on a worker, with an error if that could not enter the view. Only
// the pool's owner, before Close, and its running workers may call Go.
func (p *Pool) Go(f func(error)) {
	select {
	case p.idle <- f:
	default:
		p.users.Add(1)
		p.View.Go(func(err error) { p.work(f, err) })
	}
}

func (p *Pool) work(f func(error), err error) {
	defer p.leave()
	for {
		f(err)
		select {
		case f = <-p.idle:
		case <-p.closed:
			return
		}
	}
}
