//go:build !linux

package diagnose

import (
	"context"

	"github.com/teardown/teardown/internal/worker"
)

// scanForWaiting finds no holders, because the scan needs the /proc and /sys of Linux.
func scanForWaiting(context.Context, *worker.Pool) error { return nil }
