//go:build node

package node

import "testing"

// No k0s runs here. k0sworker.service runs containerd and the kubelet in its directories.
func TestK0s(t *testing.T) {
	n := newNode(t, "systemctl stop containerd")
	step(t, "a pod starts", func(t *testing.T) {
		sh(t, `mkdir -p /var/lib/k0s/bin /run/started /run/netns
			ln /usr/bin/containerd /usr/bin/containerd-shim-runc-v2 /usr/sbin/runc /usr/bin/kubelet /var/lib/k0s/bin
			touch /run/netns/cni-1; unshare --net=/run/netns/cni-1 true
			systemctl start k0sworker
			ctr --address /run/k0s/containerd.sock --connect-timeout 5m --namespace k8s.io images import busybox.tar
			touch /run/imported`)
		addPod(t, "app")
		await(t, "the pod to start", func() bool { return len(glob(t, "/run/started/app")) > 0 })
	})
	step(t, "the kubeadm profile is refused", func(t *testing.T) {
		n.wantRefusal(t, "nodereset --profile kubeadm --yes", "/var/lib/k0s/kubelet/pods: pod volumes")
	})
	step(t, "k0s stop is not enough", func(t *testing.T) {
		n.wantRefusal(t, "nodereset --profile k0s --before-unmount 'k0s stop' --yes", "(containerd-shim)", " of pod aaaaaaaa-")
		sh(t, "test -e /var/lib/k0s/bin/kubelet; systemctl start k0sworker")
		await(t, "the kubelet to start", func() bool { _, status := try(t, "pgrep -x kubelet"); return status == 0 })
	})
	step(t, "recipe", withBlockVolumes("/var/lib/k0s/kubelet", func(t *testing.T) {
		recipe := documented(t, "A k0s node", 1)[0]
		wantClean(t, sh(t, recipe))
		wantNothing(t, append(n.losses(t),
			check{"pod processes left", podProcesses(t)},
			check{"files left", glob(t, "/var/lib/k0s", "/run/k0s", "/run/netns/*")}))
		wantText(t, sh(t, recipe), "clean already")
	}))
}
