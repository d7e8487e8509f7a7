// Package mounttest has an in-memory [mount.Mounter] that behaves as the kernel
// does, for unit tests that need neither root nor Linux.
//
// It models stacks, hidden mounts, EBUSY from children, and propagation between
// peers and slaves. It has no files: paths need not exist, and deletion is not
// faked, so give cleanup.Teardown a temporary directory.
//
// Nor has it symlinks, so a test gives the same result on every machine: /var/run/x
// is not /run/x. A path exists if a mount is at or below it, or if it is on disk. Otherwise
// the disk counts only where the files are the test's own: below the temporary directory,
// at a symlink given with FollowRoot, and at a root that package cleanup finds to delete. Such a path is resolved as for the kernel, and
// the fake may know it by either spelling. A wrapper keeps all this if it passes the
// context of List on to the fake, and not to mount.System too. The fake's unmounts are then
// in flight only for calls on the same fake, so parallel tests may use the same paths.
//
// Its setup methods return the Mounter, so that they chain, and panic on a mistake.
// All methods are safe to call concurrently.
package mounttest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// A Mounter is one mount namespace. Make it with [New] or [Parse].
type Mounter struct {
	mu     sync.Mutex
	world  world
	faults map[string]*faults
	calls  []Call
}

// A Call is one recorded call of Unmount or MakeSlave.
type Call struct {
	Method string // "Unmount" or "MakeSlave"
	Path   string
	Mode   mount.Mode
}

// New returns a namespace whose / is shared, as systemd leaves it, with a tmpfs
// mounted on each path in turn. A path given twice is a stack, and one given after
// a path below it hides that.
func New(paths ...string) *Mounter {
	m := new(Mounter)
	m.world.addRoot()
	for _, path := range paths {
		m.Mount(path, "tmpfs")
	}
	return m
}

// List returns the whole table.
func (m *Mounter) List(ctx context.Context, _ mount.Query) ([]mount.Mount, error) {
	unmount.DeclareFake(ctx, unmount.Fake{Name: fmt.Sprintf("%p", m), ResolveRoot: rootInMemory})
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.world.table(), nil
}

// Unmount fails with EINVAL unless target's path leads to it, and with EBUSY if it
// has children or is held. A lazy one cuts first, as the system's does.
func (m *Mounter) Unmount(ctx context.Context, target mount.Mount, mode mount.Mode) error {
	if err := m.record(ctx, Call{"Unmount", target.Path, mode}); err != nil {
		return err
	}
	if err := m.inject(target.Path); err != nil {
		return err
	}
	return m.on(target, func(n *node) error {
		if mode.Detach {
			m.world.cut(n)
		}
		return m.world.unmount(n, mode.Detach)
	})
}

// MakeSlave fails with EINVAL unless target's path leads to it.
func (m *Mounter) MakeSlave(ctx context.Context, target mount.Mount) error {
	if err := m.record(ctx, Call{Method: "MakeSlave", Path: target.Path}); err != nil {
		return err
	}
	return m.on(target, func(n *node) error {
		m.world.cut(n)
		return nil
	})
}

func (m *Mounter) on(target mount.Mount, act func(*node) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	n := m.world.top(target.Path)
	if n == nil || n.ID != target.ID || n.parent == nil {
		return syscall.EINVAL
	}
	return act(n)
}

func (m *Mounter) record(ctx context.Context, call Call) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ctx.Err() == nil {
		m.calls = append(m.calls, call)
	}
	return ctx.Err()
}

// Calls returns the calls of Unmount and MakeSlave so far, failed ones too, in order.
func (m *Mounter) Calls() []Call {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.calls)
}

// Paths returns every mount point but /, sorted, once for each layer.
func (m *Mounter) Paths() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var paths []string
	for _, n := range m.world.nodes {
		if n.listed && n.Path != "/" {
			paths = append(paths, n.Path)
		}
	}
	slices.Sort(paths)
	return paths
}
