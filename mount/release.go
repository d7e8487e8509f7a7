package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// WaitReleased waits until nothing claims the block device, and then returns nil. A CSI driver calls
// it after the last unmount and before the disk is detached from the machine. WaitReleased follows
// symlinks, needs permission to read the device, and changes nothing.
//
// The device is claimed while a filesystem on it or on one of its partitions is alive. That includes
// a filesystem that is mounted in any mount namespace, and one that was lazily unmounted and still
// has an open file. The device is also claimed while swap, device-mapper, md or a loop device is set
// up on it, by whatever path. If neither a loop device's node nor its file is in sight, as in a
// container without the host's /dev, a loop device of the same size counts. A process that has opened
// the device without O_EXCL does not claim it.
//
// WaitReleased gives up when the context ends, or after 2 minutes. The error then matches
// [syscall.EBUSY] and lists the Holders that could be found. Other errors match:
//
//   - [io/fs.ErrInvalid] if the path is not a block device;
//   - [io/fs.ErrNotExist] if the path does not exist, or if the device has gone and no mount of it
//     can be found;
//   - [ErrInFlight] if the check is blocked by a dead disk.
//
// NodeUnstageVolume is repeated after the staging path has gone, so derive device from the volume's ID,
// as in /dev/disk/by-id. If the driver has the host's /dev, ErrNotExist then means that the disk has been
// detached already.
//
// Each check opens the device with O_EXCL (see open(2)), which claims the device for a moment. An
// attempt to mount the device during that moment fails with EBUSY.
func WaitReleased(ctx context.Context, device string) error {
	switch err := waitReleased(ctx, device); {
	case err == nil:
		return nil
	case err == syscall.ENOENT: //nolint:errorlint // opening a missing path gives the bare errno
		// This case and the next have to match fs.ErrNotExist, which newError would hide.
		return &Error{Op: OpWaitReleased, Path: device, Err: err}
	case isDeviceGone(err):
		return &Error{Op: OpWaitReleased, Path: device, Err: fmt.Errorf("the device has gone (%w): %w", err, fs.ErrNotExist)}
	default:
		return newError(OpWaitReleased, device, err)
	}
}

// isDeviceGone reports whether err is the error for opening a device node whose device has been
// removed or is offline.
func isDeviceGone(err error) bool { return fault.IsAny(err, syscall.ENXIO, syscall.ENODEV) }

// waitReleased tries to claim the device until that succeeds or the time is up. It returns the
// internal error, which WaitReleased turns into an *Error.
func waitReleased(ctx context.Context, device string) error {
	path, err := rootpath.Absolute(device, rootpath.Rules{ReadOnly: true})
	if err != nil {
		return err
	}
	pool, err := worker.Open(worker.DefaultStallTimeout)
	if err != nil {
		return err
	}
	defer pool.Close()
	// busyErr names the holders that the latest scan found. It is prepared while waiting, because no
	// scan is possible once ctx has ended.
	var busyErr error
	var nextScan time.Time
	began := time.Now()
	for tries := 1; ; tries++ {
		name, err := tryClaim(ctx, pool, path)
		switch {
		case busyErr != nil && ctx.Err() != nil && err == ctx.Err(): //nolint:errorlint // see the next comment
			// The context ended during this attempt, so report the holders found earlier. The
			// comparison uses ==, because an error that wraps ctx.Err() describes a blocked open and
			// is more useful than the holders.
			return fault.Wrap(busyErr, ctx.Err())
		case !errors.Is(err, syscall.EBUSY) && !isDeviceGone(err):
			return err // This is nil if the device has been released.
		}
		if start := time.Now(); start.After(nextScan) || isDeviceGone(err) {
			found := survey.FindClaims(ctx, pool, name)
			// A disk that is offline can still be mounted, so it counts as gone only without holders.
			if isDeviceGone(err) && len(found.Holders) == 0 {
				return cmp.Or(ctx.Err(), err)
			}
			// A scan that the context interrupted may be incomplete, so prefer the earlier result.
			if busyErr == nil || ctx.Err() == nil {
				busyErr = diagnose.ExplainClaimed(found)
			}
			// Space the scans so that they take about a tenth of the time.
			nextScan = time.Now().Add(10 * time.Since(start))
		}
		if time.Since(began) >= worker.DefaultStallTimeout {
			return busyErr
		}
		select {
		case <-time.After(unmount.Backoff(tries)):
		case <-ctx.Done():
			return fault.Wrap(busyErr, ctx.Err())
		}
	}
}

// tryClaim opens the device exclusively and closes it again, on a worker because a dead disk can
// block the open. The error is EBUSY if the device is in use. tryClaim returns the kernel's name for
// the device, such as "sdb", even if the open fails, because the scan for holders needs that name.
func tryClaim(ctx context.Context, pool *worker.Pool, path string) (string, error) {
	var name string
	var claimErr error
	err := pool.RunExclusive(ctx, worker.Work{Name: "claim " + path}, func(t *worker.Task) error {
		name, claimErr = kernel.CheckDeviceUnused(t, path)
		return nil
	})
	if err != nil {
		return "", err
	}
	if claimErr != nil {
		return name, claimErr
	}
	// A loop device does not claim the block device that backs it, so the open succeeds even while a
	// filesystem on the loop device is writing to this device.
	hasLoop, err := survey.HasLoopOn(ctx, pool, name)
	if hasLoop {
		return name, syscall.EBUSY
	}
	return name, err
}
