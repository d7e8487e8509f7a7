//go:build !linux

package dependents

import (
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Find finds none, since nothing is deleted here.
func Find(*worker.Task, *mounttree.Tree, kernel.Listing) (Result, error) { return Result{}, nil }
