package rootpath

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// This file turns the steps of a walk into marks, so that a kept path leads to the same data after a
// removal as before.

// trace does the work of Marks.Trace, on a worker.
func (m *Marks) trace(t *worker.Task, roots []Root, paths []*KeptPath) error {
	// A root is recognised by its inode, since a walk may reach it under another path.
	rootPaths := map[sys.FileID][]string{}
	for _, root := range roots {
		rootPaths[root.File] = append(rootPaths[root.File], root.Path)
	}
	delete(rootPaths, sys.FileID{})

	stepsByDir := map[string]map[string]step{}
	for _, kept := range paths {
		w := walker{task: t, identifies: true}
		rest, err := w.walk(kept.Absolute, true)
		w.dir.Close()
		// A path that is missing or loops has no target, but the symlinks in it still stay.
		if err != nil && !isMissing(err) && err != unix.ELOOP {
			return err
		}
		for _, s := range m.markSteps(kept, w.steps, rootPaths) {
			if stepsByDir[s.dirPath] == nil {
				stepsByDir[s.dirPath] = map[string]step{}
			}
			stepsByDir[s.dirPath][s.name] = s
		}
		if err == nil && rest == "" {
			kept.Targets = []string{"/"}
		}
	}
	for dirPath, steps := range stepsByDir {
		// A directory that is unreadable or gone is skipped.
		if err := m.markStoredNames(t, dirPath, steps); unlessMissing(err) != nil && err != unix.EACCES {
			return err
		}
	}
	return nil
}

// markSteps marks what the steps of one walk led through, and sets kept.Trail. It returns the steps that
// found an entry in a root, on the root's own mount.
func (m *Marks) markSteps(kept *KeptPath, steps []step, rootPaths map[sys.FileID][]string) (inRoots []step) {
	kept.Trail = Trail{}
	// paths holds the path that the walk has reached, followed by the path of the same file under each
	// root that the walk has entered. With /mnt/disk/kubelet bound on the root /var/lib/kubelet, the
	// directory /mnt/disk/kubelet/pods also has the path /var/lib/kubelet/pods.
	var paths []string
	var rootMountID uint64 // the mount on which the walk last entered a root
	for _, s := range steps {
		kept.Dirs = append(kept.Dirs, s.dir)
		if s.dirPath == "/" { // The walk starts, or starts again.
			paths, rootMountID, kept.Dirs = []string{""}, 0, nil
		}
		if more := rootPaths[s.dir]; more != nil {
			paths, rootMountID = append(paths, more...), s.mountID
		}
		for i := range paths {
			paths[i] += "/" + s.tableName
		}
		mark := OnKeptPath
		switch {
		case s.name == "..":
			// The path "a/../b" works only while the directory "a" exists, but needs nothing inside "a".
			// Marking the entry "a/." keeps the directory and still lets the removal empty it.
			m.Add(KeptWhole, paths...)
			continue
		case s.missing != nil:
			// Record the path that the target would have, so that the target is kept if it is created
			// during the call. That path is unknown if the missing part contains "..".
			if !slices.Contains(s.missing, "..") {
				kept.RealPath, kept.Targets = cmp.Or(kept.RealPath, paths[0]), paths
			}
			continue
		case s.leadsTo != "":
			m.Add(OnKeptPath, paths...)
		case s.isLast:
			mark = kept.Mark
			kept.Targets, kept.File = append(paths, rootPaths[s.file]...), s.file
		}
		if s.isLast { // A symlink's target is a last element too, but RealPath stays the link's path.
			kept.RealPath = cmp.Or(kept.RealPath, paths[0])
		}
		m.set(Place{s.dir, s.name}, mark)
		if s.mountID == rootMountID {
			inRoots = append(inRoots, s)
		}
	}
	return inRoots
}

// markStoredNames protects kept entries on a case-insensitive filesystem. There a lookup of "Data" finds
// an entry that getdents returns as "data", and the removal compares the names from getdents. steps has
// the lookups in the directory at dirPath, by name, and is used up.
func (m *Marks) markStoredNames(t *worker.Task, dirPath string, steps map[string]step) error {
	dir, err := sys.OpenPathDir(dirPath)
	if err != nil {
		return err
	}
	defer dir.Close()
	// Drop the names that the directory stores unchanged. On most filesystems that is all of them.
	err = forEachEntry(t, dir, func(stored sys.DirEntry) bool {
		delete(steps, stored.Name)
		return len(steps) > 0
	})
	if err != nil || len(steps) == 0 {
		return err
	}
	var failure error
	err = forEachEntry(t, dir, func(stored sys.DirEntry) bool {
		entry := step{dirPath: dirPath, name: stored.Name}
		failure = entry.identifyEntry(t, dir)
		for name, s := range steps {
			// The inode is not enough, because a FUSE server may give "Data" and "data" different numbers.
			if s.file == entry.file || strings.EqualFold(name, stored.Name) {
				m.set(Place{s.dir, stored.Name}, m.OnEntry(s.dir, name))
			}
		}
		return failure == nil
	})
	return cmp.Or(err, failure)
}

// identify sets the fields of s that only a trace needs. dir is the directory at s.dirPath.
func (s *step) identify(t *worker.Task, dir sys.FD) (err error) {
	s.dir, err = sys.FileAt(dir, "")
	switch {
	case err != nil && err != unix.EIO: // EIO is tolerated, because a shut-down XFS fails every stat.
		return err
	case s.name == "..":
		s.tableName = "."
		return nil
	}
	return s.identifyEntry(t, dir)
}

// identifyEntry sets s.tableName and s.file.
func (s *step) identifyEntry(t *worker.Task, dir sys.FD) error {
	s.tableName = s.name
	fd, err := sys.OpenPath(dir, s.name)
	if sys.IsUnopenableMountRoot(dir, err) {
		return nil
	} else if err != nil {
		return unlessMissing(err)
	}
	defer fd.Close()
	mounted, err := t.Namespace.IsMountPoint(dir, s.name)
	fstype := ""
	if mounted {
		fstype, err = kernel.FSType(t, fd)
	}
	if err != nil && err != sys.ErrNoMountID {
		return err
	}
	found, err := takeFingerprint(t.Namespace, fd, fstype, mounted)
	if err != nil {
		return err
	}
	tablePath, err := mountTablePath(t.Namespace, fd, path.Join(s.dirPath, s.name))
	s.tableName, s.file = path.Base(tablePath), found.File
	return err
}
