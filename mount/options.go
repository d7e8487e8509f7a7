package mount

import (
	"cmp"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// An Option changes what a call does. One that the function or mounter cannot
// honour, or one given twice with different values, gives an error matching
// [io/fs.ErrInvalid] before anything is touched.
type Option unmount.Option

// KeepRoot takes only what is strictly below the root, so that the operator's disk
// at the root stays. Mounts that it hides are out of reach and stay too.
func KeepRoot() Option {
	return treeOption("KeepRoot", func(c *unmount.Config) error { c.KeepRoot = true; return nil })
}

// FollowRoot works on the target of a root that is a symlink.
func FollowRoot() Option {
	return commonOption("FollowRoot", func(c *unmount.Config) error { c.FollowRoot = true; return nil })
}

// Keep spares the mounts for which keep returns true. The mounts that hold or are
// hidden by them stay too, without an error. For a mount under another name of the root,
// keep is asked about both paths. It may be given more than once.
func Keep(keep func(Mount) bool) Option {
	return treeOption("Keep", func(c *unmount.Config) error {
		c.Keep = append(c.Keep, func(m mounttree.Mount) bool { return keep(Mount(m)) })
		return require(keep != nil, "Keep was given a nil function")
	})
}

// WithMounter uses m in place of [System].
//
// With mounttest's fake, a path outside the temporary directory is taken as it is spelled,
// whatever symlinks this machine has in its parents. That also holds for a wrapper that passes
// the context of List on to the fake, and not to System. Any other m counts as the machine's:
// symlinks are resolved, and its unmounts are in flight for every call in this process.
func WithMounter(m Mounter) Option {
	given := new(int)
	return commonOption("WithMounter", func(c *unmount.Config) error {
		earlier := c.Mounter
		c.Mounter = nil // the engine is in the right namespace already, and calls the kernel itself
		if m != System() {
			c.Mounter = &unmount.Mounter{Calls: callersMounter{m}, OptionID: given}
		}
		return cmp.Or(require(m != nil, "WithMounter was given nil"), c.CheckConflict("WithMounter", earlier.Is(c.Mounter)))
	})
}

// RetryBusy sets how long busy mounts are retried, as one budget for the whole
// call. The default is 2 seconds; 0 means no retries.
func RetryBusy(budget time.Duration) Option {
	return treeOption("RetryBusy", func(c *unmount.Config) error {
		if budget < 0 {
			return fault.Invalid("RetryBusy was given a negative time")
		}
		return set(c, "RetryBusy", &c.Policy.RetryBusy, budget)
	})
}

// StallTimeout sets how long one blocked system call is waited for, if the context
// does not end first. The default is 2 minutes. The call itself cannot be stopped,
// and is reported with [ErrInFlight].
func StallTimeout(limit time.Duration) Option {
	return commonOption("StallTimeout", func(c *unmount.Config) error {
		if limit <= 0 {
			return fault.Invalid("StallTimeout must be positive")
		}
		return set(c, "StallTimeout", &c.Policy.StallTimeout, limit)
	})
}

// When says when a drastic way of unmounting is used.
type When int

const (
	// Never is the default.
	Never When = iota
	// AsFallback is for a mount that is still busy or blocked when the [RetryBusy]
	// budget has passed, or that cannot be reached, or is locked in a user namespace.
	AsFallback
	// FromStart is for the first try.
	FromStart
	// IfBlocked is only for a mount that has not answered within [StallTimeout]: its unmount
	// is blocked, a lookup ends in it, or it is a busy share and a statfs of it is blocked. Any
	// error is an answer, so a busy mount whose server is healthy is never touched.
	IfBlocked
)

// Detach allows a lazy unmount (MNT_DETACH). The mount leaves the namespace but
// its users go on using it. It is made a recursive slave first, so that nothing inside
// it takes a twin along. A mount that holds a kept one is never detached.
func Detach(when When) Option {
	return treeOption("Detach", func(c *unmount.Config) error { return setWhen(c, "Detach", &c.Policy.Detach, when) })
}

// Force allows a forced unmount (MNT_FORCE) of network and FUSE mounts. That fails
// their pending I/O, even if the server is healthy, and ends a FUSE connection for
// good. A filesystem that is also mounted outside the tree is never forced. With
// both fallbacks, force comes before detach.
func Force(when When) Option {
	return treeOption("Force", func(c *unmount.Config) error { return setWhen(c, "Force", &c.Policy.Force, when) })
}

// StrictIsolation cuts the propagation inside the tree before unmounting, and
// refuses a mount where it cannot be cut. That spares originals that only another
// namespace can see, and leaves behind the copies that would otherwise have gone.
func StrictIsolation() Option {
	return treeOption("StrictIsolation", func(c *unmount.Config) error { c.Strict = true; return nil })
}

// OnEvent reports progress to f, on the calling goroutine and so one event at a
// time and none after the call returns. It may be given more than once.
func OnEvent(f func(Event)) Option {
	return treeOption("OnEvent", func(c *unmount.Config) error {
		c.Listeners = append(c.Listeners, func(kind string, m mounttree.Mount, err error) { f(Event{EventKind(kind), Mount(m), err}) })
		return require(f != nil, "OnEvent was given a nil function")
	})
}

func treeOption(name string, apply func(*unmount.Config) error) Option {
	return Option(unmount.NewOption(name, true, apply))
}

func commonOption(name string, apply func(*unmount.Config) error) Option {
	return Option(unmount.NewOption(name, false, apply))
}

func set[T comparable](c *unmount.Config, name string, field *T, value T) error {
	same := *field == value
	*field = value
	return c.CheckConflict(name, same)
}

func setWhen(c *unmount.Config, name string, field *unmount.When, when When) error {
	if when < Never || when > IfBlocked {
		return fault.Invalid(name + " takes Never, AsFallback, FromStart or IfBlocked")
	}
	return set(c, name, field, unmount.When(when))
}

func require(holds bool, otherwise string) error {
	if holds {
		return nil
	}
	return fault.Invalid(otherwise)
}
