package driver_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// The pod has the kubelet's directory alone, so its table shows none of these sources.
func TestHostKeepsWhatThePodCannotSee(t *testing.T) {
	const bound = kubelet + "/pods/0/bound"
	for name, lines := range map[string][]string{
		"its /dev":       {"tmpfs /dev/shm/deeper", "rbind /dev " + bound},
		"a subdirectory": {"tmpfs " + arena + "/data/sub/disk", "tmpfs " + arena + "/data/sub/disk/deeper", "rbind " + arena + "/data/sub " + bound},
	} {
		for _, hostPID := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", hostPID ", hostPID), func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					defer buildNode(t, nil)()
					h.Build(t, lines...)
					outside := func() []string { return slices.Concat(h.Mounts(t, "/dev"), h.Mounts(t, arena+"/data")) }
					before := outside()
					startContainer(t, pod{[]string{kubelet}, hostPID}).must(teardown, bound, "")
					if after := outside(); !slices.Equal(after, before) {
						t.Errorf("the host had %q, and has %q", before, after)
					}
					h.WantMounts(t, kubelet)
				})
			})
		}
	}
}

func TestPlainNestStillUnmountsOnTheHostAndIsFoundBusyThere(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		defer buildNode(t, nil)()
		h.Build(t, "tmpfs "+target(0), "tmpfs "+target(0)+"/inner")
		c := startContainer(t, pod{Volumes: []string{kubelet}})
		release := h.Hold(t, target(0)+"/inner")
		if r := c.ask(unmountTree, kubelet, ""); !r.Busy {
			t.Errorf("got %+v", r)
		}
		release()
		c.must(unmountTree, kubelet, "") // with the pod's own bind, whose source it cannot see
		h.WantMounts(t, kubelet)
	})
}

func TestVolumeOfAContainerInARootThatIsBoundFromADisk(t *testing.T) {
	for name, source := range map[string]string{"a directory": arena + "/disk/kubelet", "the whole disk": arena + "/disk"} {
		for way, option := range map[string]mount.Option{"taken": mount.KeepRoot(), "left": mount.StrictIsolation()} {
			t.Run(name+", "+way, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					defer buildNode(t, []string{"tmpfs " + arena + "/disk", "bind " + source + " " + kubelet})()
					c := startContainer(t, pod{Volumes: []string{kubelet}})
					c.must("tmpfs", target(0), "volume")
					c.must("tmpfs", target(0), "its second layer")
					c.stop()
					copied := source + "/pods/0/mount"
					for range 2 {
						err := cleanup.Teardown(t.Context(), kubelet)
						if err == nil && !h.KernelAtLeast(6, 8) { // an older table lists the tree's copy first
							h.WantMounts(t, copied)
							return
						}
						h.WantError(t, err, mount.ErrPropagation, mount.ErrMountsRemain)
						h.WantText(t, err, copied)
					}
					h.Must(t, mount.UnmountTree(t.Context(), kubelet, option))
					h.Must(t, cleanup.Teardown(t.Context(), kubelet))
					if left := len(h.Mounts(t, copied)) > 0; left != (way == "left") {
						t.Errorf("the copy is left: %v", left)
					}
				})
			})
		}
	}
}

func TestVolumeOfTheHostInARootThatIsAWholeDiskGoesUnderBothNames(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		defer buildNode(t, []string{"tmpfs " + arena + "/disk", "bind " + arena + "/disk " + kubelet, "tmpfs " + target(0)})()
		h.Must(t, cleanup.Teardown(t.Context(), kubelet))
		h.WantMounts(t, arena, arena, arena+"/disk")
	})
}
