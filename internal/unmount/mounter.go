package unmount

import (
	"context"
	"sync/atomic"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/worker"
)

// A Mounter holds a custom mounter, which is any mount.Mounter other than mount.System, for the
// duration of one call. A nil *Mounter stands for the kernel, and its methods may be called.
type Mounter struct {
	// Calls has the methods of the custom mounter, converted to the types of package mounttree.
	Calls interface {
		List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error)
		Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error
		MakeSlave(ctx context.Context, m mounttree.Mount) error
	}
	// OptionID is a pointer that is unique to one call of mount.WithMounter. It lets Is recognise the
	// same option twice, even if the mounter's type cannot be compared with ==.
	OptionID *int

	listed   bool                 // whether List has succeeded at least once
	declared atomic.Pointer[Fake] // what List passed to DeclareFake, or nil
}

// A Fake describes a mounter that only simulates mounts. The zero Fake stands for a mounter that
// works on this machine's real mounts, as does every mounter that never calls DeclareFake. A call
// with a real mounter sees the unmounts that every other real mounter in the process has in flight.
type Fake struct {
	// Name identifies the fake, so that a hung unmount in one fake does not hold up another fake.
	Name string
	// ResolveRoot is set if the fake's paths need not exist on this machine. Target.Resolve calls it
	// when the given path is relative or does not resolve to itself on disk. onDisk and err are the
	// result of that lookup. ResolveRoot returns the root to work on.
	ResolveRoot func(
		ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules, onDisk rootpath.Root, err error,
	) (rootpath.Root, error)

	// The next three are set together with ResolveRoot. They answer for the fake's mounts what the library
	// otherwise asks the kernel, in place of survey.InListing, survey.FindHolders and kernel.PingServer.
	// Survey also answers a request for Entries, whose roots have no mount IDs.
	Survey      func(context.Context, *worker.Pool, survey.Request) (*survey.Report, error)
	FindHolders func([]mounttree.Mount) map[uint64]survey.Finding
	PingServer  func(*worker.Task, mounttree.Mount) error
	// AwaitLookup, also set with ResolveRoot, blocks while the path of the mount leads through a hung server.
	AwaitLookup func(mounttree.Mount)
}

// listingKey is the context key under which a custom mounter's List receives its *Mounter.
type listingKey struct{}

// DeclareFake tells the current call which fake its mounter is. A mounter calls DeclareFake from its
// List method, with List's context, so the declaration also works through any wrapper that passes
// the context on.
//
// The first declaration counts, except that the zero Fake overrides any other. mount.System declares
// the zero Fake, so a wrapper that lists both a fake and the real mounts counts as real.
func DeclareFake(ctx context.Context, fake Fake) {
	m, ok := ctx.Value(listingKey{}).(*Mounter)
	if !ok {
		return
	}
	isFirst := m.declared.CompareAndSwap(nil, &fake)
	if !isFirst && fake.Name == "" {
		m.declared.Store(&fake)
	}
}

// Fake returns what the mounter has passed to DeclareFake so far, or the zero Fake.
func (m *Mounter) Fake() Fake {
	if m == nil || m.declared.Load() == nil {
		return Fake{}
	}
	return *m.declared.Load()
}

// IsMounttestFake reports whether the mounter is the fake of package mounttest, or a wrapper around that
// fake. The mounts and paths of such a mounter exist only in memory.
func (m *Mounter) IsMounttestFake() bool { return m.Fake().ResolveRoot != nil }

// Is reports whether m and other stand for the same mounter: both are nil, both come from the same
// mount.WithMounter option, or their custom mounters are equal.
func (m *Mounter) Is(other *Mounter) (same bool) {
	// == panics on a mounter that is not comparable, such as a struct with a func field. Is then
	// returns false.
	defer func() { _ = recover() }()
	if m == other {
		return true
	}
	return m != nil && other != nil && (m.OptionID == other.OptionID || m.Calls == other.Calls)
}
