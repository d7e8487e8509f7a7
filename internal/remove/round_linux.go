package remove

import (
	"cmp"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	// maxRounds ends the contest with a writer that never stops. A listing that
	// skips every other entry needs only log2(entries) rounds.
	maxRounds = 1000
	// maxIdleRounds is for a tree that changes without giving up an entry.
	maxIdleRounds = 8
)

// errKeepsChanging allows for FUSE and SMB, where a deleted file keeps a name while it is open.
func errKeepsChanging(fstype string) error {
	hint := "stop whatever writes to it"
	if mounttree.IsNetwork(fstype) {
		hint += " or has a deleted file in it open, on any client"
	}
	return fault.New(unix.ENOTEMPTY, "it keeps changing while it is removed", hint)
}

// A round is one walk of the whole tree. Walking again, rather than remembering
// what failed or was skipped, keeps memory bounded and makes the last walk a
// fresh look: only its failures are reported.
type round struct {
	*removal
	task *worker.Task
	// inCopy is set in a copy of the namespace, where helpers could not follow.
	inCopy bool

	rootPath   string
	rootParent int
	rootName   string
	rootPin    int
	rootID     sys.FileID

	progress  atomic.Bool
	unsettled atomic.Bool // the tree changed under a walker
	helpers   atomic.Int32
}

func (r *removal) run(t *worker.Task) error { return r.repeat(t, (*round).walk) }

// repeat makes rounds until one finds nothing to do.
func (r *removal) repeat(t *worker.Task, walk func(*round) error) error {
	for n, idle := 1, 0; ; n++ {
		this := &round{removal: r, task: t}
		if err := walk(this); err != nil || t.Ctx.Err() != nil {
			return cmp.Or(t.Ctx.Err(), err)
		}
		if idle++; this.progress.Load() {
			idle = 0
		}
		if r.DryRun || r.needsInUse.Load() || idle > 0 && !this.unsettled.Load() {
			return nil
		}
		if n == maxRounds || idle == maxIdleRounds {
			return errKeepsChanging(r.Root.FSType)
		}
		r.mu.Lock()
		r.failures = fault.List{}
		r.mu.Unlock()
	}
}

func (r *round) walk() error {
	parent, root, err := r.Root.Open(r.task)
	if err == unix.EXDEV {
		return r.atMountedRoot()
	} else if err != nil {
		return unlessMissing(err)
	}
	defer sys.Close(parent)
	defer sys.Close(root)
	return r.walkFrom(r.Root.Path, parent, root)
}

// walkFrom removes the pinned entry at path, which is the root or a mount point below it.
func (r *round) walkFrom(path string, parent, root int) (err error) {
	_, name := mounttree.Split(path)
	r.rootPath, r.rootParent, r.rootName, r.rootPin = path, parent, name, root
	if r.rootID, err = sys.FileAt(root, ""); err != nil {
		return unlessMissing(err)
	}
	if r.rootID == r.task.Namespace.ID.Root.File {
		return rootpath.ErrSlash // a mount that did not say so when it was resolved
	}
	w := r.newRootWalker()
	switch {
	case r.KeepDir && path == r.Root.Path:
		w.empty(name, root)
	case r.RootOnly:
		w.removeAlone(name)
	default:
		w.removeTree(name)
	}
	return nil
}

func unlessMissing(err error) error {
	if err == unix.ENOENT {
		return nil
	}
	return err
}

func (r *round) atMountedRoot() error {
	if !r.Unmounted[r.Root.Path] {
		return r.MountedRootError()
	}
	if !r.KeepDir {
		r.emit(Event{Path: r.Root.Path})
	}
	return nil
}

func (r *round) emit(event Event) { r.task.RunOnCaller(func() { r.OnEvent(event) }) }

// maxHelpers is not tied to the cores, because rmdir mostly waits for the disk. On
// two cores 15 were no faster. Each walker holds at most seven descriptors.
const maxHelpers = 7

// allHelpers bounds the threads that concurrent removals add to the process.
var allHelpers = make(chan struct{}, 16)

// recruit starts a helper on the current directory if subdirectories are waiting.
func (w *walker) recruit() {
	d := w.at
	d.mu.Lock()
	waiting := len(d.subdirs)
	d.mu.Unlock()
	if waiting == 0 || w.DryRun || w.inCopy || !w.hire() {
		return
	}
	fd, err := sys.Dup(d.fd)
	if err != nil {
		w.dismiss()
		return
	}
	helper := w.newWalker(d, fd, slices.Clone(w.path))
	d.helpers.Add(1)
	w.pool.Go(helper.help)
}

// help leaves the work to the walker that recruited it if it is not in the view.
func (w *walker) help(viewErr error) {
	defer w.base.helpers.Done()
	defer w.dismiss()
	defer sys.Close(w.baseFD)
	for viewErr == nil && !w.stopped() {
		name, ok := w.base.next()
		if !ok {
			return
		}
		w.removeTree(name)
	}
}

func (r *round) hire() bool {
	if r.helpers.Add(1) <= maxHelpers {
		select {
		case allHelpers <- struct{}{}:
			return true
		default:
		}
	}
	r.helpers.Add(-1)
	return false
}

func (r *round) dismiss() {
	<-allHelpers
	r.helpers.Add(-1)
}
