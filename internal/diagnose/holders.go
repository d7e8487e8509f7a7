// Package diagnose says why an unmount or a removal failed, and what to do about it. It only
// reads, and a test keeps it so: no fault in it can cost data.
//
// holders.go finds what keeps mounts busy, from /proc and /sys alone, and asks the mounts'
// filesystems nothing. advice.go explains unmounts, and removal_linux.go removals.
package diagnose

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const (
	scanTimeout = time.Second
	maxHolders  = 10 // for one mount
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
	mountHolder     = "mount"
	stackedDevice   = "stacked device"
)

// openDevice is a process that has a block device open. Nothing shows whether that is with O_EXCL.
const openDevice = "open device"

// A Finding is what a scan has to say about one mount, mount point or device.
type Finding struct {
	Holders []Holder
	// Searched is false if the kernel does not list the mount, as with a fake's.
	Searched bool
	// Limitations has the reasons why the scan may have missed a holder.
	Limitations []string
}

// A Dir is an entry that is about to be removed, with all that it holds.
type Dir struct {
	Path  string
	Mount uint64 // the ID of the mount that it lies on
}

// A subject is one of these: a busy mount, some entries that are about to be removed, or a
// claimed block device.
type subject struct {
	mount  mounttree.Mount
	dirs   []Dir
	device string // the kernel's name for it

	namespace sys.NamespaceID
	answered  bool // belongs to the call that has the turn

	// These change under the lock of waiting, even after the caller has stopped waiting.
	finding Finding
	byEntry map[string][]Holder // for dirs, in place of found.Holders
}

var (
	// One call scans at a time, for the subjects of all that are waiting when it begins. So
	// any number of calls cost two scans, and none is answered by a scan older than its question.
	scanSlot = make(chan struct{}, 1)
	waiting  = struct {
		sync.Mutex
		subjects map[*subject]bool
	}{subjects: map[*subject]bool{}}
)

func withLock(change func()) {
	waiting.Lock()
	defer waiting.Unlock()
	change()
}

// FindHolders returns what uses each mount, by its ID, as far as a scan of bounded time can tell.
func FindHolders(ctx context.Context, pool *worker.Pool, busy []mounttree.Mount) map[uint64]Finding {
	var subjects []*subject
	for _, m := range busy {
		subjects = append(subjects, &subject{mount: m, finding: Finding{Searched: kernel.Supported}})
	}
	byID := map[uint64]Finding{}
	for i, found := range findWithTimeout(ctx, pool, subjects) {
		byID[busy[i].ID] = found
	}
	return byID
}

// FindClaims is FindHolders for the block device with that name in /sys.
func FindClaims(ctx context.Context, pool *worker.Pool, device string) Finding {
	if device == "" {
		return Finding{Limitations: []string{"/sys does not list the device"}}
	}
	return findWithTimeout(ctx, pool, []*subject{{device: device}})[0]
}

func findWithTimeout(ctx context.Context, pool *worker.Pool, subjects []*subject) (found []Finding) {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	var blind []string
	switch err := find(ctx, pool, subjects); {
	case err == nil:
	case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
		blind = []string{"the scan's time ran out"}
	default:
		blind = []string{"the scan failed: " + err.Error()}
	}
	withLock(func() {
		for _, s := range subjects {
			found = append(found, Finding{slices.Clone(s.finding.Holders), s.finding.Searched, slices.Concat(s.finding.Limitations, blind)})
		}
	})
	return found
}

// FindHoldersIn returns, for each entry at or below the dirs, what uses the mounts that sit on it in
// any namespace that can be seen. A removal depends on that, so this scan has no time limit of its
// own, and fails if it cannot finish.
func FindHoldersIn(ctx context.Context, pool *worker.Pool, dirs []Dir) (byEntry map[string][]Holder, err error) {
	s := &subject{dirs: dirs, byEntry: map[string][]Holder{}}
	if len(dirs) > 0 && pool.Namespace.HasProc() {
		err = find(ctx, pool, []*subject{s})
	}
	withLock(func() { byEntry = maps.Clone(s.byEntry) })
	return byEntry, err
}

func find(ctx context.Context, pool *worker.Pool, subjects []*subject) (err error) {
	if len(subjects) == 0 {
		return nil
	}
	withLock(func() {
		for _, s := range subjects {
			s.namespace, waiting.subjects[s] = pool.Namespace.ID, true
		}
	})
	select {
	case scanSlot <- struct{}{}:
		if !subjects[0].answered {
			err = scanForWaiting(ctx, pool)
		}
		<-scanSlot
	case <-ctx.Done():
		err = ctx.Err()
	}
	withLock(func() {
		for _, s := range subjects {
			delete(waiting.subjects, s)
		}
	})
	return err
}

// heldBy carries holders inside an error.
type heldBy []Holder

func (heldBy) Error() string { return "held" }

// HeldByMounts returns an EBUSY whose holders are the mounts on those paths.
func HeldByMounts(paths []string) error {
	var holders []Holder
	for _, path := range paths {
		holders = withHolder(holders, Holder{How: mountHolder, Device: path})
	}
	return errors.Join(syscall.EBUSY, heldBy(holders))
}

// HoldersIn returns the holders that Busy has put in err.
func HoldersIn[Exported ~Holder](err error) (holders []Exported) {
	var held heldBy
	errors.As(err, &held)
	for _, h := range held {
		holders = append(holders, Exported(h))
	}
	return holders
}

func withHolder(known []Holder, h Holder) []Holder {
	if len(known) == maxHolders || slices.Contains(known, h) {
		return known
	}
	return append(known, h)
}
