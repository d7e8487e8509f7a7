package driver_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
	"github.com/teardown/teardown/mount"
)

const disk = arena + "/mnt/disk"

// hostsOwn has layouts in which a pod's directory has twins of the host's mounts in disk, and neither a
// pod's table nor a clone's shows that those are the originals.
var hostsOwn = map[string][]string{
	"a whole filesystem":    {"tmpfs " + disk, "tmpfs " + disk + "/inner", "tmpfs " + disk + "/inner/deeper", "rbind " + disk + " " + target(0)},
	"a later submount":      {"tmpfs " + disk, "bind " + disk + " " + target(0), "tmpfs " + disk + "/inner"},
	"a disk on a directory": {"bind " + disk + " " + target(0), "tmpfs " + disk},
	"a disk on the source":  {"tmpfs " + disk, "bind " + disk + " " + target(0), "tmpfs " + disk},
}

func TestPodWithHostPIDSparesTheHostsOriginals(t *testing.T) {
	for name, lines := range hostsOwn {
		for volume, kubeletDir := range map[string][]string{
			kubelet: nil, kubelet + "/pods": {"tmpfs " + arena + "/big", "bind " + arena + "/big/kubelet " + kubelet},
		} {
			for _, call := range []request{{unmountTree, target(0), ""}, {unmountTree, volume, ""}, {teardown, target(0), ""}, {removeMountPoint, target(0), ""}} {
				t.Run(strings.ReplaceAll(fmt.Sprint(name, ", ", volume, ", ", call), "/", "_"), func(t *testing.T) {
					h.Run(t, func(t *testing.T) {
						defer buildNode(t, kubeletDir)()
						h.Build(t, lines...)
						before := h.Mounts(t, disk)
						c := startContainer(t, pod{[]string{volume}, true})
						r := c.ask(call.Verb, call.Path, "")
						h.WantMounts(t, disk, before...)
						// Only deleting its mount point can take a stacked mount without its twin.
						if mayRefuse := strings.HasPrefix(name, "a disk on") && call.Verb == unmountTree; r.Error != "" && !mayRefuse {
							t.Error(r.Error)
						} else if call.Verb != unmountTree && !isGone(t, target(0)) {
							t.Errorf("the host still has %q", mountsOf(t, target(0)))
						}
					})
				})
			}
		}
	}
}

func TestCloneSparesTheHostsOriginals(t *testing.T) {
	for name, lines := range hostsOwn {
		// A clone lists its mounts depth first, so which twin seems older depends on which disk came first.
		for _, kubeletDir := range [][]string{nil, {"tmpfs " + kubelet}} {
			t.Run(fmt.Sprint(name, ", ", len(kubeletDir)), func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					defer buildNode(t, kubeletDir)()
					h.Build(t, lines...)
					before := h.Mounts(t, disk)
					layouts.InClone(t, func() {
						if err := mount.UnmountTree(t.Context(), kubelet+"/pods"); strings.HasPrefix(name, "a disk on") {
							h.WantError(t, err, mount.ErrPropagation)
						} else {
							h.Must(t, err)
						}
						h.Must(t, cleanup.Teardown(t.Context(), kubelet+"/pods"))
					})
					h.WantMounts(t, disk, before...)
					h.WantMounts(t, kubelet+"/pods")
				})
			})
		}
	}
}

func TestChrootSparesTheHostsOriginals(t *testing.T) {
	for name, jail := range map[string][]string{"a directory": nil, "a mount point": {"tmpfs " + kubelet}} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				defer buildNode(t, jail)()
				h.Build(t, slices.Concat(hostsOwn["a whole filesystem"], []string{"tmpfs " + target(1), "tmpfs " + target(1), "tmpfs " + target(1) + "/inner"})...)
				before := h.Mounts(t, disk)
				h.OnOwnThread(t, func() {
					h.Must(t, unix.Chroot(kubelet))
					h.Must(t, mount.UnmountTree(t.Context(), "/pods"))
				})
				h.WantMounts(t, disk, before...)
				h.WantMounts(t, kubelet+"/pods")
			})
		})
	}
}

// The host's table must not stop the unmounts that have to reach the host.
func TestPodWithHostPIDStillUnmountsTheHostsCopies(t *testing.T) {
	for name, kubeletDir := range map[string][]string{"plain": nil, "on a disk": {"tmpfs " + arena + "/big", "bind " + arena + "/big/kubelet " + kubelet}} {
		for i, root := range []string{kubelet, kubelet + "/pods", target(0)} {
			t.Run(fmt.Sprint(name, ", ", i), func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					defer buildNode(t, kubeletDir)()
					h.Build(t, "tmpfs "+target(0), "tmpfs "+target(0))
					c := startContainer(t, pod{[]string{kubelet}, true})
					c.must("tmpfs", target(0)+"/inner", "made in the pod")
					h.Build(t, "tmpfs "+target(0)+"/inner/deeper")
					c.must(unmountTree, root, "")
					if left := mountsOf(t, target(0)); len(left) > 0 {
						t.Errorf("the host still has %q", left)
					}
				})
			})
		}
	}
}
