package cleanup

import (
	"context"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// This file has the order of the steps, and the state that the steps share. Every exported
// function that takes a root calls entryPoint.run, which resolves the paths and then runs tearDown,
// safeRemoveAll or preview.
//
// A root is the directory that a caller's path led to. A listing is one fresh answer to "what is
// mounted?", from the mount table or from a walk of a small root.

// tearDown is the work of Teardown, TeardownAll and RemoveMountPoint, once the roots are resolved.
// Each step covers all roots before the next step begins, and the first step that records a
// failure ends the call. Only the last two steps delete anything.
func (c *call) tearDown() {
	// Package kubemount sets AfterCall to update /run/mount/utab, whether or not the call succeeds.
	if afterCall := c.common.unmounting.AfterCall; afterCall != nil {
		defer afterCall(c.pool, c.errorPath)
	}
	c.runSteps(
		// Refuse a root that could not be deleted even after the unmount, such as a root on NFS.
		// This comes first so that such a call changes nothing. (verify.go)
		c.checkRoots,

		// Call the caller's Guard functions, which may forbid the teardown. (guard.go)
		c.runGuards,

		// Refuse if a mount that is sure to stay stores its data in a root. (dependents.go)
		// Otherwise unmount everything at or below the roots, except what is kept. A mount that cannot be
		// unmounted without also unmounting a mount outside the roots may be left to
		// removeDeferred; its mount point is then recorded in c.deferred. (unmount.go)
		c.unmountAll,

		// Resolve the paths given to Keep again. The unmount may have taken minutes, and a kept
		// symlink may point somewhere else by now. (keep.go)
		c.refreshKeptPaths,

		// Check that no remaining mount is on an entry that is about to be deleted, or stores its
		// data in one. Otherwise the deletion would stop half way or destroy data. A survey of the
		// machine checks the same for other namespaces, and that the mounts on the deferred mount
		// points are idle: the kernel detaches those without a check. (verify.go, survey.go)
		c.verify,

		// Call the guards again, because their condition may have changed during the unmount. The
		// guards may be slow, so list the mounts and verify again afterwards. (guard.go)
		c.runGuardsAgain,

		// Remove the deferred mount points from a copy of the mount namespace, which detaches
		// their mounts without propagating. Then list the mounts and verify again, so that no other
		// file is deleted while a mount remains. (remove.go)
		c.removeDeferred,

		// Wait for unmounts that have not returned yet, and delete the roots. The removal checks
		// every directory for a mount itself, so a mount made after verify is safe too. (remove.go)
		c.removeRoots,
	)
}

// safeRemoveAll is the work of SafeRemoveAll, once the root is resolved.
func (c *call) safeRemoveAll() {
	c.runSteps(
		// Refuse a root that may not be deleted at all, such as a root on NFS. (verify.go)
		c.checkRoots,

		// Call the caller's Guard functions, which may forbid the removal. (guard.go)
		c.runGuards,

		// Delete everything except the mounts and the files that they store data in. (remove.go)
		c.removeAroundMounts,
	)
}

// runSteps calls the steps in order, for as long as the call has recorded no failure.
func (c *call) runSteps(steps ...func()) {
	for _, step := range steps {
		if c.failures.Len() == 0 {
			step()
		}
	}
}

// An entryPoint describes how one exported function differs from the others.
type entryPoint struct {
	op             string   // the Op of errors about the arguments, such as "tear down"
	refusedOptions []string // the names of the options that the function does not take

	// neverUnmounts is set for SafeRemoveAll.
	neverUnmounts bool
	// mountPointOnly is set for RemoveMountPoint, which unmounts only the mounts on the root itself
	// and the mounts inside those, and removes only the root's own directory entry.
	mountPointOnly bool
	// manyRoots is set for TeardownAll, where a kept path may contain a whole root.
	manyRoots bool
}

// A call is the state of one call of an exported function, on any number of roots. Its steps
// return no errors; they add whatever goes wrong to failures.
type call struct {
	entry     entryPoint
	ctx       context.Context
	pool      *worker.Pool // runs the system calls that may block
	common    *config      // the options given to the function, as opposed to those of one Target
	errorPath string       // the first root's path, for errors that concern no particular root
	failures  fault.List

	// targets has the roots that are still to be worked on. An outer root comes before the roots
	// inside it. A root that turns out to be kept is dropped from the list.
	targets []*target
	// byPath finds a target by the real path of its root, or by the path as the caller gave it.
	// It also has the targets that were dropped from targets.
	byPath map[string]*target

	// keptPaths has the paths given to Keep and, if there are several roots, the paths of the roots
	// that are only to be emptied.
	keptPaths []*rootpath.KeptPath
	// keepSet has every entry that must not be deleted. Entries are only added, so whatever a kept
	// path has led through at any time during the call stays.
	keepSet *rootpath.Marks

	// jobs has one unmount job for each mounter. Each job holds its latest listing of the mounts.
	jobs []*unmount.Job
	// deferred has the mount points whose mounts were not unmounted, and are to be detached by
	// removing the mount point from a copy of the mount namespace.
	deferred []mounttree.DeferredMountPoint
	// deferredByMount has those mount points by the ID of each mount that is on or inside one.
	deferredByMount map[uint64][]mounttree.DeferredMountPoint
	// removedDeferred is set once deferred mount points have been deleted, so that errors can say so.
	removedDeferred bool
	// unmountBegan is when the RetryBusy budget of surveyUntilIdle starts. It stays zero in
	// SafeRemoveAll, which therefore does not wait for a mount to fall out of use.
	unmountBegan time.Time
	// inUse has an error for each entry whose mount in another namespace is in use. It is nil until
	// a survey has found a mount of another namespace on an entry.
	inUse map[string]error
	// surveyed is set once a survey has looked for such mounts. lastReport is the latest survey's result.
	surveyed   bool
	lastReport *survey.Report
}

// run applies the options, resolves the roots and the kept paths, and calls work if all of that
// succeeded. It returns the failures of the whole call. Each root is resolved only once, so that
// every step works on the same directory even if a symlink in the path changes meanwhile.
func (e entryPoint) run(ctx context.Context, targets []Target, opts []Option, work func(*call)) error {
	c := &call{entry: e, ctx: ctx, byPath: map[string]*target{}, keepSet: new(rootpath.Marks)}
	if len(targets) > 0 {
		c.errorPath = targets[0].Path
	}
	var err error
	c.common, err = e.applyOptions(config{unmounting: unmount.NewConfig()}, opts)
	if err != nil {
		return newError(e.op, c.errorPath, err)
	}
	c.pool, err = worker.Open(c.common.unmounting.Policy.StallTimeout)
	if err != nil {
		return newError(e.op, c.errorPath, err)
	}
	defer c.pool.Close()
	c.pool.HasCustomMounter = c.common.unmounting.Mounter != nil

	for _, given := range targets {
		t := &target{given: given, unmount: new(unmount.Target)}
		defer func() { t.unmount.Root.Close() }()
		// After a bad target, go on to report the other bad ones, unless the context has ended.
		resolved := c.failures.Check(e.op, given.Path, c.resolveTarget(t))
		if !resolved && ctx.Err() != nil {
			break
		}
		c.targets = append(c.targets, t)
	}
	c.runSteps(
		c.relateTargets,    // Work out which roots are the same or inside each other. (targets.go)
		c.resolveKeptPaths, // Work out what has to stay. (keep.go)
		func() { work(c) },
	)
	return c.failures.Err(c.errorPath, newError)
}
