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

// A tracer notes what a walk meets.
type tracer struct {
	walker walker
	route  *KeepSet
	roots  map[sys.FileID][]string
	// asked holds, for each directory in a root, the names that were found in it.
	asked map[string]map[string]KeepReason

	trail *KeptPath
	dir   sys.FileID // the walker's
	// here has the walker's real path, and then the same by the path of each root that it has
	// entered, by whichever name.
	here      []string
	rootMount uint64 // of the last root that it has entered
}

func (r *KeepSet) trace(t *worker.Task, roots []Root, trails []*KeptPath) error {
	tr := &tracer{route: r, roots: map[sys.FileID][]string{}, asked: map[string]map[string]KeepReason{}}
	tr.walker = walker{task: t, visit: tr.visit}
	defer tr.walker.close()
	for _, root := range roots {
		tr.roots[root.File] = append(tr.roots[root.File], root.Path)
	}
	delete(tr.roots, sys.FileID{})
	for _, trail := range trails {
		if err := tr.follow(trail); err != nil {
			return err
		}
	}
	for dir, names := range tr.asked {
		if err := tr.addListedNames(dir, names); err != nil && err != unix.EACCES && !isMissing(err) {
			return err
		}
	}
	return nil
}

func (tr *tracer) follow(trail *KeptPath) error {
	tr.trail, trail.RealPath, trail.TargetPaths = trail, "", nil
	rest, err := tr.walker.walk(trail.Absolute, true)
	switch {
	case isMissing(err) && !slices.Contains(elements(rest), ".."): // it stays if it is made during the call
		err = tr.arrive()
		trail.TargetPaths, trail.Files = tr.pathsOf(rest), append(trail.Files, sys.FileID{})
		trail.RealPath = cmp.Or(trail.RealPath, trail.TargetPaths[0])
	case err == nil && rest == "":
		trail.TargetPaths, trail.Files = []string{"/"}, nil
	case err == unix.ELOOP:
		return nil
	}
	return unlessMissing(err)
}

// arrive identifies the walker's directory.
func (tr *tracer) arrive() (err error) {
	w := &tr.walker
	if w.path == "/" {
		tr.here, tr.rootMount, tr.trail.Files = []string{"/"}, 0, nil
	}
	if tr.dir, err = sys.FileAt(w.dir, ""); err != nil && err != unix.EIO { // a shut-down XFS
		return err
	}
	if roots := tr.roots[tr.dir]; roots != nil {
		tr.here, tr.rootMount = append(tr.here, roots...), w.mount
	}
	return nil
}

func (tr *tracer) pathsOf(name string) (paths []string) {
	for _, dir := range tr.here {
		paths = append(paths, strings.TrimSuffix(dir, "/")+"/"+name)
	}
	return paths
}

// visit notes one name in the walker's directory.
func (tr *tracer) visit(name string, isLink, isLast bool) error {
	w, trail := &tr.walker, tr.trail
	if err := tr.arrive(); err != nil {
		return err
	}
	if name == ".." { // the directory has to be there, but may be emptied
		tr.route.Add(KeptWhole, tr.pathsOf(".")...)
		return nil
	}
	found, file, err := tr.identify(w.dir, w.path, name)
	if err != nil {
		return err
	}
	paths := tr.pathsOf(found)
	if isLast {
		trail.RealPath = cmp.Or(trail.RealPath, paths[0])
	}
	need := OnKeptPath
	switch {
	case isLink:
		tr.route.Add(OnKeptPath, paths...)
	case isLast:
		need, trail.TargetPaths, trail.Files = trail.Reason, slices.Concat(paths, tr.roots[file]), append(trail.Files, file)
	default:
		tr.here, trail.Files = paths, append(trail.Files, file)
	}
	tr.route.Entries[Entry{tr.dir, name}] |= need
	if w.mount == tr.rootMount {
		if tr.asked[w.path] == nil {
			tr.asked[w.path] = map[string]KeepReason{}
		}
		tr.asked[w.path][name] |= need
	}
	return nil
}

// identify returns an entry's name as the mount table would have it, and its file. The file is
// zero if the entry is missing, or is the root of a mount that may be dead.
func (tr *tracer) identify(dir int, dirPath, name string) (found string, file sys.FileID, err error) {
	t := tr.walker.task
	pin, err := sys.OpenPath(dir, name)
	if isMissing(err) || sys.IsUnopenableMountRoot(dir, err) {
		return name, file, nil
	}
	if err != nil {
		return name, file, err
	}
	defer sys.Close(pin)
	mounted, err := t.Namespace.IsMountPoint(dir, name)
	fstype := ""
	if mounted {
		fstype, err = kernel.FSType(t, pin)
	}
	if err != nil && err != sys.ErrNoMountID {
		return name, file, err
	}
	taken, err := identify(t.Namespace, pin, fstype, mounted)
	if err != nil {
		return name, file, err
	}
	found, err = trueName(t.Namespace, pin, path.Join(dirPath, name))
	return path.Base(found), taken.id.File, err
}

// addListedNames is for a filesystem that folds case. It finds "Data" when asked for
// that, but lists it as "data", and the listing is what a removal goes by.
func (tr *tracer) addListedNames(dirPath string, names map[string]KeepReason) error {
	dir, err := sys.OpenPathDir(dirPath)
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	err = list(tr.walker.task, dir, func(listed sys.DirEntry) bool {
		delete(names, listed.Name)
		return len(names) > 0
	})
	dirID, idErr := sys.FileAt(dir, "")
	failure, unlisted := cmp.Or(err, idErr), map[sys.FileID]KeepReason{}
	for name, need := range names {
		_, file, err := tr.identify(dir, dirPath, name)
		unlisted[file], failure = unlisted[file]|need, cmp.Or(failure, err)
	}
	if failure != nil || len(names) == 0 {
		return failure
	}
	err = list(tr.walker.task, dir, func(listed sys.DirEntry) bool {
		var file sys.FileID
		_, file, failure = tr.identify(dir, dirPath, listed.Name)
		tr.route.Entries[Entry{dirID, listed.Name}] |= unlisted[file]
		for name, need := range names {
			if strings.EqualFold(name, listed.Name) { // FUSE may give each spelling an inode number of its own
				tr.route.Entries[Entry{dirID, listed.Name}] |= need
			}
		}
		return failure == nil
	})
	return cmp.Or(err, failure)
}
