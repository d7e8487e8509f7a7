package unmount

import (
	"maps"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/utab"
	"github.com/teardown/teardown/internal/worker"
)

// forgetInUtab removes from /run/mount/utab the lines of those of j.mountPoints that table, the latest
// listing, no longer shows.
func (j *Job) forgetInUtab(table *mounttree.Table) {
	if j.Mounter.Fake().Name != "" {
		return
	}
	gone := maps.Clone(j.mountPoints)
	for n := range table.Nodes() {
		delete(gone, n.Path) // The mount may be hidden, so that no lookup would find it.
	}
	_ = j.first.Pool.RunExclusive(j.ctx, worker.Work{Name: "update utab for " + j.first.Root.Path}, func(t *worker.Task) error {
		utab.Forget(t, func(target string) bool { return gone[target] })
		return nil
	})
}
