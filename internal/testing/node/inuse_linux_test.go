//go:build node

package node

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const containerdTargets = "--empty /var/lib/containerd --remove /run/containerd"

// warnings runs nodereset, which must exit with 0, and returns one warning a line.
func warnings(t *testing.T, flags string) string {
	var report struct {
		Summary  string
		Warnings []string
	}
	h.Must(t, json.Unmarshal([]byte(sh(t, "nodereset --json "+flags+" 2>/dev/null")), &report))
	t.Log(report.Summary)
	wantText(t, report.Summary, report.Warnings...)
	if strings.Contains(report.Summary, "is clean") {
		t.Error("a node that is in use is called clean")
	}
	return strings.Join(report.Warnings, "\n")
}

// runningContainers names each as nodereset should, from what the runtime knows.
func runningContainers(t *testing.T) (names []string) {
	var listed struct {
		Containers []struct {
			ID     string
			Labels map[string]string
		}
	}
	h.Must(t, json.Unmarshal([]byte(sh(t, "crictl ps --output json")), &listed))
	for _, c := range listed.Containers {
		names = append(names, fmt.Sprintf("container %.12s of pod %s", c.ID, c.Labels["io.kubernetes.pod.uid"]))
	}
	if len(names) != len(pods) {
		t.Fatalf("running: %q, want one for each of %q", names, pods)
	}
	return names
}

func mainPID(t *testing.T, unit string) string {
	return strings.TrimSpace(sh(t, "systemctl show --value --property MainPID "+unit))
}

func livePodsAreNamed(t *testing.T) {
	text := warnings(t, "--profile kubeadm --dry-run")
	wantText(t, text, append(runningContainers(t), "PID "+mainPID(t, "kubelet")+" (kubelet)", "/var/lib/etcd is in use")...)
	for line := range strings.Lines(text) {
		if !strings.Contains(line, " in kubelet.service") && !strings.Contains(line, " of pod ") || strings.Contains(line, "--mount-namespace") {
			t.Errorf("false warning: %s", line)
		}
	}
}

func (n *node) livePodsAreARefusal(t *testing.T) {
	n.wantRefusal(t, "nodereset --profile kubeadm --refuse-in-use --yes", append(runningContainers(t), "(kubelet)")...)
}

// This is no dry run, and leaves the node broken.
func usersOfContainerdAreNamed(t *testing.T) {
	users := append(runningContainers(t), "PID "+mainPID(t, "containerd")+" (containerd)")
	wantText(t, warnings(t, containerdTargets+" --dry-run"), users...)
	wantText(t, warnings(t, containerdTargets+" --yes"), users...)
}

func kubeletInItsOwnNamespaceIsNamed(t *testing.T) {
	const socket = kubeletDir + "/device-plugins/kubelet.sock"
	write(t, "/run/systemd/system/kubelet.service.d/private.conf", "[Service]\nPrivateMounts=yes\n")
	sh(t, "systemctl daemon-reload; systemctl stop kubelet; rm -f "+socket+"; systemctl start kubelet")
	await(t, "the kubelet to start", func() bool { _, err := os.Stat(socket); return err == nil })
	wantText(t, warnings(t, "--profile kubeadm --dry-run"), "--mount-namespace /proc/"+mainPID(t, "kubelet")+"/ns/mnt")
}
