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
func Look(*worker.Task, string) ([]mounttree.Mount, error) { return nil, errors.ErrUnsupported }

// Probe never has an answer.
func Probe(*worker.Task, string, bool) ([]mounttree.Mount, bool) { return nil, false }

// Check is not supported.
func Check(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }

// Unmount is not supported.
func Unmount(*worker.Task, mounttree.Mount, Mode) error { return errors.ErrUnsupported }

// MakeSlave is not supported.
func MakeSlave(*worker.Task, mounttree.Mount) error { return errors.ErrUnsupported }
