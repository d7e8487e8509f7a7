package cleanup

import (
	"cmp"
	"context"
	"slices"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// An Option changes what a call does. Options compose, so that one slice can serve every call: if a
// setting is given twice, the last value wins, and a call ignores an option that has no bearing on it.
// [Keep], [Guard], [OnEvent] and [WithUnmount] add up, and so does what the options for the root keep.
// [Teardown], [TeardownAll] and [SafeRemoveAll] take every option. [PreviewAll] takes those of
// [Preview], and [Users] those that say what is kept, and the mounter.
//
//	Option                    RemoveMountPoint   Preview
//	WithMounter, WithUnmount  yes                yes
//	FollowRoot, Unlock        yes                yes
//	Guard, OnEvent            yes                ignored
//	AllowNetwork              ignored            yes
//	IgnoreDependentMounts     ignored            yes
//	Keep, KeepDir             refused            yes
//	EmptyMountedRoot          refused            yes
//	EmptyIfMountedOrLinked    refused            yes
//	EmptyDirsOnly             refused            yes
//
// A refused option asks to keep something that the call would remove, so the call fails with
// [io/fs.ErrInvalid] before it changes anything. [mount.Option] has the table for WithUnmount.
type Option struct {
	name string // the name of the function that made the option, or "" for the zero value
	adds engine.Options
}

// combine returns the sum of the options. refused names those that the calling function does not take.
func combine(opts []Option, refused ...string) (all engine.Options) {
	for _, opt := range opts {
		switch {
		case opt.name == "":
			opt.adds.Invalid = fault.Invalid("an Option is the zero value")
		case slices.Contains(refused, opt.name):
			opt.adds.Invalid = fault.Invalid("the option " + opt.name + " does not apply to this function")
		}
		all.Flags |= opt.adds.Flags
		all.Keep = append(all.Keep, opt.adds.Keep...)
		all.Guards = append(all.Guards, opt.adds.Guards...)
		all.Listeners = append(all.Listeners, opt.adds.Listeners...)
		all.Unmount = append(all.Unmount, opt.adds.Unmount...)
		all.Invalid = cmp.Or(all.Invalid, opt.adds.Invalid)
	}
	return all
}

func flag(name string, flags engine.Flags) Option { return Option{name, engine.Options{Flags: flags}} }

func givenNil(name string) Option {
	return Option{name, engine.Options{Invalid: fault.Invalid(name + " was given a nil function")}}
}

// KeepDir deletes the contents of the root and leaves the root as an empty directory.
//
//   - A plain directory is emptied and stays.
//   - A mount point is handled as it is without this option: [Teardown] unmounts it, and then
//     empties the directory underneath, while [SafeRemoveAll] refuses it.
//   - A symlink is refused with [io/fs.ErrInvalid]. With [FollowRoot], the link stays and its
//     target is emptied.
func KeepDir() Option { return flag("KeepDir", engine.KeepDir) }

// EmptyMountedRoot is [KeepDir] for a root on which the operator may have mounted a disk.
//
//   - A plain directory is emptied and stays.
//   - A mount point stays mounted: the filesystem that is mounted on the root when the call begins
//     is emptied.
//   - A symlink is refused with [io/fs.ErrInvalid]. With [FollowRoot], the link stays and its
//     target is handled as above.
//
// If another mount is stacked on the root or replaces the root's mount during the call, the call
// fails and leaves the new mount alone. If the root's mount hides other mounts below the root's
// path, the call fails with [mount.ErrMountsRemain]. A root on a filesystem that is a kernel
// interface, such as cgroup, proc, sysfs or devtmpfs, is refused with [io/fs.ErrInvalid].
func EmptyMountedRoot() Option {
	return flag("EmptyMountedRoot", engine.KeepDir|engine.EmptyMountedRoot)
}

// EmptyIfMountedOrLinked deletes an ordinary root, but only empties a root that the operator has
// put on a separate disk or behind a symlink, because a reinstall will want to use that again.
//
//   - A plain directory or file is deleted.
//   - A mount point stays mounted and is emptied, as with [EmptyMountedRoot].
//   - A symlink stays, and its target is emptied and stays, as with [FollowRoot] and
//     EmptyMountedRoot together.
func EmptyIfMountedOrLinked() Option {
	return flag("EmptyIfMountedOrLinked", engine.EmptyIfMountedOrLinked)
}

// FollowRoot follows the given path if it is a symlink. Symlinks below the root are never followed.
//
//   - A plain directory or a mount point is handled as it is without this option.
//   - A symlink stays, and the directory that it leads to becomes the root. That directory is
//     unmounted and deleted as if its path had been given.
//
// Without FollowRoot, [SafeRemoveAll] removes only the link, or refuses it if an option keeps the
// root or something in it. The other functions refuse a symlink with [io/fs.ErrInvalid], except
// that they treat a dangling link as an ordinary file.
func FollowRoot() Option { return flag("FollowRoot", engine.FollowRoot) }

// Keep names paths below the root that are neither unmounted nor deleted. A kept path leads to the
// same data after the call as before, so the following stay as well:
//
//   - the parent directories of the path;
//   - a mount that contains the path, with all its contents;
//   - each symlink in the path, and the link's target, unless that target is the root or a
//     directory above the root;
//   - the files in which a kept mount stores its data, such as the source of a bind mount.
//
// That holds on a case-insensitive filesystem too.
//
// A relative path starts at the working directory, as a relative root does. A path outside the
// root is an error. A path inside the root that does not exist is none: it keeps whatever appears
// there, and is missing from [Plan.Keep], which therefore shows a typing mistake.
func Keep(paths ...string) Option { return Option{"Keep", engine.Options{Keep: slices.Clone(paths)}} }

// EmptyDirsOnly deletes only empty directories, including those that become empty, and never a
// file. Each file that it finds is reported with [syscall.ENOTEMPTY].
//
//   - A plain directory is deleted if there is no file anywhere below it. Otherwise it stays.
//   - A mount point is handled as it is without this option: [Teardown] unmounts it, and
//     [SafeRemoveAll] refuses it.
//   - A symlink counts as a file, so it stays and is reported. If the given path itself is a
//     symlink, [FollowRoot] follows it; without FollowRoot, Teardown refuses it.
func EmptyDirsOnly() Option { return flag("EmptyDirsOnly", engine.EmptyDirsOnly) }

// Unlock makes read-only directories and btrfs snapshots writable, and clears immutable and
// append-only flags, where these prevent a deletion. It never changes another mount, anything above
// the root, or a file that has other hard links. The changes are not undone, so an entry that was
// unlocked and then could not be deleted stays unlocked.
func Unlock() Option { return flag("Unlock", engine.Unlock) }

// AllowNetwork allows a root that is on a network or FUSE filesystem. It is for callers that mean
// to delete files on the server, such as a volume provisioner. The removal still does not enter the
// mounts below the root.
func AllowNetwork() Option { return flag("AllowNetwork", engine.AllowNetwork) }

// IgnoreDependentMounts deletes files even if a mount that stays mounted stores its data in them:
// the source directory of a bind mount, the layers of an overlay, or the image of a loop device.
// That mount loses its data, even if it is a running container's. The files of a mount that is kept
// with [Keep] still stay.
//
// For a small root the option also saves reading the mount table of every namespace, which matters on
// a host with many mounts or containers.
func IgnoreDependentMounts() Option {
	return flag("IgnoreDependentMounts", engine.IgnoreDependentMounts)
}

// Guard makes the call depend on a condition of the caller's. The function check is called before
// the unmount and again before the removal. If it returns an error, the call stops with
// [ErrGuardRefused]. check runs on the calling goroutine, and must return when its context ends.
// Guard may be given more than once. [SafeRemoveAll] calls check only once.
//
// check may also do work of its own, because the mounts are verified again after it. For a step
// between the unmount and the deletion, do it when [StageOf] is [BeforeRemoval]. Given to
// [TeardownAll], check runs once at each stage, even if no root exists.
func Guard(check func(context.Context) error) Option {
	if check == nil {
		return givenNil("Guard")
	}
	return Option{"Guard", engine.Options{Guards: []func(context.Context) error{check}}}
}

// WithUnmount passes options of package mount to the unmount step. [mount.StallTimeout] applies to
// the removal too.
//
// [mount.KeepRoot], [mount.FollowRoot] and [mount.Keep] are refused, because they would apply to
// the unmount but not to the removal. Use [EmptyMountedRoot], [FollowRoot] and [Keep] instead.
func WithUnmount(opts ...mount.Option) Option {
	option := Option{name: "WithUnmount"}
	for _, opt := range opts {
		option.adds.Unmount = append(option.adds.Unmount, unmount.Option(opt))
	}
	return option
}

// WithMounter lists and unmounts with m. It is short for WithUnmount([mount.WithMounter](m)).
func WithMounter(m mount.Mounter) Option { return WithUnmount(mount.WithMounter(m)) }

// OnEvent reports the progress of the removal to f. The function f is called on the calling
// goroutine, so it gets one event at a time and none after the call has returned. OnEvent may be
// given more than once. For the events of the unmount, pass [mount.OnEvent] to [WithUnmount].
func OnEvent(f func(Event)) Option {
	if f == nil {
		return givenNil("OnEvent")
	}
	listen := func(step remove.Event) {
		event := Event{Removed, step.Path}
		if step.Unlocked {
			event.Kind = Unlocked
		}
		f(event)
	}
	return Option{"OnEvent", engine.Options{Listeners: []func(remove.Event){listen}}}
}
