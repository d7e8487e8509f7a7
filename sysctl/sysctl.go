// Package sysctl turns on the kernel setting fs.may_detach_mounts, which exists only in the kernels of
// RHEL 7.
//
// While the setting is off, a directory cannot be removed if it is a mount point in any other mount
// namespace. A container that holds a stale copy of a volume's mount then makes the removal of the
// volume's directory fail with EBUSY. Other kernels always behave as if the setting were on.
//
// Call [EnsureMayDetachMounts] once at startup. It is safe to call on any Linux kernel. It writes only
// to /proc/sys/fs/may_detach_mounts and, with [Persist], to /etc/sysctl.d. The package does not
// unmount anything, and does not depend on the packages mount and cleanup.
package sysctl

import (
	"fmt"
	"io/fs"
	"strings"

	"github.com/teardown/teardown/internal/fault"
)

// This file has the API; read it first. ensure_linux.go changes the setting, and persist_linux.go
// writes the drop-in file. Of the project's packages, sysctl imports only internal/fault.

// A Status says in which state [EnsureMayDetachMounts] found the setting. The zero Status means
// that the setting could not be checked or turned on, and always comes with an error.
type Status int

const (
	// Absent means that the kernel does not have the setting, so nothing needs to be done.
	Absent Status = iota + 1
	// AlreadySet means that the setting was already on.
	AlreadySet
	// Changed means that the setting was off and has been turned on.
	Changed
)

// String returns "absent", "already set", "changed" or "unknown".
func (s Status) String() string {
	switch s {
	case Absent:
		return "absent"
	case AlreadySet:
		return "already set"
	case Changed:
		return "changed"
	}
	return "unknown"
}

// EnsureMayDetachMounts sets fs.may_detach_mounts to 1 if the kernel has that setting, and returns
// the state in which it found the setting.
//
// If the value is already 1, it is not written again, so the call succeeds even if /proc/sys is
// read-only. After a write, the value is read back to confirm the change. If /proc/sys itself is
// missing, the result is an error rather than [Absent], because it is then unknown whether the kernel
// has the setting. If the setting is on but the file for [Persist] cannot be written, both the
// status and the error are returned.
//
// Every error wraps an [*fs.PathError], and none matches [fs.ErrNotExist]. An invalid option gives
// an error that matches [fs.ErrInvalid]. On systems other than Linux, the error matches
// [errors.ErrUnsupported].
func EnsureMayDetachMounts(opts ...Option) (Status, error) {
	var c config
	for _, opt := range opts {
		if opt.apply == nil {
			return 0, pathError("configure", "/", fault.Invalid("an Option is the zero value"))
		}
		if err := opt.apply(&c); err != nil {
			return 0, err
		}
	}
	return c.ensure()
}

// An Option configures [EnsureMayDetachMounts]. Create one with [WithRoot] or [Persist]; the zero
// Option is invalid.
type Option struct{ apply func(*config) error }

type config struct {
	root    string // the directory given to WithRoot, or "" to use "/"
	persist bool
}

// WithRoot makes [EnsureMayDetachMounts] use dir/proc/sys and dir/etc/sysctl.d instead of /proc/sys
// and /etc/sysctl.d. Use it in a pod that has the host's filesystem mounted on a path such as /host,
// or in a test. Unless dir is "/", following a symlink that is absolute or leads out of dir is an
// error. It is also an error if dir is empty. If WithRoot is given twice, the last value wins.
func WithRoot(dir string) Option {
	return Option{func(c *config) error {
		if dir == "" || strings.ContainsRune(dir, 0) {
			return pathError("use root", dir, fault.Invalid("the path is empty or contains a NUL byte"))
		}
		c.root = dir
		return nil
	}}
}

// Persist makes [EnsureMayDetachMounts] also write /etc/sysctl.d/99-teardown-may-detach-mounts.conf,
// so that the setting is turned on again after a reboot. The file is replaced atomically, and is left
// alone if it already has the right content. No file is written if the status is [Absent].
func Persist() Option {
	return Option{func(c *config) error {
		c.persist = true
		return nil
	}}
}

// pathError returns an error that wraps an *fs.PathError and quotes the path in its message. If cause
// is itself an *fs.PathError, only its inner error is kept, so that the message has just one path.
func pathError(op, path string, cause error) error {
	if inner, ok := cause.(*fs.PathError); ok { //nolint:errorlint // only an outermost PathError is replaced
		cause = inner.Err
	}
	return fault.New(&fs.PathError{Op: op, Path: path, Err: cause}, fmt.Sprintf("%s %q: %v", op, path, cause), "")
}
