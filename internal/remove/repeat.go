package remove

import (
	"cmp"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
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
	return fault.New(syscall.ENOTEMPTY, "it keeps changing while it is removed", hint)
}

// run removes the root. It is the function that Run starts on a worker.
func (r *removal) run(t *worker.Task) error {
	r.task = t
	return r.repeatRounds(r.walkRoot)
}

// repeatRounds calls walk again and again, until a round neither removes an entry nor sees the tree
// change. A round is one walk of the whole tree, and a dry run has only one. The failures for single
// entries are left in r.ofRound, and the returned error is for the removal as a whole.
//
// A removal does not remember which entries failed or were skipped. It walks the tree again instead,
// which keeps memory bounded. Only the failures of the last round are reported, so the result
// describes the tree as it was at the end.
func (r *removal) repeatRounds(walk func() error) error {
	idleRounds := 0
	for rounds := 1; ; rounds++ {
		err := walk()
		idleRounds++
		if r.removedAny.Swap(false) {
			idleRounds = 0
		}
		nothingLeft := !r.treeChanged.Swap(false) && idleRounds > 0
		switch err = cmp.Or(r.task.Ctx.Err(), err); {
		case err != nil, r.DryRun, r.needsScan.Load(), nothingLeft:
			return err
		case rounds == maxRounds, idleRounds == maxIdleRounds:
			return errKeepsChanging(r.Root.FSType)
		}
		r.endRound(false)
	}
}

// emit passes an event to Request.OnEvent, if that is set, on the goroutine that called Run.
func (r *removal) emit(event Event) {
	if r.OnEvent != nil {
		r.task.RunOnCaller(func() { r.OnEvent(event) })
	}
}
