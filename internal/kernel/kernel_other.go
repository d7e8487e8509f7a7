//go:build !linux

package kernel

import (
	"errors"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Supported reports whether this system has real mounts to work on.
const Supported = false

// List is not supported.
func List(*worker.Task, Scope) (Listing, error) { return Listing{}, errors.ErrUnsupported }

// CheckPath is not supported.
func CheckPath(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// PingServer is not supported.
func PingServer(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// Unmount is not supported.
func Unmount(*worker.Task, mounttree.Mount, mounttree.Mode) error { return errors.ErrUnsupported }

// MakeRslave is not supported.
func MakeRslave(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// TryClaim is not supported.
func TryClaim(*worker.Task, string) (string, error) { return "", errors.ErrUnsupported }
