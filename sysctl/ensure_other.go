//go:build !linux

package sysctl

import "errors"

// ensure always fails, because the setting exists only on Linux.
func (config) ensure() (Status, error) {
	return 0, pathError("read", "/proc/sys", errors.ErrUnsupported)
}
