//go:build node

package node

import (
	"fmt"
	"testing"
)

// TestKubeadm judges nothing: it prints what the recipes' checks find after kubeadm's
// reset. Each case needs a guest of its own.
func TestKubeadm(t *testing.T) {
	for name, l := range map[string]layout{"plain": plain, "own_disk": ownDisk, "bound": bound, "no_containers": plain} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, l)
			step(t, "pods start", startPods)
			if name == "no_containers" {
				sh(t, "systemctl stop kubelet; crictl rmp --all --force")
			}
			// A run that fails gets another chance.
			for run, status := 1, 1; run <= 2 && status != 0; run++ {
				var output string
				output, status = try(t, "kubeadm reset -f")
				fmt.Printf("%srun %d: exit status %d\n", output, run, status)
				for _, c := range n.checks(t) {
					fmt.Printf("run %d: %s: %d %q\n", run, c.name, len(c.found), c.found)
				}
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
