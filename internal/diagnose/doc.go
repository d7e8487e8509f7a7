// Package diagnose explains why an unmount failed or a deletion was refused, and what to do about it. Package survey
// finds the holders that it names.
//
// The package makes no system calls. It may call fault, mounttree and survey.
// Its results only go into error messages, except for
// [IsUnreachable], which the unmount loop uses to choose its next attempt.
//
//   - advice.go: the causes of a failed unmount, by errno.
//   - holders.go: the errors that name holders.
//   - describe.go: turns an error into the fields of a mount.Error.
//
// An errno that means the same for every system call, such as EIO, ENOMEM or ENOSPC, gets its hint
// from fault.AdviceFor instead. Package remove explains a failed unlink or rmdir.
package diagnose
