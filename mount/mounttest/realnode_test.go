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

// realNode is the mount table of a node with four pods, whose kubelet directory is bound
// from /mnt/disk/kubelet. "internal/testing/node/run TestPrintMountTable" prints one.
//
//go:embed testdata/realnode.mountinfo
var realNode string

// A table captured on a node becomes a unit test that needs neither root nor the node.
func ExampleParse_realNode() {
	fake, err := mounttest.Parse(strings.NewReader(realNode)) // cat /proc/self/mountinfo
	if err != nil {
		panic(err)
	}
	before := len(fake.Paths())

	err = mount.UnmountTree(context.Background(), "/var/lib/kubelet", mount.KeepRoot(), mount.WithMounter(fake))

	fmt.Println(before-len(fake.Paths()), "mounts went:", err)
	// A pod had bound /dev recursively, so a plain unmount would have taken this too.
	fmt.Println("/dev/pts stays:", slices.Contains(fake.Paths(), "/dev/pts"))
	// Output:
	// 26 mounts went: <nil>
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
