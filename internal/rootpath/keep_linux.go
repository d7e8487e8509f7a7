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

// A keepResolver walks the kept paths one after another, and records in a KeepSet each entry that a
// walk passes.
type keepResolver struct {
	walker walker
	set    *KeepSet
	// rootPaths maps the device and inode number of each root to the root's paths, so that a root is
	// recognised even when a walk reaches it under a different path.
	rootPaths map[sys.FileID][]string
	// lookedUp holds the names that the walks looked up inside the roots, by the path of the directory.
	// It is the input for addStoredNames.
	lookedUp map[string]map[string]KeepReason

	// The remaining fields describe the walk that is in progress.

	kept  *KeptPath
	dirID sys.FileID // the device and inode number of the walker's directory
	// dirPaths holds the path of the walker's directory, followed by the path of the same directory
	// under each root that the walk has entered. With /mnt/disk/kubelet bound on the root
	// /var/lib/kubelet, the directory /mnt/disk/kubelet/pods also has the path /var/lib/kubelet/pods.
	dirPaths []string
	// rootMountID is the ID of the mount on which the walk last entered a root, or 0.
	rootMountID uint64
}

// resolveAll does the work of KeepSet.Resolve, on a worker.
func (s *KeepSet) resolveAll(t *worker.Task, roots []Root, keptPaths []*KeptPath) error {
	r := &keepResolver{set: s, rootPaths: map[sys.FileID][]string{}, lookedUp: map[string]map[string]KeepReason{}}
	r.walker = walker{task: t, visit: r.visit}
	defer r.walker.close()
	for _, root := range roots {
		r.rootPaths[root.File] = append(r.rootPaths[root.File], root.Path)
	}
	delete(r.rootPaths, sys.FileID{}) // A root whose inode number is unknown cannot be recognised.
	for _, kept := range keptPaths {
		if err := r.resolveOne(kept); err != nil {
			return err
		}
	}
	for dir, names := range r.lookedUp {
		// A directory that is unreadable or gone is skipped.
		if err := r.addStoredNames(dir, names); err != nil && err != unix.EACCES && !isMissing(err) {
			return err
		}
	}
	return nil
}

// resolveOne walks one kept path and fills in its result fields. A missing target and a symlink loop
// are not errors.
func (r *keepResolver) resolveOne(kept *KeptPath) error {
	r.kept = kept
	kept.RealPath = ""
	kept.TargetPaths = nil
	rest, err := r.walker.walk(kept.Absolute, true)
	switch {
	case isMissing(err) && !slices.Contains(splitElements(rest), ".."):
		// The target does not exist. Record the path that it would have, so that the target is kept if
		// it is created during the call. That path is unknown if the missing part contains "..".
		err = r.identifyDir()
		kept.TargetPaths = r.pathsOf(rest)
		kept.FileIDs = append(kept.FileIDs, sys.FileID{})
		kept.RealPath = cmp.Or(kept.RealPath, kept.TargetPaths[0])
	case err == nil && rest == "": // The target is "/".
		kept.TargetPaths = []string{"/"}
		kept.FileIDs = nil
	case err == unix.ELOOP: // There is no target, and visit has already recorded the symlinks.
		return nil
	}
	return unlessMissing(err)
}

// identifyDir sets r.dirID for the walker's directory. If that directory is a root, identifyDir also
// adds the root's paths to r.dirPaths.
func (r *keepResolver) identifyDir() (err error) {
	w := &r.walker
	if w.path == "/" {
		// The walk has just started, or has started again after ".." or an absolute symlink.
		r.dirPaths = []string{"/"}
		r.rootMountID = 0
		r.kept.FileIDs = nil
	}
	r.dirID, err = sys.FileAt(w.dirFD, "")
	if err != nil && err != unix.EIO { // EIO is tolerated, because a shut-down XFS fails every stat.
		return err
	}
	if paths := r.rootPaths[r.dirID]; paths != nil {
		r.dirPaths = append(r.dirPaths, paths...)
		r.rootMountID = w.mountID
	}
	return nil
}

// pathsOf returns name appended to each known path of the walker's directory.
func (r *keepResolver) pathsOf(name string) (paths []string) {
	for _, dir := range r.dirPaths {
		paths = append(paths, strings.TrimSuffix(dir, "/")+"/"+name)
	}
	return paths
}

// visit records that the kept path leads through the entry name in the walker's directory. The walker
// calls visit for each element, before it enters or follows that element.
func (r *keepResolver) visit(name string, isLink, isLast bool) error {
	w := &r.walker
	kept := r.kept
	if err := r.identifyDir(); err != nil {
		return err
	}
	if name == ".." {
		// The path "a/../b" works only while the directory "a" exists, but needs nothing inside "a".
		// Marking the entry "a/." keeps the directory and still lets the removal empty it.
		r.set.Add(KeptWhole, r.pathsOf(".")...)
		return nil
	}
	tableName, file, err := r.identifyEntry(w.dirFD, w.path, name)
	if err != nil {
		return err
	}
	paths := r.pathsOf(tableName)
	if isLast {
		// If the last element is a symlink, visit is called with isLast again for the link's target.
		// RealPath must remain the path of the symlink.
		kept.RealPath = cmp.Or(kept.RealPath, paths[0])
	}
	reason := OnKeptPath
	switch {
	case isLink:
		r.set.Add(OnKeptPath, paths...)
	case isLast: // The entry is the target.
		reason = kept.Reason
		kept.TargetPaths = slices.Concat(paths, r.rootPaths[file])
		kept.FileIDs = append(kept.FileIDs, file)
	default: // The entry is a directory that the walker is about to enter.
		r.dirPaths = paths
		kept.FileIDs = append(kept.FileIDs, file)
	}
	r.set.Entries[Entry{Dir: r.dirID, Name: name}] |= reason
	if w.mountID == r.rootMountID {
		if r.lookedUp[w.path] == nil {
			r.lookedUp[w.path] = map[string]KeepReason{}
		}
		r.lookedUp[w.path][name] |= reason
	}
	return nil
}

// identifyEntry looks up name in the directory dirFD, whose path is dirPath. It returns the name as the
// mount table would show it, and the entry's device and inode number. The numbers are zero if the entry
// is missing, or is the root directory of a network mount, where a stat could block.
func (r *keepResolver) identifyEntry(dirFD sys.FD, dirPath, name string) (tableName string, file sys.FileID, err error) {
	t := r.walker.task
	pathFD, err := sys.OpenPath(dirFD, name)
	if isMissing(err) || sys.IsUnopenableMountRoot(dirFD, err) {
		return name, file, nil
	}
	if err != nil {
		return name, file, err
	}
	defer pathFD.Close()
	mounted, err := t.Namespace.IsMountPoint(dirFD, name)
	fstype := ""
	if mounted {
		fstype, err = kernel.FSType(t, pathFD)
	}
	if err != nil && err != sys.ErrNoMountID {
		return name, file, err
	}
	identity, err := identify(t.Namespace, pathFD, fstype, mounted)
	if err != nil {
		return name, file, err
	}
	tablePath, err := mountTablePath(t.Namespace, pathFD, path.Join(dirPath, name))
	return path.Base(tablePath), identity.id.File, err
}

// addStoredNames protects kept entries on a case-insensitive filesystem. There a lookup of "Data" finds
// an entry that getdents returns as "data", and the removal compares the names from getdents. So
// addStoredNames reads the directory at dirPath, and also keeps the stored form of each of the names.
// It deletes from names those that are stored exactly as they were looked up.
func (r *keepResolver) addStoredNames(dirPath string, names map[string]KeepReason) error {
	dirFD, err := sys.OpenPathDir(dirPath)
	if err != nil {
		return err
	}
	defer dirFD.Close()
	// Drop the names that the directory stores unchanged. On most filesystems that is all of them.
	err = forEachEntry(r.walker.task, dirFD, func(stored sys.DirEntry) bool {
		delete(names, stored.Name)
		return len(names) > 0
	})
	dirID, idErr := sys.FileAt(dirFD, "")
	failure := cmp.Or(err, idErr)
	// Find out which files the remaining names lead to.
	reasonByFile := map[sys.FileID]KeepReason{}
	for name, reason := range names {
		_, file, err := r.identifyEntry(dirFD, dirPath, name)
		reasonByFile[file] |= reason
		failure = cmp.Or(failure, err)
	}
	if failure != nil || len(names) == 0 {
		return failure
	}
	// Keep each stored entry that is one of those files. Also keep an entry whose name differs only in
	// case, because a FUSE server may give "Data" and "data" different inode numbers.
	err = forEachEntry(r.walker.task, dirFD, func(stored sys.DirEntry) bool {
		var file sys.FileID
		_, file, failure = r.identifyEntry(dirFD, dirPath, stored.Name)
		entry := Entry{Dir: dirID, Name: stored.Name}
		r.set.Entries[entry] |= reasonByFile[file]
		for name, reason := range names {
			if strings.EqualFold(name, stored.Name) {
				r.set.Entries[entry] |= reason
			}
		}
		return failure == nil
	})
	return cmp.Or(err, failure)
}
