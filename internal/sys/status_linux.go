package sys

import (
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Unfiltered reports whether the calling thread is known to have no seccomp filter.
// One that does not know a system call may kill the process for it, as systemd's do.
func (v *View) Unfiltered() bool {
	mode, err := v.status("Seccomp")
	return err == nil && (mode == "" || mode == "0")
}

// Capable reports whether the calling thread is known to have a capability, in its
// own user namespace.
func (v *View) Capable(capability int) bool {
	effective, _ := v.status("CapEff")
	set, _ := strconv.ParseUint(effective, 16, 64)
	return set&(1<<capability) != 0
}

// status returns one field of the calling thread's status, or "" if this kernel has none such.
func (v *View) status(field string) (string, error) {
	fd, err := v.OpenThreadFile("status", unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	file := os.NewFile(uintptr(fd), "status")
	defer file.Close()
	status, err := io.ReadAll(file)
	_, rest, _ := strings.Cut(string(status), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value, err
}
