//go:build !linux

package rootpath

import (
	"context"
	"os"
	"path"
	"path/filepath"

	"github.com/teardown/teardown/internal/worker"
)

// resolve does the lookups for Resolve. On systems other than Linux only fake mounters work and nothing
// is deleted, so these lookups need no protection against concurrent changes.
func resolve(ctx context.Context, pool *worker.Pool, _, absolute string, rules Rules) (Root, error) {
	var root Root
	err := pool.RunExclusive(ctx, worker.Work{Name: "look up " + absolute}, func(*worker.Task) error {
		root = lookUp(absolute, rules)
		return nil
	})
	if err != nil {
		return Root{}, err
	}
	return root, nil
}

// lookUp returns the Root for an absolute path. A path that cannot be looked up counts as missing.
func lookUp(given string, rules Rules) Root {
	info, err := os.Lstat(given)
	root := Root{Path: resolveParents(given), Missing: err != nil}
	if err != nil || info.Mode()&os.ModeSymlink == 0 {
		return root
	}
	target, err := filepath.EvalSymlinks(given)
	if rules.Follow && err == nil {
		return Root{Path: CleanAbs(target), Followed: true}
	}
	root.IsSymlink = err == nil && !rules.LinkIsFile
	root.Missing = rules.Follow // With Follow, this line is reached only for a dangling symlink.
	return root
}

// resolveParents resolves the symlinks in all elements of a path but the last. Elements that do not
// exist are left as they are.
func resolveParents(given string) string {
	dir := filepath.Dir(given)
	name := filepath.Base(given)
	if dir == given || name == ".." {
		return CleanAbs(given)
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil && filepath.IsAbs(resolved) {
		return path.Join(CleanAbs(resolved), name)
	}
	return path.Join(resolveParents(dir), name)
}

// Absolute validates a path and, if the path is relative, puts the working directory in front of it.
func Absolute(given string, rules Rules) (string, error) {
	if err := Validate(given, rules); err != nil {
		return "", err
	}
	return filepath.Abs(given)
}

// trace fills in the RealPath and Targets of each kept path. It marks nothing.
func (*Marks) trace(_ *worker.Task, _ []Root, paths []*KeptPath) error {
	for _, kept := range paths {
		kept.RealPath = resolveParents(kept.Absolute)
		kept.Targets = []string{lookUp(kept.Absolute, Rules{Follow: true}).Path}
	}
	return nil
}

// An identity is empty, because a root's identity is recorded only on Linux.
type identity struct{}

// Close does nothing, because a Root holds a descriptor only on Linux.
func (root Root) Close() { _ = root.identity }

// CheckUnchanged returns nil, because a root's identity is recorded only on Linux.
func (Root) CheckUnchanged(*worker.Task) error { return nil }
