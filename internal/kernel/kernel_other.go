//go:build !linux

package kernel

import (
	"errors"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Supported reports whether this package can work on real mounts, which it can only on Linux.
const Supported = false

// List returns errors.ErrUnsupported on systems other than Linux.
func List(*worker.Task, Scope) (Listing, error) { return Listing{}, errors.ErrUnsupported }

// CheckPath returns errors.ErrUnsupported on systems other than Linux.
func CheckPath(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// PingServer returns errors.ErrUnsupported on systems other than Linux.
func PingServer(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// Unmount returns errors.ErrUnsupported on systems other than Linux.
func Unmount(*worker.Task, mounttree.Mount, mounttree.Mode) error { return errors.ErrUnsupported }

// MakeRslave returns errors.ErrUnsupported on systems other than Linux.
func MakeRslave(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// CheckDeviceUnused returns errors.ErrUnsupported on systems other than Linux.
func CheckDeviceUnused(*worker.Task, string) (string, error) { return "", errors.ErrUnsupported }
