package recipes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

const user = 1000

// userProgram tears down /home/r, lazily if it is given an argument.
var userProgram = h.Program{Name: "user", Main: func(args []string) error {
	opts := []mount.Option{mount.WithMounter(fusermount{mount.System()}), mount.RetryBusy(0)}
	if len(args) > 0 {
		opts = append(opts, mount.Detach(mount.AsFallback))
	}
	err := cleanup.Teardown(context.Background(), "/home/r", cleanup.WithUnmount(opts...))
	if errors.Is(err, syscall.EBUSY) {
		return fmt.Errorf("EBUSY: %w", err)
	}
	return err
}}

// addUser gives the host an account, and a copy of fusermount3 that is setuid whatever the machine's is.
func addUser(t *testing.T) {
	t.Helper()
	path, err := exec.LookPath("fusermount3")
	if err != nil {
		h.Skip(t, "fusermount3 is not installed")
	}
	program, err := os.ReadFile(path)
	h.Build(t, "dir /setuid", "link /etc/mtab /proc/self/mounts")
	h.Must(t, errors.Join(err, os.WriteFile("/setuid/fusermount3", program, 0o755), os.Chmod("/setuid/fusermount3", 0o755|os.ModeSetuid),
		os.WriteFile("/etc/passwd", fmt.Appendf(nil, "user:x:%d:%[1]d::/home:/bin/sh\n", user), 0o644)))
}

// mountAsUser leaves what a FUSE server of the user's leaves when it crashes.
func mountAsUser(t *testing.T, path string) {
	t.Helper()
	h.Mkdir(t, path)
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	h.Must(t, err)
	defer device.Close()
	h.Must(t, unix.Mount("test", path, "fuse.test", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=%d,group_id=%[2]d", device.Fd(), user)))
}

func TestFusermountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "another user")
		addUser(t)
		mountAsUser(t, "/home/r/-a b")
		mountAsUser(t, "/home/r/held")
		h.Must(t, errors.Join(os.Chown("/home", user, user), os.Chown("/home/r", user, user)))
		held, err := unix.Open("/home/r/held", unix.O_PATH|unix.O_CLOEXEC, 0)
		h.Must(t, err)
		defer unix.Close(held)
		run := func(args ...string) (string, error) {
			cmd := userProgram.Command(t, args...)
			cmd.Env, cmd.SysProcAttr = append(cmd.Env, "PATH=/setuid"), &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
			output, err := cmd.CombinedOutput()
			return string(output), err
		}
		if output, _ := run(); !strings.Contains(output, "EBUSY: ") {
			t.Errorf("got %s", output)
		}
		h.WantMounts(t, "/home", "/home/r/held")
		if output, err := run("lazily"); err != nil {
			t.Errorf("%v: %s", err, output)
		}
		h.WantGone(t, "/home/r")
	})
}
