package driver_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const (
	// arena is a mount that holds all of one node, so that the next starts afresh.
	arena   = "/node"
	kubelet = arena + "/kubelet"
	staging = kubelet + "/plugins/volume/globalmount"
)

func target(pod int) string { return fmt.Sprint(kubelet, "/pods/", pod, "/mount") }

// kubeletDirs has the places where operators put the kubelet's directory.
var kubeletDirs = []struct {
	name   string
	layout []string
}{
	{"plain", nil},
	{"own_disk", []string{"tmpfs " + kubelet}},
	{"bound_from_a_disk", []string{"tmpfs " + arena + "/disk", "bind " + arena + "/disk/kubelet " + kubelet}},
	{"bound_on_itself", []string{"bind " + kubelet + " " + kubelet}},
}

// volumeSets has what drivers' manifests bind in.
var volumeSets = [][]string{
	{kubelet},
	{kubelet + "/pods", kubelet + "/plugins"},
	{kubelet + "/plugins", kubelet + "/pods"},
	{kubelet, "/"},
	{"/", kubelet + "/pods", kubelet + "/plugins"},
}

// buildNode makes the host's side, and returns a function that takes it away.
func buildNode(t *testing.T, kubeletDir []string) (remove func()) {
	t.Helper()
	h.Build(t, "tmpfs /run", "tmpfs "+arena)
	h.Build(t, kubeletDir...)
	h.Build(t, "dir "+kubelet+"/pods", "dir "+kubelet+"/plugins")
	return func() {
		h.Must(t, unix.Unmount(arena, unix.MNT_DETACH))
		h.Must(t, unix.Unmount("/run", unix.MNT_DETACH))
	}
}

// mountsOf lists the host's mounts on or inside a path in the kubelet's directory, by any name of that.
func mountsOf(t *testing.T, path string) []string {
	t.Helper()
	return slices.DeleteFunc(h.Mounts(t, arena), func(point string) bool {
		return !strings.Contains(point+"/", strings.TrimPrefix(path, kubelet)+"/")
	})
}

func isGone(t *testing.T, path string) bool {
	t.Helper()
	_, err := os.Lstat(path)
	return os.IsNotExist(err) && len(mountsOf(t, path)) == 0
}
