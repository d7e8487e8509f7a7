package rootpath

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// resolveInMemory takes a fake's path as it is spelled, since what the machine has there is
// chance. The disk counts only where it has the test's own files: in the temporary directory,
// and where a call finds something to delete. What stops that call from looking, stops it.
// Elsewhere it answers only what the caller asks of it: whether a path exists, and where a
// symlinked root leads.
func resolveInMemory(ctx context.Context, pool *worker.Pool, given string, rules Rules) (Root, error) {
	spelled := Spell(given)
	temporary := isTemporary(ctx, pool, spelled)
	literal := Root{Path: spelled, Spelled: spelled, Missing: true, Literal: true, anchors: new(anchors)}
	bySpelling := !temporary && !rules.Deletes
	if bySpelling && !rules.Follow && !rules.ReadOnly {
		return literal, nil
	}
	root, err := resolveOnDisk(ctx, pool, given, rules)
	switch exists := err == nil && !root.Missing; {
	case bySpelling && (!exists || !root.Followed):
		root.Close()
		literal.Missing = !exists || !rules.ReadOnly
		return literal, nil
	case err != nil:
	case !temporary && root.Missing && !root.Followed:
		root.Path, root.Spelled, root.Literal, root.onDisk = spelled, spelled, true, root.Path
	case !slices.Contains(strings.Split(filepath.ToSlash(given), "/"), ".."):
		root.Spelled = spelled // the fake starts a relative path from $PWD, symlinks and all
	}
	return root, err
}

// isTemporary reports whether testing.T.TempDir may have given a path, before or after
// its symlinks were resolved.
func isTemporary(ctx context.Context, pool *worker.Pool, spelled string) bool {
	return slices.ContainsFunc([]string{os.TempDir(), os.Getenv("GOTMPDIR")}, func(dir string) bool {
		if dir == "" {
			return false
		}
		if isBelow(spelled, Spell(dir)) {
			return true
		}
		resolved, err := resolveOnDisk(ctx, pool, dir, Rules{ReadOnly: true, Follow: true, Faked: true})
		return err == nil && isBelow(spelled, resolved.Path)
	})
}

func isBelow(path, dir string) bool { return dir != "/" && path != dir && mounttree.Within(path, dir) }

// below is all the tracing that a Literal root needs.
func (root Root) below(paths []string) (found []string) {
	for _, each := range paths {
		if spelled := Spell(each); isBelow(spelled, root.Path) {
			found = append(found, spelled)
		}
	}
	return found
}
