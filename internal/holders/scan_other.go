//go:build !linux

package holders

import (
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

func find(_ *worker.Task, _ string, busy []mounttree.Mount, found *Findings) error {
	for _, m := range busy {
		found.skip(m.ID)
	}
	return nil
}

func findOn(*worker.Task, string, []mounttree.MountPoint, *Findings) error { return nil }
