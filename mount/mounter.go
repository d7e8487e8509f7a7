package mount

import (
	"context"
	"strings"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/internal/worker"
)

// A Mount is one entry of the mount table. It leaves out the mount options,
// which may hold passwords.
type Mount struct {
	// ID and ParentID place the mount in the kernel's tree. The kernel reuses an ID
	// once its mount has gone.
	ID, ParentID uint64
	// Path is the mount point: absolute, clean and not escaped.
	Path string
	// FSType and Source are, for example, "nfs4" and "server:/export".
	FSType, Source string
	// Major and Minor are the device number, which all mounts of a filesystem share.
	Major, Minor uint32
	// FSRoot is the path within the filesystem that shows at Path: "/" unless only
	// a part is bound. For NFS it is the path on the server.
	FSRoot string
	// PeerGroup is the group that the mount shares mounts and unmounts with, and
	// Master the nearest visible group that it receives them from. 0 means none.
	PeerGroup, Master uint64
	// UniqueID is the ID that the kernel never reuses (Linux 6.8), or 0 if that is not
	// known. With it, [System] takes no later mount for this one. A mount that came or
	// went while it was listed gets an ID that no mount has, and has to be listed again.
	UniqueID uint64
}

// IsNetwork reports whether the mount is of a network, cluster or FUSE filesystem.
func (m Mount) IsNetwork() bool { return mounttree.IsNetwork(m.FSType) }

// A Mounter is what this package needs from the kernel. Replace it with
// [WithMounter] in tests, or wrap [System] to add metrics or to run fusermount.
//
// Methods are called on goroutines in the caller's mount namespace, one at a time
// unless one blocks. One that ignores its context is left behind when that ends,
// and counts as in flight for later calls. A panic
// in a method is passed on to the calling goroutine, unless that has returned by then.
type Mounter interface {
	// List returns the mounts that bear on the root, oldest first, with distinct
	// IDs: those at, below and above it, and any that share a peer group or a
	// filesystem with these. The whole table will do.
	List(ctx context.Context, q Query) ([]Mount, error)
	// Unmount unmounts m, and nothing else that its path may lead to by now. Only
	// an error matching [syscall.EBUSY] is retried at length. The result is never
	// taken as proof: List has the last word.
	Unmount(ctx context.Context, m Mount, mode Mode) error
	// MakeSlave makes m and every mount below it a slave, as mount --make-rslave does.
	MakeSlave(ctx context.Context, m Mount) error
}

// A Query tells [Mounter.List] what the caller is about to do.
type Query struct {
	// Root is absolute, and has no symlinks in its parents. For mounttest's fake, which
	// has none, it may be as the caller spelled it. With several roots it is a directory above them all.
	Root string
	// Mode holds every way of unmounting that the caller may use. A Mounter that
	// lacks one returns an error matching [io/fs.ErrInvalid], before anything is touched.
	Mode Mode
}

// A Mode says how to unmount. The zero value is a plain unmount.
type Mode struct {
	Detach bool // MNT_DETACH
	Force  bool // MNT_FORCE
}

// callersMounter gives a Mounter the engine's types.
type callersMounter struct{ inner Mounter }

func (c callersMounter) List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error) {
	listed, err := c.inner.List(ctx, Query{root, Mode(mode)})
	return convert[mounttree.Mount](listed), err
}

func (c callersMounter) Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error {
	return c.inner.Unmount(ctx, Mount(m), Mode(mode))
}

func (c callersMounter) MakeSlave(ctx context.Context, m mounttree.Mount) error {
	return c.inner.MakeSlave(ctx, Mount(m))
}

func convert[To, From Mount | mounttree.Mount](mounts []From) []To {
	converted := make([]To, len(mounts))
	for i, m := range mounts {
		converted[i] = To(m)
	}
	return converted
}

func exportMounts(nodes []*mounttree.Node) []Mount {
	var mounts []Mount
	for _, n := range nodes {
		mounts = append(mounts, Mount(n.Mount))
	}
	return mounts
}

// System returns the kernel's own [Mounter], which is the default. Its Unmount and
// MakeSlave check that the path leads to the very mount they were given, through
// no symlink, and otherwise fail with EINVAL. A lazy Unmount first makes the mount
// a recursive slave, so that the mounts inside it take no twin along. The mount's own
// twins go with it: sparing those is for [UnmountTree].
func System() Mounter { return system{} }

type system struct{}

func (system) List(ctx context.Context, q Query) ([]Mount, error) {
	unmount.DeclareFake(ctx, unmount.Fake{})
	var listing kernel.Listing
	err := worker.RunWithoutPool(ctx, worker.Work{Name: "table for " + q.Root}, func(t *worker.Task) (err error) {
		listing, err = kernel.List(t, kernel.Scope{Roots: []*mounttree.Root{{Path: q.Root}}, Depth: kernel.WholeTable})
		return err
	})
	if err != nil {
		return nil, err
	}
	return convert[Mount](listing.All), nil
}

func (system) Unmount(ctx context.Context, m Mount, mode Mode) error {
	work := worker.Work{Name: "unmount", Mount: mounttree.Mount(m), Mode: mounttree.Mode(mode)}
	return runOnMount(ctx, work, func(t *worker.Task) error { return kernel.Unmount(t, work.Mount, work.Mode) })
}

func (system) MakeSlave(ctx context.Context, m Mount) error {
	work := worker.Work{Name: "make-rslave", Mount: mounttree.Mount(m)}
	return runOnMount(ctx, work, func(t *worker.Task) error { return kernel.MakeRslave(t, work.Mount) })
}

func runOnMount(ctx context.Context, work worker.Work, run func(*worker.Task) error) error {
	if p := work.Mount.Path; !mounttree.IsClean(p) || strings.ContainsRune(p, 0) {
		return fault.Invalid("the mount's path is not absolute and clean")
	}
	return worker.RunWithoutPool(ctx, work, run)
}
