package kernel

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/worker"
)

// explainDenial tells apart the causes of EPERM from umount2 and mount. For a caller without
// the capability it gives no hint, since the engine has the same one for every mounter.
func explainDenial(t *worker.Task, err error, forced bool) error {
	const despite = "operation not permitted, though this process has CAP_SYS_ADMIN"
	switch {
	case err != unix.EPERM:
		return err
	case !t.View.Capable(unix.CAP_SYS_ADMIN):
	case forced:
		err = fault.New(err, despite, "forcing needs that in the machine's own user namespace, and outside any sandbox that forbids it; do without Force")
	default:
		err = fault.New(err, despite, "allow umount2 and mount in its seccomp filter or security profile; in a user namespace, work in a mount namespace made there")
	}
	return fault.Wrap(err, fault.ErrNoRight)
}
