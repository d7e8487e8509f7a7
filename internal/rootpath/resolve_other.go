//go:build !linux

package rootpath

import (
	"context"
	"os"
	"path"
	"path/filepath"

	"github.com/teardown/teardown/internal/worker"
)

// resolve serves fake mounters only, so it need not be safe against races.
func resolve(ctx context.Context, pool *worker.Pool, _, absolute string, rules Rules) (Root, error) {
	var root Root
	err := pool.RunExclusive(ctx, worker.Work{Name: "look up " + absolute}, func(*worker.Task) error {
		root = find(absolute, rules)
		return nil
	})
	if err != nil {
		return Root{}, err
	}
	return root, nil
}

func find(given string, rules Rules) Root {
	info, err := os.Lstat(given)
	root := Root{Path: resolveParents(given), Missing: err != nil}
	if err != nil || info.Mode()&os.ModeSymlink == 0 {
		return root
	}
	target, err := filepath.EvalSymlinks(given)
	if rules.Follow && err == nil {
		return Root{Path: CleanAbs(target), Followed: true}
	}
	root.IsSymlink, root.Missing = err == nil && !rules.LinkIsFile, rules.Follow
	return root
}

func resolveParents(given string) string {
	dir, name := filepath.Dir(given), filepath.Base(given)
	if dir == given || name == ".." {
		return CleanAbs(given)
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil && filepath.IsAbs(resolved) {
		return path.Join(CleanAbs(resolved), name)
	}
	return path.Join(resolveParents(dir), name)
}

// Absolute validates a path, and puts the working directory before a relative one.
func Absolute(given string, rules Rules) (string, error) {
	if err := Validate(given, rules); err != nil {
		return "", err
	}
	return filepath.Abs(given)
}

func (*KeepSet) trace(_ *worker.Task, _ []Root, trails []*KeptPath) error {
	for _, trail := range trails {
		trail.RealPath, trail.TargetPaths = resolveParents(trail.Absolute), []string{find(trail.Absolute, Rules{Follow: true}).Path}
	}
	return nil
}

type anchors struct{}

// Close does nothing.
func (root Root) Close() { _ = root.anchors }

// CheckUnchanged has nothing to compare.
func (Root) CheckUnchanged(*worker.Task) error { return nil }
