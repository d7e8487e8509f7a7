// Package mounttree decides, from a mount table alone, which mounts to unmount, in which order,
// and how to keep those unmounts from propagating to mounts that have to stay. It makes no system
// calls and imports no other package of this project.
//
// [NewTable] links a list of mounts into a [Table]. [Table.Select] then picks the mounts at and
// below some directories, and returns them with its decisions as a [Tree].
//
// # Words
//
//   - A root is a directory whose mounts the caller wants unmounted.
//   - The tree is the mounts at and below the roots.
//   - A twin of a mount is another mount that the kernel unmounts together with it, because both
//     are on the same directory entry and the twin's parent is a peer or slave of the mount's
//     parent. A twin is either a propagated copy or the original.
//   - A foreign mount is not the caller's to unmount.
//   - An alias is a mount on an entry of a root that the table lists under another path.
//   - A deferred mount point is one whose mounts are detached by removing it, not by unmounting.
//   - A listing is one fresh answer to "what is mounted?". Each listing gets a new Table.
//   - An overmount is a mount stacked directly on another mount, at the same path.
//   - A mount's outer mount is the one to run make-rslave on, so that unmounting the mount does not
//     propagate. It is normally the mount's parent, and is never outside the tree.
//
// The examples in the comments assume that "/" is shared, as systemd leaves it, and that the root
// is /kubelet unless they name another.
//
// # Files
//
// Read tree.go first, and then propagation.go.
//
//	tree.go         Select: which mounts are in the tree, which stay, and the unmount order
//	propagation.go  which unmounts need a make-rslave first, and which are refused
//	twins.go        how the twins of a mount are found
//	copies.go       which twins are copies that may be unmounted, and which are foreign
//	stacks.go       overmounts whose propagation no make-rslave can stop
//	unlisted.go     binds whose source is not in this mount table, as in a pod
//	host.go         a second opinion from the host's table, for a pod or a cloned namespace
//	aliases.go      which aliases are the caller's to unmount
//	outside.go      adding aliases and copies to the tree if propagation will not unmount them
//	deferred.go     deferred mount points
//	dentry.go       telling that two paths lead to the same directory entry
//	related.go      leaving unrelated mounts out of a large table
//	table.go        the linked table, and path lookup in it
//	mount.go        one line of mountinfo, and the kinds of filesystem
//	paths.go        string operations on clean paths
package mounttree
