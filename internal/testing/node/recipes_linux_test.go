//go:build node

package node

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// Each test here has a guest to itself, and they take about as long. Starting
// the pods is the slow part, so each start both ends one case and sets up the next.

func TestPlainNode(t *testing.T) {
	n := newNode(t, plain)
	step(t, "pods start", startPods)
	step(t, "live pods are named", livePodsAreNamed)
	step(t, "live pods are a refusal", n.livePodsAreARefusal)
	step(t, "recipe on a node that may be in service", n.guardRefusesANodeThatMayBeInService)
	step(t, "recipe", withBlockVolumes(kubeletDir, n.recipeResets))
	step(t, "recipe on a deleted Node", n.recipeResetsADeletedNode)
	step(t, "pods start again", startPods)
	step(t, "recipe from a pod", n.recipeResetsFromAPod)
	step(t, "pods start after that", startPods)
	step(t, "recipe for containerd", n.recipeClearsContainerd)
	step(t, "pods start on a new containerd", startPods)
	step(t, "users of containerd are named", usersOfContainerdAreNamed)
}

func TestNodeWithKubeletDisk(t *testing.T) {
	n := newNode(t, linked)
	join(t)
	step(t, "recipe through a symlink", withBlockVolumes(kubeletDir, n.recipeResets))
	step(t, "recipe with immutable credentials", n.recipeIsRepeatedWithHalfItsCredentials)
	step(t, "unfinished recipe and a new join", n.markerEndsWhenTheNodeJoins)
	step(t, "unfinished recipe and a kubelet that ran", n.markerEndsWhenTheKubeletRuns)

	sh(t, "rm /var/lib/kubelet")
	n.place(t, ownDisk)
	step(t, "pods start on its own disk", startPods)
	step(t, "recipe on its own disk with an immutable file", n.recipeIsRepeatedAfterAFailure)
	step(t, "pods start again on its own disk", startPods)
	step(t, "recipe while the host holds a volume", n.recipeWaitsForAHolderOnTheHost)

	sh(t, "umount /var/lib/kubelet; rmdir /var/lib/kubelet")
	n.place(t, bound)
	step(t, "pods start when bound", startPods)
	step(t, "recipe when bound", withBlockVolumes(kubeletDir, n.recipeResets))
	step(t, "pods start again when bound", startPods)
	step(t, "a kubelet in its own namespace is named", kubeletInItsOwnNamespaceIsNamed)
}

// documented returns the shell blocks of one section of the manual.
func documented(t *testing.T, heading string, count int) (blocks []string) {
	t.Helper()
	_, section, _ := strings.Cut(read(t, "nodereset.md"), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, block[1])
	}
	if len(blocks) != count {
		t.Fatalf("nodereset.md has %d sh blocks under %q, want %d", len(blocks), heading, count)
	}
	return blocks
}

// install saves the scripts of one section under these names.
func install(t *testing.T, heading string, names ...string) {
	for i, script := range documented(t, heading, len(names)) {
		h.Must(t, os.WriteFile("/usr/local/sbin/"+names[i], []byte(script), 0o755))
	}
}

func wantClean(t *testing.T, output string) {
	t.Helper()
	t.Log(output)
	if _, summary, clean := strings.Cut(output, "The node is clean. Unmounted"); !clean || strings.Contains(summary, "warning: ") {
		t.Error("want a summary that says clean, with no warning")
	}
}

func (n *node) recipeResets(t *testing.T) {
	setState(t, cordoned)
	wantClean(t, sh(t, "reset-node --yes"))
	wantNothing(t, n.checks(t))
}

// The recipe cannot end a process of the host's. Once that has gone, it can be repeated.
func (n *node) recipeWaitsForAHolderOnTheHost(t *testing.T) {
	setState(t, cordoned)
	sh(t, "systemd-run --unit holder --service-type exec --working-directory "+heldVolume+" sleep 1d")
	n.wantRefusal(t, "reset-node --yes", "(sleep) in holder.service")
	sh(t, "systemctl stop holder")
	n.recipeResets(t)
}

func (n *node) wantRefusal(t *testing.T, script string, reasons ...string) {
	t.Helper()
	mounts, files := mountsBelow(t, kubeletDir), nodeFiles(t)
	output, status := try(t, script)
	t.Log(output)
	if status != 3 {
		t.Errorf("exit status %d, want 3", status)
	}
	wantText(t, output, reasons...)
	if now := mountsBelow(t, kubeletDir); !slices.Equal(now, mounts) {
		t.Errorf("the mounts were %q, and are %q", mounts, now)
	}
	for _, path := range files {
		// The kubelet writes its own files under hidden names first.
		if _, err := os.Lstat(path); err != nil && !strings.Contains(path, "/.") {
			t.Error(err)
		}
	}
	wantNothing(t, n.losses(t))
}

func (n *node) recipeResetsFromAPod(t *testing.T) {
	blocks := documented(t, "From a pod", 2)
	start, showSummary := blocks[0], blocks[1]
	setState(t, cordoned)
	write(t, "/run/operator/script", start)
	addPod(t, "operator")
	await(t, "the pod to start", func() bool { return len(glob(t, "/run/operator/ready")) > 0 })
	awaitRunning(t, len(pods)+1)
	write(t, "/run/operator/go", "")
	await(t, "the pod to be removed", func() bool { return len(podProcesses(t)) == 0 || len(glob(t, "/run/operator/failed")) > 0 })
	await(t, "the reset to end", func() bool { return len(glob(t, "/run/systemd/transient/reset-node.service")) == 0 })
	sh(t, "journalctl --sync")
	journal := sh(t, showSummary)
	wantClean(t, journal)
	if strings.Contains(journal, "Failed with result") {
		t.Error("the unit failed")
	}
	wantNothing(t, n.checks(t))
}

func (n *node) recipeClearsContainerd(t *testing.T) {
	recipe := documented(t, "containerd's state", 1)[0]
	wantClean(t, sh(t, recipe))
	wantNothing(t, append(n.losses(t),
		check{"pod processes left", podProcesses(t)},
		check{"mounts left", mountsBelow(t, "/run/containerd")},
		check{"files left", glob(t, "/var/lib/containerd/*", "/run/containerd")}))

	sh(t, "systemctl start containerd")
	n.recipeResets(t)
	importImage(t)
}
