package remove

import (
	"sync"

	"github.com/teardown/teardown/internal/sys"
)

// Gone holds the entries that the dry runs of one call have reported as removed. Another root may lead to
// the same entries, by its path or through a bind, and a real run would no longer find them there. A nil
// *Gone holds nothing.
type Gone struct {
	mu sync.Mutex // A walker that was blocked may wake during the next root's walk.
	// byDir has the names in each directory. A nil set stands for all of them, so that a directory which
	// has gone takes little memory.
	byDir map[sys.FileID]map[string]bool
}

// NewGone returns a Gone that is empty.
func NewGone() *Gone { return &Gone{byDir: map[sys.FileID]map[string]bool{}} }

func (g *Gone) has(dir sys.FileID, name string) bool {
	if g == nil {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	names, known := g.byDir[dir]
	return known && (names == nil || names[name])
}

func (g *Gone) add(dir sys.FileID, name string) {
	if g == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byDir[dir] == nil {
		g.byDir[dir] = map[string]bool{}
	}
	g.byDir[dir][name] = true
}

// noteKept sends a dry run's event for an entry that stays with all its contents.
func (r *removal) noteKept(path string) {
	if r.DryRun {
		r.emit(Event{Path: path, Kept: true})
	}
}
