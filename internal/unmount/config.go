package unmount

import (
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
	Listeners                    []func(kind string, m mounttree.Mount, err error)
	Mounter                      *Mounter // nil for the kernel

	// No exported option sets the rest: packages cleanup and kubemount do.

	// LayersOnly limits the tree to the mounts on the root itself, and those inside them.
	LayersOnly bool
	// AsMountUtils fails, before anything is touched, if a layer has a mount inside. It also
	// makes cleanup refuse a symlink that leads nowhere, which mount-utils leaves.
	AsMountUtils bool
	// Removes says which of the root's entries the caller is going to remove. With it, Run
	// may succeed and leave mounts to that removal: see mounttree.Leftover.
	Removes func(path string) bool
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

// An Option is a mount.Option, in the form that package cleanup can apply too.
type Option struct {
	name     string // for messages
	forTrees bool   // it means nothing to the functions that ask about one path
	apply    func(*Config) error
}

// NewOption returns an option that calls apply.
func NewOption(name string, forTrees bool, apply func(*Config) error) Option {
	return Option{name, forTrees, apply}
}

// NewConfig returns the defaults.
func NewConfig() Config {
	return Config{Policy: Policy{RetryBusy: 2 * time.Second, StallTimeout: worker.DefaultLimit}}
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

// Override lets the options from here on change what those before have set.
func (c *Config) Override() { c.given, c.Listeners = nil, slices.Clip(c.Listeners) }

// Once notes that a setting is given, and fails if it was before and the values differ.
func (c *Config) Once(name string, same bool) error {
	if !same && slices.Contains(c.given, name) {
		return fault.Invalid(name + " was given twice, with different values")
	}
	c.given = append(c.given, name)
	return nil
}
