package recipes

import (
	"slices"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// These are the layouts of the worked examples in docs/propagation.md.
const (
	hostDevLayout = "mount --rbind /dev /kubelet/pod/dev\n"

	dataDiskLayout = `mount --bind /disk/kubelet /kubelet
mount -t tmpfs volume /kubelet/volume
`
	restagedLayout = `mount -t tmpfs old /staging
mount --bind /staging /target
mount -t tmpfs new /staging
`
)

func shell(t *testing.T, script string) {
	t.Helper()
	h.RunProgram(t, "sh", "-ec", script)
}

func TestHostKeepsDevPts(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Expect("/kubelet")
		hosts := h.Mounts(t, "/dev")
		shell(t, "mkdir -p /kubelet/pod/dev\n"+hostDevLayout)
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/kubelet", events.Option()))
		events.Want(t, mount.PropagationCut, "/kubelet/pod/dev")
		h.WantMounts(t, "/kubelet")
		h.WantMounts(t, "/dev", hosts...)
		if !slices.Contains(events.Paths(mount.CopyLeft), "/dev/pts") {
			t.Errorf("got %v, want a CopyLeft event for /dev/pts", events.Paths(mount.CopyLeft))
		}

		h.Build(t, "tmpfs /dev/shm/hosts-own")
		shell(t, hostDevLayout+"umount /kubelet/pod/dev/shm/hosts-own")
		h.WantMounts(t, "/dev/shm/hosts-own") // which a plain umount loses
	})
}

func TestCopyOnADataDiskIsUnmountedToo(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Expect("/kubelet", "/disk")
		shell(t, "mkdir -p /kubelet /disk/kubelet/volume\n"+dataDiskLayout)
		h.WantMounts(t, "/disk", "/disk/kubelet/volume")
		h.Must(t, mount.UnmountTree(t.Context(), "/kubelet", mount.KeepRoot()))
		h.WantMounts(t, "/kubelet", "/kubelet")
		h.WantMounts(t, "/disk")

		shell(t, "mount -t tmpfs volume /kubelet/volume; mount --make-rslave /kubelet; umount /kubelet/volume")
		h.WantMounts(t, "/disk", "/disk/kubelet/volume") // which a make-rslave leaves behind
	})
}

func TestStagingPathKeepsItsNewMount(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Expect("/staging", "/target")
		shell(t, "mkdir /staging /target\n"+restagedLayout)
		h.WantMounts(t, "/target", "/target", "/target")
		h.WantError(t, mount.UnmountTree(t.Context(), "/target"), mount.ErrPropagation)
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/target"))
		h.WantGone(t, "/target")
		h.WantMounts(t, "/staging", "/staging", "/staging")

		shell(t, "umount /staging /staging; mkdir /target\n"+restagedLayout+"umount /target")
		h.WantMounts(t, "/staging", "/staging") // a plain umount loses the new one
	})
}
