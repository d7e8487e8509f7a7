package main

import (
	"os"
	"testing"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestKubeadmProfile(t *testing.T) {
	for name, c := range map[string]struct{ layout, mounts []string }{
		"plain":            {},
		"symlinked":        {layout: []string{"dir /disk/kubelet", "link " + kubelet + " ../../disk/kubelet"}},
		"on its own disk":  {layout: []string{"tmpfs " + kubelet, "tmpfs /var/lib/etcd"}, mounts: []string{kubelet, "/var/lib/etcd"}},
		"linked to a disk": {layout: []string{"tmpfs /var/lib/disk", "link " + kubelet + " disk"}, mounts: []string{"/var/lib/disk"}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				h.Expect("/disk", "/var/lib")
				h.Build(t, c.layout...)
				kubeadmNode(t)
				stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--yes")
				wantText(t, stdout, "unmounted ", "The node is clean.")
				wantKubeadmReset(t)
				h.WantMounts(t, "/var/lib", c.mounts...)

				if stdout, stderr := runTool(t, 0, "--profile", "kubeadm", "--yes", "--require", "false"); stdout+stderr != "The node is clean already.\n  note: "+confinedNote+"\n" {
					t.Errorf("the second run says %q", stdout+stderr)
				}
			})
		})
	}
}

// The cut that spares the host's /dev/pts strands the copy of /dev on the disk.
func TestKubeletDirectoryBoundFromADiskTakesOneRun(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "tmpfs /disk", "bind /disk/kubelet "+kubelet)
		kubeadmNode(t)
		runJSON(t, 0, "--profile", "kubeadm")
		wantKubeadmReset(t)
		h.WantMounts(t, "/disk", "/disk")
	})
}

func TestAdviceForAMountThatHasToStayLosesNothing(t *testing.T) {
	t.Run("hidden copy", func(t *testing.T) {
		onHost(t, func(t *testing.T) {
			h.Build(t, "bind "+kubelet+" "+kubelet)
			kubeadmNode(t)
			r := runJSON(t, 1, "--profile", "kubeadm")
			wantText(t, r.Summary, "try: pass --keep with this path")
			wantNothingDeleted(t)
			runJSON(t, 0, "--profile", "kubeadm", "--keep", string(r.Problems[0].Path))
			h.WantEntries(t, kubelet, "plugins")
		})
	})
	t.Run("cover on a source", func(t *testing.T) {
		onHost(t, func(t *testing.T) {
			kubeadmNode(t)
			h.Build(t, "bind /source "+kubelet+"/v", "tmpfs /source")
			runJSON(t, 0, "--profile", "kubeadm")
			wantKubeadmReset(t)
			h.WantMounts(t, "/source", "/source")
		})
	})
}

func k0sNode(t *testing.T) {
	t.Helper()
	h.Build(t, "file /data/precious", "bind /data /var/lib/k0s/kubelet/v", "file /var/lib/k0s/bin/kubelet", "tmpfs /run/k0s/containerd/rootfs",
		"file /etc/k0s/k0stoken", "file /etc/cni/net.d/10-calico.conflist", "file /etc/cni/net.d/calico-kubeconfig",
		"file /etc/cni/net.d/10-kuberouter.conflist", "file /etc/cni/net.d/99-mine.conflist", "file /opt/bin/k0s")
}

func TestK0sProfile(t *testing.T) {
	onHost(t, func(t *testing.T) {
		k0sNode(t)
		runTool(t, 0, "--profile", "k0s", "--yes")
		h.WantGone(t, "/var/lib/k0s", "/run/k0s", "/etc/k0s")
		h.WantEntries(t, "/etc/cni/net.d", "99-mine.conflist")
		h.WantFiles(t, "/data/precious", "/opt/bin/k0s")
	})
}

func TestK0sProfileKeepsWhatTheOperatorPlaced(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "tmpfs /var/lib/k0s", "dir /elsewhere", "link /run/k0s /elsewhere", "dir /etc/k0s/containerd.d")
		k0sNode(t)
		runTool(t, 0, "--profile", "k0s", "--yes")
		h.WantMounts(t, "/var/lib/k0s", "/var/lib/k0s")
		h.WantEntries(t, "/var/lib/k0s")
		h.WantEntries(t, "/run/k0s")
		h.WantEntries(t, "/etc/k0s", "containerd.d")
		if r := runJSON(t, 0, "--profile", "k0s"); r.Changed {
			t.Errorf("the second run changed something: %+v", r)
		}
	})
}

func TestPathFlags(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /real/junk", "file /real/kept", "tmpfs /real/v", "link /a /real", "file /b/junk", "tmpfs /b/disk", "file /b/disk/junk",
			"file /c/d/junk", "file /data/precious", "link /link /data", "file /whole/sub/f", "file /full/f", "bind /data/precious /bound")
		runJSON(t, 0, "--empty", "/a/", "--keep", "/real/kept", "--keep", "/a/v", "--remove", "/b", "--empty", "/b/disk",
			"--remove-if-empty", "/c", "--remove-if-empty", "/c/d", "--remove", "/c/d/junk", "--remove", "/link", "--remove", "/bound",
			"--keep", "/whole", "--remove", "/whole/sub", "--remove-if-empty", "/full")
		h.WantEntries(t, "/a", "kept", "v")
		h.WantMounts(t, "/real", "/real/v")
		h.WantEntries(t, "/b", "disk")
		h.WantEntries(t, "/b/disk")
		h.WantGone(t, "/c", "/link", "/bound")
		h.WantFiles(t, "/data/precious", "/whole/sub/f", "/full/f")
	})
}

func TestKeepThroughASymlinkedRootKeepsOnlyThatPath(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /real/junk", "file /real/kept", "link /a /real", "link /var/run ../run", "file /run/x/junk", "file /run/x/kept")
		runJSON(t, 0, "--empty", "/a", "--keep", "/a/kept", "--remove", "/var/run/x", "--keep", "/var/run/x/kept")
		h.WantEntries(t, "/a", "kept")
		h.WantEntries(t, "/run/x", "kept")
	})
}

func TestBusyVolumeStopsEveryDeletion(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		holder := h.Sleeper("cd " + volume)
		stop := h.Start(t, holder)
		r := runJSON(t, 1, "--profile", "kubeadm", anyway, "--before-delete", "touch /ran")
		if len(r.Problems) != 1 || r.Problems[0].Path != volume || r.Problems[0].Holders[0].PID != holder.Process.Pid {
			t.Errorf("got %+v", r.Problems)
		}
		wantText(t, r.Summary, volume, "held by PID", "--detach")
		wantUntouched(t)
		h.WantGone(t, "/ran")

		stop()
		runJSON(t, 0, "--profile", "kubeadm")
		wantKubeadmReset(t)
	})
}

func TestDetachIsReportedAsSuch(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Hold(t, volume)
		wantText(t, runJSON(t, 0, "--profile", "kubeadm", anyway, "--detach").Summary, volume+" was detached")
		wantKubeadmReset(t)
	})
}

func TestSickFUSEAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		fusetest.Mount(t, "/data", kubelet+"/dead").Kill()
		hung := fusetest.Mount(t, "/data", kubelet+"/hung")
		h.Build(t, "tmpfs "+kubelet+"/hung/inner")
		hung.Stall()
		stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--dry-run")
		wantText(t, stdout, "unmount dead (fuse.test) [NETWORK SHARE]", "\n            inner (tmpfs)")

		wantText(t, runJSON(t, 1, "--profile", "kubeadm", "--timeout", "2s").Summary, "timed out", "hung/inner", "--detach")
		wantNothingDeleted(t)
		wantText(t, runJSON(t, 0, "--profile", "kubeadm", "--detach", "--force").Summary, "hung was forced")
		wantKubeadmReset(t)
	})
}

func TestRootOnAShareStopsTheResetAtOnceAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		fusetest.Mount(t, "/share", "/var/lib/etcd")
		kubeadmNode(t)
		wantText(t, runJSON(t, 1, "--profile", "kubeadm", "--before-unmount", "touch /ran").Summary, "/var/lib/etcd", "network")
		wantUntouched(t)
		h.WantGone(t, "/ran")
	})
}

func TestAnotherNamespace(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /x/ours")
		node, _ := h.Namespace(t, "mount --make-rprivate /; mount -t tmpfs node /x; mkdir /x/v; mount -t tmpfs v /x/v; touch /x/theirs")
		runJSON(t, 0, "--empty", "/x", "--mount-namespace", node, "--require", "test -e /x/theirs", "--may-detach-mounts")
		h.In(t, node, func() { h.WantEntries(t, "/x") })
		h.WantFiles(t, "/x/ours")
		runJSON(t, 2, "--empty", "/x", "--mount-namespace", "/etc/passwd")
	})
}

func TestUnlock(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /x/ro/f")
		h.Must(t, os.Chmod("/x/ro", 0o555))
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			wantText(t, runJSON(t, 1, "--remove", "/x", anyway).Summary, "--unlock")
			runJSON(t, 0, "--remove", "/x", anyway, "--unlock")
		})
		h.WantGone(t, "/x")
	})
}

func TestTargetBehindALinkThatAnotherDeletes(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /out/x/f", "link /out/link /data", "dir /out/empty", "file /out/other", "link /k/pods /out", "file /data/precious")
		runJSON(t, 0, "--empty", "/k", "--remove", "/k/pods/x", "--remove", "/k/pods/link", "--remove-if-empty", "/k/pods/empty")
		h.WantEntries(t, "/out", "other")
		h.WantFiles(t, "/data/precious")
	})
}
