// Package mount takes down the mounts under a directory, and answers questions
// about mounts without touching them.
//
// A nil error means that a fresh look at the kernel found the work done. Every
// function returns when its context ends, whatever a dead server does, and acts
// in the mount namespace and root of the calling thread. All are safe to call
// concurrently.
//
// # Paths
//
// A path is resolved once, as the kernel would: it may be relative, and may have
// symlinks in its parents. An empty path, a NUL byte, a last element "." or "..",
// and anything that is the root directory (a bind of it too) give an error matching
// [io/fs.ErrInvalid]; only [IsMountPoint] and [Refs] accept the last two kinds. A
// symlink in the last element is followed only with [FollowRoot]. If the path comes to
// lead to another directory during the call, that is left alone, with [syscall.ESTALE].
// A fake's paths are not this machine's: see [WithMounter].
//
// # Errors
//
// Failures are combined with go.uber.org/multierr, one [*Error] for each root
// cause. After 100 comes one that counts the rest. A failed unmount never matches
// [io/fs.ErrNotExist].
//
// Off Linux, everything but a fake [Mounter] gives [errors.ErrUnsupported].
package mount
