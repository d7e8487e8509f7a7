package unmount

import (
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A Config is the result of applying the options of package mount, which describes each option in
// full.
type Config struct {
	Policy     Policy
	KeepRoot   bool // unmount only what is strictly below the root
	FollowRoot bool // if the root is a symlink, work on its target
	Strict     bool // StrictIsolation: make mounts recursive slaves before unmounting inside them
	// Keep has the functions given to mount.Keep. A mount stays if any of them returns true for it.
	Keep []func(mounttree.Mount) bool
	// Listeners has the functions that receive events, one for each mount.OnEvent.
	Listeners []func(kind string, m mounttree.Mount, err error)
	// Mounter is the custom mounter, or nil to call the kernel directly.
	Mounter *Mounter

	// The next three fields have no exported option.

	// MountPointOnly limits the tree to the mounts whose mount point is the root itself, and the
	// mounts inside those.
	MountPointOnly bool
	// RefuseInnerMounts makes Job.Unmount fail as soon as a listing shows a mount inside one of the
	// mounts on the root.
	RefuseInnerMounts bool
	// Removes, if set, reports whether the caller is going to remove the entry at path afterwards.
	// Job.Unmount may then succeed with stacked mounts still on that entry, because the removal will
	// detach them. See mounttree.DeferredMountPoint.
	Removes func(path string) bool

	// settingsGiven has the names of the settings that options have set so far, for CheckConflict.
	settingsGiven []string
}

// A Policy says how long a mount is tried, and which umount2 flags may be used.
type Policy struct {
	RetryBusy    time.Duration // how long busy mounts are retried, as one budget for the whole call
	StallTimeout time.Duration // how long one blocked system call is waited for
	Detach       When          // when to use MNT_DETACH
	Force        When          // when to use MNT_FORCE
}

// When says when MNT_DETACH or MNT_FORCE is used. It converts to and from mount.When.
type When int

// These constants must have the same values as the constants of package mount, which documents them.
const (
	Never When = iota
	AsFallback
	FromStart
	IfBlocked
)

// An Option is the underlying type of mount.Option. It is declared here so that package engine can
// apply a mount.Option too.
type Option struct {
	name     string // the name of the function that made the option, for error messages
	forTrees bool   // whether the option is invalid for functions on a single path, such as IsMountPoint
	apply    func(*Config) error
}

// NewOption returns an option that calls apply. If forTrees is set, only the functions that work on a
// whole tree of mounts accept the option.
func NewOption(name string, forTrees bool, apply func(*Config) error) Option {
	return Option{name, forTrees, apply}
}

// Name returns the name of the function that made the option, such as "Detach".
func (o Option) Name() string { return o.name }

// NewConfig returns a Config with the default settings.
func NewConfig() Config {
	return Config{Policy: Policy{RetryBusy: 2 * time.Second, StallTimeout: worker.DefaultStallTimeout}}
}

// Apply applies opt to c. onTree says whether the calling function works on a whole tree of mounts.
// If it does not, Apply rejects an option that is only for trees.
func (c *Config) Apply(opt Option, onTree bool) error {
	switch {
	case opt.apply == nil:
		return fault.Invalid("an Option is the zero value")
	case opt.forTrees && !onTree:
		return fault.Invalid("the option " + opt.name + " does not apply to this function")
	}
	return opt.apply(c)
}

// AllowOverrides lets later options change the settings of earlier options without a conflict.
// It is for a copy of a call's Config, before the options of one target are applied.
func (c *Config) AllowOverrides() {
	c.settingsGiven = nil
	// Clip the slice, so that appending a listener cannot write to the array of another copy of c.
	c.Listeners = slices.Clip(c.Listeners)
}

// CheckConflict notes that an option has set the named setting. It returns an error if an earlier
// option gave the setting a different value. same says whether the new value equals the previous
// value.
func (c *Config) CheckConflict(name string, same bool) error {
	if !same && slices.Contains(c.settingsGiven, name) {
		return fault.Invalid(name + " was given twice, with different values")
	}
	c.settingsGiven = append(c.settingsGiven, name)
	return nil
}
