// Package fault builds the errors that the library returns. An error made here has three parts: a
// text that says what is wrong, an optional hint that says what to do next, and the errno and
// sentinels that it matches with errors.Is. Such an error never matches fs.ErrNotExist.
//
// The package imports no other package of the project and makes no system calls. Read fault.go first.
// list.go collects the many failures of one call into a single error.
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

// A detailedError gives an underlying error a new text, a hint, and further sentinels to match.
//
// It never matches fs.ErrNotExist, even if the underlying error is ENOENT. Callers commonly take
// fs.ErrNotExist to mean "already gone", so an ENOENT from some intermediate step would make a failed
// teardown look successful. For that reason the type has Is and As methods but no Unwrap method,
// through which errors.Is would reach the ENOENT.
type detailedError struct {
	text  string
	hint  string
	err   error   // the underlying error
	kinds []error // sentinels that match in addition to err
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
// next. Names of options belong only in the hint, which mount.WithoutHints can remove.
func New(err error, text, hint string) error {
	return &detailedError{text: text, hint: hint, err: err}
}

// Prefix returns an error with the message "phrase: err" that matches err and keeps err's hint. The
// phrase says what was being done.
func Prefix(phrase string, err error) error { return New(err, phrase+": "+err.Error(), Hint(err)) }

// Because returns an error with the message "err: reason" that matches err and has the given hint.
func Because(err error, reason, hint string) error { return New(err, err.Error()+": "+reason, hint) }

// IsAny reports whether errors.Is(err, kind) is true for at least one of kinds.
func IsAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// Invalid returns an error whose message is text and that matches fs.ErrInvalid.
func Invalid(text string) error { return New(fs.ErrInvalid, text, "") }

// Wrap returns an error with err's message and hint that matches both err and each of kinds. The
// result never matches fs.ErrNotExist, so Wrap is also used without kinds, just to remove that match.
func Wrap(err error, kinds ...error) error {
	return &detailedError{text: err.Error(), hint: Hint(err), err: err, kinds: kinds}
}

// Hint returns the advice on what to do about err. If err is or wraps an error made by this package,
// that error's hint is returned. Otherwise Hint returns the standard hint for err's errno, or "".
func Hint(err error) string {
	if detailed := new(detailedError); errors.As(err, &detailed) {
		return detailed.hint
	}
	return errnoHints[Errno(err)]
}

// Quote makes untrusted text safe to include in a message. It returns text as a quoted Go string if
// text contains a space or a character that needs escaping, and returns text unchanged otherwise.
func Quote(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || strings.Contains(text, " ") {
		return quoted
	}
	return text
}

// errnoHints holds the standard hints for errnos that mean the same from every system call. Errnos
// whose meaning depends on the call, such as EBUSY and EPERM, get their hints where the call is made.
var errnoHints = map[syscall.Errno]string{
	syscall.EACCES:       "check this user's rights to the directories in the path, the security module's log, and the server's export",
	syscall.EIO:          "a disk, filesystem or server in the path has failed: see the kernel log (dmesg)",
	syscall.ESTALE:       staleHandleHint,
	syscall.ENOTCONN:     lostServerHint,
	syscall.ECONNABORTED: lostServerHint,
	syscall.ETIMEDOUT:    lostServerHint,
	syscall.EHOSTDOWN:    lostServerHint,
	syscall.EHOSTUNREACH: lostServerHint,
	syscall.ENOSPC:       noSpaceHint,
	syscall.EDQUOT:       noSpaceHint,
	syscall.EMFILE:       "raise this process's limit on open files (ulimit -n)",
	syscall.ENFILE:       "raise the machine's limit on open files (fs.file-max)",
	syscall.ENOMEM:       "free some memory, or raise this process's limit, and try again",
	syscall.ELOOP:        "the symlinks in the path form a loop, or are too many: give a path without them",
	syscall.ENAMETOOLONG: "check the path: most filesystems allow 255 bytes for each name in it",
	syscall.ENOSYS:       "the kernel, a seccomp filter or the filesystem withholds a system call that this needs",
}

const (
	staleHandleHint = "a network mount in the path is no longer exported, or was changed on its server: try again, or unmount that mount"
	lostServerHint  = "a network or FUSE mount in the path has lost its server: bring that back, or unmount that mount"
	noSpaceHint     = "an overlay or a copy-on-write filesystem needs room even to delete: free some, or raise the quota"
)

// Errno returns the first errno that errors.As finds in err, or 0 if there is none.
func Errno(err error) (errno syscall.Errno) {
	errors.As(err, &errno)
	return errno
}
