package mount

import (
	"fmt"
	"log/slog"

	"github.com/teardown/teardown/internal/unmount"
)

// An EventKind says what happened to a mount. Later versions may add kinds.
type EventKind string

const (
	// Unmounted means that the mount was unmounted, either directly or by propagation from the
	// unmount of another mount.
	Unmounted EventKind = unmount.Unmounted
	// Detached means that the mount was removed from the mount namespace, and may still be in use.
	// Package cleanup also reports Detached for a stacked mount that it detached by removing the
	// mount point.
	Detached EventKind = unmount.Detached
	// Forced means that a forced unmount made the mount's pending I/O fail. If the event's Err is
	// set, the mount is still mounted.
	Forced EventKind = unmount.Forced
	// Retrying means that the mount was busy and will be tried again.
	Retrying EventKind = unmount.Retrying
	// InFlight means that a system call on the mount is slow to return. Work on the other mounts
	// continues meanwhile.
	InFlight EventKind = unmount.InFlight
	// PropagationCut means that the mount was made a recursive slave (mount --make-rslave), so that
	// unmounts inside it do not propagate outwards. This is not undone, even if the call fails.
	PropagationCut EventKind = unmount.PropagationCut
	// CopyLeft means that the mount, which is outside the root, is still mounted although its
	// counterpart by propagation inside the root was unmounted. The mount is either the original
	// that was bound into the root, or a propagated copy that could not be told from an original.
	CopyLeft EventKind = unmount.CopyLeft
)

// An Event is one step of [UnmountTree], for logs and progress reports. See [OnEvent].
type Event struct {
	Kind  EventKind
	Mount Mount
	// Err is the error of the unmount attempt. It is set for Retrying, and for Forced if the forced
	// unmount failed.
	Err error
}

// String describes the event in one line, with the path quoted.
func (e Event) String() string {
	if e.Err != nil {
		return fmt.Sprintf("%s %q: %v", e.Kind, e.Mount.Path, e.Err)
	}
	return fmt.Sprintf("%s %q", e.Kind, e.Mount.Path)
}

// LogValue implements [slog.LogValuer]. It returns a group with the fields kind, path and fstype,
// and with error if Err is set. It leaves out the mount's source, which may contain a password.
func (e Event) LogValue() slog.Value {
	fields := []slog.Attr{
		slog.String("kind", string(e.Kind)),
		slog.String("path", e.Mount.Path),
		slog.String("fstype", e.Mount.FSType),
	}
	if e.Err != nil {
		fields = append(fields, slog.String("error", e.Err.Error()))
	}
	return slog.GroupValue(fields...)
}
