package mounttest

import (
	"context"
	"os"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// resolveRoot decides which directory a call that uses the fake works on. The library has already
// looked the caller's path, given, up on the real disk, with the results root and err. It calls
// resolveRoot if that lookup failed or may have ended somewhere other than the path as given.
//
// resolveRoot normally discards the lookup and returns the path as given, so that a test does not
// depend on the machine's symlinks. It keeps the lookup where real files matter: below the
// temporary directory, where package cleanup finds something to delete, and where the caller asked
// to follow a symlink and there is one.
func resolveRoot(
	ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules, root rootpath.Root, err error,
) (rootpath.Root, error) {
	asGiven := rootpath.CleanAbs(given)
	temporary := isBelowTempDir(ctx, pool, asGiven)
	exists := err == nil && !root.Missing
	followedSymlink := exists && root.Followed
	switch {
	case !temporary && !rules.Deletes && !followedSymlink:
		// The call needs no real files, so use the path as given. Only the read-only calls,
		// IsMountPoint and Refs, are told that the path exists on disk. For all other calls it
		// counts as missing.
		root.Close()
		return rootpath.Root{Path: asGiven, GivenPath: asGiven, Missing: !exists || !rules.ReadOnly}, nil
	case err != nil:
		// The call depends on the real files and the lookup failed, so return the lookup's error.
	case !temporary && root.Missing && !root.Followed:
		// Package cleanup has nothing to delete on disk, so ignore symlinks in the parent
		// directories.
		root.Path = asGiven
		root.GivenPath = asGiven
	case rootpath.CleanAbsUnlessDotDot(given) != "":
		// Keep the resolved path, and record the path as given as the other name under which the
		// fake may have the mounts. For a relative path that name starts with $PWD, symlinks
		// included, as it does in the fake's setup methods. A path with ".." gets no such name,
		// because cleaning "symlink/.." can give a different directory.
		root.GivenPath = asGiven
	}
	return root, err
}

// isBelowTempDir reports whether path is below os.TempDir() or $GOTMPDIR, where testing.T.TempDir
// creates its directories. Both directories are compared as they are set and with their symlinks
// resolved. A temporary directory of "/" is ignored, because every path would be below it.
func isBelowTempDir(ctx context.Context, pool *worker.Pool, path string) bool {
	isBelow := func(dir string) bool { return dir != "/" && path != dir && mounttree.Within(path, dir) }
	return slices.ContainsFunc([]string{os.TempDir(), os.Getenv("GOTMPDIR")}, func(dir string) bool {
		resolved, err := rootpath.Resolve(ctx, pool, dir, rootpath.Rules{ReadOnly: true, Follow: true})
		return dir != "" && isBelow(rootpath.CleanAbs(dir)) || err == nil && isBelow(resolved.Path)
	})
}
