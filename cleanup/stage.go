package cleanup

import (
	"context"

	"github.com/teardown/teardown/internal/engine"
)

// A Stage says at which point of a call a [Guard] function runs.
type Stage string

const (
	// BeforeUnmount means that the roots are resolved, and nothing has been changed.
	BeforeUnmount Stage = engine.BeforeUnmount // "before unmount"
	// BeforeRemoval means that the unmount, if the call has one, is verified, and nothing has been deleted.
	BeforeRemoval Stage = engine.BeforeRemoval // "before removal"
)

// StageOf takes the context that a [Guard] function was given, and returns the stage that the function
// runs at. For any other context it returns "".
func StageOf(ctx context.Context) Stage { return Stage(engine.StageOf(ctx)) }
