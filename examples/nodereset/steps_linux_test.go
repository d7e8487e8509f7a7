package main

import (
	"os"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// note is a command that logs a word and whether the volume and the files are there.
func note(word string) string {
	return "echo " + word + " $(ls " + volume + " 2>/dev/null) $(ls /var/lib/etcd) >>/log"
}

func TestStepsComeInOrder(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		r := runJSON(t, 0, "--profile", "kubeadm", "--require", note("guard"), "--before-delete", note("containers"),
			"--try-before-unmount", "echo oops; exit 7", "--before-unmount", note("stop"))
		want := "guard precious member\nstop precious member\nguard precious member\ncontainers member\nguard member\n"
		if log, _ := os.ReadFile("/log"); string(log) != want {
			t.Errorf("got:\n%swant:\n%s", log, want)
		}
		wantText(t, r.Summary, "warning:", "exit status 7")
	})
}

func TestGuardThatTurnsFalseDuringTheDelay(t *testing.T) {
	for name, extra := range map[string][]string{"alone": nil, "with a command": {"--before-unmount", "touch /stopped"}} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				kubeadmNode(t)
				h.Write(t, "/cordoned")
				r := runJSON(t, 3, append(extra, "--profile", "kubeadm", "--delay", "50ms", "--require", "rm /cordoned")...)
				if r.Result != refused || r.Changed {
					t.Errorf("got %+v", r)
				}
				wantUntouched(t)
				h.WantGone(t, "/stopped")
			})
		})
	}
}

func TestWhatStopsTheDeletion(t *testing.T) {
	for name, c := range map[string]struct {
		exit int
		args []string
	}{
		"guard":       {3, []string{"--require", "test -e " + volume + "/precious"}},
		"command":     {1, []string{"--before-delete", "false"}},
		"a new mount": {1, []string{"--before-delete", "mount --bind /data /var/lib/etcd/member; mount --bind /data " + volume}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				kubeadmNode(t)
				h.Expect("/var/lib")
				runJSON(t, c.exit, append(c.args, "--profile", "kubeadm")...)
				h.WantFiles(t, kubelet+"/config.yaml", "/etc/kubernetes/admin.conf", "/data/precious")
			})
		})
	}
}

func TestTimeLimitEndsTheWholeProcessGroup(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		r := runJSON(t, 1, "--profile", "kubeadm", "--command-timeout", "1s", "--before-unmount", "sleep 600 & printf $! >/pid; wait")
		wantText(t, r.Summary, "--command-timeout")
		wantUntouched(t)
		pid, err := os.ReadFile("/pid")
		h.Must(t, err)
		h.Eventually(t, "the grandchild to die", func() bool {
			stat, err := os.ReadFile("/proc/" + string(pid) + "/stat")
			return err != nil || strings.Contains(string(stat), ") Z")
		})
	})
}

func TestDryRunChangesNothingAndRunsNothing(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--dry-run", "--delay", "1h",
			"--require", "touch /ran", "--before-unmount", "touch /ran", "--try-before-delete", "touch /ran")
		wantText(t, stdout, "Empty "+kubelet, "unmount pods/p/volumes/data (tmpfs)", "config.yaml, plugins, pods", "Remove /etc/kubernetes/admin.conf", "Dry run")
		wantUntouched(t)
		h.WantGone(t, "/ran")
	})
}

func TestUsageErrorsNameTheCause(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "link /slash /")
		for args, want := range map[string]string{
			"--profile kubeadm": "no terminal", "--yes": "nothing to reset", "--profile k3s": "kubeadm and k0s", "--profil k0s": "--profil",
			"--profile": "needs an argument: --profile", "--remove var/x": "absolute", "--empty //": "must not be /", "--keep /a/../b": `".."`,
			"--delay 5": "such as 90s", "--timeout -1s": "--timeout", "--profile k0s extra": `"extra"`, "--require --yes": "command is missing",
			"--yes=maybe": "--yes", "--yes --empty /slash": "root directory", "--yes --empty /etc/passwd": "not a directory",
			"--profile k0s --delay 2s --timeout 1s": "longer than --delay",
		} {
			stdout, stderr := runTool(t, 2, strings.Fields(args)...)
			wantText(t, stdout+stderr, want)
		}
		wantUntouched(t)
	})
}
