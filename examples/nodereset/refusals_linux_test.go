package main

import (
	"fmt"
	"os"
	"path"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const hostsDatabase = etcdDir + "/member/db"

func TestDatabaseWithoutAManifestIsNotTheNodes(t *testing.T) {
	for name, manifest := range map[string]func() error{
		"no manifest":   func() error { return os.Remove(etcdManifest) },
		"an empty one":  func() error { return os.WriteFile(etcdManifest, nil, 0o600) },
		"a damaged one": func() error { return os.WriteFile(etcdManifest, []byte("spec: ["), 0o600) },
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				build := func() {
					kubeadmNode(t)
					h.Must(t, manifest())
				}
				build()
				for _, extra := range [][]string{nil, {anyway}, {"--keep", etcdDir + "/other"}} {
					wantRefusal(t, append(extra, kubeadm...), "etcd.yaml", "--empty "+etcdDir, "--keep "+etcdDir)
				}
				wantUntouched(t)

				runJSON(t, 0, "--profile", "kubeadm", "--keep", etcdDir)
				h.WantFiles(t, hostsDatabase)
				h.WantEntries(t, kubelet)
				build()
				runJSON(t, 0, "--profile", "kubeadm", "--empty", etcdDir)
				wantKubeadmReset(t)
			})
		})
	}
}

func TestWorkersEmptyEtcdDirectoryIsNoReasonToRefuse(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file "+kubelet+"/config.yaml", "tmpfs "+etcdDir, "dir "+etcdDir+"/lost+found")
		wantNoUser(t, runJSON(t, 0, kubeadm...))
	})
}

func TestDatabaseThatTheManifestNamesGoes(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "file /data/etcd/member/db", "file /data/etcd/backup", "link /link "+etcdDir)
		writeManifest(t, "/data/etcd")
		wantStaying(t, runJSON(t, 0, kubeadm...), etcdDir)
		h.WantEntries(t, "/data/etcd", "backup")
		h.WantFiles(t, hostsDatabase)
		h.WantEntries(t, path.Dir(etcdManifest))

		writeManifest(t, "/link/")
		wantNoUser(t, runJSON(t, 0, kubeadm...))
		h.WantEntries(t, etcdDir)
	})
}

func TestManifestGoesLast(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "file /etc/kubernetes/manifests/other.yaml", "tmpfs /db", "file /db/member/db")
		writeManifest(t, "/db")
		h.Must(t, unix.Mount("", "/db", "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		runJSON(t, 1, kubeadm...)
		h.WantEntries(t, path.Dir(etcdManifest), "etcd.yaml")

		h.Must(t, unix.Mount("", "/db", "", unix.MS_REMOUNT, ""))
		runJSON(t, 0, "--profile", "kubeadm", "--keep", etcdManifest)
		h.WantEntries(t, "/db")
		h.WantEntries(t, path.Dir(etcdManifest), "etcd.yaml")
		runJSON(t, 0, kubeadm...)
		h.WantEntries(t, path.Dir(etcdManifest))
	})
}

func TestPodVolumesOutsideEveryTargetAreARefusal(t *testing.T) {
	for _, profile := range []string{"kubeadm", "k0s"} {
		t.Run(profile, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				const other = "/data/kubelet"
				h.Build(t, "tmpfs "+other+"/pods/1/volumes/kubernetes.io~projected/token", "tmpfs "+other+"/pods/2/volumes/kubernetes.io~secret/s")
				args := []string{"--profile", profile}
				wantRefusal(t, args, other+"/pods: ", "--empty", "--keep")
				wantRefusal(t, append(args, anyway), other+"/pods: ")
				runJSON(t, 0, "--remove", "/unrelated")
				runJSON(t, 0, append(args, "--keep", other)...)
				runJSON(t, 0, append(args, "--empty", other)...)
				h.WantEntries(t, other)
			})
		})
	}
}

func TestKeepOfAPathThatIsNowhereIsAUsageError(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		for _, how := range []string{"--yes", "--dry-run"} {
			wantText(t, runJSON(t, 2, "--profile", "kubeadm", "--keep", "/etc/kubernets/pki/ca.key", how).Summary, "/etc/kubernets/pki/ca.key", "does not exist")
		}
		wantUntouched(t)
		runJSON(t, 0, "--profile", "kubeadm", "--keep", "/etc/kubernetes/pki/not-yet.key", "--keep", "/etc/kubernetes/audit.yaml")
		wantKubeadmReset(t)
	})
}

// The throwaway host is a PID namespace, as a pod without hostPID and a node of kind both are.
func TestPodWithoutHostPIDIsRefusedAndANodeThatIsAContainerIsNot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "file "+kubelet+"/pods/ours/etc-hosts", "bind "+kubelet+"/pods/ours/etc-hosts /etc/hosts")
		wantRefusal(t, kubeadm, "hostPID", anyway)
		wantRefusal(t, append(kubeadm, "--before-unmount", "true"), "hostPID")
		h.Must(t, unix.Unmount("/etc/hosts", 0))

		h.Build(t, "tmpfs /outer", "file /outer"+kubelet+"/pods/node/etc-hosts", "bind /outer"+kubelet+"/pods/node/etc-hosts /etc/hosts")
		wantNoUser(t, runJSON(t, 0, kubeadm...))
		wantKubeadmReset(t)
	})
}

func TestMountThatIsStoredInATargetIsARefusal(t *testing.T) {
	onHost(t, func(t *testing.T) {
		k0sNode(t)
		h.Build(t, "dir /lower", "file /var/lib/k0s/containerd/layer/f", "bind /var/lib/k0s/storage /var/lib/longhorn")
		h.Mount(t, "overlay", "/run/k0s/containerd/task", "userxattr,lowerdir=/lower:/var/lib/k0s/containerd/layer")
		wantRefusal(t, []string{"--profile", "k0s"}, "/var/lib/longhorn", anyway)

		// The overlay goes with another target.
		h.Must(t, unix.Unmount("/var/lib/longhorn", 0))
		if r := runJSON(t, 0, "--profile", "k0s", "--dry-run"); r.Targets[0].Entries == 0 {
			t.Errorf("got %+v", r)
		}
		h.Build(t, "bind /var/lib/k0s/storage /var/lib/longhorn")
		runJSON(t, 0, "--profile", "k0s", anyway)
		h.WantGone(t, "/var/lib/k0s", "/run/k0s")
	})
}

func TestK0sProfileTakesTheNetworkNamespacesThatNoProcessIsIn(t *testing.T) {
	onHost(t, func(t *testing.T) {
		add := func(name string) (pid int, stop func()) {
			cmd := h.Sleeper("")
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
			stop = h.Start(t, cmd)
			h.Build(t, fmt.Sprint("bind /proc/", cmd.Process.Pid, "/ns/net /run/netns/", name))
			return cmd.Process.Pid, stop
		}
		for _, name := range []string{"cni-idle", "the-operators"} {
			_, stop := add(name)
			stop()
		}
		add("cni-podman")
		pod, _ := add("cni-pod")
		h.Write(t, "/run/netns/cni-unmounted")
		stdout, _ := runTool(t, 0, "--profile", "k0s", "--dry-run")
		wantText(t, stdout, "Remove /run/netns/cni-pod if no process is in it")
		runJSON(t, 0, "--profile", "k0s", "--before-unmount", fmt.Sprintf("kill %d; while [ -e /proc/%[1]d/ns/net ]; do sleep 0.1; done", pod))
		h.WantEntries(t, "/run/netns", "cni-podman", "the-operators")
		wantText(t, runJSON(t, 0, "--profile", "k0s").Summary, "clean already")
	})
}

func TestWhatAGuardNeedsGoesLast(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const certificate = kubelet + "/pki/kubelet-client-current.pem"
		kubeadmNode(t)
		h.Build(t, "file "+kubelet+"/pki/kubelet-client-1.pem", "link "+certificate+" kubelet-client-1.pem", "tmpfs "+etcdDir, "file "+hostsDatabase)
		h.Must(t, os.Remove("/etc/kubernetes/kubelet.conf"))
		h.Build(t, "link /etc/kubernetes/kubelet.conf /data/precious")
		h.Must(t, unix.Mount("", etcdDir, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		args := []string{"--profile", "kubeadm", "--require", "cat /etc/kubernetes/kubelet.conf " + certificate}
		for range 2 {
			runJSON(t, 1, args...)
			h.WantEntries(t, kubelet, "pki")
		}
		h.Must(t, unix.Mount("", etcdDir, "", unix.MS_REMOUNT, ""))
		wantNoUser(t, runJSON(t, 0, args...))
		wantKubeadmReset(t)
	})
}

func TestBusyMountOnWhatGoesLastStopsEveryDeletion(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "tmpfs "+kubelet+"/pki")
		h.Hold(t, kubelet+"/pki")
		runJSON(t, 1, "--profile", "kubeadm", anyway)
		wantNothingDeleted(t)
	})
}
