//go:build node

package node

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A nodeState is what the stand-in for kubectl says of the Node.
type nodeState string

const (
	inService   nodeState = "in service"
	cordoned    nodeState = "cordoned"
	deleted     nodeState = "deleted"
	unreachable nodeState = "unreachable"
)

func setState(t *testing.T, s nodeState) { write(t, "/run/node-state", string(s)) }

func (n *node) wantGuardRefusal(t *testing.T, s nodeState) {
	t.Helper()
	setState(t, s)
	n.wantRefusal(t, "reset-node --yes", "the guard refused")
}

func (n *node) guardRefusesANodeThatMayBeInService(t *testing.T) {
	n.wantGuardRefusal(t, inService)
	n.wantGuardRefusal(t, unreachable)
	write(t, kubeconfig, "kubernetes-admin") // which names no Node
	n.wantGuardRefusal(t, inService)
	write(t, kubeconfig, nodeUser)
	sh(t, "systemctl is-active kubelet")
	wantNothing(t, []check{{"markers made", markers(t)}})
}

func (n *node) recipeResetsADeletedNode(t *testing.T) {
	join(t)
	setState(t, deleted)
	wantClean(t, sh(t, "reset-node --yes"))
	wantNothing(t, n.checks(t))
	wantText(t, sh(t, "reset-node --yes"), "clean already")
}

func setImmutable(t *testing.T, path string, on bool) {
	t.Helper()
	const immutable = 0x10 // FS_IMMUTABLE_FL
	file, err := os.Open(path)
	h.Must(t, err)
	defer file.Close()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	h.Must(t, err)
	if flags &^= immutable; on {
		flags |= immutable
	}
	h.Must(t, unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags)))
}

// failOn leaves a reset unfinished, and the file immutable.
func failOn(t *testing.T, file string) {
	t.Helper()
	setState(t, cordoned)
	setImmutable(t, file, true)
	if output, status := try(t, "reset-node --yes"); status != 1 {
		t.Fatalf("exit status %d with %s immutable, want 1:\n%s", status, file, output)
	}
}

func (n *node) recipeIsRepeatedAfterAFailure(t *testing.T) {
	failOn(t, kubeletConfig)
	setImmutable(t, kubeletConfig, false)
	sh(t, "reset-node --dry-run; reset-node --help") // which succeed, and finish nothing
	n.recipeResets(t)
}

func (n *node) recipeIsRepeatedWithHalfItsCredentials(t *testing.T) {
	for _, file := range []string{certificate, kubeconfig} {
		join(t)
		failOn(t, file)
		wantClean(t, sh(t, "reset-node --yes --unlock"))
		wantNothing(t, n.checks(t))
	}
}

func (n *node) markerEndsWhenTheNodeJoins(t *testing.T) {
	join(t)
	failOn(t, kubeletConfig)
	setImmutable(t, kubeletConfig, false)
	join(t)
	n.wantGuardRefusal(t, inService)
}

func (n *node) markerEndsWhenTheKubeletRuns(t *testing.T) {
	failOn(t, kubeletConfig)
	setImmutable(t, kubeletConfig, false)
	setState(t, inService)
	sh(t, "may-reset; systemctl start kubelet")
	if _, status := try(t, "may-reset"); status == 0 {
		t.Error("the guard passes while the kubelet starts")
	}
	await(t, "the kubelet to start", func() bool { return len(glob(t, kubeletDir+"/pod-resources/kubelet.sock")) > 0 })
	sh(t, "systemctl stop kubelet")
	n.wantGuardRefusal(t, inService)
}
