package sys

import (
	"fmt"
	"path"

	"golang.org/x/sys/unix"
)

// BlockName returns the kernel's name for a block device number, such as "sdb1". It returns "" if
// /sys does not list the device.
func BlockName(device uint64) string {
	link, _ := Readlink(Cwd, fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	_, name := path.Split(link)
	return name
}
