package remove

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
)

// walkRoot opens the root and walks it once. Root.Open fails if the root's path now leads to a
// different directory than the one that was resolved. A root that no longer exists is a success.
func (r *removal) walkRoot() error {
	parentFD, rootFD, err := r.Root.Open(r.task)
	switch {
	case err == nil:
		defer parentFD.Close()
		defer rootFD.Close()
		return r.walkFrom(r.Root.Path, parentFD, rootFD)
	case err != unix.EXDEV:
		return unlessMissing(err)
	case !r.Unmounted[r.Root.Path]:
		return r.MountedRootError()
	case !r.KeepDir:
		return r.noteRootUnmounted()
	}
	return nil
}

// walkFrom makes the entry at path the top entry, and removes or empties it. pathFD and parentFD are
// O_PATH descriptors of the entry and of the directory that contains it.
func (r *removal) walkFrom(path string, parentFD, pathFD sys.FD) error {
	id, err := sys.FileAt(pathFD, "")
	if err != nil {
		return unlessMissing(err)
	}
	// Refuse a bind mount of "/". rootpath.Resolve makes the same check, but cannot make it for the
	// root directory of a network mount, which Resolve never stats.
	if id == r.task.Namespace.ID.Root.File {
		return rootpath.ErrSlash
	}
	parent, name := mounttree.Split(path)
	parent = strings.TrimSuffix(parent, "/")
	r.top = topEntry{parentFD, name, pathFD, id, r.KeepDir && path == r.Root.Path}
	w := r.newWalker(directory{fd: parentFD, pathLen: len(parent), containsKept: true, work: new(work)}, []byte(parent))
	if r.Gone != nil {
		if w.dir.id, err = sys.FileAt(parentFD, ""); err != nil {
			return unlessMissing(err)
		}
	}
	switch {
	case r.Gone.has(w.dir.id, name):
	case r.RootOnly && !r.top.stays:
		w.removeIfNoData(name)
	default:
		w.removeTree(name)
	}
	return nil
}

// unlessMissing returns err, or nil if err is ENOENT. An entry that is already gone needs no removal.
func unlessMissing(err error) error {
	if err == unix.ENOENT {
		return nil
	}
	return err
}
