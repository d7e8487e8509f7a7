package mount_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/teardown/teardown/mount"
)

func ExampleWaitReleased() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	switch err := mount.WaitReleased(ctx, "/dev/disk/by-id/example-volume"); {
	case err == nil:
		fmt.Println("it is safe to detach the disk")
	case errors.Is(err, fs.ErrNotExist):
		fmt.Println("the disk has been detached already")
	default:
		fmt.Println(err) // The error names whatever still uses the disk.
	}
	// Output: the disk has been detached already
}
