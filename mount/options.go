package mount

import (
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/handoff"
)

// An Option changes what a call does. One that the function or mounter cannot
// honour, or one given twice with different values, gives an error matching
// [io/fs.ErrInvalid] before anything is touched.
type Option struct {
	label
	apply func(*config) error
}

type label = handoff.Label

// KeepRoot takes only what is strictly below the root, so that the operator's disk
// at the root stays. Mounts that it hides are out of reach and stay too.
func KeepRoot() Option {
	return newOption(handoff.KeepRoot, func(c *config) error { c.keepRoot = true; return nil })
}

// FollowRoot works on the target of a root that is a symlink.
func FollowRoot() Option {
	return newOption(handoff.FollowRoot, func(c *config) error { c.followRoot = true; return nil })
}

// Keep spares the mounts for which keep returns true. The mounts that hold or are
// hidden by them stay too, without an error. For a mount under another name of the root,
// keep is asked about both paths. It may be given more than once.
func Keep(keep func(Mount) bool) Option {
	return newOption(handoff.Keep, func(c *config) error {
		c.keep = append(c.keep, keep)
		return require(keep != nil, "Keep was given a nil function")
	})
}

// WithMounter uses m in place of [System].
func WithMounter(m Mounter) Option {
	return newOption(handoff.WithMounter, func(c *config) error {
		earlier := c.backend
		c.backend = newBackend(m)
		if m == nil {
			return fault.Invalid("WithMounter was given nil")
		}
		return c.once(handoff.WithMounter, earlier.owner == c.owner)
	})
}

// RetryBusy sets how long busy mounts are retried, as one budget for the whole
// call. The default is 2 seconds; 0 means no retries.
func RetryBusy(budget time.Duration) Option {
	return newOption("RetryBusy", func(c *config) error {
		if budget < 0 {
			return fault.Invalid("RetryBusy was given a negative time")
		}
		return set(c, "RetryBusy", &c.retryBusy, budget)
	})
}

// StallTimeout sets how long one blocked system call is waited for, if the context
// does not end first. The default is 2 minutes. The call itself cannot be stopped,
// and is reported with [ErrInFlight].
func StallTimeout(limit time.Duration) Option {
	return Option{handoff.NewLabel(handoff.StallTimeout, limit), func(c *config) error {
		if limit <= 0 {
			return fault.Invalid("StallTimeout must be positive")
		}
		return set(c, handoff.StallTimeout, &c.stallTimeout, limit)
	}}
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
)

// Detach allows a lazy unmount (MNT_DETACH). The mount leaves the namespace but
// its users go on using it. It is made a recursive slave first, so that nothing inside
// it takes a twin along. A mount that holds a kept one is never detached.
func Detach(when When) Option {
	return newOption("Detach", func(c *config) error { return setWhen(c, "Detach", &c.detach, when) })
}

// Force allows a forced unmount (MNT_FORCE) of network and FUSE mounts. That fails
// their pending I/O, even if the server is healthy, and ends a FUSE connection for
// good. A filesystem that is also mounted outside the tree is never forced. With
// both fallbacks, force comes before detach.
func Force(when When) Option {
	return newOption("Force", func(c *config) error { return setWhen(c, "Force", &c.force, when) })
}

// StrictIsolation cuts the propagation inside the tree before unmounting, and
// refuses a mount where it cannot be cut. That spares originals that only another
// namespace can see, and leaves behind the copies that would otherwise have gone.
func StrictIsolation() Option {
	return newOption("StrictIsolation", func(c *config) error { c.strict = true; return nil })
}

// OnEvent reports progress to f, on the calling goroutine and so one event at a
// time and none after the call returns. It may be given more than once.
func OnEvent(f func(Event)) Option {
	return newOption("OnEvent", func(c *config) error {
		c.listeners = append(c.listeners, f)
		return require(f != nil, "OnEvent was given a nil function")
	})
}

func newOption(name string, apply func(*config) error) Option {
	return Option{handoff.NewLabel(name, 0), apply}
}
