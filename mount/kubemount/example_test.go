package kubemount_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

func ExampleNew() {
	fake := mountutils.NewFakeMounter([]mountutils.MountPoint{{Path: "/node/volume"}, {Path: "/node/volume/nested"}})

	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(kubemount.New(fake))))
	for _, action := range fake.GetLog() {
		fmt.Println(action.Action, action.Target)
	}
	// Output:
	// <nil>
	// unmount /node/volume/nested
	// unmount /node/volume
}

func ExampleCleanupMountPoint() {
	target, _ := os.MkdirTemp("", "target")
	target, _ = filepath.EvalSymlinks(target)
	fake := mountutils.NewFakeMounter([]mountutils.MountPoint{{Path: target}})

	err := kubemount.CleanupMountPoint(target, fake, true)
	_, statErr := os.Stat(target)
	fmt.Println(err, fake.GetLog()[0].Action, os.IsNotExist(statErr))
	// Output: <nil> unmount true
}

// forcer is a driver's own fake.
type forcer struct{ *mountutils.FakeMounter }

func (f forcer) UnmountWithForce(target string, timeout time.Duration) error {
	fmt.Println("force after", timeout)
	return f.Unmount(target)
}

func ExampleCleanupMountWithForce() {
	target, _ := os.MkdirTemp("", "target")
	fake := forcer{mountutils.NewFakeMounter(nil).WithSkipMountPointCheck()}

	fmt.Println(kubemount.CleanupMountWithForce(target, fake, true, 30*time.Second))
	// Output:
	// force after 30s
	// <nil>
}
