// Package kubemount is for code that uses k8s.io/mount-utils, such as a CSI driver.
//
// [CleanupMountPoint] and [CleanupMountWithForce] replace the mount-utils functions of the same
// names: change the package in the call, and nothing else. [New] adapts a mount-utils mounter, real
// or fake, so that it can do the unmounting for packages mount and cleanup.
//
// The package needs mount-utils v0.27.16 or later. No other package of this library links Kubernetes
// code.
//
// # Which mounter does the work
//
// The two cleanup functions distinguish three kinds of mounter:
//
//   - The stock mounter, which mountutils.New returns, also when it is inside a SafeFormatAndMount.
//     It is not called. System calls do the work, so no umount program or helper runs.
//   - A FakeMounter. On every path, the call is passed on to the mount-utils function.
//   - A custom mounter, which is any other type. If the kernel has a mount on the path, the mounter's
//     Unmount or UnmountWithForce is called for each mount, and the kernel's mount table decides
//     whether that worked. On any other path, as in a unit test, the call is passed on to the
//     mount-utils function.
//
// When a call is passed on, the mounter gets exactly the calls that mount-utils makes, and its errors
// come back unchanged. On systems other than Linux, every call is passed on.
//
// A driver's type that embeds *SafeFormatAndMount counts as a custom mounter. Its Unmount runs the
// umount program, which hangs on a dead network mount, so pass the embedded field instead. The
// mounter of k8s.io/utils/mount is a different type and does not fit; pass mountutils.New("").
//
// # Errors
//
// Test errors with [errors.Is], as in errors.Is(err, syscall.ENOTEMPTY). os.IsExist and mount-utils'
// IsCorruptedMnt do not unwrap this package's errors. There is no need to test for a corrupted
// mount, because a dead mount is unmounted like any other.
//
// # In a driver's container
//
// Mount the kubelet's directory with mountPropagation: Bidirectional, and set hostPID: true. Without
// hostPID, the driver cannot see which processes of the host or of other pods use a mount. In the
// repository, docs/switching.md says what can then go wrong ("A CSI driver").
//
// The limits of packages mount and cleanup apply here too: see docs/guarantees.md and
// docs/propagation.md.
package kubemount
