package rootpath

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A KeepReason says why a place has to stay. It is a set of these bits, and 0 for a place that may go.
type KeepReason int

const (
	// OnKeptPath is on the way to something that stays: a directory, a mount point or a symlink.
	OnKeptPath KeepReason = 1 << iota
	// KeptWhole is kept, with all that it holds.
	KeptWhole
	// NotEntered is not entered by the removal of a root around it, as the root of another target is not.
	NotEntered
)

// A KeepSet is all that has to stay for some paths to lead to the same data afterwards.
type KeepSet struct {
	// Paths has the places by their real paths, and by the path of each root that they lie in.
	Paths map[string]KeepReason
	// Entries knows them under the names that their directories list, by whichever path those are seen.
	Entries map[Entry]KeepReason
	// Files knows the ends under any name: after a rename, or as the source of a bind.
	Files map[sys.FileID]KeepReason
}

// An Entry is one name in one directory.
type Entry struct {
	Dir  sys.FileID
	Name string
}

// A KeptPath is one path to follow, and where it has last led.
type KeptPath struct {
	Absolute string
	Reason   KeepReason // of its end

	// RealPath is the real path of its last element, be that a symlink.
	RealPath string
	// TargetPaths has every path of the place where it ends, and Files that place after the
	// directories above it. The last of those is zero if the end is missing, or is the root of a share.
	TargetPaths []string
	Files       []sys.FileID
}

// TargetFile identifies the place where the trail ends, or is zero.
func (t *KeptPath) TargetFile() (end sys.FileID) {
	if len(t.TargetPaths) > 0 && len(t.Files) > 0 {
		end = t.Files[len(t.Files)-1]
	}
	return end
}

// NewKeepSet returns a route on which nothing stays.
func NewKeepSet() *KeepSet {
	return &KeepSet{map[string]KeepReason{}, map[Entry]KeepReason{}, map[sys.FileID]KeepReason{}}
}

// Add notes that the place at path stays, and so the directories above it.
func (r *KeepSet) Add(need KeepReason, paths ...string) {
	for _, path := range paths {
		r.Paths[path] |= need
		parent, _ := mounttree.Split(path)
		for dir := range mounttree.Upward(parent) {
			r.Paths[dir] |= OnKeptPath
		}
	}
}

// InKept reports whether path is kept whole, or lies in something that is.
func (r *KeepSet) InKept(path string) bool {
	for dir := range mounttree.Upward(path) {
		if r.Paths[dir]&KeptWhole != 0 {
			return true
		}
	}
	return false
}

// Resolve follows the trails as they lead now. It adds to the route each symlink on the way, and the
// entries. Whether the ends stay is for the caller to say. If it fails, neither may be read any more.
func (r *KeepSet) Resolve(ctx context.Context, pool *worker.Pool, roots []Root, trails []*KeptPath) error {
	return pool.Run(ctx, func(t *worker.Task) error { return r.trace(t, roots, trails) })
}
