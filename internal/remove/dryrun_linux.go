package remove

import "github.com/teardown/teardown/internal/sys"

// addAll adds every entry of dir.
func (g *Gone) addAll(dir sys.FileID) {
	if g == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.byDir[dir] = nil
}

// isGone reports whether the dry run of an earlier root has removed name.
func (w *walker) isGone(name string) bool {
	return w.Gone != nil && (w.Gone.has(w.dir.id, name) || w.Gone.has(byPath, w.pathOf(name)))
}

// keep leaves name in place, because it is marked.
func (w *walker) keep(name string) {
	if name != "." && name != ".." {
		w.noteKept(w.pathOf(name))
	}
	w.dir.stays.Store(true)
}
