package survey

import (
	"context"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// initTableReads lets concurrent calls share a read of PID 1's table.
var initTableReads worker.Shared[*[]mounttree.Mount]

// MountsOfInit returns PID 1's mount table. It returns nil if PID 1 has the caller's own table, as in
// a pod without hostPID, or if /proc hides PID 1.
func MountsOfInit(ctx context.Context, pool *worker.Pool) ([]mounttree.Mount, error) {
	if !pool.Namespace.HasProc() {
		return nil, nil
	}
	var mounts []mounttree.Mount
	err := pool.Run(ctx, func(t *worker.Task) error {
		p := newReader(t)
		if key := p.viewKey("1"); key == "" || key == p.viewKey("thread-self") {
			return p.err()
		}
		return initTableReads.Ask(t, &mounts, func(queries []*[]mounttree.Mount) error {
			listing, err := kernel.TableOf(t, "1", nil)
			for _, q := range queries {
				*q = listing.All
			}
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return mounts, nil
}
