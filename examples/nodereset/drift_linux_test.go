package main

import (
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestNothingGoesThatThePlanDidNotShow(t *testing.T) {
	for name, c := range map[string]struct{ target, change string }{
		"a mount on it":            {"--empty /up/x", "mount --bind /volume/x /up/x"},
		"a mount above it":         {"--empty /up/x", "mount --bind /volume /up"},
		"a mount above one to go":  {"--remove /up/x", "mount --bind /volume /up"},
		"a mount above a link":     {"--remove /up/link", "mount --bind /volume /up"},
		"a mount on a missing one": {"--empty /new", "mkdir /new; mount --bind /volume/x /new"},
		"another disk":             {"--empty /disk", "umount /disk; mount --bind /volume/x /disk"},
		"its symlink":              {"--empty /up/link", "ln -sfn /volume/x /up/link"},
		"a symlink above it":       {"--remove /via/x", "ln -sfn /volume /via"},
		"a directory for its link": {"--remove /up/link", "rm /up/link; mv /volume/link /up/link; ln -s /up/link /volume/link"},
	} {
		for _, when := range []string{"--before-unmount", "--before-delete"} {
			t.Run(name+when, func(t *testing.T) {
				onHost(t, func(t *testing.T) {
					h.Expect("/up", "/new")
					h.Build(t, "file /up/x/junk", "link /up/link x", "link /via up", "tmpfs /disk", "file /disk/junk", "file /junk", "file /volume/x/precious", "file /volume/link/precious", "private /")
					args := append(strings.Fields(c.target), "--remove", "/junk", when, c.change)
					r := runJSON(t, 1, args...)
					wantText(t, r.Summary, " again")
					h.WantFiles(t, "/volume/x/precious", "/volume/link/precious")
				})
			})
		}
	}
}

func TestDirectoryThatReplacesALinkAtTheLastMomentStays(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /data/precious", "link /up/link /data")
		runJSON(t, 1, "--remove", "/up/link", "--before-delete", "touch /last", "--require", "if [ -e /last ]; then rm /up/link; cp -r /data /up/link; fi")
		h.WantEntries(t, "/up/link", "precious")
	})
}

func TestVolumeMountedDuringTheQuestionIsSpared(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		term := onTerminal(t, "--profile", "kubeadm")
		term.answer("[y/N]", "")
		h.Build(t, "bind /data /var/lib/etcd")
		term.answer("[y/N]", "y\n")
		wantText(t, term.wait(1), "/var/lib/etcd: ", "deleted 0 entries")
		h.WantFiles(t, "/data/precious")
	})
}

func TestPlanShowsATargetThatIsHeldUp(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /x/d/f", "file /x/junk", "private /", "bind /x /other", "tmpfs /other/d", "tmpfs /other")
		stdout, _ := runTool(t, 1, "--empty", "/x", "--dry-run")
		wantText(t, stdout, "Empty /x\n", "delete 1 entry: junk", "held up by a mount at d")
	})
}
