package cleanup

import (
	"fmt"
	"log/slog"
)

// An EventKind says what happened to a file or directory. Later versions may add kinds.
type EventKind string

const (
	// Removed means that a file or an emptied directory was deleted.
	Removed EventKind = "removed"
	// Unlocked means that the [Unlock] option changed the mode or flags of a file or directory, or
	// made a btrfs snapshot writable.
	Unlocked EventKind = "unlocked"
)

// An Event is one step of a removal, for logs and progress reports. See [OnEvent].
type Event struct {
	Kind EventKind
	Path string
}

// String describes the event in one line, with the path quoted.
func (e Event) String() string { return fmt.Sprintf("%s %q", e.Kind, e.Path) }

// LogValue implements [slog.LogValuer]. It returns a group with the fields kind and path.
func (e Event) LogValue() slog.Value {
	return slog.GroupValue(slog.String("kind", string(e.Kind)), slog.String("path", e.Path))
}
