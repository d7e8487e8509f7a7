// Package diagnose explains why an unmount or a removal failed, and what to do about it. It also
// finds holders: the processes, loop devices and other users that keep a mount busy.
//
// The package makes system calls, but none that changes a mount or a file; source_test.go checks
// that. It may call fault, mounttree, worker, the read-only functions of sys, and the functions of
// kernel that read mount tables. Most of its results only go into error messages. The exceptions
// are [FindHoldersBelow] and [FindHolders], whose holders also decide whether a mount point is
// removed, [FindClaims], whose holders show that an offline disk is still mounted, and
// [IsUnreachable], which the unmount loop uses to choose its next attempt.
//
// Read holders.go first. The files are:
//
//   - holders.go: the entry points of the holder scan, and how concurrent calls share one scan.
//   - scan_linux.go: the steps of one scan, and the reasons why a scan can miss a holder.
//   - candidates_linux.go: which mounts, in all mount namespaces, the scan is interested in.
//   - process_linux.go, procfs_linux.go: listing processes and threads, and reading /proc.
//   - references_linux.go: each kind of reference that keeps a mount busy.
//   - claims_linux.go: what keeps a block device in use.
//   - advice.go: the causes of a failed unmount, by errno.
//   - removal_linux.go: the causes of a failed unlink or rmdir, by errno.
//
// An errno that means the same for every system call, such as EIO, ENOMEM or ENOSPC, gets its hint
// from fault.Hint instead. Package remove explains ENOTEMPTY.
package diagnose
