package engine

import (
	"context"
	"errors"
	"time"

	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// This file has the order of the steps.

// TearDown unmounts everything at or below the targets, and then deletes them.
func (r Request) TearDown(ctx context.Context, targets ...Target) error {
	return (&call{Request: r}).run(ctx, targets, (*call).tearDown)
}

// tearDown is the work of TearDown, once the roots are resolved. Each step covers all roots before the
// next step begins, and the first step that fails ends the call. Only the last two steps delete anything.
func (c *call) tearDown() error {
	// Refuse a root that could not be deleted even after the unmount, such as a root on NFS.
	// This comes first so that such a call changes nothing. (verify.go)
	if err := c.checkRoots(); err != nil {
		return err
	}

	// Call the caller's Guard functions, which may forbid the teardown. (guard.go)
	if err := c.runGuards(BeforeUnmount); err != nil {
		return err
	}

	// Refuse if a mount that is sure to stay stores its data in a root. (dependents.go)
	// Otherwise unmount everything at or below the roots, except what is kept. A mount that cannot be
	// unmounted without also unmounting a mount outside the roots may be left to removeDeferred; its
	// mount point is then in left.deferred. (unmount.go)
	s := &surveyor{call: c, retryFrom: time.Now()}
	left, err := c.unmountAll(s)
	if err != nil {
		return err
	}

	// Trace the paths given to Keep again. The unmount may have taken minutes, and a kept symlink may
	// point somewhere else by now. (keep.go)
	if err := c.traceKeptPaths(); err != nil {
		return err
	}

	// Check that no remaining mount is on an entry that is about to be deleted, or stores its data in
	// one. Otherwise the deletion would stop half way or destroy data. A survey of the machine checks the
	// same for other namespaces, and that the mounts on the deferred mount points are idle: the kernel
	// detaches those without a check. (verify.go, survey.go)
	if err := c.verify(left, s); err != nil {
		return err
	}

	// Call the guards again, because their condition may have changed during the unmount. The guards may
	// be slow, so list the mounts and verify again afterwards. (guard.go)
	if err := c.askAgain(left, s); err != nil {
		return err
	}

	// Remove the deferred mount points from a copy of the mount namespace, which detaches their mounts
	// without propagating. Then list the mounts and verify again, so that no other file is deleted while
	// a mount remains. (remove.go)
	if err := c.removeDeferred(left, s); err != nil {
		return err
	}

	// Wait for unmounts that have not returned yet, and delete the roots. The removal checks every
	// directory for a mount itself, so a mount made after verify is safe too. (remove.go)
	return c.removeRoots(s)
}

// RemoveAll deletes what can be deleted of the target without unmounting anything.
func (r Request) RemoveAll(ctx context.Context, target Target) error {
	return (&call{Request: r, neverUnmounts: true}).run(ctx, []Target{target}, func(c *call) error {
		// Refuse a root that may not be deleted at all, such as a root on NFS. (verify.go)
		if err := c.checkRoots(); err != nil {
			return err
		}

		// Call the caller's Guard functions, which may forbid the removal. (guard.go)
		if err := c.runGuards(BeforeRemoval); err != nil {
			return err
		}

		// Delete everything except the mounts and the files that they store data in. (remove.go)
		return c.removeAroundMounts()
	})
}

// UnmountOnly unmounts what TearDown would, and removes nothing.
func (r Request) UnmountOnly(ctx context.Context, target Target) error {
	return (&call{Request: r}).run(ctx, []Target{target}, func(c *call) error {
		// No mount can be left to a removal. Removes is set nevertheless, because that selects the stricter
		// rule, which spares the mounts that are stacked on other pods' targets.
		for _, t := range c.targets {
			t.Config.Removes = func(string) bool { return false }
		}
		_, err := c.unmountAll(&surveyor{call: c})
		return err
	})
}

// A call holds what every step needs: the request, the roots, and what has to stay in them. Once the
// roots are resolved, a step changes it only by adding marks and by dropping roots.
type call struct {
	Request
	neverUnmounts bool
	// dryRun is set for a preview. A step that changes anything must then do no more than add to prediction.
	dryRun     bool
	prediction prediction

	ctx       context.Context
	pool      *worker.Pool // runs the system calls that may block
	errorPath string       // the first root's path, for errors that concern no particular root

	// targets has the roots that are still to be worked on. An outer root comes before the roots
	// inside it. A root that turns out to be kept is dropped from the list.
	targets []*target
	// byPath finds a target by the real path of its root, or by the path as the caller gave it.
	// It also has the targets that were dropped from targets.
	byPath map[string]*target

	// keptPaths has the paths given to Keep and, if there are several roots, the paths of the roots
	// that are only to be emptied.
	keptPaths []*rootpath.KeptPath
	marks     rootpath.Marks
}

// run makes the call, and converts its failures to the caller's type of error.
func (c *call) run(ctx context.Context, given []Target, work func(*call) error) error {
	c.ctx = ctx
	if len(given) > 0 {
		c.errorPath = given[0].Path
	}
	err := c.resolveAndWork(given, work)
	if failed := new(failures); errors.As(err, &failed) {
		return failed.Err(c.errorPath, c.NewError)
	} else if err != nil {
		return c.NewError(c.Op, c.errorPath, err)
	}
	return nil
}

// resolveAndWork applies the options, resolves the roots and the kept paths, and calls work if all of
// that succeeded. Each root is resolved only once, so that every step works on the same directory even if
// a symlink in the path changes meanwhile.
func (c *call) resolveAndWork(given []Target, work func(*call) error) error {
	common, err := c.unmountConfig(unmount.NewConfig(), c.Options)
	if err != nil {
		return err
	}
	if c.pool, err = worker.Open(common.Policy.StallTimeout); err != nil {
		return err
	}
	defer c.pool.Close()
	c.pool.HasCustomMounter = common.Mounter != nil

	var failed failures
	for i, each := range given {
		t := &target{given: each, index: i}
		defer func() { t.Root.Close() }()
		c.targets = append(c.targets, t)
		// After a bad target, go on to report the other bad ones, unless the context has ended.
		if !failed.Check(c.Op, each.Path, c.resolveTarget(t, common)) && c.ctx.Err() != nil {
			break
		}
	}
	if failed.Len() > 0 {
		return &failed
	}
	// Work out which roots are the same or inside each other (targets.go), and what has to stay (keep.go).
	c.relateTargets()
	if err := c.markWhatStays(); err != nil {
		return err
	}
	return work(c)
}
