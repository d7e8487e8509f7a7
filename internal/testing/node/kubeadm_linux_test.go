//go:build node

package node

import (
	"fmt"
	"testing"
)

// TestKubeadm judges nothing: it prints what the recipes' checks find after kubeadm's
// reset. Each case needs a guest of its own.
func TestKubeadm(t *testing.T) {
	for name, l := range map[string]layout{"plain": plain, "own_disk": ownDisk, "bound": bound, "held": plain} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, l)
			step(t, "pods start", startPods)
			if name == "held" {
				holdOnHost(t)
			}
			output, status := try(t, "kubeadm reset -f")
			fmt.Printf("%s\nexit status: %d\n", output, status)
			for _, c := range n.checks(t) {
				fmt.Printf("%s: %d %q\n", c.name, len(c.found), c.found)
			}
		})
	}
}

// TestPrintMountTable prints what mount/mounttest/testdata/realnode.mountinfo was taken from.
func TestPrintMountTable(t *testing.T) {
	newNode(t, bound)
	step(t, "pods start", startPods)
	fmt.Print(read(t, "/proc/self/mountinfo"))
}
