package mount

import (
	"slices"
	"strconv"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/unmount"
)

// An Option changes what a call does. Options compose, so that one slice can serve every call: if an
// option is given twice, the last value wins, and a call ignores an option that has no bearing on it.
//
//	Option               UnmountTree, List   IsMountPoint, Refs   package cleanup, through WithUnmount
//	WithMounter          yes                 yes                  yes
//	StallTimeout         yes                 yes                  yes
//	Detach               yes                 ignored              yes
//	RetryBusy, Force     yes                 ignored              yes; SafeRemoveAll ignores them
//	StrictIsolation      yes                 ignored              yes; SafeRemoveAll ignores it
//	OnEvent              yes                 ignored              yes; SafeRemoveAll ignores it
//	FollowRoot           yes                 yes                  refused: use cleanup.FollowRoot
//	KeepRoot             yes                 ignored              refused: use cleanup.EmptyMountedRoot
//	Keep                 yes                 ignored              refused: use cleanup.Keep
//
// A refused option would apply to the unmount but not to the deletion. With such an option, a bad value,
// or a [Mode] that the mounter does not support, the call fails with [io/fs.ErrInvalid] before it changes
// anything. The functions of package kubemount take no options.
type Option unmount.Option

// KeepRoot unmounts only the mounts strictly below the root, so that a disk which the operator has
// mounted on the root stays.
//
//   - For a plain directory, the mounts below it are unmounted as they are without this option.
//   - A mount point stays mounted, and the mounts inside the mounted filesystem are unmounted. The
//     mounts that are hidden underneath it cannot be reached, and stay too.
//   - A symlink is refused with [io/fs.ErrInvalid]. With [FollowRoot], the link's target is handled
//     as above.
func KeepRoot() Option {
	return option(func(c *unmount.Config) error {
		c.KeepRoot = true
		return nil
	})
}

// FollowRoot follows the given path if it is a symlink.
//
//   - A plain directory or a mount point is handled as it is without this option.
//   - For a symlink, the call works on the link's target. The link itself is not changed.
//
// Without FollowRoot, [IsMountPoint] returns false for a symlink. The other functions refuse a
// symlink with [io/fs.ErrInvalid], except that they treat a dangling link as an ordinary file.
func FollowRoot() Option {
	return option(func(c *unmount.Config) error {
		c.FollowRoot = true
		return nil
	})
}

// Keep leaves the mounts for which keep returns true mounted. The mounts that contain a kept mount
// or are hidden by one stay too, and are not reported as errors. Keep may be given more than once.
//
// Recognise a mount by its path below the root. The root may also be visible under another path,
// such as the source of a bind on the root. Before a mount is unmounted through that other path,
// keep is asked about both paths, and the mount stays if either answer is true. But keep is not
// asked about a propagated copy there, which the kernel unmounts with the mount below the root.
func Keep(keep func(Mount) bool) Option {
	return option(func(c *unmount.Config) error {
		c.Keep = append(c.Keep, func(m mounttree.Mount) bool { return keep(Mount(m)) })
		return require(keep != nil, "Keep was given a nil function")
	})
}

// WithMounter lists and unmounts with m instead of [System].
//
// If m is the fake of package mounttest, a path outside the temporary directory is used as the
// caller gave it, even if its parents are symlinks on this machine. The same is true if m is a
// wrapper whose List method passes its context on to the fake and not to System.
//
// Any other m is assumed to work on this machine's real mounts. Symlinks are resolved, and an
// unmount of m's that has not returned counts for every call in this process (see [ErrInFlight]).
func WithMounter(m Mounter) Option {
	// Comparing two Mounter values panics if their type is not comparable. The pointer id can always
	// be compared, and shows that two uses of this Option have the same mounter.
	id := new(int)
	return option(func(c *unmount.Config) error {
		// System is represented by nil. The unmount loop then calls package kernel directly, on
		// workers that are already in the caller's mount namespace.
		c.Mounter = nil
		if m != System() {
			c.Mounter = &unmount.Mounter{Calls: customMounter{m}, OptionID: id}
		}
		return require(m != nil, "WithMounter was given nil")
	})
}

// RetryBusy sets how long busy mounts are retried. The budget is for the whole call, not for each
// mount. The default is 2 seconds, and 0 means no retries.
func RetryBusy(budget time.Duration) Option {
	return option(func(c *unmount.Config) error {
		c.Policy.RetryBusy = budget
		return require(budget >= 0, "RetryBusy was given a negative time")
	})
}

// StallTimeout sets how long to wait for one blocked system call, unless the context ends first.
// The default is 2 minutes. A blocked system call cannot be interrupted, so it keeps running after
// the timeout, and is reported with [ErrInFlight].
func StallTimeout(limit time.Duration) Option {
	return option(func(c *unmount.Config) error {
		c.Policy.StallTimeout = limit
		return require(limit > 0, "StallTimeout must be positive")
	})
}

// A When tells [Detach] or [Force] in which cases to use a lazy or forced unmount.
type When int

const (
	// Never means that the lazy or forced unmount is not used. It is the default.
	Never When = iota
	// AsFallback uses the lazy or forced unmount for a mount that is still busy, or whose unmount is
	// still blocked, when the [RetryBusy] budget is spent. It also applies to a mount whose path
	// cannot be looked up, and to a mount that is locked in a user namespace.
	AsFallback
	// FromStart uses the lazy or forced unmount on the first attempt.
	FromStart
	// IfBlocked uses the lazy or forced unmount only for a mount that has not responded within
	// [StallTimeout]. That means its unmount is blocked, a path lookup is blocked in it, or it is a
	// busy network or FUSE mount and a statfs of it is blocked. An error counts as a response, so a
	// busy mount whose server is healthy is never detached or forced.
	IfBlocked
)

// String returns the name of the constant, such as "AsFallback". For any other value it returns a
// text such as "When(7)".
func (w When) String() string {
	switch w {
	case Never:
		return "Never"
	case AsFallback:
		return "AsFallback"
	case FromStart:
		return "FromStart"
	case IfBlocked:
		return "IfBlocked"
	}
	return "When(" + strconv.Itoa(int(w)) + ")"
}

// Detach allows a lazy unmount (MNT_DETACH). The mount is removed from the mount namespace, but the
// processes that are using it can go on doing so. The mount is made a recursive slave first, so
// that unmounting the mounts inside it does not propagate. A mount that contains a kept mount is
// never detached.
//
// In package cleanup, [AsFallback] and [FromStart] also allow deleting a mount point whose mount in
// another namespace is in use, which detaches that mount.
func Detach(when When) Option {
	return option(func(c *unmount.Config) error { return setWhen("Detach", &c.Policy.Detach, when) })
}

// Force allows a forced unmount (MNT_FORCE) of network and FUSE mounts. A forced unmount makes the
// filesystem's pending I/O fail, even if the server is healthy, and ends a FUSE connection
// permanently. A filesystem that is also mounted outside the root is never forced. If both Force
// and [Detach] are given [AsFallback], the forced unmount is tried first.
func Force(when When) Option {
	return option(func(c *unmount.Config) error { return setWhen("Force", &c.Policy.Force, when) })
}

// StrictIsolation makes every shared mount at or below the root a recursive slave before it
// unmounts anything inside that mount, so that those unmounts do not propagate. Where that is not
// possible, the unmount is refused with [ErrPropagation].
//
// This also protects original mounts that only another mount namespace can see. The price is that
// propagated copies, which would otherwise have been unmounted too, are left behind.
func StrictIsolation() Option {
	return option(func(c *unmount.Config) error {
		c.Strict = true
		return nil
	})
}

// OnEvent reports the progress of the unmount to f. The function f is called on the calling
// goroutine, so it gets one event at a time and none after the call has returned. OnEvent may be
// given more than once. List and Preview unmount nothing, and so report no events.
func OnEvent(f func(Event)) Option {
	return option(func(c *unmount.Config) error {
		// The targets of one call get copies of a Config, which must not append to the same array.
		c.Listeners = append(slices.Clip(c.Listeners), func(kind string, m mounttree.Mount, err error) {
			f(Event{EventKind(kind), Mount(m), err})
		})
		return require(f != nil, "OnEvent was given a nil function")
	})
}

func option(apply func(*unmount.Config) error) Option { return Option(unmount.NewOption(apply)) }

// setWhen stores when in field, and refuses a value that is none of the constants.
func setWhen(name string, field *unmount.When, when When) error {
	*field = unmount.When(when)
	return require(Never <= when && when <= IfBlocked, name+" takes Never, AsFallback, FromStart or IfBlocked")
}

// require returns nil if ok is true, and otherwise an error with the given text that matches
// fs.ErrInvalid.
func require(ok bool, text string) error {
	if ok {
		return nil
	}
	return fault.Invalid(text)
}
