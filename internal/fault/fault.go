// Package fault builds the errors that the library returns. An error made here has three parts: a
// text that says what is wrong, an optional hint that says what to do next, and the errno and
// sentinels that it matches with errors.Is. Such an error never matches fs.ErrNotExist.
//
// The package imports no other package of the project and makes no system calls. Read fault.go first.
// advice.go keeps the two parts of a hint apart, and list.go collects the many failures of one call into a
// single error.
package fault

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// These are the sentinel errors that the packages mount and cleanup export and document.
var (
	ErrMountsRemain      = errors.New("mounts remain")
	ErrPropagation       = errors.New("propagation cannot be cut")
	ErrInFlight          = errors.New("still in flight")
	ErrMountBoundary     = errors.New("mount boundary")
	ErrNetworkFilesystem = errors.New("network filesystem")
	ErrGuardRefused      = errors.New("guard refused")
)

// These sentinel errors are used only inside the library.
var (
	// ErrNotPermitted means that the process is not allowed to unmount anything, for example because
	// it lacks CAP_SYS_ADMIN. The failure is not specific to one mount.
	ErrNotPermitted = errors.New("no right to unmount")
	// ErrPlainOnly is attached to the errors of a mounter that supports neither lazy nor forced
	// unmounts, such as kubemount's, so that the hint does not suggest the Detach option.
	ErrPlainOnly = errors.New("plain unmounts only")
)

// A detailedError gives an underlying error a new text, advice, and further sentinels to match.
//
// It never matches fs.ErrNotExist, even if the underlying error is ENOENT. Callers commonly take
// fs.ErrNotExist to mean "already gone", so an ENOENT from some intermediate step would make a failed
// teardown look successful. For that reason the type has Is and As methods but no Unwrap method,
// through which errors.Is would reach the ENOENT.
type detailedError struct {
	text   string
	advice Advice
	err    error   // the underlying error
	kinds  []error // sentinels that match in addition to err
}

func (e *detailedError) Error() string { return e.text }

func (e *detailedError) Is(target error) bool {
	if target == fs.ErrNotExist {
		return false
	}
	return slices.Contains(e.kinds, target) || errors.Is(e.err, target)
}

func (e *detailedError) As(target any) bool { return errors.As(e.err, target) }

// New returns an error whose message is text and that matches whatever err matches, except
// fs.ErrNotExist. The text should say what is wrong. The hint, which may be empty, says what to do
// next, in words that an operator can follow. Advice that names an option goes through Offer.
func New(err error, text, hint string) error {
	return &detailedError{text: text, advice: Advice{Plain: hint}, err: err}
}

// Reword returns an error whose message is text, and that matches err and keeps err's advice.
func Reword(err error, text string) error {
	return &detailedError{text: text, advice: AdviceFor(err), err: err}
}

// Prefix returns an error with the message "phrase: err" that matches err and keeps err's advice. The
// phrase says what was being done.
func Prefix(phrase string, err error) error { return Reword(err, phrase+": "+err.Error()) }

// Because returns an error with the message "err: reason" that matches err and has the given hint.
func Because(err error, reason, hint string) error { return New(err, err.Error()+": "+reason, hint) }

// IsAny reports whether errors.Is(err, kind) is true for at least one of kinds.
func IsAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// Invalid returns an error whose message is text and that matches fs.ErrInvalid.
func Invalid(text string) error { return New(fs.ErrInvalid, text, "") }

// Wrap returns an error with err's message and advice that matches both err and each of kinds. The
// result never matches fs.ErrNotExist, so Wrap is also used without kinds, just to remove that match.
func Wrap(err error, kinds ...error) error {
	return &detailedError{text: err.Error(), advice: AdviceFor(err), err: err, kinds: kinds}
}

// Quote makes untrusted text safe to include in a message. It returns text as a quoted Go string if
// text contains a space or a character that needs escaping, and returns text unchanged otherwise.
func Quote(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || strings.Contains(text, " ") {
		return quoted
	}
	return text
}

// Errno returns the first errno that errors.As finds in err, or 0 if there is none.
func Errno(err error) (errno syscall.Errno) {
	errors.As(err, &errno)
	return errno
}
