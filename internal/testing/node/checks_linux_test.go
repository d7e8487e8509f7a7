//go:build node

package node

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A check lists what is wrong in one respect.
type check struct {
	name  string
	found []string
}

// losses are what no run may cause, however it ends.
func (n *node) losses(t *testing.T) []check {
	return []check{{"volume files lost", lostFiles()}, {"host mounts lost", n.lostMounts(t)}}
}

// checks all find nothing on a node that is reset.
func (n *node) checks(t *testing.T) []check {
	return append(n.losses(t),
		check{"sandboxes and containers left", strings.Fields(sh(t, "ctr --namespace k8s.io containers list --quiet"))},
		check{"pod processes left", podProcesses(t)},
		check{"mounts left", slices.Concat(mountsBelow(t, kubeletDir), mountsBelow(t, "/mnt/disk/kubelet"))},
		check{"files left", nodeFiles(t)},
		check{"markers left", markers(t)})
}

func wantNothing(t *testing.T, checks []check) {
	t.Helper()
	for _, c := range checks {
		if len(c.found) > 0 {
			t.Errorf("%s: %q", c.name, c.found)
		}
	}
}

func lostFiles() (lost []string) {
	for _, path := range volumeFiles {
		if text, _ := os.ReadFile(path); string(text) != path {
			lost = append(lost, path)
		}
	}
	return lost
}

func (n *node) lostMounts(t *testing.T) (lost []string) {
	now := h.Table(t)
	for _, was := range n.hostMounts {
		if !slices.ContainsFunc(now, func(m *mountinfo.Info) bool { return m.ID == was.ID && m.Mountpoint == was.Mountpoint }) {
			lost = append(lost, was.Mountpoint)
		}
	}
	return lost
}

func mountsBelow(t *testing.T, dir string) (points []string) {
	for _, m := range h.Table(t) {
		if strings.HasPrefix(m.Mountpoint, dir+"/") {
			points = append(points, m.Mountpoint)
		}
	}
	return points
}

// podProcesses asks the kernel, which also knows those that the runtime has forgotten.
func podProcesses(t *testing.T) (pids []string) {
	h.Must(t, filepath.WalkDir("/sys/fs/cgroup/kubepods.slice", func(path string, _ fs.DirEntry, _ error) error {
		if filepath.Base(path) == "cgroup.procs" {
			listed, _ := os.ReadFile(path) // an empty cgroup may go at any time
			pids = append(pids, strings.Fields(string(listed))...)
		}
		return nil
	}))
	return pids
}

func markers(t *testing.T) []string {
	return glob(t, "/etc/kubernetes/kubelet-stopped", "/etc/kubernetes/left-etcd")
}

// nodeFiles lists the outermost of what a reset has to delete.
func nodeFiles(t *testing.T) []string {
	return glob(t, kubeletDir+"/*", "/var/lib/etcd/*", "/etc/kubernetes/*/*", "/etc/kubernetes/*.conf")
}
