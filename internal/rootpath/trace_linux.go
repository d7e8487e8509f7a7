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

// A tracer holds what the walks of one Marks.Trace have in common.
type tracer struct {
	*Marks
	task *worker.Task
	// rootPaths has the paths of each root by its inode, since a walk may reach it under another path.
	// rootMounts has the mounts that are roots as a whole, because a network mount's inode is unknown.
	rootPaths  map[sys.FileID][]string
	rootMounts map[uint64]bool
	// inRoots has the steps that found an entry in a root, on the root's own mount, by directory and name.
	inRoots map[string]map[string]step
	// storedNames has the name under which a directory lists an entry, if a step found it by another.
	storedNames map[Place]string
}

// trace does the work of Marks.Trace, on a worker.
func (m *Marks) trace(t *worker.Task, roots []Root, paths []*KeptPath) error {
	tr := tracer{m, t, map[sys.FileID][]string{}, map[uint64]bool{}, map[string]map[string]step{}, map[Place]string{}}
	for _, root := range roots {
		if root.File != (sys.FileID{}) {
			tr.rootPaths[root.File] = append(tr.rootPaths[root.File], root.Path)
		} else if root.Mounted && root.identity.keepsMount {
			tr.rootMounts[root.MountID] = true
		}
	}
	walks := map[*KeptPath][]step{}
	for _, kept := range paths {
		w := walker{task: t, identifies: true}
		rest, err := w.walk(kept.Absolute, true)
		w.dir.Close()
		// A path that is missing or loops has no target, but the symlinks in it still stay.
		if err != nil && !isMissing(err) && err != unix.ELOOP {
			return err
		}
		walks[kept], kept.Trail = w.steps, tr.markSteps(w.steps, kept.Mark)
		if err == nil && rest == "" {
			kept.Targets = []string{"/"}
		}
	}
	for dirPath, steps := range tr.inRoots {
		// A directory that is unreadable or gone is skipped.
		if err := tr.markStoredNames(dirPath, steps); unlessMissing(err) != nil && err != unix.EACCES {
			return err
		}
	}
	// The removal enters "dir" where a step entered "Dir", and a FUSE server may give everything in there
	// other inode numbers. So the paths have to be known in the stored spelling too.
	for kept, steps := range walks {
		kept.Targets = append(kept.Targets, tr.markSteps(steps, kept.Mark).Targets...)
	}
	return nil
}

// markSteps marks what the steps of one walk led through, and returns where they led. The last entry gets
// targetMark.
func (tr tracer) markSteps(steps []step, targetMark Mark) (trail Trail) {
	// paths holds the path that the walk has reached, followed by the path of the same file under each
	// root that the walk has entered. With /mnt/disk/kubelet bound on the root /var/lib/kubelet, the
	// directory /mnt/disk/kubelet/pods also has the path /var/lib/kubelet/pods.
	var paths []string
	var rootMountID uint64 // the mount on which the walk last entered a root
	for _, s := range steps {
		trail.Dirs = append(trail.Dirs, s.dir)
		if s.dirPath == "/" { // The walk starts, or starts again.
			paths, rootMountID, trail.Dirs = []string{""}, 0, nil
		}
		if more := tr.rootPaths[s.dir]; more != nil {
			paths, rootMountID = append(paths, more...), s.mountID
		}
		for i := range paths {
			paths[i] += "/" + cmp.Or(tr.storedNames[Place{s.dir, s.name}], s.tableName)
		}
		mark := OnKeptPath
		switch {
		case s.name == "..":
			// The path "a/../b" works only while the directory "a" exists, but needs nothing inside "a".
			// Marking the entry "a/." keeps the directory and still lets the removal empty it.
			tr.Add(KeptWhole, paths...)
			continue
		case s.missing != nil:
			// Record the path that the target would have, so that the target is kept if it is created
			// during the call. That path is unknown if the missing part contains "..".
			if !slices.Contains(s.missing, "..") {
				trail.RealPath, trail.Targets = cmp.Or(trail.RealPath, paths[0]), paths
			}
			continue
		case s.leadsTo != "":
			tr.Add(OnKeptPath, paths...)
		case s.isLast:
			mark = targetMark
			trail.Targets, trail.File = slices.Concat(paths, tr.rootPaths[s.file]), s.file
		}
		if s.isLast { // A symlink's target is a last element too, but RealPath stays the link's path.
			trail.RealPath = cmp.Or(trail.RealPath, paths[0])
		}
		tr.set(Place{s.dir, s.name}, mark)
		if s.mountID == rootMountID || tr.rootMounts[s.mountID] {
			if tr.inRoots[s.dirPath] == nil {
				tr.inRoots[s.dirPath] = map[string]step{}
			}
			tr.inRoots[s.dirPath][s.name] = s
		}
	}
	return trail
}

// markStoredNames protects kept entries on a case-insensitive filesystem. There a lookup of "Data" finds
// an entry that getdents returns as "data", and the removal compares the names from getdents. steps has
// the lookups in the directory at dirPath, by name, and is used up.
func (tr tracer) markStoredNames(dirPath string, steps map[string]step) error {
	dir, err := sys.OpenPathDir(dirPath)
	if err != nil {
		return err
	}
	defer dir.Close()
	// Drop the names that the directory stores unchanged. On most filesystems that is all of them.
	err = forEachEntry(tr.task, dir, func(stored sys.DirEntry) bool {
		delete(steps, stored.Name)
		return len(steps) > 0
	})
	if err != nil || len(steps) == 0 {
		return err
	}
	var failure error
	err = forEachEntry(tr.task, dir, func(stored sys.DirEntry) bool {
		entry := step{dirPath: dirPath, name: stored.Name}
		failure = entry.identifyEntry(tr.task, dir)
		for name, s := range steps {
			// The inode is not enough, because a FUSE server may give "Data" and "data" different numbers.
			if s.file == entry.file || strings.EqualFold(name, stored.Name) {
				tr.set(Place{s.dir, stored.Name}, tr.OnEntry(s.dir, name))
				tr.storedNames[Place{s.dir, name}] = stored.Name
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
