package mount

import (
	"context"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// An entryPoint describes how one of UnmountTree, List, IsMountPoint and Refs differs from the
// others.
type entryPoint struct {
	op    string         // the Op of the function's errors, such as "unmount"
	rules rootpath.Rules // how the function resolves its path
}

// run applies the options, resolves the given path, and calls work with a job for that path. It
// returns the error from work if there is one, and otherwise the failures that the job recorded.
func (e entryPoint) run(ctx context.Context, given string, opts []Option, work func(*unmount.Job) error) error {
	var failures fault.List
	target := &unmount.Target{Config: unmount.NewConfig()}
	for _, opt := range opts {
		if err := target.Config.Apply(unmount.Option(opt)); err != nil {
			return newError(e.op, given, err)
		}
	}
	if e.rules.ReadOnly {
		// Nothing is unmounted, and a mounter that cannot detach or force would refuse to list.
		target.Config.KeepRoot, target.Config.Policy.Detach, target.Config.Policy.Force = false, unmount.Never, unmount.Never
	}
	pool, err := worker.Open(target.Config.Policy.StallTimeout)
	if err != nil {
		return newError(e.op, given, err)
	}
	defer pool.Close()

	rules := e.rules
	rules.Follow = target.Config.FollowRoot
	rules.KeepsMount = target.Config.KeepRoot
	err = target.Resolve(ctx, pool, given, rules)
	defer target.Root.Close()
	if err == nil && target.Root.IsSymlink {
		err = rootpath.ErrSymlink
	} else if err == nil {
		err = work(unmount.NewJob(ctx, &failures, target))
	}
	switch {
	case err == errMissing: //nolint:errorlint // errMissing is never wrapped
		// IsMountPoint and Refs report a missing path with fs.ErrNotExist, which newError would hide.
		return &Error{Op: e.op, Path: given, Err: syscall.ENOENT}
	case err != nil:
		return newError(e.op, given, err)
	}
	return failures.Err(target.Root.Path, newError)
}
