package host

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// EnterContainer takes runc's steps on the calling thread, which must be locked, on a throwaway host,
// and not used again: it makes a private copy of the mount namespace, binds the volumes recursively,
// and pivots into rootfs. A volume is "SOURCE:TARGET". The processes that the thread starts afterwards
// are in the container, and have the host's programs and /dev.
func EnterContainer(rootfs string, volumes ...string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	// An unbindable root is left out of a volume that binds the host's "/".
	err := errors.Join(os.MkdirAll(rootfs, 0o755), bind(rootfs, rootfs), mount("", rootfs, "", unix.MS_UNBINDABLE, ""))
	for _, dir := range []string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev"} {
		if _, missing := os.Stat(dir); missing == nil {
			err = errors.Join(err, bind(dir, rootfs+dir))
		}
	}
	for _, volume := range volumes {
		source, target, _ := strings.Cut(volume, ":")
		err = errors.Join(err, bind(source, rootfs+target))
	}
	if err != nil {
		return err
	}
	return pivotInto(rootfs)
}
