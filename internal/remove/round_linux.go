package remove

import (
	"cmp"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// maxRounds limits the walks of one removal, so that it ends even if another process never stops
	// creating files. The limit is ample for filesystems that skip entries when a directory is read
	// during deletion: skipping every second entry costs only log2(entries) rounds.
	maxRounds = 1000
	// maxIdleRounds limits the consecutive rounds that see the tree change but remove nothing.
	maxIdleRounds = 8
)

// errKeepsChanging returns the error for a removal that has reached maxRounds or maxIdleRounds. On a
// network mount the hint also mentions open files, because on FUSE and SMB a deleted file keeps a
// directory entry for as long as the file is open.
func errKeepsChanging(fstype string) error {
	hint := "stop whatever writes to it"
	if mounttree.IsNetwork(fstype) {
		hint += " or has a deleted file in it open, on any client"
	}
	return fault.New(unix.ENOTEMPTY, "it keeps changing while it is removed", hint)
}

// A round is one walk of the whole tree, shared by all the walkers that take part in it.
//
// A removal does not remember which entries failed or were skipped. It walks the tree again instead,
// which keeps memory bounded. Only the failures of the last round are reported, so the result
// describes the tree as it was at the end.
type round struct {
	removal *removal
	request *Request // points to removal.request
	task    *worker.Task
	// inNamespaceCopy is set if the round runs in a temporary copy of the mount namespace. The round
	// then starts no helpers, because helper threads run in the caller's namespace.
	inNamespaceCopy bool

	top topEntry

	removedAny  atomic.Bool  // a walker has removed at least one entry
	treeChanged atomic.Bool  // a walker found an entry added, replaced, moved or already gone
	helperCount atomic.Int32 // the number of helper walkers that are running
}

// A topEntry is the entry at which a round starts: the root for Run, and the deferred mount point for
// RunOnDeferred.
type topEntry struct {
	path     string
	parentFD sys.FD // an O_PATH descriptor of the directory that contains the entry
	name     string // the entry's name in that directory
	pathFD   sys.FD // an O_PATH descriptor of the entry itself
	id       sys.FileID
}

// run removes the root. It is the function that Run starts on a worker.
func (r *removal) run(t *worker.Task) error { return r.repeatRounds(t, (*round).walkRoot) }

// repeatRounds calls walk with a new round again and again, until a round neither removes an entry
// nor sees the tree change. A dry run has only one round. The failures for single entries are left in
// r.failures, and the returned error is for the removal as a whole.
func (r *removal) repeatRounds(t *worker.Task, walk func(*round) error) error {
	idleRounds := 0
	for rounds := 1; ; rounds++ {
		current := &round{removal: r, request: &r.request, task: t}
		if err := walk(current); err != nil || t.Ctx.Err() != nil {
			return cmp.Or(t.Ctx.Err(), err)
		}
		idleRounds++
		if current.removedAny.Load() {
			idleRounds = 0
		}
		nothingLeft := idleRounds > 0 && !current.treeChanged.Load()
		if r.request.DryRun || r.needsScan.Load() || nothingLeft {
			return nil
		}
		if rounds == maxRounds || idleRounds == maxIdleRounds {
			return errKeepsChanging(r.request.Root.FSType)
		}
		// Forget this round's failures. The next round finds again those that still apply.
		r.mu.Lock()
		r.failures = fault.List{}
		r.mu.Unlock()
	}
}

// walkRoot opens the root and walks it once. Root.Open fails if the root's path now leads to a
// different directory than the one that was resolved. A root that no longer exists is a success.
func (r *round) walkRoot() error {
	parentFD, rootFD, err := r.request.Root.Open(r.task)
	if err == unix.EXDEV {
		return r.handleMountedRoot()
	} else if err != nil {
		return unlessMissing(err)
	}
	defer parentFD.Close()
	defer rootFD.Close()
	return r.walkFrom(r.request.Root.Path, parentFD, rootFD)
}

// walkFrom makes the entry at path the round's top entry, and removes or empties that entry. pathFD
// and parentFD are O_PATH descriptors of the entry and of the directory that contains it.
func (r *round) walkFrom(path string, parentFD, pathFD sys.FD) error {
	id, err := sys.FileAt(pathFD, "")
	if err != nil {
		return unlessMissing(err)
	}
	// Refuse a bind mount of "/". rootpath.Resolve makes the same check, but cannot make it for the
	// root directory of a network mount, which Resolve never stats.
	if id == r.task.Namespace.ID.Root.File {
		return rootpath.ErrSlash
	}
	_, name := mounttree.Split(path)
	r.top = topEntry{path: path, parentFD: parentFD, name: name, pathFD: pathFD, id: id}
	w := r.newTopWalker()
	switch {
	case r.request.KeepDir && path == r.request.Root.Path:
		w.removeContents(name, pathFD)
	case r.request.RootOnly:
		w.removeIfNoData(name)
	default:
		w.removeTree(name)
	}
	return nil
}

// unlessMissing returns err, or nil if err is ENOENT. An entry that is already gone needs no removal.
func unlessMissing(err error) error {
	if err == unix.ENOENT {
		return nil
	}
	return err
}

// handleMountedRoot returns the error for a root that has a mount on it. If this is a dry run and a
// real run would have unmounted the root, it returns nil and reports what would be removed.
func (r *round) handleMountedRoot() error {
	if !r.request.Unmounted[r.request.Root.Path] {
		return r.request.MountedRootError()
	}
	if !r.request.KeepDir {
		r.emit(Event{Path: r.request.Root.Path})
	}
	return nil
}

// emit passes an event to Request.OnEvent, on the goroutine that called Run.
func (r *round) emit(event Event) { r.task.RunOnCaller(func() { r.request.OnEvent(event) }) }
