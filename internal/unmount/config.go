package unmount

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// A Config is what the options of package mount add up to. They document the fields.
type Config struct {
	Policy                       Policy
	KeepRoot, FollowRoot, Strict bool
	Keep                         []func(mounttree.Mount) bool
	Listeners                    []func(kind string, m mounttree.Mount, err error)
	Mounter                      *Mounter // nil for the kernel

	// No exported option sets the rest: packages cleanup and kubemount do.

	// MountPointOnly limits the tree to the mounts on the root itself, and those inside them.
	MountPointOnly bool
	// AsMountUtils fails, before anything is touched, if a layer has a mount inside. It also
	// makes cleanup refuse a symlink that leads nowhere, which mount-utils leaves.
	AsMountUtils bool
	// Removes says which of the root's entries the caller is going to remove. With it, Run
	// may succeed and leave mounts to that removal: see mounttree.Leftover.
	Removes func(path string) bool
	// Finally, if set, is called by cleanup after its work on a root, whatever the result.
	Finally func(pool *worker.Pool, root string)

	settingsGiven []string
}

// A Policy says how hard a mount is tried.
type Policy struct {
	RetryBusy, StallTimeout time.Duration
	Detach, Force           When
}

// When converts to and from mount.When.
type When int

// These follow mount's constants.
const (
	Never When = iota
	AsFallback
	FromStart
	IfBlocked
)

// The kinds of event, which package mount documents.
const (
	Unmounted      = "unmounted"
	Detached       = "detached"
	Forced         = "forced"
	Retrying       = "retrying"
	InFlight       = "in flight"
	PropagationCut = "propagation cut"
	CopyLeft       = "copy left"
)

// An OptionID is a mount.Option, in the form that package cleanup can apply too.
type Option struct {
	name     string // for messages
	forTrees bool   // it means nothing to the functions that ask about one path
	apply    func(*Config) error
}

// NewOption returns an option that calls apply.
func NewOption(name string, forTrees bool, apply func(*Config) error) Option {
	return Option{name, forTrees, apply}
}

// Name is that of the function which made the option.
func (o Option) Name() string { return o.name }

// NewConfig returns the defaults.
func NewConfig() Config {
	return Config{Policy: Policy{RetryBusy: 2 * time.Second, StallTimeout: worker.DefaultStallTimeout}}
}

// Apply applies an option, for a function that works on a tree or on one path.
func (c *Config) Apply(opt Option, onTree bool) error {
	switch {
	case opt.apply == nil:
		return fault.Invalid("an Option is the zero value")
	case opt.forTrees && !onTree:
		return fault.Invalid("the option " + opt.name + " does not apply to this function")
	}
	return opt.apply(c)
}

// AllowOverrides lets the options from here on change what those before have set.
func (c *Config) AllowOverrides() { c.settingsGiven, c.Listeners = nil, slices.Clip(c.Listeners) }

// CheckConflict notes that a setting is given, and fails if it was before and the values differ.
func (c *Config) CheckConflict(name string, same bool) error {
	if !same && slices.Contains(c.settingsGiven, name) {
		return fault.Invalid(name + " was given twice, with different values")
	}
	c.settingsGiven = append(c.settingsGiven, name)
	return nil
}

// A Mounter is a mount.Mounter other than the system's, for the time of one call.
type Mounter struct {
	Calls interface {
		List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error)
		Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error
		MakeSlave(ctx context.Context, m mounttree.Mount) error
	}
	// OptionID stands for the value that WithMounter returned, which can always be compared.
	OptionID *int

	listed   bool // List has been called
	declared atomic.Pointer[Fake]
}

// A Fake is what a fake says of itself. Any mounter that says nothing counts as the
// machine's, and shares the kernel's record of what is in flight.
type Fake struct {
	// Name tells one fake from another.
	Name string
	// ResolveRoot, if set, says that its paths are not the machine's. It is given what a path came to on
	// disk where that is not the path as spelled, and returns the root to work on.
	ResolveRoot func(ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules, onDisk rootpath.Root, err error) (rootpath.Root, error)
}

type listingKey struct{}

// DeclareFake is for a mounter's List to call with its context, and so passes through any wrapper.
// The system's mounter declares the zero Simulation, which overrules a fake beside it.
func DeclareFake(ctx context.Context, s Fake) {
	if m, ok := ctx.Value(listingKey{}).(*Mounter); ok && !m.declared.CompareAndSwap(nil, &s) && s.Name == "" {
		m.declared.Store(&s)
	}
}

// Fake returns what the mounter has declared so far.
func (m *Mounter) Fake() Fake {
	if m == nil || m.declared.Load() == nil {
		return Fake{}
	}
	return *m.declared.Load()
}

// InMemory reports whether the mounter is mounttest's, or is made of that.
func (m *Mounter) InMemory() bool { return m.Fake().ResolveRoot != nil }

// Is reports whether both stand for one mounter, as far as == can tell. That panics on a
// struct that holds a func.
func (m *Mounter) Is(other *Mounter) (same bool) {
	defer func() { _ = recover() }()
	return m == other || m != nil && other != nil && (m.OptionID == other.OptionID || m.Calls == other.Calls)
}
