// Package diagnose says why an unmount or a removal failed, and what to do about it. It only
// reads, and a test keeps it so: no fault in it can cost data.
//
// holders.go finds what keeps mounts busy, from /proc and /sys alone, and asks the mounts'
// filesystems nothing. advice.go explains unmounts, and removal_linux.go removals.
package diagnose

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	scanTime   = time.Second
	maxHolders = 10 // for one mount
)

// Holder converts to mount.Holder, which documents the fields.
type Holder = struct {
	How       string
	PID       int
	Command   string
	Namespace string
	Device    string
}

// The holders that are no process.
const (
	loopDevice      = "loop device"
	swapFile        = "swap file"
	nfsExport       = "NFS export"
	fileBackedMount = "file-backed mount"
)

// A Finding is what a scan has to say about one mount, or one mount point.
type Finding struct {
	Holders []Holder
	// Searched is false if the kernel does not list the mount, as with a fake's.
	Searched bool
	// Blind has the reasons why the scan may have missed a holder.
	Blind []string
}

// A subject is a busy mount, or a mount point that is about to be removed.
type subject struct {
	mount    mounttree.Mount
	point    *mounttree.MountPoint
	view     sys.ViewID
	found    Finding // changes under the lock of waiting, even after the caller has stopped waiting
	answered bool    // belongs to the call that has the turn
}

var (
	// One call scans at a time, for the subjects of all that are waiting when it begins. So
	// any number of calls cost two scans, and none is answered by a scan older than its question.
	turn    = make(chan struct{}, 1)
	waiting = struct {
		sync.Mutex
		subjects map[*subject]bool
	}{subjects: map[*subject]bool{}}
)

func locked(change func()) {
	waiting.Lock()
	defer waiting.Unlock()
	change()
}

// FindHolders returns what uses each mount, by its ID, as far as a scan of bounded time can tell.
func FindHolders(ctx context.Context, pool *worker.Pool, busy []mounttree.Mount) map[uint64]Finding {
	ctx, cancel := context.WithTimeout(ctx, scanTime)
	defer cancel()
	var subjects []*subject
	for _, m := range busy {
		subjects = append(subjects, &subject{mount: m, found: Finding{Searched: kernel.Supported}})
	}
	found, err := find(ctx, pool, subjects)
	byID := map[uint64]Finding{}
	for i, f := range found {
		switch {
		case err == nil:
		case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
			f.Blind = append(f.Blind, "the scan's time ran out")
		default:
			f.Blind = append(f.Blind, "the scan failed: "+err.Error())
		}
		byID[busy[i].ID] = f
	}
	return byID
}

// FindHoldersOn returns what uses the mounts that sit on each of the points, in every namespace that
// can be seen. A removal depends on that, so this scan has no time limit of its own, and fails if it
// cannot finish. An entry that is mounted nowhere costs no read of /proc.
func FindHoldersOn(ctx context.Context, pool *worker.Pool, points []mounttree.MountPoint) ([]Finding, error) {
	var subjects []*subject
	for _, point := range points {
		subjects = append(subjects, &subject{point: &point})
	}
	mayBeMounted := false
	err := pool.Do(ctx, worker.Work{Name: fmt.Sprint("ask about ", points)}, func(*worker.Task) error {
		mayBeMounted = slices.ContainsFunc(points, func(p mounttree.MountPoint) bool { return kernel.MayBeMountedOn(p.Path) })
		return nil
	})
	if err != nil || !mayBeMounted {
		return make([]Finding, len(points)), err
	}
	return find(ctx, pool, subjects)
}

func find(ctx context.Context, pool *worker.Pool, subjects []*subject) (found []Finding, err error) {
	if len(subjects) == 0 {
		return nil, nil
	}
	locked(func() {
		for _, s := range subjects {
			s.view, waiting.subjects[s] = pool.View.ID, true
		}
	})
	select {
	case turn <- struct{}{}:
		if !subjects[0].answered {
			err = scanForAll(ctx, pool)
		}
		<-turn
	case <-ctx.Done():
		err = ctx.Err()
	}
	locked(func() {
		for _, s := range subjects {
			found = append(found, Finding{slices.Clone(s.found.Holders), s.found.Searched, slices.Clone(s.found.Blind)})
			delete(waiting.subjects, s)
		}
	})
	return found, err
}

// heldBy carries holders inside an error.
type heldBy []Holder

func (heldBy) Error() string { return "held" }

// HoldersIn returns the holders that Busy has put in err.
func HoldersIn[Exported ~Holder](err error) (holders []Exported) {
	var held heldBy
	errors.As(err, &held)
	for _, h := range held {
		holders = append(holders, Exported(h))
	}
	return holders
}
