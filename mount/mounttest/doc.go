// Package mounttest provides a fake [mount.Mounter] that keeps its mounts in memory, for unit tests
// that need neither root privileges nor Linux.
//
// Create a fake with some mounts and pass it to the code under test with [mount.WithMounter]. This
// test has one mount that is always busy:
//
//	fake := mounttest.New("/node/secret", "/node/data").Busy("/node/data", -1)
//
//	err := mount.UnmountTree(ctx, "/node", mount.WithMounter(fake), mount.RetryBusy(0))
//
//	fmt.Println(errors.Is(err, syscall.EBUSY)) // true
//	fmt.Println(fake.Paths())                  // [/node/data]
//
// Without mount.RetryBusy(0), the test would wait while the busy mount is retried for the default
// 2 seconds. To make your own code testable, let it take a [mount.Mounter], and give it
// [mount.System] in production.
//
// # What to use for what
//
//   - To start from the mounts of a real node, call [Parse] on a copy of the node's
//     /proc/self/mountinfo. Parse says which input it accepts and which it refuses.
//   - To add network mounts, binds and propagation, use [Mounter.Mount], [Mounter.Bind],
//     [Mounter.BindRecursive] and [Mounter.SetPropagation].
//   - To get EBUSY a number of times or always, use [Mounter.Busy]. For any other errno, use
//     [Mounter.Fail].
//   - To get EBUSY with the processes that the error names, use [Mounter.Hold]. For an entry that
//     a container uses as a mount point, use [Mounter.HoldElsewhere]. [Mounter.Release] ends both.
//   - To have package cleanup refuse a directory in which a mount stores its data, make it a layer
//     of an [Mounter.Overlay] or the source of a [Mounter.Bind].
//   - To simulate a dead server, which [mount.Force] and [mount.Detach] get past, use
//     [Mounter.HangServer]. For an unmount that blocks whatever its flags, use [Mounter.Hang]. Use
//     both with [mount.StallTimeout] or a context with a deadline.
//   - To make a mount appear in the middle of a teardown, use [Mounter.BeforeUnmount].
//   - To see which calls were made and which mounts are left, use [Mounter.Calls] and
//     [Mounter.Paths].
//
// [mount.WaitReleased] takes no mounter, so let your code take that function as a value.
//
// The fake behaves like the kernel for stacked mounts, hidden mounts, EBUSY from a mount that has
// child mounts, and propagation between peers and slaves. Kernels differ in the order in which they
// list the propagated copies of one mount, and the fake has its own order, so do not depend on it.
//
// # Files are really deleted
//
// The fake has no files, and its mount points need not exist on disk. Deletion is never faked:
// package cleanup deletes real files whichever mounter it is given, so give it a temporary
// directory.
//
//	dir := t.TempDir()
//	fake := mounttest.New(dir + "/data")
//	err := cleanup.Teardown(ctx, dir, cleanup.WithMounter(fake))
//
// cleanup.SafeRemoveAll accepts a fake in the same way, and stops at the fake's mounts as it does
// at real mounts. On systems other than Linux, package cleanup deletes only if every mounter of the
// call is a fake. It gives the same results there, but its walk goes by path, and is not proof
// against another process that changes the directory meanwhile.
//
// # Symlinks and the temporary directory
//
// The fake has no symlinks, and the symlinks of the machine that runs the test are normally
// ignored, so that a test gives the same result everywhere. For example, /var/run/x and /run/x are
// different paths even on a machine where /var/run is a symlink to /run.
//
// A path is still resolved on the real disk, symlinks included, in three cases:
//
//   - The path is below the temporary directory ([os.TempDir] or $GOTMPDIR), like the result of
//     t.TempDir.
//   - The path is itself a symlink, and the call was given the FollowRoot option.
//   - The path was given to package cleanup, and there is something on disk at that path to delete.
//     Layers, the sources of binds and the paths given to HoldElsewhere are then resolved too.
//
// In these cases the fake's mounts may be set up under either the path as given or the resolved
// path. On macOS, for example, both /var/folders/x and /private/var/folders/x work.
//
// The disk also counts when [mount.IsMountPoint] and [mount.Refs] check whether a path exists. A
// path exists if the fake has a mount at or below it, or if the path exists on disk.
//
// # Parallel tests, wrappers and other fakes
//
// While an unmount is blocked, the library makes other calls on the same paths wait for it. An
// unmount that is blocked by [Mounter.Hang] does not delay calls that use another [Mounter], so
// parallel tests may use the same paths if each test has its own fake.
//
// You can wrap the fake in a type of your own. What is said here about symlinks and parallel tests
// still holds if the wrapper's List method passes its context on to the fake's List, and does not
// also pass that context to the List of [mount.System].
//
// A fake that you write yourself, without this package, is treated like the real machine. Its paths
// are resolved on disk, and an unmount that blocks in it delays every call on those paths in the
// same process. So a test that makes such a fake hang needs paths that no other test uses.
//
// To use the FakeMounter of k8s.io/mount-utils, adapt it with kubemount.New. That function also
// accepts the real mount-utils mounter, and its documentation says which guarantees are then lost.
package mounttest
