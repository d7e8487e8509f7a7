package mounttest_test

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// realNode is the mount table of a node with four pods, on which /mnt/disk/kubelet is bound on
// /var/lib/kubelet. To print such a table, run "internal/testing/node/run TestPrintMountTable".
//
//go:embed testdata/realnode.mountinfo
var realNode string

// This example tests a teardown against the mounts of a real Kubernetes node. The test needs only a
// copy of the node's mount table, and no root privileges.
func ExampleParse_realNode() {
	// realNode holds the output of "cat /proc/self/mountinfo" on the node.
	fake, err := mounttest.Parse(strings.NewReader(realNode))
	if err != nil {
		panic(err)
	}
	before := len(fake.Paths())

	err = mount.UnmountTree(context.Background(), "/var/lib/kubelet", mount.KeepRoot(), mount.WithMounter(fake))

	fmt.Println(before-len(fake.Paths()), "mounts unmounted:", err)
	// One pod has a recursive bind of the host's /dev. A plain umount of that pod's copy of
	// /dev/pts would propagate, and unmount the host's /dev/pts too. UnmountTree prevents that.
	fmt.Println("/dev/pts stays:", slices.Contains(fake.Paths(), "/dev/pts"))
	// Output:
	// 26 mounts unmounted: <nil>
	// /dev/pts stays: true
}

func TestRealNodeLosesItsPodsMountsAndNoOthers(t *testing.T) {
	const volume = "/kubelet/plugins/driver/volume"
	for name, c := range map[string]struct {
		busy int
		want error
	}{"idle": {}, "a volume is held": {-1, syscall.EBUSY}} {
		t.Run(name, func(t *testing.T) {
			fake, err := mounttest.Parse(strings.NewReader(realNode))
			if err != nil {
				t.Fatal(err)
			}
			fake.Busy("/var/lib"+volume, c.busy).Busy("/mnt/disk"+volume, c.busy)
			want := slices.DeleteFunc(fake.Paths(), func(path string) bool {
				held := c.want != nil && strings.HasSuffix(path, volume)
				return strings.Contains(path, "/kubelet/") && !held
			})

			err = mount.UnmountTree(t.Context(), "/var/lib/kubelet", mount.KeepRoot(), mount.RetryBusy(0), mount.WithMounter(fake))

			if got := fake.Paths(); !errors.Is(err, c.want) || !slices.Equal(got, want) {
				t.Errorf("got %v, leaving\n%q\nwant %v, leaving\n%q", err, got, c.want, want)
			}
		})
	}
}
