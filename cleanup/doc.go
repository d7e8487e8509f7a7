// Package cleanup deletes directory trees without losing the data that is mounted in them.
//
// [Teardown] unmounts everything at or below a directory and then deletes the directory, and
// [TeardownAll] does the same for several directories. [RemoveMountPoint] unmounts and removes a
// single mount point. [SafeRemoveAll] deletes without unmounting. In this documentation, "the root"
// is the directory that the given path leads to.
//
// Three functions change nothing. [Preview] tells what Teardown would do, and [PreviewAll] tells
// what TeardownAll would do, with one plan for each target. [Users] lists the processes and devices
// that still use the targets.
//
// # What becomes of the root
//
// That depends on the options given to [Teardown], and on what the path leads to:
//
//	Option                  Plain directory         Mount point                   Symlink
//	none                    deleted                 unmounted, deleted            refused
//	KeepDir                 emptied                 unmounted, and the directory  refused
//	                                                underneath emptied
//	EmptyMountedRoot        emptied                 stays mounted, emptied        refused
//	EmptyIfMountedOrLinked  deleted                 stays mounted, emptied        stays, target emptied
//	EmptyDirsOnly           deleted if it holds no  unmounted, then as a plain    refused
//	                        file                    directory
//	FollowRoot              deleted                 unmounted, deleted            stays, target deleted
//	mount.KeepRoot          stays                   stays mounted                 refused
//
// The last row is for [mount.UnmountTree], which deletes nothing. In every row, the mounts below the
// root are unmounted, unless you [Keep] them. With [FollowRoot], the other options apply to the
// symlink's target. [SafeRemoveAll] refuses where the table says "unmounted", and with no option
// deletes a symlink itself.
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
// This protection has limits. In the repository, docs/guarantees.md has the exact rule ("Other
// namespaces") and its limits ("Races that no system call can close" and "Not covered").
// docs/propagation.md lists the layouts in which a mount outside the root can be lost ("Limits").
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
package cleanup
