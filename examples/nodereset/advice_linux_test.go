package main

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestLibrarysHintSurvives(t *testing.T) {
	for name, c := range map[string]struct {
		layout []string
		exit   int
		args   string
		want   string
	}{
		"a read-only filesystem": {nil, 1, "--empty /ro", "dmesg"},
		"a mount on the root":    {[]string{"dir /x/d", "private /", "bind /x /other", "tmpfs /other/d", "tmpfs /other"}, 1, "--remove /x/d", "give it to --empty"},
		"a disk that is kept":    {[]string{"tmpfs /x", "file /x/kept"}, 1, "--remove /x --keep /x/kept", "give it to --empty"},
		"a kernel interface":     {nil, 2, "--empty /dev/pts", "check the path"},
		"no namespace":           {nil, 2, "--empty /x --mount-namespace /etc/passwd", "/proc/1/ns/mnt"},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				h.Build(t, append(c.layout, "tmpfs /ro", "file /ro/f")...)
				h.Must(t, unix.Mount("", "/ro", "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
				wantText(t, runJSON(t, c.exit, strings.Fields(c.args)...).Problems[0].Advice, c.want)
			})
		})
	}
}

func TestLoopDeviceIsToBeReleasedNotDetachedAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Must(t, os.WriteFile(secret+"/image", make([]byte, 4096), 0o600))
		device, _ := h.Loop(t, secret+"/image")
		wantRefusal(t, kubeadm, secret+"/image", "loop device "+device, "losetup -d")
		runJSON(t, 0, "--profile", "kubeadm", "--dry-run", "--before-unmount", "true")
		summary := runJSON(t, 1, "--profile", "kubeadm", anyway).Summary
		if wantText(t, summary, "loop device "+device, "losetup -d"); strings.Contains(summary, "--detach") {
			t.Errorf("got:\n%s", summary)
		}
		wantNothingDeleted(t)
	})
}
