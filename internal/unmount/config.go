package unmount

import (
	"context"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A Config is what the options of package mount add up to. They document the fields.
type Config struct {
	Policy
	KeepRoot, FollowRoot, Strict bool
	Keep                         []func(mounttree.Mount) bool
	Listeners                    []func(Event)
	// Mounter and Owner are nil for the kernel.
	Mounter Mounter
	Owner   *worker.Owner
	// InMemory is set if Mounter is mounttest's, or is made of that.
	InMemory bool

	// No exported option sets the rest: packages cleanup and kubemount do.

	// LayersOnly limits the tree to the mounts on the root itself, and those inside them.
	LayersOnly bool
	// AsMountUtils fails, before anything is touched, if a layer has a mount inside. It also
	// makes cleanup refuse a symlink that leads nowhere, which mount-utils leaves.
	AsMountUtils bool
	// Removes says which of the root's entries the caller is going to remove. With it, Run
	// may succeed and leave mounts to that removal: see mounttree.Leftover.
	Removes func(path string) bool
	// UnmountPath, if set, takes the place of umount2 for the kernel's mounts.
	UnmountPath func(path string) error
	// Finally, if set, is called by cleanup after its work on a root, whatever the result.
	Finally func(pool *worker.Pool, root string)

	given []string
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

// A Mounter is a mount.Mounter other than the system's.
type Mounter interface {
	List(ctx context.Context, root string, mode mounttree.Mode) ([]mounttree.Mount, error)
	Unmount(ctx context.Context, m mounttree.Mount, mode mounttree.Mode) error
	MakeSlave(ctx context.Context, m mounttree.Mount) error
}

// An Event converts to mount.Event, which documents the kinds.
type Event struct {
	Kind  string
	Mount mounttree.Mount
	Err   error
}

// The kinds of Event.
const (
	Unmounted      = "unmounted"
	Detached       = "detached"
	Forced         = "forced"
	Retrying       = "retrying"
	InFlight       = "in flight"
	PropagationCut = "propagation cut"
	CopyLeft       = "copy left"
)

// An Option is a mount.Option, in the form that package cleanup can apply too.
type Option struct {
	name  string // for messages
	use   Use
	apply func(*Config) error
}

// A Use says which functions an option means something to.
type Use int

const (
	// ForTrees is for the functions that take or list a tree.
	ForTrees Use = iota
	// ForAll is for those that ask about one path too.
	ForAll
)

// NewOption returns an option that calls apply.
func NewOption(name string, use Use, apply func(*Config) error) Option {
	return Option{name, use, apply}
}

// NewConfig returns the defaults.
func NewConfig() Config {
	return Config{Policy: Policy{RetryBusy: 2 * time.Second, StallTimeout: worker.DefaultLimit}}
}

// Apply applies an option, which has to be of at least that use.
func (c *Config) Apply(opt Option, use Use) error {
	switch {
	case opt.apply == nil:
		return fault.Invalid("an Option is the zero value")
	case opt.use < use:
		return fault.Invalid("the option " + opt.name + " does not apply to this function")
	}
	return opt.apply(c)
}

// Override lets the options from here on change what those before have set.
func (c *Config) Override() { c.given = nil }

// Once notes that a setting is given, and fails if it was before and the values differ.
func (c *Config) Once(name string, same bool) error {
	if !same && slices.Contains(c.given, name) {
		return fault.Invalid(name + " was given twice, with different values")
	}
	c.given = append(c.given, name)
	return nil
}
