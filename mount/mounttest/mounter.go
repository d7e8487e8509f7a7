package mounttest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// A Mounter is a fake [mount.Mounter] that holds one mount namespace in memory. Create it with
// [New] or [Parse]. All its methods are safe to call concurrently.
//
// The setup methods, such as [Mounter.Mount] and [Mounter.Busy], return the Mounter so that calls
// can be chained. They interpret a relative path as starting in the working directory, and panic if
// a path is empty or contains a NUL byte.
type Mounter struct {
	mu     sync.Mutex // guards all the other fields
	ns     namespace
	faults map[string]*faults // what Fail, Hang and BeforeUnmount have set up, keyed by mount point
	calls  []Call
	// waiters are the calls that wait for a hung server. They sleep on changed, whose lock is mu.
	waiters []*waiter
	changed sync.Cond
}

// A Call records one call of [Mounter.Unmount] or [Mounter.MakeSlave].
type Call struct {
	Method string     // "Unmount" or "MakeSlave"
	Path   string     // the mount point of the mount that was passed to the method
	Mode   mount.Mode // the mode that was passed to Unmount; the zero Mode for MakeSlave
}

// New returns a fake with a tmpfs mounted on each of the paths, in the order given. The fake's "/"
// is a shared mount, as it is on a host that runs systemd.
//
// Giving a path twice stacks two mounts on it. Giving a directory after a path below it, as in
// New("/a/b", "/a"), hides the earlier mount.
func New(paths ...string) *Mounter {
	m := newMounter()
	m.ns.addRoot()
	for _, path := range paths {
		m.Mount(path, "tmpfs")
	}
	return m
}

func newMounter() *Mounter {
	m := new(Mounter)
	m.changed.L = &m.mu
	return m
}

// List returns the fake's whole mount table, oldest mount first, whatever the query asks for.
//
// When the kernel propagates a new mount to several places, the order of the copies in the table
// differs between kernel versions. The fake has its own order, so a test should not depend on it.
func (m *Mounter) List(ctx context.Context, _ mount.Query) ([]mount.Mount, error) {
	// Tell the library that this mounter is a fake, and which fake. The library then resolves paths
	// with resolveRoot, asks the fake about holders, layers and servers, and keeps this fake's blocked
	// unmounts apart from those of other fakes. The declaration is made through ctx so that it also
	// works when a test wraps the fake.
	unmount.DeclareFake(ctx, unmount.Fake{
		Name: fmt.Sprintf("%p", m), ResolveRoot: resolveRoot,
		Survey: m.survey, FindHolders: m.findHolders, PingServer: m.pingServer, AwaitLookup: m.awaitLookup,
	})
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ns.table(), nil
}

// Unmount unmounts target in the fake, and propagates the unmount as the kernel would. It first
// applies whatever [Mounter.BeforeUnmount], [Mounter.Hang] and [Mounter.Fail] have set up for
// target.Path.
//
// Unmount fails with EINVAL if target is not the visible mount on target.Path, or is the fake's
// "/". It fails with EBUSY if target has child mounts or was made busy with [Mounter.Busy],
// [Mounter.Hold] or [Mounter.HangServer].
//
// A lazy unmount (mode.Detach) never finds target busy, and unmounts the mounts below target too.
// Like [mount.System], it first makes target a recursive slave, so that unmounting the mounts below
// target does not propagate. The flag mode.Force is recorded, and ends a [Mounter.HangServer].
func (m *Mounter) Unmount(ctx context.Context, target mount.Mount, mode mount.Mode) error {
	m.awaitLookup(mounttree.Mount(target))
	if err := m.record(ctx, Call{"Unmount", target.Path, mode}); err != nil {
		return err
	}
	if err := m.injectFaults(target.Path); err != nil {
		return err
	}
	return m.withVisibleMount(target, func(n *node) error {
		if mode.Force {
			m.ns.abortRequests(n)
		}
		if mode.Detach {
			m.ns.makeRslave(n)
		}
		return m.ns.unmount(n, mode.Detach)
	})
}

// MakeSlave makes target and every mount below it a slave, as mount --make-rslave does. It fails
// with EINVAL if target is not the visible mount on target.Path, or is the fake's "/".
func (m *Mounter) MakeSlave(ctx context.Context, target mount.Mount) error {
	m.awaitLookup(mounttree.Mount(target))
	if err := m.record(ctx, Call{Method: "MakeSlave", Path: target.Path}); err != nil {
		return err
	}
	return m.withVisibleMount(target, func(n *node) error {
		m.ns.makeRslave(n)
		return nil
	})
}

// withVisibleMount calls act on the node for target, with m.mu held, and returns act's error. It
// returns EINVAL instead if target has been unmounted, is hidden by another mount, or is the
// namespace's "/".
func (m *Mounter) withVisibleMount(target mount.Mount, act func(*node) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer m.wake()
	n := m.ns.visibleMountOn(target.Path)
	if n == nil || n.info.ID != target.ID || n.parent == nil {
		return syscall.EINVAL
	}
	return act(n)
}

// record appends call to m.calls. If ctx has already ended, it records nothing and returns
// ctx.Err().
func (m *Mounter) record(ctx context.Context, call Call) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ctx.Err() == nil {
		m.calls = append(m.calls, call)
	}
	return ctx.Err()
}

// Calls returns the calls of [Mounter.Unmount] and [Mounter.MakeSlave] made so far, in order. Calls
// that failed are included, unless their context had already ended when they were made.
func (m *Mounter) Calls() []Call {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.calls)
}

// Paths returns the sorted mount points of all the fake's mounts, including hidden mounts but
// leaving out "/". A path with several mounts stacked on it appears once for each mount.
func (m *Mounter) Paths() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var paths []string
	for _, n := range m.ns.nodes {
		if n.inTable && n.info.Path != "/" {
			paths = append(paths, n.info.Path)
		}
	}
	slices.Sort(paths)
	return paths
}
