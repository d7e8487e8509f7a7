//go:build guest

package guest_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// deadDisk mounts a disk with unwritten data, and makes its writes hang by freezing the
// filesystem that holds its image.
func deadDisk(t *testing.T, point string) (revive func()) {
	t.Helper()
	const freeze, thaw = 0xC0045877, 0xC0045878 // FIFREEZE, FITHAW
	h.MountImage(t, "ext4", "/outer")
	h.RunProgram(t, "mkfs.ext4", "-q", "/outer/image", "8M")
	device, _ := h.Loop(t, "/outer/image")
	h.Mkdir(t, point)
	h.Must(t, unix.Mount(device, point, "ext4", 0, ""))
	h.Write(t, point+"/unwritten")
	outer, err := os.Open("/outer")
	h.Must(t, err)
	h.Must(t, unix.IoctlSetInt(int(outer.Fd()), freeze, 0))
	revive = func() { _ = unix.IoctlSetInt(int(outer.Fd()), thaw, 0) }
	t.Cleanup(func() { revive(); outer.Close() })
	return revive
}

// startNodereset returns when the output ends, which may be long before the process does.
func startNodereset(t *testing.T, args ...string) (cmd *exec.Cmd, output string) {
	t.Helper()
	cmd = exec.Command(os.Getenv("NODERESET"), append(args, "--empty", "/k", "--yes")...)
	pipe, err := cmd.StdoutPipe()
	h.Must(t, err)
	cmd.Stderr = cmd.Stdout
	h.Must(t, cmd.Start())
	text, err := io.ReadAll(pipe)
	h.Must(t, err)
	return cmd, string(text)
}

func TestNoderesetOnADeadDiskAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		want := func(cmd *exec.Cmd, output string, exit int, part string) {
			t.Helper()
			t.Log(output)
			if err := cmd.Wait(); cmd.ProcessState.ExitCode() != exit || !strings.Contains(output, part) {
				t.Errorf("got %v, want exit status %d and %q", err, exit, part)
			}
		}
		h.Write(t, "/k/config")
		revive := deadDisk(t, "/k/volume")
		first, blocked := startNodereset(t, "--timeout", "5s")
		h.WantFiles(t, "/k/config")
		h.Eventually(t, "all but its blocked thread to end", func() bool {
			threads, _ := os.ReadDir(fmt.Sprint("/proc/", first.Process.Pid, "/task"))
			_, err := os.Readlink(fmt.Sprint("/proc/", first.Process.Pid, "/ns/mnt"))
			return err != nil && len(threads) == 2
		})

		cmd, output := startNodereset(t, "--retry-busy", "0s")
		want(cmd, output, 3, "an earlier run that is still blocked")
		cmd, output = startNodereset(t, "--refuse-in-use=false")
		want(cmd, output, 0, "but it may still be in use")

		revive()
		want(first, blocked, 1, "/k/volume: ")
		cmd, output = startNodereset(t)
		want(cmd, output, 0, "The node is clean already.")
	})
}
