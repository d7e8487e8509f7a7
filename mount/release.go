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
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// WaitReleased returns nil once nothing claims the block device: no filesystem on it or on one of
// its partitions is alive, in any namespace or behind a file that is open on a detached mount, and
// no swap, device-mapper, md or loop device is set up on it. A CSI driver calls it after the last
// unmount, before the disk is detached. It follows symlinks, needs the right to read the device,
// and changes nothing. A process that has the device open without O_EXCL has no claim.
//
// It waits until the context ends, or for 2 minutes. The error then matches [syscall.EBUSY], and has
// the Holders that could be seen. A path that is no block device gives [io/fs.ErrInvalid]. One that is
// missing, or whose device has gone and is mounted nowhere in sight, gives [io/fs.ErrNotExist]. If a
// dead disk blocks the question, the error matches [ErrInFlight].
//
// Each question claims the device for a moment, in which a mount of it fails with EBUSY.
func WaitReleased(ctx context.Context, device string) error {
	const op = "wait for release of"
	switch err := waitReleased(ctx, device); {
	case err == nil:
		return nil
	case err == syscall.ENOENT: //nolint:errorlint // a bare errno
		return &Error{Op: op, Path: device, Err: err}
	case isGone(err):
		return &Error{Op: op, Path: device, Err: fmt.Errorf("the device has gone (%w): %w", err, fs.ErrNotExist)}
	default:
		return newError(op, device, err)
	}
}

func isGone(err error) bool { return fault.IsAny(err, syscall.ENXIO, syscall.ENODEV) }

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
	var claimed error // with the holders as last seen: no time is left to look once ctx has ended
	var nextScan time.Time
	for tries, began := 1, time.Now(); ; tries++ {
		name, err := tryClaim(ctx, pool, path)
		switch {
		case claimed != nil && ctx.Err() != nil && err == ctx.Err(): //nolint:errorlint // a blocked call says more
			return fault.Wrap(claimed, ctx.Err())
		case !errors.Is(err, syscall.EBUSY) && !isGone(err):
			return err
		}
		if start := time.Now(); start.After(nextScan) || isGone(err) {
			found := diagnose.FindClaims(ctx, pool, name)
			if isGone(err) && len(found.Holders) == 0 { // a disk that is offline can still be mounted
				return cmp.Or(ctx.Err(), err)
			}
			if claimed == nil || ctx.Err() == nil {
				claimed = diagnose.ExplainClaimed(found)
			}
			nextScan = time.Now().Add(10 * time.Since(start)) // so that scans take a tenth of the time
		}
		if time.Since(began) >= worker.DefaultStallTimeout {
			return claimed
		}
		select {
		case <-time.After(unmount.Backoff(tries)):
		case <-ctx.Done():
			return fault.Wrap(claimed, ctx.Err())
		}
	}
}

// tryClaim gives the device's name along with the kernel's refusal.
func tryClaim(ctx context.Context, pool *worker.Pool, path string) (string, error) {
	var name string
	var refusal error
	err := pool.RunExclusive(ctx, worker.Work{Name: "claim " + path}, func(t *worker.Task) error {
		name, refusal = kernel.TryClaim(t, path)
		return nil
	})
	if err != nil {
		return "", err
	}
	return name, refusal
}
