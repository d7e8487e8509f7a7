// Package sys holds the system calls that have fallbacks or quirks. Every
// function retries EINTR, returns a bare errno where the kernel gave one, and
// may block on a dead filesystem unless it says otherwise.
package sys

import (
	"errors"

	"github.com/teardown/teardown/internal/fault"
)

// ErrNoMountID is the refusal of a system such as an older gVisor.
var ErrNoMountID = fault.New(errors.ErrUnsupported,
	"cannot tell mounts apart: neither /proc, name_to_handle_at nor statx gives a mount ID", "mount /proc, or use a newer sandbox")

// A NamespaceID tells apart the views in which one path can mean different things.
type NamespaceID struct {
	Inode uint64 // 0 where /proc is not to be had
	Root  Identity
}

// An Identity tells apart files, and one file seen through different mounts.
type Identity struct {
	MountID uint64
	File    FileID
}

// A FileID tells apart files, through whichever mount they are seen.
type FileID struct{ Device, Inode uint64 }
