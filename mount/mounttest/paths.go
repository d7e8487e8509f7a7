package mounttest

import (
	"context"
	"os"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/worker"
)

// rootInMemory takes a path as it is spelled, since what the machine has there is chance.
//
// The disk counts only where it has the test's own files: in the temporary directory, and where a
// call finds something to delete. If cleanup cannot look the path up, it returns that error. Elsewhere
// the disk answers only what the caller asks of it: whether a path exists, and where a symlinked root leads.
func rootInMemory(ctx context.Context, pool *worker.Pool, given string, rules rootpath.Rules, root rootpath.Root, err error) (rootpath.Root, error) {
	spelled := rootpath.CleanAbs(given)
	temporary := isTemporary(ctx, pool, spelled)
	switch exists := err == nil && !root.Missing; {
	case !temporary && !rules.Deletes && (!exists || !root.Followed):
		root.Close()
		return rootpath.Root{Path: spelled, GivenPath: spelled, Missing: !exists || !rules.ReadOnly}, nil
	case err != nil:
	case !temporary && root.Missing && !root.Followed:
		root.Path, root.GivenPath = spelled, spelled
	case rootpath.CleanAbsUnlessDotDot(given) != "":
		root.GivenPath = spelled // the fake starts a relative path from $PWD, symlinks and all
	}
	return root, err
}

// isTemporary reports whether testing.T.TempDir may have given a path, before or after
// its symlinks were resolved.
func isTemporary(ctx context.Context, pool *worker.Pool, spelled string) bool {
	isBelow := func(dir string) bool { return dir != "/" && spelled != dir && mounttree.Within(spelled, dir) }
	return slices.ContainsFunc([]string{os.TempDir(), os.Getenv("GOTMPDIR")}, func(dir string) bool {
		resolved, err := rootpath.Resolve(ctx, pool, dir, rootpath.Rules{ReadOnly: true, Follow: true})
		return dir != "" && isBelow(rootpath.CleanAbs(dir)) || err == nil && isBelow(resolved.Path)
	})
}
