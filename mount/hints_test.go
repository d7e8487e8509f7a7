package mount_test

import (
	"syscall"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestEachErrnoOfAnUnmountHasItsOwnHint(t *testing.T) {
	for errno, phrases := range map[syscall.Errno][]string{
		syscall.EBUSY:    {"stop what uses it, or pass Detach", "!no holder"},
		syscall.EINVAL:   {"is locked", "!Detach"},
		syscall.ENOENT:   {"same namespace", "!locked"},
		syscall.EPERM:    {"CAP_SYS_ADMIN"},
		syscall.EACCES:   {"rights"},
		syscall.ENOMEM:   {"free some memory"},
		syscall.EMFILE:   {"ulimit -n"},
		syscall.EIO:      {"dmesg", "!Detach"},
		syscall.ESTALE:   {"no longer exported"},
		syscall.ENOTCONN: {"lost its server"},
	} {
		fake := mounttest.New(r+"/v").Fail(r+"/v", errno)
		h.WantText(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake), mount.RetryBusy(0)), phrases...)
	}
}

func TestDetachIsOfferedOnlyIfItWouldBeNew(t *testing.T) {
	for when, phrase := range map[mount.When]string{mount.AsFallback: "!Detach", mount.IfBlocked: "pass Detach with AsFallback"} {
		fake := mounttest.New(r+"/v").Fail(r+"/v", syscall.EBUSY)
		h.WantText(t, mount.UnmountTree(t.Context(), r, mount.WithMounter(fake), mount.RetryBusy(0), mount.Detach(when)), "stop what uses it", phrase)
	}
}
