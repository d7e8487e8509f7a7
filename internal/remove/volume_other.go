//go:build !linux && !windows

package remove

import (
	"io/fs"
	"syscall"
)

// isOtherVolume reports whether entry is a directory with a real mount on it, which no fake lists.
func isOtherVolume(entry, parent fs.FileInfo) bool {
	return entry.IsDir() && entry.Sys().(*syscall.Stat_t).Dev != parent.Sys().(*syscall.Stat_t).Dev
}
