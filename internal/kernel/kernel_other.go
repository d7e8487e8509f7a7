//go:build !linux

package kernel

import (
	"errors"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// Supported reports whether this system has real mounts to work on.
const Supported = false

// Look is not supported.
func Look(*worker.Task, Scope) (Listing, error) { return Listing{}, errors.ErrUnsupported }

// Check is not supported.
func Check(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// AskServer is not supported.
func AskServer(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// Unmount is not supported.
func Unmount(*worker.Task, mounttree.Mount, mounttree.Mode) error { return errors.ErrUnsupported }

// MakeSlave is not supported.
func MakeSlave(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// TryClaim is not supported.
func TryClaim(*worker.Task, string) (string, error) { return "", errors.ErrUnsupported }
