package host_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/host"
	"github.com/teardown/teardown/internal/testing/hosttest"
)

func TestMain(m *testing.M) { hosttest.Main(m) }

func TestHostIsSharedAndSeesTheMachineReadOnly(t *testing.T) {
	hosttest.Run(t, func(t *testing.T) {
		for _, m := range hosttest.Table(t) {
			if m.Mountpoint == "/" && m.FSType != "tmpfs" {
				t.Errorf("/ is %s, want tmpfs", m.FSType)
			}
			if !strings.HasPrefix(m.Optional, "shared:") || strings.Contains(m.Optional, "master:") {
				t.Errorf("%s propagates as %q, want shared and no slave", m.Mountpoint, m.Optional)
			}
		}
		for _, path := range []string{"/usr", "/proc/sys/kernel/hostname"} {
			var st unix.Statfs_t
			if err := unix.Statfs(path, &st); err != nil || st.Flags&unix.ST_RDONLY == 0 {
				t.Errorf("%s should be read-only: %v", path, err)
			}
		}
		if _, err := os.Stat("/home"); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the machine's /home shows: %v", err)
		}
		hosttest.Write(t, host.ScratchDir+"/file")
	})
}
