//go:build !linux

package rootpath

import (
	"context"
	"os"
	"path"
	"path/filepath"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// prepare serves fake mounters only, so it need not be safe against races.
func prepare(_ *sys.View, given string, rules Rules, _ *anchors) (func(*worker.Task) (Root, error), string, error) {
	given = filepath.Clean(given)
	return func(*worker.Task) (Root, error) { return resolve(given, rules), nil }, Spell(given), nil
}

func resolve(given string, rules Rules) Root {
	info, err := os.Lstat(given)
	root := Root{Path: resolveParents(given), Missing: err != nil}
	if err != nil || info.Mode()&os.ModeSymlink == 0 {
		return root
	}
	target, err := filepath.EvalSymlinks(given)
	if rules.Follow && err == nil {
		return Root{Path: Spell(target), Followed: true}
	}
	root.Link, root.Missing = err == nil && !rules.LinkAlone, rules.Follow
	return root
}

func resolveParents(given string) string {
	dir, name := filepath.Dir(given), filepath.Base(given)
	if dir == given || name == ".." {
		return Spell(given)
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil && filepath.IsAbs(resolved) {
		return path.Join(Spell(resolved), name)
	}
	return path.Join(resolveParents(dir), name)
}

func lookUp(ctx context.Context, pool *worker.Pool, name string, _ []string, run func(*worker.Task) error) error {
	return pool.Do(ctx, worker.Work{Name: name}, run)
}

// Absolute puts the working directory before a relative path.
func Absolute(given string) (string, error) { return filepath.Abs(given) }

func trace(_ *worker.Task, root Root, paths []string, route *Route) error {
	for _, given := range paths {
		if end := resolve(given, Rules{Follow: true}).Path; end != root.Path && mounttree.Within(end, root.Path) {
			route.Paths = append(route.Paths, end)
		}
	}
	return nil
}

type anchors struct{}

// Close does nothing.
func (Root) Close() {}

// Confirm has nothing to compare.
func (Root) Confirm(*worker.Task) error { return nil }

// Mount is not known.
func (Root) Mount() uint64 { return 0 }

// FSType is not known.
func (Root) FSType() string { return "" }

// Via is not known.
func (Root) Via() uint64 { return 0 }
