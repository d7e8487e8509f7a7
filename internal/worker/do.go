package worker

import (
	"context"

	"github.com/teardown/teardown/internal/fault"
)

// Do has a worker call run, and waits until that returns, ctx ends, or it has been silent
// for the pool's limit. What run stores may be read only if Do returns nil.
//
// Work that repeats another task's waits for that first. So calling again and again on a
// dead server blocks no more threads.
func (p *Pool) Do(ctx context.Context, w Work, run func(*Task) error) error {
	t := p.NewTask(ctx)
	defer t.Abandon()
	if err := p.register(t, w); err != nil {
		return err
	}
	var result error
	done := make(chan struct{})
	t.toCaller = make(chan func())
	p.Go(func(err error) {
		Catch(func() error {
			if err != nil {
				return err
			}
			return run(t)
		}, func(err error) {
			result = err
			t.Unregister()
			close(done)
		})
	})
	if err := t.await(ctx, done, p.Limit, t.toCaller); err != nil {
		return err
	}
	Rethrow(result)
	return result
}

func (p *Pool) register(t *Task, w Work) error {
	for t.Err() == nil {
		earlier := t.Register(w, func(others []*Entry) *Entry {
			for _, other := range others {
				if other.Repeats(&w) {
					return other
				}
			}
			return nil
		})
		if earlier == nil {
			return nil
		}
		if err := p.Await(t, earlier); err != nil {
			return err
		}
	}
	return t.Err()
}

// DoAlone is Do for a caller that has no pool.
func DoAlone(ctx context.Context, w Work, run func(*Task) error) error {
	var err error
	pool := borrow(&w)
	if pool != nil {
		defer pool.leave()
	} else if pool, err = Open(DefaultLimit); err == nil {
		defer pool.Close()
	}
	if err == nil {
		err = pool.Do(ctx, w, run)
	}
	if err != nil {
		return fault.Wrap(err)
	}
	return nil
}
