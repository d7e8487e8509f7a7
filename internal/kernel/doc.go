// Package kernel lists, checks and unmounts real mounts. It is the default mounter. Each function
// does one operation; which mounts to unmount, and in which order, is decided by the callers.
//
// Any function here can block on a hung filesystem, so each runs inside a [worker.Task], in the
// caller's mount namespace. The package imports sys, worker, mounttree and fault. It makes system
// calls, and two of them are destructive: umount2, and the mount(2) call for make-rslave. Only
// unmount_linux.go makes those two. The package deletes no files.
//
// Read the files in this order:
//
//   - unmount_linux.go unmounts one mount, and explains why a mount that has just replaced the
//     listed mount is not unmounted by mistake.
//   - check_linux.go checks that a path still leads to the listed mount.
//   - scope.go and list_linux.go answer "what is mounted?", either by walking a small directory
//     (walk_linux.go) or by reading the mount table (table_linux.go, mountinfo_linux.go).
//   - unique_linux.go adds unique mount IDs to the mount table.
//   - device_linux.go tests whether a block device is still in use.
//
// A mount has two IDs. The mountinfo ID is the first field in /proc/self/mountinfo, and the kernel
// reuses it as soon as the mount is gone. The unique ID (Linux 6.8) is never reused.
package kernel
