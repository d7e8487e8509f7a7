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
		step string
		args []string
	}{
		"guard":       {3, "guard", []string{"--require", "test -e " + volume + "/precious"}},
		"busy":        {1, "unmount", []string{anyway, "--before-unmount", "cd " + volume + "; sleep 600 >/dev/null 2>&1 &"}},
		"command":     {1, "before-delete", []string{"--before-delete", "false"}},
		"a new mount": {1, "verify", []string{"--before-delete", "mount --bind /data /var/lib/etcd/member; mount --bind /data " + volume}},
		"a new root":  {1, "verify", []string{"--before-delete", "mv /var/lib/etcd /var/lib/old; mkdir /var/lib/etcd"}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				kubeadmNode(t)
				h.Expect("/var/lib")
				h.Build(t, "link /link /data")
				if r := runJSON(t, c.exit, append(c.args, "--profile", "kubeadm", "--remove", "/link")...); r.Problems[0].Step != c.step {
					t.Errorf("got %+v, want the step %s", r.Problems, c.step)
				}
				h.WantFiles(t, kubelet+"/config.yaml", "/etc/kubernetes/admin.conf", "/link/precious")
			})
		})
	}
}

func TestFailedDeletionDoesNotStopTheRest(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /x/ro/f", "file /y/f", "link /link /x")
		h.Must(t, os.Chmod("/x/ro", 0o555))
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			if r := runJSON(t, 1, anyway, "--remove", "/x", "--remove", "/y", "--remove", "/link"); r.Problems[0].Step != "delete" || r.Deleted != 3 {
				t.Errorf("got %+v", r)
			}
		})
		h.WantGone(t, "/y", "/link")
	})
}

func TestCommandTakesAwayAMountThatWeHaveToLeave(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /x/d/f", "private /", "bind /x /other", "tmpfs /other/d", "tmpfs /other")
		wantText(t, runJSON(t, 1, "--empty", "/x").Summary, "also the mount point")
		runJSON(t, 0, "--empty", "/x", "--before-unmount", "umount /other /other/d")
		h.WantEntries(t, "/x")
	})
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
