package rootpath

import (
	"cmp"
	"context"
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

// Rules say how to resolve a path. Each public function of the library chooses its own rules.
type Rules struct {
	// Follow follows a symlink in the last element of the path. Symlinks in earlier elements are
	// always followed.
	Follow bool
	// ReadOnly is for calls that change nothing. It accepts "/" and paths that end in "." or "..". The
	// root's identity is not recorded, so Root.Open and Root.CheckUnchanged must not be used.
	ReadOnly bool
	// KeepsMount says that a mount on the path will stay mounted. The root is then the root directory
	// of that mount. Without KeepsMount, the root is the directory that the mount hides.
	KeepsMount bool
	// LinkIsFile treats a symlink in the last element as an ordinary file, unless Follow is set.
	// Root.IsSymlink stays false, and the link's target, which may be on a hung mount, is not looked up.
	LinkIsFile bool
	// ReportDanglingLink sets Root.IsSymlink even for a symlink whose target does not exist. The target
	// is then not looked up.
	ReportDanglingLink bool
	// Deletes says that the call deletes real files, even if its mounter is a fake. Only the fake reads
	// this field, to decide whether to resolve the path on the real disk.
	Deletes bool
}

// A Root is the directory or file that a caller's path led to when the path was resolved.
//
// A Root holds no descriptor, so it keeps no mount busy while the caller's code, such as a guard,
// runs. The exceptions are filesystems whose inode numbers may not be stable, such as FAT, and an
// overlay before Linux 6.6 or in a user namespace. There a Root holds one descriptor until Close.
type Root struct {
	// Path is the root's path as the mount table would show it: absolute, and with no symlinks before
	// the last element.
	Path string
	// GivenPath is the path as the caller gave it, made absolute and clean but with its symlinks
	// unresolved. A fake mounter may know the root by this path. If the caller's path contains "..",
	// GivenPath equals Path.
	GivenPath string
	// Missing is set if nothing exists at Path.
	Missing bool
	// Mounted is set if Path is a mount point according to the kernel, whatever a fake mounter lists.
	Mounted bool
	// IsSymlink is set if Path is a symlink that was not followed. A dangling symlink counts only with
	// Rules.ReportDanglingLink.
	IsSymlink bool
	// Followed is set if the last element of the caller's path was a symlink, and Path is its target.
	Followed bool

	// The remaining exported fields are set only if the root exists and Rules.ReadOnly is not set.

	// MountID is the ID of the mount that contains the root's entries. If the root is hidden by a mount
	// that is to be unmounted, MountID is the ID of the mount underneath. MountID is 0 on systems that
	// give no mount IDs.
	MountID uint64
	// FSType is the filesystem type of the mount that MountID names.
	FSType string
	// File is the root's device and inode number. It is zero if the root is hidden by a mount that
	// is to be unmounted, is the root directory of a network mount, or is on a filesystem that has
	// shut down.
	File sys.FileID
	// NotDir is set if the root is known not to be a directory. It is false whenever File is zero.
	NotDir bool
	// ViaMountID is the ID of the mount that contains the root's parent directory, for use in
	// worker.Work. It keeps work that is blocked on this root from delaying work on a later root that
	// has the same path on a different mount.
	ViaMountID uint64

	// identity is what Open compares with, to recognise the root. All copies of a Root share it.
	identity *identity
}

var (
	// ErrSymlink is the error with which callers refuse a Root that has IsSymlink set.
	ErrSymlink = fault.Offer(fault.Invalid("it is a symlink"), "pass FollowRoot to work on its target", "FollowRoot")
	// ErrReplaced means that a Root's path no longer leads to the directory that was resolved.
	ErrReplaced = fault.New(syscall.ESTALE, "it or its parent directory was replaced or mounted over during the call",
		"see what is there now, and try again only if that should be torn down too")
	// ErrSlash is the error for a path that leads to "/", directly or through a symlink or bind mount.
	ErrSlash = fault.Invalid("it is the root directory")
)

// Resolve looks up the given path in the pool's mount namespace and returns the Root that the path
// leads to. A path that does not exist is not an error, and gives a Root with Missing set.
//
// Resolve must be called on the goroutine that called the library, because a relative path starts from
// the working directory of that goroutine's thread.
func Resolve(ctx context.Context, pool *worker.Pool, given string, rules Rules) (Root, error) {
	if !path.IsAbs(given) {
		// Stay on this thread, because a worker will open this thread's working directory through /proc.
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

// Validate checks the text of a path, without any system call. It refuses an empty path and a path
// with a NUL byte. Unless rules.ReadOnly is set, it also refuses "/" and a path that ends in "." or "..".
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

// CleanAbsUnlessDotDot returns CleanAbs(given), or "" if the path has a ".." element. Cleaning such a
// path can change its meaning: if /a/link is a symlink to /x/y, then /a/link/../b is /x/b and not /a/b.
func CleanAbsUnlessDotDot(given string) string {
	if slices.Contains(strings.Split(filepath.ToSlash(given), "/"), "..") {
		return ""
	}
	return CleanAbs(given)
}

// CleanAbs returns a path in the form that mount tables use: absolute, clean and with forward slashes.
// On Windows, C:\a becomes /C:/a. CleanAbs does not resolve symlinks.
func CleanAbs(given string) string {
	if !strings.HasPrefix(filepath.ToSlash(given), "/") {
		if absolute, err := filepath.Abs(given); err == nil {
			given = absolute
		}
	}
	return path.Clean("/" + filepath.ToSlash(given))
}
