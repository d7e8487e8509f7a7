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

// These are the values of Error.Op. Later versions may add others. The first five are steps that several
// functions take. A failure outside those steps, such as a bad argument, has the Op of its function.
const (
	OpUnmount    = fault.OpUnmount    // "unmount", also for [UnmountTree]
	OpListMounts = fault.OpListMounts // "list mounts", also for [List]
	OpRemove     = fault.OpRemove     // "remove", also for cleanup.SafeRemoveAll
	OpVerify     = fault.OpVerify     // "verify": a check that it is safe to go on
	OpGuard      = fault.OpGuard      // "guard": a function that was given to cleanup.Guard

	OpTearDown         = "tear down"           // cleanup.Teardown and cleanup.TeardownAll
	OpRemoveMountPoint = "remove mount point"  // cleanup.RemoveMountPoint, and kubemount's two functions
	OpPreview          = "preview"             // cleanup.Preview and cleanup.PreviewAll
	OpFindUsers        = "find users of"       // cleanup.Users
	OpCheckMountPoint  = "check mount point"   // [IsMountPoint]
	OpFindReferences   = "find references"     // [Refs]
	OpWaitReleased     = "wait for release of" // [WaitReleased]
	OpEnterNamespace   = "enter namespace"     // [InNamespace]
)

// An Error describes one cause of a failure, in this package or in package cleanup.
type Error struct {
	Op   string // the operation that failed: [OpUnmount] or another of the Op constants
	Path string // the path that the failure is about
	// Err is the cause. With [errors.Is] it matches the errno, the Err variables of this package and
	// of package cleanup, or the context's error.
	Err error
	// Holders lists up to ten things that keep a busy mount busy, as far as a short scan could tell.
	// If the scan found none, the text of Err says why the scan may have missed them.
	Holders []Holder
	// Hint says what to do next, or is empty if that is not known. It gives the advice that anyone can
	// follow, and then that which only a Go caller can. [ForOperator] leaves out the second part.
	Hint string
	// Remedies has the names of the options that would get past the error, such as "Detach" or "Keep", and
	// of the functions that would, such as "Teardown". They are alternatives, and some give up what the
	// error protects, so read an option's documentation before passing it. "Detach" stands for
	// Detach(AsFallback), and "Force(Never)" for doing without Force. Later versions may add names.
	Remedies []string
	// KeepPath is the path to keep, if Remedies has "Keep". It is Path, unless that lies outside the root.
	KeepPath string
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

// ForOperator returns a copy of err, an error from this module, in which no Hint names a Go option or
// function. The holders stay, and so does the advice that anyone can follow, such as "stop what uses it".
// Use it where errors are read by people who cannot change the program, as in the kubelet's log. Call it
// before wrapping err, because it does not look inside wrapped errors. For nil it returns nil.
func ForOperator(err error) error {
	return withHints(err, func(e *Error) string {
		if advice := fault.AdviceFor(e.Err); advice.Hint() == e.Hint {
			return advice.Plain
		}
		return e.Hint // The caller has set it.
	})
}

// WithoutHints returns a copy of err, an error from this module, in which no [Error] has a Hint. To keep
// the advice that names no Go option, use [ForOperator]. Call it before wrapping err, because it does
// not look inside wrapped errors.
func WithoutHints(err error) error { return withHints(err, func(*Error) string { return "" }) }

// withHints returns a copy of err in which each Error has the Hint that hintOf gives for it.
func withHints(err error, hintOf func(*Error) string) error {
	failures := multierr.Errors(err)
	for i, each := range failures {
		if failure, ok := each.(*Error); ok { //nolint:errorlint // a wrapper already has the hint in its text
			changed := *failure
			changed.Hint = hintOf(failure)
			failures[i] = &changed
		}
	}
	return multierr.Combine(failures...)
}

// newError turns an internal error into an *Error.
func newError(op, path string, cause error) error {
	return (*Error)(diagnose.Describe[Holder](op, path, cause))
}
