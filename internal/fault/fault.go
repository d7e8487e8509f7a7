// Package fault holds the error rules that all packages share.
package fault

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// The sentinels. The public packages export and document them.
var (
	ErrMountsRemain      = errors.New("mounts remain")
	ErrPropagation       = errors.New("propagation cannot be cut")
	ErrInFlight          = errors.New("still in flight")
	ErrMountBoundary     = errors.New("mount boundary")
	ErrNetworkFilesystem = errors.New("network filesystem")
	ErrGuardRefused      = errors.New("guard refused")
)

// Sentinels that no public package exports.
var (
	// ErrNotPermitted marks the kernel's refusal of the caller, rather than of one mount.
	ErrNotPermitted = errors.New("no right to unmount")
	// ErrPlainOnly marks the failures of a mounter that can neither detach nor force.
	ErrPlainOnly = errors.New("plain unmounts only")
)

// cause is an error that also matches some sentinels, and never fs.ErrNotExist:
// callers ignore that one, so a stray ENOENT would turn a failure into success.
// That is why it has Is and As in place of Unwrap.
type cause struct {
	text  string
	hint  string
	err   error
	kinds []error
}

func (c *cause) Error() string { return c.text }

func (c *cause) Is(target error) bool {
	if target == fs.ErrNotExist {
		return false
	}
	return slices.Contains(c.kinds, target) || errors.Is(c.err, target)
}

func (c *cause) As(target any) bool { return errors.As(c.err, target) }

// New returns an error that says text and matches err. The text says what is wrong, and
// names no option. The hint, which may be empty, says what to do next.
func New(err error, text, hint string) error {
	return &cause{text: text, hint: hint, err: err}
}

// Prefix returns err with a phrase before its text, which says what was being done.
func Prefix(phrase string, err error) error { return New(err, phrase+": "+err.Error(), Hint(err)) }

// Because returns err with a reason after its text, and a hint.
func Because(err error, reason, hint string) error { return New(err, err.Error()+": "+reason, hint) }

// IsAny reports whether err matches one of the kinds.
func IsAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// Invalid returns an error that says text and matches fs.ErrInvalid.
func Invalid(text string) error { return New(fs.ErrInvalid, text, "") }

// Wrap returns err, matching kinds as well and fs.ErrNotExist no longer.
func Wrap(err error, kinds ...error) error {
	return &cause{text: err.Error(), hint: Hint(err), err: err, kinds: kinds}
}

// Hint returns the hint that err was made with, or that of a bare errno.
func Hint(err error) string {
	if c := new(cause); errors.As(err, &c) {
		return c.hint
	}
	return errnoHints[Errno(err)]
}

// Quote quotes text that came from outside, unless it is a plain word.
func Quote(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || strings.Contains(text, " ") {
		return quoted
	}
	return text
}

// errnoHints are for the errnos that mean the same whichever system call gives them. Those
// that do not, such as EBUSY and EPERM, are explained where the call is made.
var errnoHints = map[syscall.Errno]string{
	syscall.EACCES:       "check this user's rights to the directories on the way, the security module's log, and a share's export",
	syscall.EIO:          "a disk, filesystem or server on the way has failed: see the kernel log (dmesg)",
	syscall.ESTALE:       "a share on the way is no longer exported, or was changed on its server: try again, or unmount that share",
	syscall.ENOTCONN:     lostServer,
	syscall.ECONNABORTED: lostServer,
	syscall.ETIMEDOUT:    lostServer,
	syscall.EHOSTDOWN:    lostServer,
	syscall.EHOSTUNREACH: lostServer,
	syscall.ENOSPC:       noRoom,
	syscall.EDQUOT:       noRoom,
	syscall.EMFILE:       "raise this process's limit on open files (ulimit -n)",
	syscall.ENFILE:       "raise the machine's limit on open files (fs.file-max)",
	syscall.ENOMEM:       "free some memory, or raise this process's limit, and try again",
	syscall.ELOOP:        "the symlinks on the way form a loop, or are too many: give a path without them",
	syscall.ENAMETOOLONG: "check the path: most filesystems allow 255 bytes for each name in it",
	syscall.ENOSYS:       "the kernel, a seccomp filter or the filesystem withholds a system call that this needs",
}

const (
	lostServer = "a network or FUSE mount on the way has lost its server: bring that back, or unmount that mount"
	noRoom     = "an overlay or a copy-on-write filesystem needs room even to delete: free some, or raise the quota"
)

// Errno returns the errno that err matches, or 0.
func Errno(err error) (errno syscall.Errno) {
	errors.As(err, &errno)
	return errno
}
