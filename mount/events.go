package mount

import (
	"fmt"
	"log/slog"

	"github.com/teardown/teardown/internal/unmount"
)

// An EventKind says what happened to a mount. Later versions may add kinds.
type EventKind string

const (
	// Unmounted means that the mount is gone, perhaps along with another by propagation.
	Unmounted EventKind = unmount.Unmounted
	// Detached means that the mount has left the namespace, and may still be in use. Package
	// cleanup also reports it for a stacked mount that went with the removal of its mount point.
	Detached EventKind = unmount.Detached
	// Forced means that its pending I/O was failed. The mount is still there if Err is set.
	Forced EventKind = unmount.Forced
	// Retrying means that it was busy and will be tried again.
	Retrying EventKind = unmount.Retrying
	// InFlight means that a system call on it is slow to return. Other work goes on.
	InFlight EventKind = unmount.InFlight
	// PropagationCut means that it was made a recursive slave. That lasts, even if the call fails.
	PropagationCut EventKind = unmount.PropagationCut
	// CopyLeft means that this mount, outside the tree, has outlived its twin inside.
	// It is the original that was bound in, or a copy that could not be told from one.
	CopyLeft EventKind = unmount.CopyLeft
)

// An Event is a step of [UnmountTree], for logs and progress.
type Event struct {
	Kind  EventKind
	Mount Mount
	// Err is set for Retrying, and for a Forced unmount that failed.
	Err error
}

// String describes the event in one line, with the path quoted.
func (e Event) String() string {
	if e.Err != nil {
		return fmt.Sprintf("%s %q: %v", e.Kind, e.Mount.Path, e.Err)
	}
	return fmt.Sprintf("%s %q", e.Kind, e.Mount.Path)
}

// LogValue gives the fields kind, path and fstype, and error if there is one. It leaves out the
// source, which may hold a password.
func (e Event) LogValue() slog.Value {
	fields := []slog.Attr{slog.String("kind", string(e.Kind)), slog.String("path", e.Mount.Path), slog.String("fstype", e.Mount.FSType)}
	if e.Err != nil {
		fields = append(fields, slog.String("error", e.Err.Error()))
	}
	return slog.GroupValue(fields...)
}
