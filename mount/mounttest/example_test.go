package mounttest_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// This example tests what happens when a mount stays busy.
func Example() {
	fake := mounttest.New("/node/secret", "/node/data").Busy("/node/data", -1)

	// Without RetryBusy(0), UnmountTree would retry the busy mount for the default 2 seconds.
	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0))

	fmt.Println(errors.Is(err, syscall.EBUSY))
	fmt.Println(fake.Paths())
	// Output:
	// true
	// [/node/data]
}

// In this example the first unmount of /node/a fails with EBUSY, and a new mount appears while
// /node/b is being unmounted. UnmountTree retries /node/a, and also finds and unmounts the new
// mount.
func ExampleNew() {
	fake := mounttest.New("/node/a", "/node/b").Busy("/node/a", 1)
	fake.BeforeUnmount("/node/b", func() { fake.Mount("/node/late", "tmpfs") })

	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake)))
	for _, call := range fake.Calls() {
		fmt.Println(call.Method, call.Path)
	}
	// Output:
	// <nil>
	// Unmount /node/a
	// Unmount /node/b
	// Unmount /node/a
	// Unmount /node/late
}

// Parse ignores the indentation of a pasted table, and decodes the kernel's \040 as a space.
func ExampleParse() {
	fake, err := mounttest.Parse(strings.NewReader(`
		25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
		90 25 0:61 / /node/my\040volume rw shared:9 - nfs4 files:/export rw`))
	fmt.Printf("%q %v\n", fake.Paths(), err)
	// Output: ["/node/my volume"] <nil>
}

// In this example /peer and /private are both binds of the shared mount /src. A new mount under
// /src propagates to /peer, but not to /private, which has been made private.
func ExampleMounter_SetPropagation() {
	fake := mounttest.New("/src").Bind("/src", "/peer").Bind("/src", "/private").SetPropagation("/private", mounttest.Private)

	fmt.Println(fake.Mount("/src/new", "tmpfs").Paths())
	// Output: [/peer /peer/new /private /src /src/new]
}

func ExampleMounter_Hold() {
	fake := mounttest.New("/node/data").Hold("/node/data", mount.Holder{How: "open file", PID: 412, Command: "postgres"})

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0))

	var failure *mount.Error
	if errors.As(err, &failure) {
		fmt.Println(failure.Path, failure.Holders[0].Command)
	}
	// Output: /node/data postgres
}

func ExampleMounter_Release() {
	fake := mounttest.New("/node/data").Hold("/node/data", mount.Holder{How: "open file", PID: 412})
	unmount := func() error {
		return mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0))
	}

	fmt.Println(errors.Is(unmount(), syscall.EBUSY))
	fake.Release("/node/data")
	fmt.Println(unmount())
	// Output:
	// true
	// <nil>
}

// A container still uses the volume. The target is unmounted, but only Detach allows deleting it.
func ExampleMounter_HoldElsewhere() {
	target, _ := os.MkdirTemp("", "target")
	defer os.Remove(target)
	fake := mounttest.New(target).HoldElsewhere(target, mount.Holder{How: "open file", PID: 412})
	unpublish := func(when mount.When) error {
		return cleanup.RemoveMountPoint(context.Background(), target,
			cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0), mount.Detach(when)))
	}

	fmt.Println(errors.Is(unpublish(mount.Never), syscall.EBUSY), fake.Paths())
	fmt.Println(unpublish(mount.AsFallback))
	// Output:
	// true []
	// <nil>
}

// A snapshot is not deleted while a container's root filesystem has it as a layer.
func ExampleMounter_Overlay() {
	snapshot, _ := os.MkdirTemp("", "snapshot")
	defer os.Remove(snapshot)
	fake := mounttest.New().Overlay("/run/web/rootfs", snapshot, "/images/base")

	err := cleanup.Teardown(context.Background(), snapshot, cleanup.WithUnmount(mount.WithMounter(fake)))

	var failure *mount.Error
	if errors.As(err, &failure) {
		fmt.Println(errors.Is(err, cleanup.ErrMountBoundary), failure.Holders[0].Device)
	}
	// Output: true /run/web/rootfs
}

// The mount is forced once its server has not answered for the stall timeout.
func ExampleMounter_HangServer() {
	fake := mounttest.New().Mount("/node/share", "nfs4")
	defer fake.HangServer("/node/share")()

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake),
		mount.Force(mount.IfBlocked), mount.StallTimeout(200*time.Millisecond), mount.RetryBusy(0))

	calls := fake.Calls()
	fmt.Println(err, calls[0].Mode.Force, calls[len(calls)-1].Mode.Force)
	// Output: <nil> false true
}
