// Package cleanup deletes directory trees without losing the data that is mounted in them.
//
// [Teardown] unmounts everything at or below a directory and then deletes the directory, and
// [TeardownAll] does the same for several directories. [RemoveMountPoint] unmounts and removes a
// single mount point. [SafeRemoveAll] deletes without unmounting. [Preview] tells what Teardown
// would do. In this documentation, "the root" is the directory that the given path leads to.
//
// # What is protected
//
// The removal never enters another mount. It walks the tree by file descriptor, and at every
// directory it asks the kernel whether the directory is still on the root's mount. It is
// therefore safe whatever ran before it and whatever is mounted while it runs. It never follows
// a symlink below the root.
//
// The removal does not delete the files in which a remaining mount stores its data: the source
// directory of a bind mount, a layer of an overlay, or the image of a loop device. That includes
// the mounts of a running container. See [IgnoreDependentMounts].
//
// When a file or directory is removed, Linux detaches whatever other mount namespaces have
// mounted on it. So the removal leaves an entry in place while such a mount is in use, or may be,
// unless [mount.Detach] allows detaching the mount. A mount that nothing uses is detached, and so
// is a private copy that is only being read.
//
// The mounts of processes that the caller's /proc does not show are not protected.
// docs/guarantees.md in the repository has the exact rule and its limits.
//
// # Paths and errors
//
// Paths, contexts, namespaces and errors work as in package [mount]. A path that does not exist
// counts as success. Each separate cause of failure is one [*mount.Error], and no failure matches
// [io/fs.ErrNotExist].
//
// On systems other than Linux, the functions serve unit tests only. They work with the fake of
// package mounttest, or with the FakeMounter of k8s.io/mount-utils behind kubemount.New. With any
// other mounter they delete nothing, and fail with [errors.ErrUnsupported].
//
// # Reading the source
//
// This package only turns its options into a request, and makes no system calls itself. The internal
// package engine decides what may be unmounted or deleted. Read internal/engine/call.go first: its
// function tearDown lists the steps of a teardown in order.
package cleanup
