package rootpath

import (
	"context"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A Mark is a set of bits that say why an entry must not be removed. It is 0 for an entry that may be
// removed.
type Mark uint8

const (
	// OnKeptPath marks a directory, mount point or symlink that a kept path leads through. The entry
	// stays, but the other contents of such a directory may be removed.
	OnKeptPath Mark = 1 << iota
	// KeptWhole marks an entry that stays with all its contents.
	KeptWhole
	// NotEntered marks an entry that the removal of an enclosing root must skip. For example, if one
	// call removes /a and only empties /a/b, then the removal of /a must not enter or remove /a/b.
	NotEntered
)

// A Place names a file in one of three ways, because one file can be reached under several paths:
//
//   - Name alone is a path, with its symlinks resolved. It also matches an entry that is created later.
//   - File and Name are a directory and an entry of it. They match through any path to the directory.
//   - File alone matches the file after a rename, and as the source of a bind mount.
type Place struct {
	File sys.FileID
	Name string
}

// Marks is the table of everything that a call must not remove. A mark is never withdrawn, so whatever
// a kept path has led through at any time during the call stays. The zero Marks is empty.
type Marks struct {
	table    map[Place]Mark
	hasFiles bool
}

func (m *Marks) set(place Place, mark Mark) {
	if m.table == nil {
		m.table = map[Place]Mark{}
	}
	m.table[place] |= mark
}

// Add marks each of the paths, and marks every directory above them as OnKeptPath.
func (m *Marks) Add(mark Mark, paths ...string) {
	for _, path := range paths {
		m.set(Place{Name: path}, mark)
		parent, _ := mounttree.Split(path)
		for dir := range mounttree.Upward(parent) {
			m.set(Place{Name: dir}, OnKeptPath)
		}
	}
}

// AddFile marks a file under whatever name it has. It ignores the zero FileID, which stands for a file
// that is missing or unknown and must not match anything.
func (m *Marks) AddFile(mark Mark, file sys.FileID) {
	if file != (sys.FileID{}) {
		m.set(Place{File: file}, mark)
		m.hasFiles = true
	}
}

// HasFiles reports whether AddFile has marked anything. If not, nobody needs to stat an entry for OnFile.
func (m *Marks) HasFiles() bool { return m.hasFiles }

// OnPath returns the marks that Add has put on path.
func (m *Marks) OnPath(path string) Mark { return m.table[Place{Name: path}] }

// OnEntry returns the marks that Trace has put on the entry name of the directory dir.
func (m *Marks) OnEntry(dir sys.FileID, name string) Mark { return m.table[Place{dir, name}] }

// OnFile returns the marks that AddFile has put on file.
func (m *Marks) OnFile(file sys.FileID) Mark { return m.table[Place{File: file}] }

// InKept reports whether path, or any directory above path, is marked KeptWhole.
func (m *Marks) InKept(path string) bool {
	for dir := range mounttree.Upward(path) {
		if m.OnPath(dir)&KeptWhole != 0 {
			return true
		}
	}
	return false
}

// A KeptPath is one path to keep. Its target is the file that it leads to when all symlinks are followed.
type KeptPath struct {
	Absolute string
	Mark     Mark // the mark for the target's directory entry
	Trail         // the result of the latest Trace
}

// A Trail says where the lookup of a kept path led.
type Trail struct {
	// RealPath is the kept path with the symlinks resolved in all elements but the last.
	RealPath string
	// Targets holds every known path of the target. The first is its path without symlinks. The others
	// are its paths through each root that contains it, which differ if the target was reached through a
	// bind of the root, and the same as a case-insensitive filesystem stores them. Targets may repeat a
	// path, and is empty for a symlink loop.
	Targets []string
	// File identifies the target. It is zero if the target is missing, is "/", or is the root directory
	// of a network mount.
	File sys.FileID
	// Dirs identifies the directories between "/" and the target.
	Dirs []sys.FileID
}

// Trace looks up each kept path afresh and sets its Trail. It marks every entry that a lookup passes,
// and the path of every symlink that a lookup follows. It does not mark a target by path or by file,
// because the caller decides whether a target stays.
//
// If Trace fails, the caller must not use the marks or the kept paths again, because a worker that was
// blocked may still write to them.
func (m *Marks) Trace(ctx context.Context, pool *worker.Pool, roots []Root, paths []*KeptPath) error {
	return pool.Run(ctx, func(t *worker.Task) error { return m.trace(t, roots, paths) })
}
