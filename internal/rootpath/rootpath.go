// Package rootpath turns the path that a caller gave into the place it names.
// Every entry point goes through Resolve, so the path rules stand here alone.
package rootpath

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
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
	// LinkAlone says that a symlink which is not followed is just a file. Link is then
	// never set, so where it leads, be that a hung mount, is never looked at.
	LinkAlone bool
	// AnyLink sets Link for a symlink that leads nowhere too, and so does not look either.
	AnyLink bool
	// Faked does without mount IDs where there are none, for a mounter that needs none.
	Faked bool
	// InMemory is for mounttest's fake, whose paths are not this machine's. See resolveInMemory.
	InMemory bool
	// Deletes says that the call works on the disk, whatever its mounter.
	Deletes bool
}

// A Root is a resolved path.
type Root struct {
	// Path is absolute and has no symlinks in its parents, as in the mount table.
	Path string
	// Spelled is the caller's path, made absolute but with its symlinks left in.
	// A fake mounter may know it by that name.
	Spelled string
	Missing bool
	// Mounted is set if the kernel has a mount on it.
	Mounted bool
	// Link is set on a symlink that leads somewhere and was not followed.
	Link bool
	// Followed is set if Path is where a symlink led.
	Followed bool
	// Literal is set if Path is a name that a fake knows, and nothing on disk is worked on.
	Literal bool

	anchors *anchors
	onDisk  string // where a Literal root was found to be missing, if it was looked for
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
	if err := Validate(given, rules); err != nil {
		return Root{}, err
	}
	if rules.InMemory {
		return resolveInMemory(ctx, pool, given, rules)
	}
	return resolveOnDisk(ctx, pool, given, rules)
}

func resolveOnDisk(ctx context.Context, pool *worker.Pool, given string, rules Rules) (Root, error) {
	if !path.IsAbs(given) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
	}
	var anchored Root
	if !rules.ReadOnly {
		anchored.anchors = new(anchors)
	}
	resolve, absolute, err := prepare(pool.View, given, rules, anchored.anchors)
	if err != nil {
		return Root{}, err
	}
	var root Root
	way := absolute
	if rules.LinkAlone && !rules.Follow {
		way, _ = path.Split(strings.TrimRight(absolute, "/"))
	}
	err = lookUp(ctx, pool, "resolve "+absolute, []string{way}, func(t *worker.Task) (err error) {
		root, err = resolve(t)
		return err
	})
	if err == nil && root.Path == "/" && !rules.ReadOnly {
		err = ErrSlash
	}
	if err != nil {
		anchored.Close()
		return Root{}, err
	}
	root.anchors = anchored.anchors
	// With ".." in it, cleaning the path could name another directory.
	if root.Spelled = root.Path; !slices.Contains(strings.Split(absolute, "/"), "..") {
		root.Spelled = path.Clean(absolute)
	}
	return root, nil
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

// Spell returns a path as mount tables have it: absolute, clean and with forward
// slashes, so that C:\a becomes /C:/a. It does not look at the filesystem.
func Spell(given string) string {
	if !strings.HasPrefix(filepath.ToSlash(given), "/") {
		if absolute, err := filepath.Abs(given); err == nil {
			given = absolute
		}
	}
	return path.Clean("/" + filepath.ToSlash(given))
}
