package unmount

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Target is one root, which is the directory that the caller's path led to, together with the
// options for the mounts at and below that directory.
type Target struct {
	Config Config
	Root   rootpath.Root
	Pool   *worker.Pool // the call's workers, with this target's stall timeout
	// InOuterTree is set if the root lies at or below the root of another target, whose tree already
	// includes this target's mounts. This target then only supplies the options for those mounts.
	InOuterTree bool
	// NeedTable is set if listings must come from the mount table. See kernel.Scope.
	NeedTable bool

	// ListedPath is the root's path as it appears in the last listing. It differs from Root.Path
	// only if a custom mounter lists the path with its symlinks unresolved.
	ListedPath string
	// Replaced is set once a listing has found that the root's path leads to a different directory.
	Replaced bool
}

// Resolve looks up the given path, and sets t.Root and t.Pool. The caller must close t.Root.
//
// If the lookup hangs, it blocks one thread, and later calls wait for that lookup instead of starting
// another. With a custom mounter, each call that overlaps the first blocks a thread too: the mounter
// may be a fake, and the fakes of parallel tests use the same paths.
func (t *Target) Resolve(ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules) (err error) {
	if err := rootpath.Validate(given, rules); err != nil {
		return err
	}
	mounter := t.Config.Mounter
	if mounter == nil && !kernel.Supported {
		return errors.ErrUnsupported
	}
	t.Pool = pool.WithStallTimeout(t.Config.Policy.StallTimeout)
	t.Pool.HasCustomMounter = mounter != nil
	t.Root, err = rootpath.Resolve(ctx, t.Pool, given, rules)
	if mounter == nil {
		return err
	}

	// If the path resolved to itself, it does not matter whether the mounter is a fake. IsAbs comes
	// before CleanAbs, because CleanAbs of a relative path stats the working directory, which may
	// hang.
	if err == nil && !t.Root.IsSymlink && filepath.IsAbs(given) && t.Root.Path == rootpath.CleanAbs(given) {
		return nil
	}
	// An in-memory fake's paths need not match this machine's, so such a fake gets to choose the
	// root. A fake declares itself only when its List is called, so list once and ignore the result.
	if !mounter.listed {
		scratch := &Target{Config: t.Config, Pool: t.Pool, Root: rootpath.Root{Path: cmp.Or(t.Root.Path, "/")}}
		_, _ = NewJob(ctx, nil, scratch).ReadTable()
	}
	if mounter.IsMounttestFake() {
		t.Root, err = mounter.Fake().ResolveRoot(ctx, t.Pool, given, rules, t.Root, err)
	}
	return err
}

// A Job lists and unmounts the mounts of one or more targets that use the same mounter.
type Job struct {
	Mounter *Mounter  // the custom mounter, or nil to call the kernel directly
	Targets []*Target // a target comes before the targets whose roots lie inside its root
	// Tree has the mounts at and below the roots, as of the last ListTree or the last listing of
	// Unmount.
	Tree *mounttree.Tree
	// Listing is the last answer from the kernel or the custom mounter to "what is mounted?".
	Listing kernel.Listing

	ctx      context.Context
	failures *fault.List
	first    *Target            // Targets[0], which supplies the settings that all targets have in common
	byPath   map[string]*Target // the targets by Root.Path and by ListedPath
	// mountPoints has the path of each mount that Unmount has met. It also has the roots, since an earlier
	// call may have ended between unmounting one and updating utab.
	mountPoints map[string]bool
}

// NewJob returns a job for one or more targets. The job adds whatever goes wrong to failures.
func NewJob(ctx context.Context, failures *fault.List, targets ...*Target) *Job {
	j := &Job{
		Mounter:     targets[0].Config.Mounter,
		Targets:     targets,
		ctx:         ctx,
		failures:    failures,
		first:       targets[0],
		byPath:      map[string]*Target{},
		mountPoints: map[string]bool{},
	}
	for _, t := range targets {
		j.byPath[t.Root.Path] = t
		j.mountPoints[t.Root.Path] = true
	}
	return j
}

// targetOf returns the innermost target whose root is at or above the mount n.
func (j *Job) targetOf(n *mounttree.Node) *Target {
	if len(j.Targets) == 1 {
		return j.first
	}
	// PathInRoot is set for a mount that is listed under another path to the root's directory.
	path := cmp.Or(n.PathInRoot, n.Path)
	return cmp.Or(mounttree.Nearest(j.byPath, path), j.byPath[n.Root.Path], j.first)
}

// PredictRefusals adds a failure for each mount in j.Tree that Unmount would refuse, because its
// unmount may propagate to a foreign mount. It leaves out the mounts that the caller can detach by
// removing their mount points, and adds those mount points to Tree.Deferred. It unmounts nothing.
func (j *Job) PredictRefusals() {
	refused := map[string]bool{} // Stacked mounts have the same path, and get one failure between them.
	for _, n := range j.Tree.UnmountOrder {
		_, allowed := n.RslaveTarget(mounttree.Mode{})
		if allowed || refused[n.Path] || j.Tree.DeferToRemoval(n) {
			continue
		}
		refused[n.Path] = true
		j.failures.Add(fault.OpUnmount, n.Path, fault.Wrap(j.propagationError(n), fault.ErrMountsRemain))
	}
}

// inFlight returns the unmounts at, below or above the roots that any call in this process has begun
// and that have not returned.
func (j *Job) inFlight() []*worker.Task {
	return j.first.Pool.UnmountsInFlight(j.Mounter.Fake().Name, slices.Collect(maps.Keys(j.byPath))...)
}

// AwaitUnmounts waits for the unmounts that are in flight at, below or above the roots, and adds a
// failure for each unmount that does not return in time. A listing cannot replace this wait, because
// a mount leaves the mount table before umount2 has finished flushing its filesystem.
func (j *Job) AwaitUnmounts() {
	for _, task := range j.inFlight() {
		j.failures.Check(fault.OpRemove, task.Work.Mount.Path, j.await(task))
	}
}

// await waits for an unmount task to end, successfully or not. It returns an error if the context
// ends first, or if the task stays blocked for the stall timeout of the target that its mount lies
// in.
func (j *Job) await(task *worker.Task) error {
	target := cmp.Or(mounttree.Nearest(j.byPath, task.Work.Mount.Path), j.first)
	return target.Pool.Await(j.ctx, task)
}
