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
	// scanTimeout limits the scans of FindHolders and FindClaims.
	scanTimeout = time.Second
	// maxHolders is the most holders that are recorded for one mount, mount point or device.
	maxHolders = 10
)

// Holder describes something that keeps a mount busy. It has the same fields as mount.Holder, which
// documents them, so that one type converts to the other.
type Holder = struct {
	How       string
	PID       int
	Command   string
	Namespace string
	Device    string
}

// These are the values of Holder.How for holders that are not processes.
const (
	loopDevice      = "loop device"
	swapFile        = "swap file"
	nfsExport       = "NFS export"
	fileBackedMount = "file-backed mount"
	mountHolder     = "mount"
	stackedDevice   = "stacked device"
)

// openDevice is the Holder.How of a process that has a block device open. Only an open with O_EXCL
// claims the device, and /proc does not show that flag, so such a process may be harmless.
const openDevice = "open device"

// A Finding is the result of a holder scan for one mount, mount point or block device.
type Finding struct {
	Holders []Holder
	// Searched reports whether holders were looked for. It is false for a mount that is not in the
	// kernel's mount table, such as a mount of a fake mounter.
	Searched bool
	// Limitations lists the reasons why the scan may have missed a holder, worded for an error.
	Limitations []string
}

// A Dir is a directory or file that is about to be removed, together with everything below it.
type Dir struct {
	Path    string
	MountID uint64 // the ID of the mount that contains Path
}

// A subject is what one caller wants the holders of, together with the results so far. One of mount,
// dirs and device is set.
type subject struct {
	mount  mounttree.Mount // a busy mount
	dirs   []Dir           // files or directories that are about to be removed
	device string          // a block device's name in /sys, such as "sdb"

	// namespace is the caller's mount namespace and root directory. Only a scan that runs in the
	// same namespace can answer the subject.
	namespace sys.NamespaceID
	// answered is set once a complete scan has covered the subject. Only the call that holds
	// scanSlot may read or write it.
	answered bool

	// finding and byEntry are the results. waiting.mu guards both, because a scan may still be
	// adding to them after the caller has stopped waiting.
	finding Finding
	byEntry map[string][]Holder // used in place of finding.Holders if dirs is set; keyed by mount point
}

// Concurrent calls share scans. One call scans at a time, and its scan covers the subjects of all
// calls that are waiting when the scan begins. Calls that arrive during a scan are all covered by
// the next one. So a burst of calls costs two scans, and no call gets results from a scan that
// began before the call did.
var (
	// scanSlot is a lock whose wait can be cancelled. The call that has sent to it may scan.
	scanSlot = make(chan struct{}, 1)
	// waiting holds the subjects of all calls that are waiting for a scan's results.
	waiting = struct {
		mu       sync.Mutex
		subjects map[*subject]bool
	}{subjects: map[*subject]bool{}}
)

// withLock calls f with waiting.mu held.
func withLock(f func()) {
	waiting.mu.Lock()
	defer waiting.mu.Unlock()
	f()
}

// FindHolders returns the holders of each busy mount, keyed by mount ID. They include the users of
// the mount's propagated copies in other mount namespaces, because the kernel refuses an unmount if a
// copy that would be unmounted by propagation is busy.
//
// The scan reads /proc and /sys and sends no request to the mounts' filesystems, so a hung server
// does not block it. After scanTimeout, FindHolders returns the holders found so far.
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

// FindClaims returns what keeps a block device in use: mounts in any namespace, devices stacked on
// it, loop devices, swap, or processes. device is the name in /sys, such as "sdb", or "" if /sys does
// not list the device. After scanTimeout, FindClaims returns the holders found so far.
func FindClaims(ctx context.Context, pool *worker.Pool, device string) Finding {
	if device == "" {
		return Finding{Limitations: []string{"/sys does not list the device"}}
	}
	return findWithTimeout(ctx, pool, []*subject{{device: device}})[0]
}

// findWithTimeout scans for at most scanTimeout, and returns one Finding for each subject, in order.
// If the scan fails or does not finish, each Finding says so in its Limitations.
func findWithTimeout(ctx context.Context, pool *worker.Pool, subjects []*subject) (found []Finding) {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	var incomplete []string
	switch err := find(ctx, pool, subjects); {
	case err == nil:
	case ctx.Err() != nil || errors.Is(err, fault.ErrInFlight):
		// Either the caller's context has ended, or the host has too many processes (around 10,000)
		// to inspect within scanTimeout.
		incomplete = []string{"the scan's time ran out"}
	default:
		incomplete = []string{"the scan failed: " + err.Error()}
	}
	withLock(func() {
		for _, s := range subjects {
			found = append(found, Finding{
				Holders:     slices.Clone(s.finding.Holders),
				Searched:    s.finding.Searched,
				Limitations: slices.Concat(s.finding.Limitations, incomplete),
			})
		}
	})
	return found
}

// FindHoldersBelow returns the holders of all mounts, in any mount namespace that /proc shows, whose
// mount points are at or below dirs. The result is keyed by the mount point's path in the caller's
// namespace. Without /proc the result is empty.
//
// Callers use it before a removal, because rmdir and unlink detach the mounts that other namespaces
// have on the removed entry, even busy ones (see mount_namespaces(7)). A scan that stopped early could
// let that happen. So scanTimeout does not apply, only ctx and the pool's stall timeout, and a scan
// that cannot finish returns an error.
func FindHoldersBelow(ctx context.Context, pool *worker.Pool, dirs []Dir) (byEntry map[string][]Holder, err error) {
	s := &subject{dirs: dirs, byEntry: map[string][]Holder{}}
	if len(dirs) > 0 && pool.Namespace.HasProc() {
		err = find(ctx, pool, []*subject{s})
	}
	withLock(func() { byEntry = maps.Clone(s.byEntry) })
	return byEntry, err
}

// find registers the subjects as waiting, and returns when a scan has covered them or ctx has ended.
// The scan is either this call's or a concurrent call's. The results are stored in the subjects.
func find(ctx context.Context, pool *worker.Pool, subjects []*subject) (err error) {
	if len(subjects) == 0 {
		return nil
	}
	withLock(func() {
		for _, s := range subjects {
			s.namespace = pool.Namespace.ID
			waiting.subjects[s] = true
		}
	})
	select {
	case scanSlot <- struct{}{}:
		// Another call's scan may have covered these subjects during the wait. The subjects were
		// registered together, so either all of them are answered or none is.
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

// heldBy is an error that carries a list of holders, for HoldersFromError to extract.
type heldBy []Holder

func (heldBy) Error() string { return "held" }

// HeldByMounts returns an EBUSY error that names the mounts at the given paths as its holders.
func HeldByMounts(paths []string) error {
	var holders []Holder
	for _, path := range paths {
		holders = withHolder(holders, Holder{How: mountHolder, Device: path})
	}
	return errors.Join(syscall.EBUSY, heldBy(holders))
}

// HoldersFromError returns the holders that ExplainBusy, ExplainClaimed or HeldByMounts attached to err.
// Exported is mount.Holder, which this package cannot import.
func HoldersFromError[Exported ~Holder](err error) (holders []Exported) {
	var held heldBy
	errors.As(err, &held)
	for _, h := range held {
		holders = append(holders, Exported(h))
	}
	return holders
}

// withHolder appends h to known, unless known already contains h or has maxHolders elements.
func withHolder(known []Holder, h Holder) []Holder {
	if len(known) == maxHolders || slices.Contains(known, h) {
		return known
	}
	return append(known, h)
}
