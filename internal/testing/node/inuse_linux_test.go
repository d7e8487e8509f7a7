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

// refusal runs nodereset, which must refuse, and returns one problem a line.
func refusal(t *testing.T, flags string) (lines string) {
	var report struct {
		Summary  string
		Problems []struct{ Path, Error string }
	}
	output, status := try(t, "nodereset --json "+flags+" 2>/dev/null")
	h.Must(t, json.Unmarshal([]byte(output), &report))
	t.Log(report.Summary)
	if status != 3 {
		t.Errorf("exit status %d, want 3", status)
	}
	for _, p := range report.Problems {
		if p.Path != "" {
			lines += p.Path + ": " + p.Error + "\n"
		}
	}
	return lines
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
	text := refusal(t, "--profile kubeadm --dry-run")
	wantText(t, text, append(runningContainers(t), "PID "+mainPID(t, "kubelet")+" (kubelet)", "/var/lib/etcd: in use")...)
	for line := range strings.Lines(text) {
		if !strings.Contains(line, " in kubelet.service") && !strings.Contains(line, " of pod ") || strings.Contains(line, "--mount-namespace") {
			t.Errorf("no user: %s", line)
		}
	}
}

func (n *node) livePodsAreARefusal(t *testing.T) {
	n.wantRefusal(t, "nodereset --profile kubeadm --yes", append(runningContainers(t), "(kubelet)")...)
}

func usersOfContainerdAreNamed(t *testing.T) {
	users := append(runningContainers(t), "PID "+mainPID(t, "containerd")+" (containerd)")
	wantText(t, refusal(t, containerdTargets+" --dry-run"), users...)
	wantText(t, refusal(t, containerdTargets+" --yes"), users...)
}

func kubeletInItsOwnNamespaceIsNamed(t *testing.T) {
	const socket = kubeletDir + "/device-plugins/kubelet.sock"
	write(t, "/run/systemd/system/kubelet.service.d/private.conf", "[Service]\nPrivateMounts=yes\n")
	sh(t, "systemctl daemon-reload; systemctl stop kubelet; rm -f "+socket+"; systemctl start kubelet")
	await(t, "the kubelet to start", func() bool { _, err := os.Stat(socket); return err == nil })
	wantText(t, refusal(t, "--profile kubeadm --dry-run"), "--mount-namespace /proc/"+mainPID(t, "kubelet")+"/ns/mnt")
}
