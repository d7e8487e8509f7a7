package mount

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
)

// A Mount is one entry of the mount table. It leaves out the mount options, because they may
// contain passwords.
type Mount struct {
	// ID and ParentID are the IDs of the mount and of its parent, as in /proc/self/mountinfo. The
	// kernel reuses the ID of a mount that has been unmounted.
	ID, ParentID uint64
	// Path is the mount point. It is absolute and clean, and has no escapes such as \040.
	Path string
	// FSType and Source are, for example, "nfs4" and "server:/export".
	FSType, Source string
	// Major and Minor are the device number, which is the same for all mounts of a filesystem.
	Major, Minor uint32
	// FSRoot is the path within the filesystem that appears at Path. It is "/" unless the mount is a
	// bind of a part of the filesystem. For NFS it is the path on the server.
	FSRoot string
	// PeerGroup is the ID of the peer group whose members propagate mounts and unmounts to each
	// other. Master is the ID of the nearest visible peer group from which the mount receives them
	// as a slave. Each is 0 if there is no such group. See mount_namespaces(7).
	PeerGroup, Master uint64
	// UniqueID is the mount ID that the kernel never reuses (since Linux 6.8), or 0 if it is not
	// known. It keeps [System] from mistaking a later mount with the same ID for this mount. If the
	// mount appeared or disappeared while the mounts were being listed, UniqueID is a value that
	// matches no mount, and the mounts have to be listed again.
	UniqueID uint64
}

// IsNetwork reports whether the mount is of a network, cluster or FUSE filesystem.
func (m Mount) IsNetwork() bool { return mounttree.IsNetwork(m.FSType) }

// A Mounter provides the operations that this package needs from the kernel. Pass a Mounter to
// [WithMounter] to use a fake in tests, or wrap [System] to add metrics or to run fusermount.
//
// The methods are called on goroutines that are in the caller's mount namespace. They are called
// one at a time, except that the next call may start while an earlier one is blocked. If a method
// keeps running after its context has ended, this package stops waiting for it, and later calls
// treat it as a system call that has not returned (see [ErrInFlight]). A panic in a method is
// raised again on the goroutine that called this package, unless that call has already returned.
type Mounter interface {
	// List returns the mounts that are relevant to q.Root, oldest first and with distinct IDs. These
	// are the mounts at, below and above q.Root, and any mount that has the same peer group or
	// filesystem as one of those. List may simply return the whole mount table.
	List(ctx context.Context, q Query) ([]Mount, error)
	// Unmount unmounts m. It must not unmount a different mount that m.Path leads to by now. Only an
	// error matching [syscall.EBUSY] is retried for long. The result is never taken as proof: a
	// mount counts as unmounted only when List no longer returns it.
	Unmount(ctx context.Context, m Mount, mode Mode) error
	// MakeSlave makes m and every mount below it a slave, as mount --make-rslave does.
	MakeSlave(ctx context.Context, m Mount) error
}

// A Query tells [Mounter.List] what the caller is about to do.
type Query struct {
	// Root is the directory whose mounts are wanted. It is absolute and has no symlinks in its
	// parents. The fake of package mounttest has no symlinks, and may get the path as the caller
	// gave it. If a call has several roots, Root is a directory that contains them all.
	Root string
	// Mode has a field set for each kind of unmount that the caller may use. If the Mounter does not
	// support one of them, List returns an error matching [io/fs.ErrInvalid], so that the call fails
	// before it changes anything.
	Mode Mode
}

// A Mode says how to unmount. The zero value is a plain unmount. See umount2(2) for the flags.
type Mode struct {
	Detach bool // MNT_DETACH
	Force  bool // MNT_FORCE
}

// customMounter adapts a Mounter given to WithMounter to the types that package unmount uses.
type customMounter struct{ inner Mounter }

func (c customMounter) List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error) {
	listed, err := c.inner.List(ctx, Query{root, Mode(mode)})
	return convertMounts[mounttree.Mount](listed), err
}

func (c customMounter) Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error {
	return c.inner.Unmount(ctx, Mount(m), Mode(mode))
}

func (c customMounter) MakeSlave(ctx context.Context, m mounttree.Mount) error {
	return c.inner.MakeSlave(ctx, Mount(m))
}

// convertMounts copies a slice between Mount and mounttree.Mount, which have the same fields.
func convertMounts[To, From Mount | mounttree.Mount](mounts []From) []To {
	converted := make([]To, len(mounts))
	for i, m := range mounts {
		converted[i] = To(m)
	}
	return converted
}

// exportMounts returns the mounts of the nodes as the exported type.
func exportMounts(nodes []*mounttree.Node) []Mount {
	var mounts []Mount
	for _, n := range nodes {
		mounts = append(mounts, Mount(n.Mount))
	}
	return mounts
}
