// Package unmount unmounts everything at and below any number of roots, for packages mount and
// cleanup. It lists the mounts, unmounts what it can, and lists them again until none is left.
//
// The comments use these words:
//
//   - A root is the directory that the caller's path led to. The tree is the mounts at and below
//     the roots.
//   - A listing is one fresh answer to "what is mounted?". An attempt is one unmount or one
//     "mount --make-rslave". A pass is all the attempts that are made from one listing.
//   - A twin is a mount that the kernel unmounts together with another mount, by propagation. A
//     foreign mount is not the caller's to unmount.
//   - A network mount is a mount of a network or FUSE filesystem, whose server may hang.
//   - An unmount is in flight when its system call has begun and has not returned.
//
// Read the first four files for the path from Job.Unmount to umount2:
//
//	loop.go      list the mounts, make a pass, wait, list again
//	sweep.go     the order of a pass, and where make-rslave comes first
//	decide.go    what to try next on one mount
//	attempts.go  runs each attempt on a worker, and limits the number of blocked threads
//	records.go   remembers what has happened to each mount
//	network.go   finds out which network mount is hung
//	job.go       the roots, and what other packages can ask about them
//	listing.go   lists the mounts and selects the tree
//	events.go    tells the caller's listeners
//	utab.go      updates /run/mount/utab
//	report.go    turns the mounts that remain into errors
//	config.go    the options
//	mounter.go   custom mounters and fakes
//
// This package decides on destructive system calls, but makes no system call on a mount or file
// directly. Every unmount and make-rslave goes through Mounter.call, to package kernel or to a custom
// mounter. The package also calls mounttree to select the tree, rootpath to resolve and check the
// roots, worker to run whatever may block, and survey, diagnose and fault, which change nothing.
//
// The loop's state belongs to the calling goroutine. Each attempt runs as a task on a worker
// goroutine, so that the caller can return even if a system call never does.
package unmount
