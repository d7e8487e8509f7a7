//go:build !linux

package kubemount

import "github.com/teardown/teardown/internal/worker"

// updateUtab does nothing, because /run/mount/utab exists only on Linux.
func updateUtab(*worker.Pool, string) {}
