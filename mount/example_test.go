package mount_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"syscall"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// Most examples use a fake mounter so that they run anywhere. Leave out WithMounter to work on real
// mounts.

// One of three mounts fails to unmount. The other two are unmounted, and the error names the one
// that is left. Leave out WithMounter to work on real mounts.
func ExampleUnmountTree() {
	fake := mounttest.New("/node/pods/a", "/node/pods/b", "/node/pods/c").Fail("/node/pods/b", syscall.EPERM)

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake))
	for _, err := range multierr.Errors(err) {
		var failure *mount.Error
		if errors.As(err, &failure) {
			fmt.Println(failure.Path, errors.Is(err, syscall.EPERM), errors.Is(err, mount.ErrMountsRemain))
		}
	}
	// Output: /node/pods/b true true
}

// /node/v was mounted after /node/v/hidden and hides it, so /node/v has to be unmounted first.
func ExampleList() {
	fake := mounttest.New("/node/v/hidden", "/node/v", "/node/v/child")

	mounts, err := mount.List(context.Background(), "/node", mount.WithMounter(fake))
	for _, m := range mounts {
		fmt.Println(m.Path)
	}
	fmt.Println(err)
	// Output:
	// /node/v/child
	// /node/v
	// /node/v/hidden
	// <nil>
}

func ExampleIsMountPoint() {
	fake := mounttest.New().Bind("/disk/data", "/node/volume")

	fmt.Println(mount.IsMountPoint(context.Background(), "/node/volume", mount.WithMounter(fake)))
	// Output: true <nil>
}

// A subdirectory of the staged volume is bound into a pod, as the kubelet does for a subPath.
func ExampleRefs() {
	fake := mounttest.New("/node/staging").Bind("/node/staging/logs", "/node/pod/subpath")

	refs, err := mount.Refs(context.Background(), "/node/staging", mount.WithMounter(fake))
	fmt.Println(refs[0].Path, refs[0].FSRoot, err)
	// Output: /node/pod/subpath /logs <nil>
}

func ExampleInNamespace() {
	// From a privileged pod with hostPID, this lists the host's volumes.
	err := mount.InNamespace(context.Background(), "/proc/1/ns/mnt", func(ctx context.Context) error {
		mounts, err := mount.List(ctx, "/var/lib/kubelet")
		fmt.Println(len(mounts), "mounts")
		return err
	})
	if err != nil {
		fmt.Println(err)
	}
}

func ExampleKeepRoot() {
	fake := mounttest.New("/node", "/node/volume")

	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.KeepRoot()), fake.Paths())
	// Output: <nil> [/node]
}

func ExampleFollowRoot() {
	fake := mounttest.New("/node/volume")

	// With FollowRoot, this call also works if /node is a symlink to a directory on another disk.
	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.FollowRoot()), fake.Paths())
	// Output: <nil> []
}

// Network and FUSE mounts are kept, and all other mounts are unmounted.
func ExampleKeep() {
	fake := mounttest.New("/node/secret").Mount("/node/share", "nfs4")

	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.Keep(mount.Mount.IsNetwork)), fake.Paths())
	// Output: <nil> [/node/share]
}

// logged wraps a Mounter and prints each unmount. A wrapper that records metrics would look the same.
type logged struct{ mount.Mounter }

func (l logged) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	fmt.Println("unmounting", m.Path)
	return l.Mounter.Unmount(ctx, m, mode)
}

func ExampleWithMounter() {
	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(logged{mounttest.New("/node/volume")})))
	// Output:
	// unmounting /node/volume
	// <nil>
}

func ExampleSystem() {
	mounts, err := mount.List(context.Background(), "/var/lib/kubelet", mount.WithMounter(logged{mount.System()}))
	fmt.Println(len(mounts), err)
}

// The volume is busy for two attempts, and the third attempt unmounts it.
func ExampleRetryBusy() {
	fake := mounttest.New("/node/volume").Busy("/node/volume", 2)

	fmt.Println(mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(10*time.Second)), len(fake.Calls()))
	// Output: <nil> 3
}

// The unmount hangs, and UnmountTree stops waiting for it after 200 milliseconds.
func ExampleStallTimeout() {
	fake := mounttest.New("/node/dead")
	defer fake.Hang("/node/dead")()

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.StallTimeout(200*time.Millisecond))
	fmt.Println(errors.Is(err, mount.ErrInFlight))
	// Output: true
}

// The volume stays busy, so the second attempt is a lazy unmount.
func ExampleDetach() {
	fake := mounttest.New("/node/volume").Busy("/node/volume", -1)

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0), mount.Detach(mount.AsFallback))
	fmt.Printf("%v %+v\n", err, fake.Calls()[1].Mode)
	// Output: <nil> {Detach:true Force:false}
}

// Only the NFS mount is forced. The local mount gets a plain unmount.
func ExampleForce() {
	fake := mounttest.New("/node/local").Mount("/node/share", "nfs4")

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.Force(mount.FromStart))
	for _, call := range fake.Calls() {
		fmt.Println(call.Path, call.Mode.Force)
	}
	fmt.Println(err)
	// Output:
	// /node/local false
	// /node/share true
	// <nil>
}

// The FUSE mount is busy but not hung, so it is not forced and the call fails with EBUSY.
func ExampleWhen_ifBlocked() {
	fake := mounttest.New().Mount("/node/healthy", "fuse").Busy("/node/healthy", -1)

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0), mount.Force(mount.IfBlocked))
	fmt.Printf("%v %+v\n", errors.Is(err, syscall.EBUSY), fake.Calls()[len(fake.Calls())-1].Mode)
	// Output: true {Detach:false Force:false}
}

func ExampleWhen_String() {
	fmt.Println("lazy unmount:", mount.AsFallback)
	// Output: lazy unmount: AsFallback
}

func ExampleWithoutHints() {
	fake := mounttest.New("/node/volume").Fail("/node/volume", syscall.EPERM)

	var failure *mount.Error
	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake))
	fmt.Println(errors.As(mount.WithoutHints(err), &failure), failure.Path, failure.Hint == "")
	// Output: true /node/volume true
}

// A CSI driver returns this error to the kubelet, whose log is read by people who cannot pass Detach.
func ExampleForOperator() {
	fake := mounttest.New("/node/volume").Busy("/node/volume", -1)

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.RetryBusy(0))
	var failure *mount.Error
	if errors.As(err, &failure) {
		fmt.Println(failure.Hint, failure.Remedies)
	}
	if errors.As(mount.ForOperator(err), &failure) {
		fmt.Println(failure.Hint)
	}
	// Output:
	// stop what uses it, or pass Detach [Detach]
	// stop what uses it
}

func ExampleError_LogValue() {
	failure := &mount.Error{Op: "unmount", Path: "/node/volume", Err: errors.New("busy"), Hint: "wait"}

	fmt.Println(slog.AnyValue(failure).Resolve())
	// Output: [op=unmount path=/node/volume error=busy hint=wait]
}

func ExampleEvent_LogValue() {
	event := mount.Event{Kind: mount.Unmounted, Mount: mount.Mount{Path: "/node/volume", FSType: "ext4"}}

	fmt.Println(slog.AnyValue(event).Resolve())
	// Output: [kind=unmounted path=/node/volume fstype=ext4]
}

// Two shared mounts are stacked on one path. The lower mount cannot be reached to make it a slave,
// so StrictIsolation refuses to unmount the upper mount.
func ExampleStrictIsolation() {
	fake := mounttest.New("/node/volume", "/node/volume")

	err := mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.StrictIsolation())
	fmt.Println(errors.Is(err, mount.ErrPropagation))
	// Output: true
}

// /dev is bound recursively on /node/dev. The bind is made a slave before /node/dev/pts is
// unmounted, so the host's /dev/pts stays mounted.
func ExampleOnEvent() {
	fake := mounttest.New("/dev", "/dev/pts").BindRecursive("/dev", "/node/dev")

	_ = mount.UnmountTree(context.Background(), "/node", mount.WithMounter(fake), mount.OnEvent(func(e mount.Event) {
		if e.Kind != mount.InFlight {
			fmt.Println(e)
		}
	}))
	// Output:
	// propagation cut "/node/dev"
	// unmounted "/node/dev/pts"
	// unmounted "/node/dev"
	// copy left "/dev/pts"
}
