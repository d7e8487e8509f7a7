package main

import (
	"context"
	"fmt"
	"time"

	"github.com/teardown/teardown/mount"
)

// lookLimit is as long as the library waits for a system call.
const lookLimit = 2 * time.Minute

// look runs f, which reads files at p, in the namespace that is reset. Like the
// library, it leaves f behind if a dead disk or server blocks it.
func look[T any](ctx context.Context, r *reset, p string, f func() T) (none T, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookLimit)
	defer cancel()
	answers, failures, namespace := make(chan T, 1), make(chan error, 1), thisThread()+"/ns/mnt"
	go func() {
		if r.namespace == "" {
			answers <- f()
		} else if err := mount.InNamespace(ctx, namespace, func(context.Context) error { answers <- f(); return nil }); err != nil {
			failures <- err
		}
	}()
	select {
	case answer := <-answers:
		return answer, nil
	case err = <-failures:
		return none, err
	case <-ctx.Done():
		return none, &mount.Error{
			Op: "look", Path: p, Err: fmt.Errorf("a lookup is %w: %w", mount.ErrInFlight, ctx.Err()),
			Hint: "bring back the disk or server that it leads to, or unmount that",
		}
	}
}
