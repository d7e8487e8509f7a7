package mounttest

import (
	"cmp"
	"iter"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/mount"
)

// A world is the state of the modelled kernel. It shares no decisions with the
// code that it stands in for: it is checked against the real kernel instead.
// Only a listing goes through all its mounts.
type world struct {
	root   *node
	nodes  []*node // oldest first; some may have gone
	gone   int     // how many
	groups map[uint64]*group
	busy   map[string]int

	lastID, lastGroup uint64
	lastMinor         uint32
	lastAge           int
}

func (w *world) addRoot() {
	w.root = w.newFilesystem("ext4")
	w.root.Path = "/"
	w.setPropagation(w.root, Shared)
	w.enter(w.root)
}

func (w *world) newFilesystem(fstype string) *node {
	w.lastID++
	w.lastMinor++
	return &node{Mount: mount.Mount{ID: w.lastID, FSType: fstype, Source: fstype, Minor: w.lastMinor, FSRoot: "/"}}
}

// enter adds a mount to the table.
func (w *world) enter(n *node) {
	w.lastAge++
	n.age, n.listed = w.lastAge, true
	w.nodes = append(w.nodes, n)
	w.join(n)
}

// strike takes a mount off the table. It must be private by then.
func (w *world) strike(n *node) {
	n.listed = false
	if w.gone++; w.gone > len(w.nodes)/2 {
		w.nodes, w.gone = slices.DeleteFunc(w.nodes, func(n *node) bool { return !n.listed }), 0
	}
}

func (w *world) table() []mount.Mount {
	mounts := make([]mount.Mount, 0, len(w.nodes)-w.gone)
	for _, n := range w.nodes {
		if n.listed {
			mounts = append(mounts, n.Mount)
		}
	}
	return mounts
}

func oldestFirst(nodes []*node) []*node {
	slices.SortFunc(nodes, func(a, b *node) int { return cmp.Compare(a.age, b.age) })
	return nodes
}

// lookup returns the mount that path ends in, and the place in its filesystem.
// It starts beneath whatever covers the root.
func (w *world) lookup(path string) (*node, string) {
	at := w.root
	for dir := range prefixes(path) {
		if dir == "/" {
			continue
		}
		if child := at.childAt(mounttree.Rebase(dir, at.Path, at.FSRoot)); child != nil {
			at = child.topOfStack()
		}
	}
	return at, mounttree.Rebase(path, at.Path, at.FSRoot)
}

// prefixes yields every directory that path is within, from the outermost to path itself.
func prefixes(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for end := 1; end <= len(path); end++ {
			if (end == len(path) || path[end] == '/' || path[:end] == "/") && !yield(path[:end]) {
				return
			}
		}
	}
}

// top returns the mount that is in sight on path, or nil.
func (w *world) top(path string) *node {
	if n, _ := w.lookup(path); n.Path == path {
		return n
	}
	return nil
}
