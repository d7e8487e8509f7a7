// Package rootpath turns the paths that a caller gave into the places they name. It only looks.
//
// Read walk_linux.go first: it has the one walker, which looks a path up element by element.
// resolve_linux.go makes a Root of where that ends, and anchor_linux.go recognises that Root
// later. route_linux.go notes all that a kept path leads through.
package rootpath

import (
	"cmp"
	"context"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Rules are what differs between entry points.
type Rules struct {
	// Follow follows a symlink in the last element.
	Follow bool
	// ReadOnly accepts /, and a last element . or .. The Root cannot be pinned or confirmed.
	ReadOnly bool
	// KeepsMount makes what is mounted on the path the root, not the directory beneath.
	KeepsMount bool
	// LinkIsFile says that a symlink which is not followed is just a file. Link is then
	// never set, so where it leads, be that a hung mount, is never looked at.
	LinkIsFile bool
	// ReportDanglingLink sets Link for a symlink that leads nowhere too, and so does not look either.
	ReportDanglingLink bool
	// Deletes says that the call works on the disk, whatever its mounter.
	Deletes bool
}

// A Root is a resolved path.
type Root struct {
	// Path is absolute and has no symlinks in its parents, as in the mount table.
	Path string
	// GivenPath is the caller's path, made absolute but with its symlinks left in.
	// A fake mounter may know it by that name.
	GivenPath string
	Missing   bool
	// Mounted is set if the kernel has a mount on it.
	Mounted bool
	// IsSymlink is set on a symlink that leads somewhere and was not followed.
	IsSymlink bool
	// Followed is set if Path is where a symlink led.
	Followed bool

	// The rest is known only for a root that exists, and not under read-only rules.

	// MountID is the ID of the mount that its entries are on, and FSType the type of that.
	// MountID is 0 where there are no mount IDs.
	MountID uint64
	FSType  string
	// File is the root itself, and NotDir its kind. Both are zero while a mount that is to go hides it.
	File   sys.FileID
	NotDir bool
	// ViaMountID tells the root from a later one with its path on another mount, for worker.Work.
	ViaMountID uint64

	anchors *anchors
}

var (
	// ErrLink is the refusal for a Root that is a Link.
	ErrLink = fault.New(os.ErrInvalid, "it is a symlink", "pass FollowRoot to work on its target")
	// ErrReplaced means that a Root's path no longer leads to what was resolved.
	ErrReplaced = fault.New(syscall.ESTALE, "it or its parent directory was replaced or mounted over during the call",
		"see what is there now, and call again only if that is to go too")
	// ErrSlash is the refusal for / under any name.
	ErrSlash = fault.Invalid("it is the root directory")
)

// Resolve resolves a path in the pool's view. It must be called on the caller's
// own thread, whose working directory a relative path starts from.
func Resolve(ctx context.Context, pool *worker.Pool, given string, rules Rules) (Root, error) {
	if !path.IsAbs(given) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
	}
	absolute, err := Absolute(given, rules)
	if err != nil {
		return Root{}, err
	}
	root, err := resolve(ctx, pool, given, absolute, rules)
	if err == nil && root.Path == "/" && !rules.ReadOnly {
		return Root{}, ErrSlash
	}
	root.GivenPath = cmp.Or(CleanAbsUnlessDotDot(absolute), root.Path)
	return root, err
}

// Validate applies the rules that need no filesystem.
func Validate(given string, rules Rules) error {
	last := path.Base(filepath.ToSlash(given))
	switch {
	case given == "":
		return fault.Invalid("the path is empty")
	case strings.ContainsRune(given, 0):
		return fault.Invalid("the path contains a NUL byte")
	case rules.ReadOnly:
		return nil
	case last == "/":
		return ErrSlash
	case last == "." || last == "..":
		return fault.Invalid(`the path ends in "` + last + `"`)
	}
	return nil
}

// CleanAbsUnlessDotDot is Spell, or "" for a path with ".." in it: cleaning that could name another directory.
func CleanAbsUnlessDotDot(given string) string {
	if slices.Contains(strings.Split(filepath.ToSlash(given), "/"), "..") {
		return ""
	}
	return CleanAbs(given)
}

// CleanAbs returns a path as mount tables have it: absolute, clean and with forward
// slashes, so that C:\a becomes /C:/a. It does not look at the filesystem.
func CleanAbs(given string) string {
	if !strings.HasPrefix(filepath.ToSlash(given), "/") {
		if absolute, err := filepath.Abs(given); err == nil {
			given = absolute
		}
	}
	return path.Clean("/" + filepath.ToSlash(given))
}
