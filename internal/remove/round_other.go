//go:build !linux

package remove

import (
	"errors"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

func (*removal) run(*worker.Task) error { return errors.ErrUnsupported }

func (*removal) runOnDeferred(*worker.Task, []mounttree.DeferredMountPoint) error {
	return errors.ErrUnsupported
}
