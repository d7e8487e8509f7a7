package recipes

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"syscall"
	"testing"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestMain(m *testing.M) { h.Main(m, userProgram) }

const kubelet = "/var/lib/kubelet"

// onEachNode runs a test with the kubelet's directory plain, and bound from a data disk.
func onEachNode(t *testing.T, test func(t *testing.T)) {
	t.Helper()
	for name, line := range map[string]string{"plain": "dir " + kubelet, "bound": "bind /disk/kubelet " + kubelet} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Expect("/disk")
				h.Build(t, line, "file /volume/precious")
				test(t)
				h.WantFiles(t, "/volume/precious")
			})
		})
	}
}

func TestWholeTrees(t *testing.T) {
	onEachNode(t, func(t *testing.T) {
		ctx, pod := t.Context(), kubelet+"/pods/p"
		for _, recipe := range []func() error{
			func() error { return resetKubelet(ctx) },
			func() error { return cleanKubeletDir(ctx, kubelet) },
			func() error { return ensureRemoveAll(ctx, kubelet+"/pods") },
			func() error { return reset(ctx, kubelet+"/pods", mount.System()) },
			func() error {
				h.WantError(t, cleanup.SafeRemoveAll(ctx, pod), cleanup.ErrMountBoundary)
				h.Hold(t, pod+"/v")
				return errors.Join(recursiveUnmount(ctx, pod), cleanup.SafeRemoveAll(ctx, kubelet+"/pods"))
			},
		} {
			h.Build(t, "file "+pod+"/etc-hosts", "bind /volume "+pod+"/v", "rbind /dev "+pod+"/dev")
			h.Must(t, recipe())
			h.WantEntries(t, kubelet)
		}
	})
}

func TestResetK0s(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /var/lib/k0s", "file /var/lib/k0s/bin/kubelet", "file /var/lib/k0s/images/bundle", "tmpfs /run/k0s/rootfs")
		const kubeletRoot = "/var/lib/k0s/kubelet"
		h.Build(t, "tmpfs "+kubeletRoot, "file /volume/precious", "bind /volume "+kubeletRoot+"/pods/v")
		release := h.Hold(t, "/run/k0s/rootfs")
		h.WantError(t, resetK0s(t.Context(), kubeletRoot), syscall.EBUSY)
		h.WantFiles(t, "/var/lib/k0s/bin/kubelet")
		release()
		h.Must(t, resetK0s(t.Context(), kubeletRoot))
		h.WantEntries(t, "/var/lib/k0s", "images")
		h.WantGone(t, "/run/k0s")

		h.Build(t, "bind /volume "+kubelet+"/pods/v")
		h.Must(t, resetK0s(t.Context(), kubelet))
		h.WantGone(t, kubelet)
		h.WantFiles(t, "/volume/precious")
	})
}

func TestResetHost(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		container, _ := h.Namespace(t, "mount --make-rprivate /")
		h.Build(t, "tmpfs /var/lib/k0s/v")
		h.In(t, container, func() { h.Must(t, resetHost(t.Context())) })
		h.WantMounts(t, "/var/lib/k0s")
		h.WantGone(t, "/var/lib/k0s")
	})
}

func TestLifeOfAVolume(t *testing.T) {
	onEachNode(t, func(t *testing.T) {
		const stage, target, subPath = kubelet + "/plugins/stage", kubelet + "/pods/target", kubelet + "/pods/subpath"
		wantPublished := func(want bool) {
			t.Helper()
			if got, err := stillPublished(t.Context(), stage, ""); got != want || err != nil {
				t.Errorf("got %v, %v, want %v", got, err, want)
			}
		}
		h.Build(t, "tmpfs "+stage)
		wantPublished(false)
		h.Build(t, "bind "+stage+" "+target, "bind "+stage+"/sub "+subPath)
		h.Must(t, nodeUnpublishVolume(t.Context(), target))
		wantPublished(true)

		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		h.WantError(t, nodeUnpublishVolume(cancelled, subPath), context.Canceled)
		h.Must(t, undoPublish(cancelled, subPath))
		wantPublished(false)

		h.Must(t, nodeUnstageVolume(stage, mountutils.NewWithoutSystemd("")))
		wantPublished(false)
		h.WantGone(t, stage, target, subPath)
	})
}

// Two mounts of one NFS export share a superblock, as these two do, and are no peers.
func TestTwoVolumesThatStageOneExport(t *testing.T) {
	onEachNode(t, func(t *testing.T) {
		const a, b, target = kubelet + "/plugins/a", kubelet + "/plugins/b", kubelet + "/pods/target"
		h.Build(t, "tmpfs "+a, "bind "+a+" "+b, "private "+b, "shared "+b)
		wantPublished := func(stage string, want bool) {
			t.Helper()
			if got, err := stillPublished(t.Context(), stage, ""); got != want || err != nil {
				t.Errorf("%s: got %v, %v, want %v", stage, got, err, want)
			}
		}
		wantPublished(a, false)
		h.Build(t, "bind "+b+" "+target)
		wantPublished(a, false)
		wantPublished(b, true)
		h.Build(t, "slave "+target) // as a failed RemoveMountPoint can leave it
		wantPublished(a, false)
		wantPublished(b, true)
		h.Must(t, unpublishNetworkVolume(t.Context(), target))
		wantPublished(b, false)
		h.Must(t, cleanup.Teardown(t.Context(), kubelet+"/plugins"))
		h.WantGone(t, kubelet+"/plugins")
	})
}

func TestDeleteBundle(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /odd/rootfs/precious")
		for _, bundle := range []string{"/plain", "/odd"} {
			h.Build(t, "file "+bundle+"/config.json", "tmpfs "+bundle+"/rootfs", "rbind /dev "+bundle+"/rootfs/dev", "tmpfs "+bundle+"/shm")
			h.Build(t, "file /state"+bundle+"/log", "link "+bundle+"/work /state"+bundle)
		}
		h.Expect("/.plain")
		release := h.Hold(t, "/plain/shm")
		h.WantError(t, deleteBundle(t.Context(), "/plain", cleanup.WithUnmount(mount.RetryBusy(0))), syscall.EBUSY)
		h.WantGone(t, "/plain")
		release()
		h.Must(t, errors.Join(deleteBundle(t.Context(), "/plain"), deleteBundle(t.Context(), "/plain")))
		h.WantGone(t, "/.plain")
		h.WantEntries(t, "/state", "odd")
		h.WantError(t, deleteBundle(t.Context(), "/odd"), syscall.ENOTEMPTY)
		h.WantFiles(t, "/odd/rootfs/precious", "/odd/config.json", "/state/odd/log")
	})
}

func TestRuntimesOtherMounts(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /b/rootfs", "bind /proc/self/ns/net /run/netns/cni-1", "file /snapshots/1/fs/f", "bind /snapshots/1/fs /leaked")
		h.Must(t, errors.Join(unmountRootfs(t.Context(), ""), unmountRootfs(t.Context(), "/b/rootfs")))
		h.WantMounts(t, "/b")
		h.Hold(t, "/run/netns/cni-1")
		h.Must(t, errors.Join(removeNetworkNamespace(t.Context(), "/run/netns/cni-1"), removeSnapshot(t.Context(), "/snapshots/1")))
		h.WantGone(t, "/run/netns/cni-1", "/snapshots/1")
	})
}

func TestEnsureRemoveAllNeitherWaitsNorFollowsALink(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /c/shm", "file /volume/precious", "link /link /volume")
		h.Hold(t, "/c/shm")
		beforeTheDefaultBudgetEnds := h.Deadline(t, 1900*time.Millisecond)
		h.Must(t, errors.Join(ensureRemoveAll(beforeTheDefaultBudgetEnds, "/c"), ensureRemoveAll(t.Context(), "/link")))
		h.WantGone(t, "/c", "/link")
		h.WantFiles(t, "/volume/precious")
	})
}

func TestLifeOfARawBlockVolume(t *testing.T) {
	onEachNode(t, func(t *testing.T) {
		const devices = kubelet + "/plugins/kubernetes.io/csi/volumeDevices"
		const stage, target = devices + "/staging/pv", devices + "/publish/pv/pod"
		h.Build(t, "dir "+stage, "link /by-id /dev/zero", "bind /dev/zero "+target)
		for _, want := range []bool{true, false} {
			if !want {
				h.Must(t, nodeUnpublishVolume(t.Context(), target))
			}
			if got, err := stillPublished(t.Context(), stage, "/by-id"); got != want || err != nil {
				t.Errorf("got %v, %v, want %v", got, err, want)
			}
		}
		h.WantGone(t, target)
	})
}

func TestKubeletsLogNamesTheHolderAndNoOption(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /target")
		h.Hold(t, "/target")
		ctx := t.Context()
		for _, err := range []error{nodeUnpublishVolume(ctx, "/target"), unpublishNetworkVolume(ctx, "/target"), undoPublish(ctx, "/target")} {
			h.WantText(t, err, "held by PID", "stop what uses it", "!Detach")
		}
	})
}

func TestUnmountAndRemove(t *testing.T) {
	onEachNode(t, func(t *testing.T) {
		h.Build(t, "bind /proc/self/ns/net /run/netns/cni-1", "bind /proc/self/ns/net /run/netns/mine", "file /run/netns/cni-file")
		h.Must(t, unmountAndRemove(t.Context(), "/run/netns", "cni-"))
		h.WantEntries(t, "/run/netns", "mine", "cni-file")
		h.WantMounts(t, "/run/netns", "/run/netns/mine")

		const pod = kubelet + "/pods/p"
		h.Build(t, "file "+pod+"/etc-hosts", "bind /volume "+pod+"/v", "bind /volume "+pod+"/v-2", "tmpfs "+pod+"/s", "tmpfs "+pod+"/s", "rbind /dev "+pod+"/dev")
		h.Must(t, unmountAndRemove(t.Context(), kubelet+"/pods", ""))
		h.WantEntries(t, pod, "etc-hosts")

		h.Build(t, "tmpfs /host/m", "link "+pod+"/v/d /host", "tmpfs "+pod+"/v", "tmpfs "+pod+"/v/d/m")
		h.WantError(t, unmountAndRemove(t.Context(), kubelet, ""), syscall.ENOTEMPTY)
		h.WantMounts(t, "/host", "/host/m")
	})
}

func TestRemoveLogged(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/idle", "tmpfs /r/busy")
		h.Hold(t, "/r/busy")
		var lines strings.Builder
		err := removeLogged(t.Context(), slog.New(slog.NewTextHandler(&lines, &slog.HandlerOptions{Level: slog.LevelDebug})), "/r")
		if h.WantError(t, err, syscall.EBUSY); strings.Contains(err.Error(), "Detach") {
			t.Errorf("a hint in %q", err)
		}
		for _, want := range []string{"event.kind=unmounted event.path=/r/idle", "cause.op=unmount cause.path=/r/busy", "cause.holders=", "cause.hint="} {
			if !strings.Contains(lines.String(), want) {
				t.Errorf("no %q in:\n%s", want, &lines)
			}
		}
	})
}

func TestUnstageDiskAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const stage = kubelet + "/plugins/stage"
		h.MountImage(t, "ext4", stage)
		table := h.Table(t)
		device := table[len(table)-1].Source
		_, stop := h.Namespace(t, "mount --make-rslave /; mkdir /data; mount --bind "+stage+" /data") // a container that lives on
		h.WantText(t, unstageDisk(t.Context(), stage, "/dev/disk/by-id/out-of-sight"), "still attached")
		h.WantMounts(t, stage, stage)
		request := h.Deadline(t, time.Minute)
		err := unstageDisk(request, stage, device)
		h.WantError(t, err, syscall.EBUSY)
		h.WantText(t, err, "held by", "/data")
		h.Must(t, request.Err())
		h.WantGone(t, stage)
		stop()
		h.Must(t, unstageDisk(t.Context(), stage, device))
		h.Must(t, unstageDisk(t.Context(), kubelet+"/plugins/other", "/dev/disk/by-id/detached"))
	})
}
