// Package remove deletes a directory tree without ever entering another mount. The top of the tree
// is the root: the directory that the caller's path led to.
//
// The walk opens each directory relative to a descriptor of its parent, follows no symlink, and has
// the kernel refuse any step onto another mount (RESOLVE_NO_XDEV in openat2(2), or a comparison of
// mount IDs on older kernels). So a mount is safe even if it arrived after all earlier checks.
//
// The package makes destructive system calls, all through package sys. It calls unlinkat. With
// Request.Unlock it also changes modes, inode flags and the read-only flag of btrfs subvolumes.
// RunOnDeferred also unmounts, but only inside a temporary copy of the mount namespace. The other
// project packages that it calls are rootpath, kernel, mounttree, worker, survey, diagnose and fault.
//
// Read remove.go first, and then follow the calls down to unlinkat:
//
//   - repeat.go repeats the walk until nothing is left to remove.
//   - round_linux.go opens the root for one walk.
//   - walker_linux.go walks the directories, depth first.
//   - entry_linux.go removes one entry, and has every call of sys.Unlink and sys.Rmdir.
//   - moved_out_linux.go notices directories that are moved out of the tree during the walk.
//
// The other files serve the walk. climb_linux.go reopens the parents of deep directories,
// helpers_linux.go runs walkers in parallel, unlock_linux.go implements Request.Unlock, and
// deferred_linux.go implements RunOnDeferred. dryrun.go has what only a dry run needs, refusals.go the errors
// for unsuitable roots and for mount points, and explain_linux.go the causes of a failed unlink or rmdir.
//
// Other systems have only the simple walk of round_other.go, for unit tests with a fake mounter.
package remove
