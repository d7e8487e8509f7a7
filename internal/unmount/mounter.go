package unmount

import (
	"context"
	"sync/atomic"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Mounter is a mount.Mounter other than the system's, for the time of one call.
type Mounter struct {
	Calls interface {
		List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error)
		Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error
		MakeSlave(ctx context.Context, m mounttree.Mount) error
	}
	// Option stands for the value that WithMounter returned, which can always be compared.
	Option *int

	listed   bool // List has been called
	declared atomic.Pointer[Simulation]
}

// A Simulation is what a fake says of itself. Any mounter that says nothing counts as the
// machine's, and shares the kernel's record of what is in flight.
type Simulation struct {
	// Name tells one fake from another.
	Name string
	// Root, if set, says that its paths are not the machine's. It is given what a path came to on
	// disk where that is not the path as spelled, and returns the root to work on.
	Root func(ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules, onDisk rootpath.Root, err error) (rootpath.Root, error)
}

type listingKey struct{}

// Declare is for a mounter's List to call with its context, and so passes through any wrapper.
// The system's mounter declares the zero Simulation, which overrules a fake beside it.
func Declare(ctx context.Context, s Simulation) {
	if m, ok := ctx.Value(listingKey{}).(*Mounter); ok && !m.declared.CompareAndSwap(nil, &s) && s.Name == "" {
		m.declared.Store(&s)
	}
}

// Simulation returns what the mounter has declared so far.
func (m *Mounter) Simulation() Simulation {
	if m == nil || m.declared.Load() == nil {
		return Simulation{}
	}
	return *m.declared.Load()
}

// InMemory reports whether the mounter is mounttest's, or is made of that.
func (m *Mounter) InMemory() bool { return m.Simulation().Root != nil }

// Is reports whether both stand for one mounter, as far as == can tell. That panics on a
// struct that holds a func.
func (m *Mounter) Is(other *Mounter) (same bool) {
	defer func() { _ = recover() }()
	return m == other || m != nil && other != nil && (m.Option == other.Option || m.Calls == other.Calls)
}
