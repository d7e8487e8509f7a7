// Package fault holds the error rules that all packages share.
package fault

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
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
	// ErrNoRight marks the kernel's refusal of the caller, rather than of one mount.
	ErrNoRight = errors.New("no right to unmount")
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
	return errnoHint(err)
}

// Quote quotes text that came from outside, unless it is a plain word.
func Quote(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || strings.Contains(text, " ") {
		return quoted
	}
	return text
}
