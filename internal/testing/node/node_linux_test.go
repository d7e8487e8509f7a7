//go:build node

package node

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const (
	kubeletDir = "/var/lib/kubelet"
	driverDir  = kubeletDir + "/plugins/driver"
	heldVolume = driverDir + "/volume"

	kubeletConfig = kubeletDir + "/config.yaml"
	certificate   = kubeletDir + "/pki/kubelet-client-2026-01-01-00-00-00.pem"
	kubeconfig    = "/etc/kubernetes/kubelet.conf"
	nodeUser      = "system:node:worker-1.example" // not the host's name
)

// A layout is the script that puts the kubelet's directory in place.
type layout string

const (
	plain   layout = "mkdir /var/lib/kubelet"
	ownDisk layout = "mkdir /var/lib/kubelet; mount /dev/vdc /var/lib/kubelet"
	linked  layout = "mkdir -p /srv/kubelet; ln -s /srv/kubelet /var/lib/kubelet"
	bound   layout = "mkdir /mnt/disk; mount /dev/vdc /mnt/disk; mkdir /mnt/disk/kubelet /var/lib/kubelet; mount --bind /mnt/disk/kubelet /var/lib/kubelet"
)

// volumeFiles are on the second disk. Each holds its own path.
var volumeFiles = []string{"/mnt/data/app/rows", "/mnt/data/claim/rows", "/mnt/data/settings"}

// pods are in the directory pods. Each has one container, of the same name.
var pods = []string{"app", "driver", "etcd", "holder"}

type node struct {
	hostMounts []*mountinfo.Info // as they were before any pod ran
}

// newNode prepares a guest that has just booted.
func newNode(t *testing.T, l layout) *node {
	sh(t, "mkdir /mnt/data; mount /dev/vdb /mnt/data; systemctl start containerd")
	for _, path := range volumeFiles {
		write(t, path, path)
	}
	importImage(t)
	install(t, "A kubeadm worker", "reset-node", "may-reset")
	n := new(node)
	n.place(t, l)
	return n
}

func importImage(t *testing.T) { sh(t, "ctr --namespace k8s.io images import busybox.tar") }

func (n *node) place(t *testing.T, l layout) {
	sh(t, string(l))
	// systemd's mounts for the credentials of its units come and go.
	n.hostMounts = slices.DeleteFunc(h.Table(t), func(m *mountinfo.Info) bool { return strings.HasPrefix(m.Mountpoint, "/run/credentials/") })
}

// join writes the files that joining a cluster would, and clears nothing away first.
func join(t *testing.T) {
	write(t, kubeletConfig, read(t, "kubelet.yaml"))
	write(t, certificate, "")
	sh(t, "ln -sf "+certificate+" "+kubeletDir+"/pki/kubelet-client-current.pem")
	write(t, kubeconfig, nodeUser)
	write(t, "/etc/kubernetes/pki/ca.crt", "")
}

func startPods(t *testing.T) {
	h.Must(t, os.RemoveAll("/run/started"))
	h.Must(t, os.Mkdir("/run/started", 0o755))
	join(t)
	for _, pod := range pods {
		addPod(t, pod)
	}
	sh(t, "systemctl start kubelet")
	await(t, "the pods to start", func() bool { return len(glob(t, "/run/started/*")) == len(pods) })
	awaitRunning(t, len(pods))
	wantHazards(t)
}

// A container's command runs a moment before the runtime has finished starting it.
func awaitRunning(t *testing.T, containers int) {
	await(t, "the containers to be running", func() bool {
		return len(strings.Fields(sh(t, "crictl ps --quiet --state running"))) == containers
	})
}

func addPod(t *testing.T, name string) {
	write(t, "/etc/kubernetes/manifests/"+name+".yaml", read(t, "pods/"+name+".yaml"))
}

// wantHazards checks that the pods have made the node as hard to reset as they are meant to.
func wantHazards(t *testing.T) {
	peerGroup, subPaths := map[string]string{}, 0
	for _, m := range h.Table(t) {
		peerGroup[m.Mountpoint] = m.Optional
		if strings.HasPrefix(m.Mountpoint, kubeletDir) && strings.Contains(m.Mountpoint, "/volume-subpaths/") {
			subPaths++
		}
	}
	if got, want := peerGroup[driverDir+"/dev"], peerGroup["/dev"]; got != want || want == "" {
		t.Fatalf("the bind of /dev is %q, and no peer of the host's, which is %q", got, want)
	}
	if subPaths != 4 {
		t.Fatalf("%d subPaths are mounted, want 4", subPaths)
	}
	if err := unix.Unmount(heldVolume, 0); err != unix.EBUSY { //nolint:errorlint // a bare errno
		t.Fatalf("unmounting the volume that a container holds gave %v, want EBUSY", err)
	}
}
