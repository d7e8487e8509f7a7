package cleanup

import (
	"fmt"
	"log/slog"

	"github.com/teardown/teardown/internal/remove"
)

// An EventKind says what happened to an entry. Later versions may add kinds.
type EventKind string

const (
	// Removed means that a file or an emptied directory was deleted.
	Removed EventKind = "removed"
	// Unlocked means that [Unlock] changed its mode or flags, or made it writable as a snapshot.
	Unlocked EventKind = "unlocked"
)

// An Event is a step of a removal, for logs and progress.
type Event struct {
	Kind EventKind
	Path string
}

// String describes the event in one line, with the path quoted.
func (e Event) String() string { return fmt.Sprintf("%s %q", e.Kind, e.Path) }

// LogValue gives the fields kind and path.
func (e Event) LogValue() slog.Value {
	return slog.GroupValue(slog.String("kind", string(e.Kind)), slog.String("path", e.Path))
}

// emitter returns nil if nobody listens, which spares the removal a path for each entry.
func (c *config) emitter() func(remove.Event) {
	if len(c.listeners) == 0 {
		return nil
	}
	return func(step remove.Event) {
		event := Event{Removed, step.Path}
		if step.Unlocked {
			event.Kind = Unlocked
		}
		for _, listen := range c.listeners {
			listen(event)
		}
	}
}
