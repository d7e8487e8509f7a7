package mounttest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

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
