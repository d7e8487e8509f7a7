package mount

import (
	"fmt"
	"log/slog"
	"strings"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
)

// These errors are for use with [errors.Is].
var (
	// ErrMountsRemain means that a mount is in the way: it should have been unmounted and is still
	// there, or it stays and stops package cleanup from starting to delete.
	ErrMountsRemain = fault.ErrMountsRemain
	// ErrPropagation means that a mount was left mounted because unmounting it would propagate to a
	// mount outside the root. An error that matches ErrPropagation also matches ErrMountsRemain.
	ErrPropagation = fault.ErrPropagation
	// ErrInFlight means that a system call has begun and has not returned. It may be waiting for a
	// dead server, or flushing a healthy filesystem. Until a blocked unmount returns, no call in this
	// process that unmounts or deletes the same directory tree succeeds or deletes anything.
	ErrInFlight = fault.ErrInFlight
)

// An Error describes one cause of a failure, in this package or in package cleanup.
type Error struct {
	Op   string // the operation that failed, such as "unmount" or "remove"
	Path string // the path that the failure is about
	// Err is the cause. With [errors.Is] it matches the errno, the Err variables of this package and
	// of package cleanup, or the context's error.
	Err error
	// Holders lists up to ten things that keep a busy mount busy, as far as a short scan could tell.
	// If the scan found none, the text of Err says why the scan may have missed them.
	Holders []Holder
	// Hint says what to do next, or is empty if that is not known. It may name an option.
	Hint string
}

// Error returns the operation, the quoted path, the cause, the holders and the hint in one line.
func (e *Error) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s %q: %v", e.Op, e.Path, e.Err)
	lead := "; held by "
	for _, h := range e.Holders {
		text.WriteString(lead + h.String())
		lead = ", "
	}
	if e.Hint != "" {
		text.WriteString("; " + e.Hint)
	}
	return text.String()
}

// Unwrap returns Err.
func (e *Error) Unwrap() error { return e.Err }

// LogValue implements [slog.LogValuer]. It returns a group with the fields op, path and error, and
// with holders and hint if those are set. An error that combines several failures is logged as one
// string, so log each element of [multierr.Errors] to get the fields.
func (e *Error) LogValue() slog.Value {
	fields := []slog.Attr{slog.String("op", e.Op), slog.String("path", e.Path), slog.String("error", fmt.Sprint(e.Err))}
	if len(e.Holders) > 0 {
		fields = append(fields, slog.Any("holders", e.Holders))
	}
	if e.Hint != "" {
		fields = append(fields, slog.String("hint", e.Hint))
	}
	return slog.GroupValue(fields...)
}

// WithoutHints returns a copy of err, an error from this module, in which no [Error] has a Hint. Use
// it where errors are shown to a program's users, who cannot pass the Go options that hints name.
// Call it before wrapping err, because it does not look inside wrapped errors.
func WithoutHints(err error) error {
	failures := multierr.Errors(err)
	for i, each := range failures {
		if failure, ok := each.(*Error); ok { //nolint:errorlint // a wrapper already has the hint in its text
			bare := *failure
			bare.Hint = ""
			failures[i] = &bare
		}
	}
	return multierr.Combine(failures...)
}

// A Holder is something that keeps a mount busy.
type Holder struct {
	// How says what kind of holder this is. Later versions may add other values.
	//
	//   - "open file", "working directory", "root directory", "mapping", "bound socket": a process.
	//   - "loop device", "swap file", "NFS export": the kernel uses a file on the busy mount. A loop
	//     device can also be attached to a file that was to be deleted, or to the awaited device.
	//   - "file-backed mount": an EROFS or eCryptfs mount whose source is on the busy mount.
	//   - "mount": a mount that needs the files that were to be deleted, or the awaited device; or
	//     one that may be in use, because a process in its namespace could not be inspected.
	//   - "stacked device", from [WaitReleased]: a device-mapper or md device built on the device.
	//   - "open device", from [WaitReleased]: a process that has the device open.
	//   - "open namespace", from [WaitReleased]: a process that keeps a mount namespace open, in which
	//     the device is mounted and no process is left.
	How string
	// PID and Command identify the process, even if only one of its threads is the holder. For a
	// "mount" in another mount namespace, they identify some process in that namespace.
	PID     int
	Command string
	// Namespace is set if the mount that is held is in another mount namespace. It names that
	// namespace, as in "mnt:[4026532301]", unless there is no right to read the name.
	Namespace string
	// Device is the path of a holder that is not a process: the loop device, such as "/dev/loop3",
	// the stacked device, the swap file, the exported directory, or the mount point.
	Device string
}

// String describes the holder in a few words, with the command quoted.
func (h Holder) String() string {
	switch {
	case h.Device != "" && h.PID != 0 && h.Namespace == "":
		return fmt.Sprintf("%s %s of PID %d %q", h.How, fault.Quote(h.Device), h.PID, h.Command)
	case h.Device != "" && h.PID != 0:
		return fmt.Sprintf("%s %s in namespace %s, of PID %d %q", h.How, fault.Quote(h.Device), h.Namespace, h.PID, h.Command)
	case h.Device != "" && h.Namespace != "":
		return fmt.Sprintf("%s %s, on a copy in namespace %s", h.How, fault.Quote(h.Device), h.Namespace)
	case h.Device != "":
		return h.How + " " + fault.Quote(h.Device)
	case h.Namespace != "":
		return fmt.Sprintf("PID %d %q (%s, on a copy in namespace %s)", h.PID, h.Command, h.How, h.Namespace)
	}
	return fmt.Sprintf("PID %d %q (%s)", h.PID, h.Command, h.How)
}

// newError turns an internal error into an *Error, with the holders and the hint that the internal
// error carries. fault.Wrap keeps the result from matching fs.ErrNotExist, which callers tend to
// treat as success.
func newError(op, path string, cause error) error {
	return &Error{
		Op:      op,
		Path:    path,
		Err:     fault.Wrap(cause),
		Holders: diagnose.HoldersFromError[Holder](cause),
		Hint:    fault.Hint(cause),
	}
}
