package remove

import (
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
)

const (
	notKept   = rootpath.Need(0)
	holdsKept = rootpath.Passage
	kept      = rootpath.Whole
)

type keepSet map[string]rootpath.Need

func newKeepSet(paths []string) keepSet {
	set := keepSet{}
	for _, path := range paths {
		for level := kept; len(path) > 1; level = holdsKept {
			set[path] = max(set[path], level)
			path, _ = mounttree.Split(path)
		}
	}
	return set
}

// keeping looks up an entry of the current directory: by its path, which also covers
// one that was made after the kept paths were traced, and by the directory's identity.
func (w *walker) keeping(name string) rootpath.Need {
	need := w.Keep.Entries[rootpath.Entry{Dir: w.at.id, Name: name}]
	if w.at.holdsKept {
		need = max(need, w.keep[w.pathOf(name)])
	}
	return need
}
