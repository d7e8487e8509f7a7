//go:build !linux

package rootpath

import (
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/teardown/teardown/internal/worker"
)

// A tracer marks by path alone. The paths are spelled as a removal of the roots will spell them.
type tracer struct {
	*Marks
	roots    []Root
	followed map[string]bool // the symlinks that have been traced
}

// trace does the work of Marks.Trace, but leaves out the device and inode numbers.
func (m *Marks) trace(_ *worker.Task, roots []Root, paths []*KeptPath) error {
	tr := tracer{m, roots, map[string]bool{}}
	for _, kept := range paths {
		tr.markSteps(kept.Absolute)
		kept.RealPath = tr.asStored(resolveParents(kept.Absolute))
		kept.Targets = []string{tr.asStored(lookUp(kept.Absolute, Rules{Follow: true}).Path)}
	}
	return nil
}

// markSteps marks the symlinks that a lookup of given follows, and the directories that it leaves by "..".
func (tr tracer) markSteps(given string) {
	dir, name := splitLast(given)
	if dir == "" || name == "" {
		return
	}
	tr.markSteps(dir)
	if name == ".." { // The directory has to stay, but may be emptied.
		tr.Add(KeptWhole, tr.asStored(lookUp(dir, Rules{Follow: true}).Path)+"/.")
	}
	entry := tr.asStored(resolveParents(given))
	if target := linkTarget(entry); target != "" && !tr.followed[entry] {
		tr.followed[entry] = true
		tr.Add(OnKeptPath, entry)
		tr.markSteps(target)
	}
}

// asStored returns a path in a root with each name as its directory lists it. On macOS, a lookup of "Data"
// finds the entry "data". A path outside the roots is returned unchanged.
func (tr tracer) asStored(given string) string {
	stored, _ := tr.inRoot(given)
	return stored
}

func (tr tracer) inRoot(given string) (stored string, isInRoot bool) {
	if given == "/" {
		return given, false
	}
	file, _ := os.Lstat(Native(given))
	for _, root := range tr.roots {
		if root.identity != nil && os.SameFile(root.identity.file, file) {
			return root.Path, true
		}
	}
	dir, isInRoot := tr.inRoot(path.Dir(given))
	name := path.Base(given)
	if !isInRoot {
		return given, false
	}
	entries, _ := os.ReadDir(Native(dir))
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == name }) {
		for _, entry := range entries {
			if info, _ := entry.Info(); os.SameFile(info, file) {
				name = entry.Name()
			}
		}
	}
	return path.Join(dir, name), true
}
