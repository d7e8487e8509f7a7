package cleanup

import (
	"context"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// An Option changes what a call does. One that the function cannot honour gives
// an error matching [io/fs.ErrInvalid] before anything is touched.
type Option struct {
	name  string
	apply func(*config) error
}

// A config is what options add up to.
type config struct {
	removal          remove.Request
	unmounting       unmount.Config
	unmounts         bool
	followRoot       bool
	emptyIfPlaced    bool
	ignoreDependents bool
	keep             []string // as the caller gave them
	guards           []func(context.Context) error
	listeners        []func(Event)
}

// configure applies options on top of those in c.
func (e entryPoint) configure(c config, opts []Option) (*config, error) {
	c.unmounts, c.listeners = !e.neverUnmounts, slices.Clip(c.listeners)
	c.unmounting.AllowOverrides()
	for _, opt := range opts {
		if opt.apply == nil {
			return nil, fault.Invalid("an Option is the zero value")
		}
		if slices.Contains(e.refused, opt.name) {
			return nil, fault.Invalid("the option " + opt.name + " does not apply to this function")
		}
		if err := opt.apply(&c); err != nil {
			return nil, err
		}
	}
	return &c, nil
}

// KeepDir leaves the root behind as an empty directory. A mount on it is treated
// as ever: [Teardown] unmounts it, and [SafeRemoveAll] refuses.
func KeepDir() Option {
	return Option{"KeepDir", func(c *config) error { c.removal.KeepDir = true; return nil }}
}

// EmptyMountedRoot is [KeepDir] for a root that may be the operator's own disk:
// whatever is mounted on the root when the call begins stays mounted, and is emptied.
// If another mount covers or replaces it meanwhile, the call fails and leaves that alone.
// So it does if that mount hides others, with [mount.ErrMountsRemain].
// A root on a kernel interface, such as cgroup, proc, sysfs or devtmpfs, gives [io/fs.ErrInvalid].
func EmptyMountedRoot() Option {
	return Option{"EmptyMountedRoot", func(c *config) error { c.removal.KeepDir, c.removal.EmptyMountedRoot = true, true; return nil }}
}

// EmptyIfMountedOrLinked removes a root that is a plain directory or file. One that the operator
// has placed on a disk of its own or behind a symlink, which a reinstall will want again, is
// treated as with [EmptyMountedRoot] and [FollowRoot].
func EmptyIfMountedOrLinked() Option {
	return Option{"EmptyIfMountedOrLinked", func(c *config) error { c.emptyIfPlaced = true; return nil }}
}

// FollowRoot works on the directory that a symlinked root leads to, and keeps the link.
func FollowRoot() Option {
	return Option{"FollowRoot", func(c *config) error { c.followRoot = true; return nil }}
}

// Keep names paths below the root that are neither unmounted nor deleted. Their
// parent directories stay too, and a mount that holds one stays whole. So does each
// symlink on the way and what it leads to, unless that is the root or above it: a kept
// path leads to the same data afterwards, and what a kept mount is stored in stays too.
// A relative path starts at the working directory, as the root does. A path outside the
// root is an error, so that a typing mistake deletes nothing.
func Keep(paths ...string) Option {
	paths = slices.Clone(paths)
	return Option{"Keep", func(c *config) error { c.keep = append(c.keep, paths...); return nil }}
}

// EmptyDirsOnly deletes no file. Each one found is reported with [syscall.ENOTEMPTY].
func EmptyDirsOnly() Option {
	return Option{"EmptyDirsOnly", func(c *config) error { c.removal.EmptyDirsOnly = true; return nil }}
}

// Unlock makes read-only directories and btrfs snapshots writable, and clears immutable and
// append-only flags, where they stop a removal. It never changes another mount, anything above
// the root, or a file with other hard links. What stays, stays unlocked.
func Unlock() Option {
	return Option{"Unlock", func(c *config) error { c.removal.Unlock = true; return nil }}
}

// AllowNetwork allows a root that lies on a network or FUSE filesystem, for a
// provisioner that means to delete on a share. Mounts below it still stop the walk.
func AllowNetwork() Option {
	return Option{"AllowNetwork", func(c *config) error { c.removal.AllowNetwork = true; return nil }}
}

// IgnoreDependentMounts deletes files although a mount that stays is stored in them, as a bind is in
// its source, an overlay in its layers, or a loop device in its image. That mount loses its data.
// What a kept mount depends on still stays. On a crowded host it also saves a read of the mount table.
func IgnoreDependentMounts() Option {
	return Option{"IgnoreDependentMounts", func(c *config) error { c.ignoreDependents = true; return nil }}
}

// Guard makes check a condition: it is asked before the unmount and again before
// the removal, and an error from it stops the call with [ErrGuardRefused]. It runs
// on the calling goroutine and must honour its context. It may be given more than once.
func Guard(check func(context.Context) error) Option {
	return Option{"Guard", func(c *config) error {
		if check == nil {
			return fault.Invalid("Guard was given a nil function")
		}
		c.guards = append(c.guards, check)
		return nil
	}}
}

// WithUnmount passes options to the unmount. mount.KeepRoot, mount.FollowRoot and
// mount.Keep are refused: this package's own options set both halves.
// [mount.StallTimeout] applies to the removal too. [SafeRemoveAll] takes only that,
// [mount.WithMounter] and [mount.Detach].
func WithUnmount(opts ...mount.Option) Option {
	opts = slices.Clone(opts)
	return Option{"WithUnmount", func(c *config) error {
		for _, opt := range opts {
			// A removal detaches the mounts of other namespaces, so Detach means something to all.
			if err := c.unmounting.Apply(unmount.Option(opt), c.unmounts || unmount.Option(opt).Name() == "Detach"); err != nil {
				return err
			}
		}
		switch {
		case c.unmounting.KeepRoot:
			return forBothHalves("KeepRoot", "EmptyMountedRoot")
		case c.unmounting.FollowRoot:
			return forBothHalves("FollowRoot", "FollowRoot")
		case len(c.unmounting.Keep) > 0:
			return forBothHalves("Keep", "Keep")
		}
		return nil
	}}
}

func forBothHalves(given, instead string) error {
	return fault.New(fs.ErrInvalid, "mount."+given+" would apply to the unmount alone", "use cleanup."+instead)
}

// OnEvent reports the removal's progress to f, on the calling goroutine and so one
// event at a time and none after the call returns. It may be given more than once.
// For the unmount's, pass [mount.OnEvent] to [WithUnmount].
func OnEvent(f func(Event)) Option {
	return Option{"OnEvent", func(c *config) error {
		if f == nil {
			return fault.Invalid("OnEvent was given a nil function")
		}
		c.listeners = append(c.listeners, f)
		return nil
	}}
}
