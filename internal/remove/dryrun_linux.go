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

// noteRootUnmounted reports as removed a root that a real run would have unmounted first.
func (r *removal) noteRootUnmounted() error {
	parentFD, name, err := sys.OpenPathParent(r.Root.Path)
	if err != nil {
		return unlessMissing(err)
	}
	defer parentFD.Close()
	parent, err := sys.FileAt(parentFD, "")
	if err == nil && !r.Gone.has(parent, name) {
		r.Gone.add(parent, name)
		r.emit(Event{Path: r.Root.Path})
	}
	return unlessMissing(err)
}

// keep leaves name in place, because it is marked.
func (w *walker) keep(name string) {
	if name != "." && name != ".." {
		w.noteKept(w.pathOf(name))
	}
	w.dir.stays.Store(true)
}
