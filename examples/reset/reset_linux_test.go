package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// program is the tool. Its Command refuses to run anywhere but on a throwaway host.
var program = h.Program{Name: "reset", Main: func([]string) error { main(); return nil }}

func TestMain(m *testing.M) { h.Main(m, program) }

func TestResetRefusesPlansAndTearsDown(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const volume = "/var/lib/kubelet/pods/p/volume"
		want := func(status int, args []string, parts ...string) {
			t.Helper()
			cmd := program.Command(t, args...)
			output, _ := cmd.CombinedOutput()
			for _, part := range parts {
				if cmd.ProcessState.ExitCode() != status || !strings.Contains(string(output), part) {
					t.Errorf("got %v, want %d and %q in:\n%s", cmd.ProcessState, status, part, output)
				}
			}
		}
		yes := []string{"-yes"}
		h.Build(t, "tmpfs /disk", "link /var/lib/kubelet /disk", "file /data/rows", "bind /data "+volume, "file /etc/kubernetes/pki/ca.key")

		user := h.Sleeper("cd /etc/kubernetes/pki; exec 3<ca.key")
		stop := h.Start(t, user)
		want(1, yes, fmt.Sprint("PID ", user.Process.Pid, " "), "/etc/kubernetes/pki/ca.key", "in use")
		stop()

		h.Build(t, "bind /disk/storage /mnt")
		want(1, nil, `"/disk/storage"`, "a mount that stays")
		h.RunProgram(t, "umount", "/mnt")
		h.Must(t, os.Remove("/disk/storage"))

		want(0, nil, `unmount "/disk/pods/p/volume"`, `delete "/disk/pods"`, `delete "/etc/kubernetes/pki/ca.key"`)
		h.WantFiles(t, volume+"/rows", "/etc/kubernetes/pki/ca.key")

		want(0, yes, "The directories are reset. Deleted 4 entries.")
		h.WantEntries(t, "/var/lib/kubelet")
		h.WantMounts(t, "/disk", "/disk")
		h.WantFiles(t, "/data/rows")
	})
}
