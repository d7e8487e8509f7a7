//go:build !linux

package diagnose

import (
	"context"

	"github.com/teardown/teardown/internal/worker"
)

func scanForWaiting(context.Context, *worker.Pool) error { return nil }
