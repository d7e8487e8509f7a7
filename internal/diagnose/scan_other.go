//go:build !linux

package diagnose

import (
	"context"

	"github.com/teardown/teardown/internal/worker"
)

func scanForAll(context.Context, *worker.Pool) error { return nil }
