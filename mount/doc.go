// Package mount unmounts everything under a directory, and answers questions about mounts without
// accessing the mounted filesystems. In this documentation, "the root" is the directory that the
// given path leads to.
//
// A nil error means that the kernel was asked again after the work and confirmed that the work is
// done. Every function returns when its context ends, even if a file server is dead. Every function
// acts in the mount namespace and root directory of the calling thread, and is safe to call
// concurrently.
//
// # Paths
//
// A path is resolved once, as the kernel would resolve it. It may be relative, and may have
// symlinks in its parents. A symlink in the last element is followed only with [FollowRoot]. If the
// path comes to lead to another directory during the call, the new directory is left alone and the
// error matches [syscall.ESTALE].
//
// These paths give an error matching [io/fs.ErrInvalid]:
//
//   - an empty path, or a path that contains a NUL byte;
//   - a path whose last element is "." or "..";
//   - a path that leads to "/" or to a bind mount of "/".
//
// [IsMountPoint] and [Refs] accept the last two kinds. The paths of a fake mounter need not exist
// on this machine: see [WithMounter].
//
// # Errors
//
// Each separate cause of failure is one [*Error], and the errors of a call are combined with
// go.uber.org/multierr. After 100 errors, one more error gives the number of the rest. A failed
// unmount never matches [io/fs.ErrNotExist].
//
// On systems other than Linux only calls with a fake [Mounter] work. All other calls fail with
// [errors.ErrUnsupported].
//
// # Limits
//
// In the repository, docs/propagation.md lists the layouts in which a mount outside the root can be
// unmounted too ("Limits"). docs/guarantees.md lists the other limits ("Races that no system call can
// close" and "Not covered").
package mount
