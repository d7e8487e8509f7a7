// Package diagnose explains why an unmount or a removal failed, and what to do about it. Package survey
// finds the holders that it names.
//
// The package makes system calls, but none that changes a mount or a file. It may call fault, mounttree,
// survey, worker and the read-only functions of sys. Its results only go into error messages, except for
// [IsUnreachable], which the unmount loop uses to choose its next attempt.
//
//   - advice.go: the causes of a failed unmount, by errno.
//   - holders.go: the errors that name holders.
//   - removal_linux.go: the causes of a failed unlink or rmdir, by errno.
//
// An errno that means the same for every system call, such as EIO, ENOMEM or ENOSPC, gets its hint
// from fault.Hint instead. Package remove explains ENOTEMPTY.
package diagnose
