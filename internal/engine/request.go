package engine

import (
	"cmp"
	"context"
	"io/fs"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
)

// A Request says what is wanted of one call, whatever its roots are. Its methods, in call.go,
// preview.go and users.go, make the call.
type Request struct {
	// Op is the operation that errors about the arguments name, such as "tear down".
	Op string
	// NewError turns each failure into the caller's own type of error. See diagnose.Describe.
	NewError func(op, path string, cause error) error
	// Options apply to every target.
	Options

	// MountPointOnly unmounts only the mounts on the root itself and the mounts inside those, and removes
	// only the root's own directory entry.
	MountPointOnly bool
	// RefuseInnerMounts fails, before anything is unmounted, if a mount on the root has a mount inside.
	RefuseInnerMounts bool
	// RefuseDanglingLink refuses a dangling symlink like any other, instead of taking it for a file.
	RefuseDanglingLink bool
	// KeepsWholeRoots lets a path in Options.Keep contain a root. Otherwise the call has a single root,
	// and the path has to be below it.
	KeepsWholeRoots bool

	// Confirm, if set, is one more check that the unmount has worked. Its error stops the removal.
	Confirm func() error
}

// A Target is one path to work on, with the options that apply to it in addition to the request's.
type Target struct {
	Path string
	Options
}

// Options are the options of package cleanup, which describes each in full, as plain data.
type Options struct {
	Flags     Flags
	Keep      []string // the paths to keep, as the caller gave them
	Guards    []func(context.Context) error
	Listeners []func(remove.Event)
	Unmount   []unmount.Option
	// Invalid, if set, says why the options cannot be used. The call then fails and changes nothing.
	Invalid error
}

// Flags is a set of the options that take no argument.
type Flags uint

// Each flag stands for the option of the same name. EmptyMountedRoot must come with KeepDir.
const (
	KeepDir Flags = 1 << iota
	EmptyMountedRoot
	EmptyIfMountedOrLinked
	EmptyDirsOnly
	FollowRoot
	Unlock
	AllowNetwork
	IgnoreDependentMounts
)

// unmountConfig returns config with the unmount options of o on top. They may override its settings, as
// the options of a target override those of the whole call.
func (c *call) unmountConfig(config unmount.Config, o Options) (unmount.Config, error) {
	err := o.Invalid
	for _, opt := range o.Unmount {
		err = cmp.Or(err, config.Apply(opt))
	}
	if c.neverUnmounts {
		config.Policy.Force = unmount.Never // A mounter that cannot force would refuse to list.
	}
	switch {
	case err != nil:
	case config.KeepRoot:
		err = unmountOnlyError("KeepRoot", "EmptyMountedRoot")
	case config.FollowRoot:
		err = unmountOnlyError("FollowRoot", "FollowRoot")
	case len(config.Keep) > 0:
		err = unmountOnlyError("Keep", "Keep")
	}
	return config, err
}

// unmountOnlyError returns the error for an option of package mount that would not apply to the removal.
func unmountOnlyError(given, instead string) error {
	return fault.Offer(fault.New(fs.ErrInvalid, "mount."+given+" would apply to the unmount alone", ""), "use cleanup."+instead)
}
