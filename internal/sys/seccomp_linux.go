package sys

import (
	"bytes"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// unfiltered reports whether the calling thread is known to have no seccomp filter.
// One that does not know a system call may kill the process for it, as systemd's do.
func (v *View) unfiltered() bool {
	fd, err := v.OpenThreadFile("status", unix.O_RDONLY)
	if err != nil {
		return false
	}
	file := os.NewFile(uintptr(fd), "status")
	defer file.Close()
	status, err := io.ReadAll(file)
	_, mode, hasSeccomp := bytes.Cut(status, []byte("\nSeccomp:\t"))
	return err == nil && (!hasSeccomp || bytes.HasPrefix(mode, []byte("0\n")))
}
