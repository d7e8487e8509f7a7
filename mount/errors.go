package mount

import (
	"fmt"
	"log/slog"
	"strings"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
)

// Sentinels for [errors.Is].
var (
	// ErrMountsRemain means that a mount that should have gone is still there.
	ErrMountsRemain = fault.ErrMountsRemain
	// ErrPropagation, which comes with ErrMountsRemain, means that a mount was left
	// because its unmount would spread to a mount outside the tree.
	ErrPropagation = fault.ErrPropagation
	// ErrInFlight means that a system call has not returned. It may be waiting for a
	// dead server, or flushing a healthy filesystem. Until an unmount returns, no
	// call on that tree in this process succeeds or deletes.
	ErrInFlight = fault.ErrInFlight
)

// An Error is one root cause of a failure, in this package or in cleanup.
type Error struct {
	Op   string // such as "unmount" or "remove"
	Path string
	// Err matches the errno, the sentinels, or the context's error.
	Err error
	// Holders is what keeps a busy mount busy, as far as a short scan could tell:
	// at most ten. If there are none, Err says why the scan may have missed them.
	Holders []Holder
	// Hint says what to do next, where that is known. It may name an option.
	Hint string
}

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

// LogValue gives the fields op, path and error, and holders and hint if there are any. Several
// failures together log as one text, so log each of [multierr.Errors].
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

// WithoutHints returns a copy of an error from this module in which no [Error] has a Hint.
// Hints name options that a program's own users cannot pass. Call it before wrapping err.
func WithoutHints(err error) error {
	failures := multierr.Errors(err)
	for i, each := range failures {
		if failure, ok := each.(*Error); ok { //nolint:errorlint // a wrapper's text is fixed already
			bare := *failure
			bare.Hint, failures[i] = "", &bare
		}
	}
	return multierr.Combine(failures...)
}

// A Holder is something that keeps a mount busy.
type Holder struct {
	// How is "open file", "working directory", "root directory", "mapping" or "bound socket"
	// for a process, and otherwise "loop device", "swap file", "NFS export" or "file-backed mount".
	// A "mount" holds the files or the device that it is stored in. [WaitReleased] also gives
	// "stacked device" and "open device". Later versions may add others.
	How string
	// PID and Command name the process, whichever of its threads it is. For a "mount" in another
	// namespace they name a process in that.
	PID     int
	Command string
	// Namespace is set, as in "mnt:[4026532301]", if what is held is a mount in another
	// mount namespace.
	Namespace string
	// Device is the path of a holder that is no process: the loop device, as in "/dev/loop3",
	// the stacked device, the swap file, the exported directory, or the mount point.
	Device string
}

// String describes the holder in a few words, with the command quoted.
func (h Holder) String() string {
	switch {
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

func newError(op, path string, cause error) error {
	return &Error{Op: op, Path: path, Err: fault.Wrap(cause), Holders: diagnose.HoldersIn[Holder](cause), Hint: fault.Hint(cause)}
}
