//go:build !linux

package rootpath

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/worker"
)

// On systems other than Linux only fake mounters work, so the lookups here serve unit tests. They go by
// path, and are not proof against a process that races with them.

// resolve does the lookups for Resolve.
func resolve(ctx context.Context, pool *worker.Pool, _, absolute string, rules Rules) (Root, error) {
	if rules.Deletes && len(filepath.VolumeName(absolute)) > len("C:") {
		return Root{}, errors.ErrUnsupported // CleanAbs has no form for \\server\share.
	}
	var root Root
	err := pool.RunExclusive(ctx, worker.Work{Name: "look up " + absolute}, func(*worker.Task) error {
		root = lookUp(absolute, rules)
		if rules.Deletes {
			return root.recordIdentity(absolute)
		}
		return nil
	})
	if err != nil {
		return Root{}, err
	}
	return root, nil
}

// lookUp returns the Root for an absolute path. A path that cannot be looked up counts as missing.
func lookUp(given string, rules Rules) Root {
	var root Root
	for range maxLinks {
		root.Path = resolveParents(given)
		dir, name := splitLast(given)
		info, err := os.Lstat(cmp.Or(dir+name, given)) // With a slash at its end, a symlink would be followed.
		if root.Missing = err != nil; root.Missing || info.Mode()&os.ModeSymlink == 0 {
			return root
		}
		if !rules.Follow {
			_, err = os.Stat(Native(root.Path))
			root.IsSymlink = !rules.LinkIsFile && (err == nil || rules.ReportDanglingLink)
			return root
		}
		given, root.Followed = linkTarget(root.Path), true
	}
	root.Missing = true // The symlinks form a loop.
	return root
}

// maxLinks is how many symlinks in a row are followed, as on Linux.
const maxLinks = 40

// linkTarget returns the absolute, uncleaned path that the symlink at link points to, or "" if it is none.
func linkTarget(link string) string {
	target, err := os.Readlink(Native(link))
	if err != nil || filepath.IsAbs(target) {
		return target
	}
	return Native(path.Dir(link)) + string(filepath.Separator) + target
}

// splitLast is like filepath.Dir and Base, but does not clean: "link/.." is not the link's directory.
func splitLast(given string) (dir, name string) {
	return filepath.Split(strings.TrimRight(given, "/"+string(filepath.Separator)))
}

// resolveParents resolves the symlinks in all elements of a path but the last. Elements that do not
// exist are left as they are.
func resolveParents(given string) string {
	dir, name := splitLast(given)
	if name == "" || dir == "" {
		return CleanAbs(given)
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil && filepath.IsAbs(resolved) {
		return path.Join(CleanAbs(resolved), name)
	}
	return path.Join(resolveParents(dir), name)
}

// Native is the reverse of CleanAbs. On Windows, /C:/a becomes C:\a.
func Native(clean string) string {
	if rest, ok := strings.CutPrefix(clean, "/"); ok && len(filepath.VolumeName(rest)) == len("C:") {
		clean = rest[:2] + cmp.Or(rest[2:], "/")
	}
	return filepath.FromSlash(clean)
}

// Absolute validates a path and, if the path is relative, puts the working directory in front of it.
// The result is not cleaned, because removing ".." after a symlink changes the meaning.
func Absolute(given string, rules Rules) (string, error) {
	if err := Validate(given, rules); err != nil {
		return "", err
	}
	if runtime.GOOS == "windows" { // There ".." is resolved by the text alone.
		return filepath.Abs(Native(given))
	} else if path.IsAbs(given) {
		return given, nil
	}
	cwd, err := os.Getwd()
	return cwd + "/" + given, err
}

// An identity is what the root's path led to when it was resolved.
type identity struct {
	file fs.FileInfo // nil if the root was missing
}

// recordIdentity notes which file the root is. It fails for a root that only seemed to be missing.
func (root *Root) recordIdentity(given string) error {
	if native := Native(root.Path); filepath.Dir(native) == native {
		return ErrSlash // also for C:\
	}
	if root.Missing {
		if _, err := os.Stat(given); err != nil && !isMissing(err) {
			return errors.Unwrap(err)
		}
		if _, err := os.Lstat(Native(root.Path)); err != nil { // Otherwise the path is like "missing/../dir".
			root.identity = new(identity)
		}
		return nil
	}
	file, err := os.Lstat(Native(root.Path))
	if err != nil {
		return errors.Unwrap(err)
	}
	root.identity, root.NotDir = &identity{file}, !file.IsDir()
	return nil
}

func isMissing(err error) bool { return fault.IsAny(err, fs.ErrNotExist, syscall.ENOTDIR) }

// Close does nothing, because a Root holds a descriptor only on Linux.
func (Root) Close() {}

// Stat returns the file that the root is, or nil if there is none. It fails with ErrReplaced if the path
// leads to another file than when it was resolved. The root must have been resolved with Rules.Deletes.
func (root Root) Stat() (fs.FileInfo, error) {
	if root.identity == nil {
		return nil, nil
	}
	now, err := os.Lstat(Native(root.Path))
	switch {
	case isMissing(err):
		return nil, nil
	case err != nil:
		return nil, errors.Unwrap(err)
	case root.Missing, !os.SameFile(root.identity.file, now), root.identity.file.IsDir() != now.IsDir():
		return nil, ErrReplaced
	}
	return now, nil
}

// CheckUnchanged returns the error of Stat.
func (root Root) CheckUnchanged(*worker.Task) error {
	_, err := root.Stat()
	return err
}
