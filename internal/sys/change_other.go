//go:build !linux

package sys

import (
	"io/fs"
	"os"
)

// This file has the only changes that are made on other systems than Linux, in unit tests with a fake mounter.

// Remove removes a file or an empty directory.
func Remove(path string) error { return os.Remove(path) }

// AddOwnerRights lets the owner of a directory with the given mode read, write and search it.
func AddOwnerRights(dir string, mode fs.FileMode) error { return os.Chmod(dir, mode|0o700) }
