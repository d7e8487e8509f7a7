package unmount

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// leaveToRemoval reports whether a mount that the loop has given up on is to go with its mount point.
//
// That is so if its unmount would spread too far. It is also so for a busy layer whose holder
// was found, since the holder may be on another pod's copy: the kernel refuses an unmount if any
// copy is in use. RefuseHolders then tells the two apart.
func (e *engine) leaveToRemoval(n *mounttree.Node, found *holders.Findings) bool {
	r := e.records.of(n)
	heldInSight := errors.Is(r.err, syscall.EBUSY) && len(found.For(n.ID).Holders) > 0 && n.ForeignTwin() != ""
	return (r.refused || heldInSight) && e.tree.LeaveToRemoval(n)
}

// RefuseHolders fails if a mount on one of the points is still in use at that time, in any
// namespace that can be seen. Removing a mount point detaches its mounts in all other namespaces,
// and unlike an unmount it never says that one is busy.
func RefuseHolders(ctx context.Context, pool *worker.Pool, request Request, points []mounttree.MountPoint, until time.Time) error {
	if request.Detach == AsFallback || request.Detach == FromStart {
		return nil
	}
	for tries := 1; ; tries++ {
		found, err := holders.FindOn(ctx, pool, request.Root.Path, points)
		if err != nil {
			err = fault.New(err, "cannot tell whether a mount on it is in use: "+err.Error(), fault.Hint(err))
			return request.Describe("unmount", request.Root.Path, err)
		}
		failures := request.failures()
		for i, point := range points {
			if on := found.For(uint64(i)); len(on.Holders) > 0 {
				busy := explainBusy(syscall.EBUSY, syscall.EBUSY.Error(), on, request.detachOffer(history{}))
				failures.Add(point.Path, fault.Wrap(busy, fault.ErrMountsRemain))
			}
		}
		err = failures.Err(request.Root.Path)
		if err == nil || !time.Now().Before(until) {
			return err
		}
		select {
		case <-time.After(min(backoff(tries), time.Until(until))):
		case <-ctx.Done():
			failures.Add(request.Root.Path, ctx.Err())
			return failures.Err(request.Root.Path)
		}
	}
}

// AnnounceDetached tells the listeners of the mounts that the removal of their mount points has
// taken since a look, and of the twins that have stayed.
func AnnounceDetached(ctx context.Context, pool *worker.Pool, request Request, before *mounttree.Tree) {
	if len(request.Listeners) == 0 {
		return
	}
	now, _, err := Table(ctx, pool, request)
	if err != nil {
		return // the caller's own look reports that
	}
	rs := newRecords(&request.Config)
	rs.noteTwins(before, nil)
	for _, n := range before.Order {
		if !now.Lists(n.Mount) {
			rs.emit(Detached, n.Mount, nil)
		}
	}
	rs.announceCopies(now)
}
