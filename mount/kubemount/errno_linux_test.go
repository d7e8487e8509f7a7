package kubemount_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

// The real programs word each errno, which a seccomp filter makes umount2 return.
func TestErrnoIsRecoveredFromWhatUmountPrints(t *testing.T) {
	errnos := []unix.Errno{
		unix.EBUSY, unix.EPERM, unix.EACCES, unix.EINVAL, unix.ENOENT, unix.EIO, unix.ESTALE, unix.ENOTCONN,
		unix.ECONNABORTED, unix.ETIMEDOUT, unix.EHOSTDOWN, unix.EHOSTUNREACH,
	}
	for _, program := range []string{"umount", "busybox"} {
		for _, errno := range errnos {
			t.Run(fmt.Sprint(program, " ", unix.ErrnoName(errno)), func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					m := kubemount.New(&mountutils.Mounter{}) // from New, it would take "not mounted" for success
					path, err := exec.LookPath(program)
					if err != nil {
						h.Skip(t, program+" is not installed")
					}
					h.Build(t, "tmpfs /r/v", "link /programs/umount "+path)
					listed, err := m.List(t.Context(), mount.Query{Root: "/r"})
					h.Must(t, errors.Join(err, os.Setenv("PATH", "/programs")))
					h.Block(t, errno, unix.SYS_UMOUNT2)
					err = m.Unmount(t.Context(), listed[len(listed)-1], mount.Mode{})
					for _, other := range errnos {
						if errors.Is(err, other) != (other == errno) {
							t.Errorf("%v: matches %s: %v", err, unix.ErrnoName(other), other != errno)
						}
					}
				})
			})
		}
	}
}
