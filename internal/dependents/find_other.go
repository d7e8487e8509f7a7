//go:build !linux

package dependents

import (
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Find returns an empty Result, because the library deletes nothing on systems other than Linux.
func Find(*worker.Task, *mounttree.Tree, kernel.Listing) (Result, error) { return Result{}, nil }
