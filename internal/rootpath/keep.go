package rootpath

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A KeepReason is a set of bits that say why an entry must not be removed. It is 0 for an entry that
// may be removed.
type KeepReason int

const (
	// OnKeptPath marks a directory, mount point or symlink that a kept path leads through. The entry
	// stays, but the other contents of such a directory may be removed.
	OnKeptPath KeepReason = 1 << iota
	// KeptWhole marks an entry that stays with all its contents.
	KeptWhole
	// NotEntered marks an entry that the removal of an enclosing root must skip. For example, if one
	// call removes /a and only empties /a/b, then the removal of /a must not enter or remove /a/b.
	NotEntered
)

// A KeepSet lists everything that must stay so that the kept paths lead to the same data after a
// removal. It has three indexes, because one file can be reached under several paths.
type KeepSet struct {
	// Paths is indexed by path, with symlinks resolved. If a kept path reaches a root under a different
	// path, as through a bind mount, its entries are also listed under the root's own path.
	Paths map[string]KeepReason
	// Entries is indexed by parent directory and name, so it matches through any path to the parent.
	Entries map[Entry]KeepReason
	// Files is indexed by the device and inode number of the files that the kept paths end at. It
	// matches such a file after a rename, and matches the source directory of a kept bind mount.
	Files map[sys.FileID]KeepReason
}

// An Entry identifies a directory entry by its name and the directory that contains it.
type Entry struct {
	Dir  sys.FileID
	Name string
}

// A KeptPath is one path to keep. The caller sets Absolute and Reason, and each call of KeepSet.Resolve
// sets the other fields. The target of a kept path is the file that the path leads to when all symlinks
// are followed.
type KeptPath struct {
	Absolute string
	Reason   KeepReason // the reason to record for the target's directory entry

	// RealPath is Absolute with the symlinks resolved in all elements but the last.
	RealPath string
	// TargetPaths holds every known path of the file that Absolute leads to. The first is its path
	// without symlinks. The others are its paths through each root that contains it, which differ if the
	// file was reached through a bind of the root. TargetPaths is empty for a symlink loop.
	TargetPaths []string
	// FileIDs identifies the directories between "/" and the target, outermost first, and then the target.
	// The last element is zero if the target is missing or is the root directory of a network mount.
	FileIDs []sys.FileID
}

// TargetFile returns the device and inode number of the file that the path leads to, or zero if they
// are unknown.
func (p *KeptPath) TargetFile() (target sys.FileID) {
	if len(p.TargetPaths) > 0 && len(p.FileIDs) > 0 {
		target = p.FileIDs[len(p.FileIDs)-1]
	}
	return target
}

// NewKeepSet returns an empty KeepSet.
func NewKeepSet() *KeepSet {
	return &KeepSet{Paths: map[string]KeepReason{}, Entries: map[Entry]KeepReason{}, Files: map[sys.FileID]KeepReason{}}
}

// Add records the reason for each of the paths, and marks every directory above them as OnKeptPath.
func (s *KeepSet) Add(reason KeepReason, paths ...string) {
	for _, path := range paths {
		s.Paths[path] |= reason
		parent, _ := mounttree.Split(path)
		for dir := range mounttree.Upward(parent) {
			s.Paths[dir] |= OnKeptPath
		}
	}
}

// InKept reports whether path, or any directory above path, is marked KeptWhole.
func (s *KeepSet) InKept(path string) bool {
	for dir := range mounttree.Upward(path) {
		if s.Paths[dir]&KeptWhole != 0 {
			return true
		}
	}
	return false
}

// Resolve looks up each kept path afresh and fills in its result fields. It adds every entry that a
// lookup passes to s.Entries, and every symlink that a lookup follows to s.Paths. It does not add the
// targets to s.Paths or s.Files, because the caller decides whether a target stays.
//
// If Resolve fails, the caller must not use the set or the kept paths again, because a worker that was
// blocked may still write to them.
func (s *KeepSet) Resolve(ctx context.Context, pool *worker.Pool, roots []Root, keptPaths []*KeptPath) error {
	return pool.Run(ctx, func(t *worker.Task) error { return s.resolveAll(t, roots, keptPaths) })
}
