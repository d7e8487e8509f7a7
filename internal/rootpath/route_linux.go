package rootpath

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A tracer looks kept paths up one element at a time, and notes what they need.
type tracer struct {
	task  *worker.Task
	root  string
	top   sys.Identity // of the root's directory
	route *Route
	// asked holds, for each directory in the root, the names that were found in it.
	asked map[string]map[string]Need
}

func trace(t *worker.Task, root Root, paths []string, route *Route) error {
	tr := tracer{task: t, root: root.Path, route: route, asked: map[string]map[string]Need{}}
	parent, name := mounttree.Split(root.Path)
	dir, err := sys.PinDir(parent)
	if err == nil {
		if name != "" {
			tr.top, err = tr.identifyAt(dir, name)
		}
		sys.Close(dir)
	}
	if unlessMissing(err) != nil {
		return err
	}
	for _, absolute := range paths {
		if err := tr.follow(absolute); err != nil {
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

// identifyAt gives no more than the mount for the root of one that may be dead.
func (tr *tracer) identifyAt(dir int, name string) (id sys.Identity, err error) {
	view := tr.task.View
	mounted, err := view.IsMountPoint(dir, name)
	if err != nil && err != sys.ErrNoMountID {
		return id, err
	}
	if !mounted {
		return view.Identify(dir, name)
	}
	pin, err := sys.Pin(dir, name)
	if sys.RootRefuses(dir, err) {
		return id, nil
	} else if err != nil {
		return id, err
	}
	defer sys.Close(pin)
	taken, err := mountAnchor(tr.task, pin)
	if err != nil {
		return id, err
	}
	return taken.Identity, nil
}

// A place is a directory on the way: at is its real path, and named the same by the
// root's path, where the way has come to the root by another.
type place struct{ at, named string }

func (p place) join(name string) place { return place{path.Join(p.at, name), path.Join(p.named, name)} }

func (tr *tracer) follow(absolute string) error {
	here, pending, last := place{"/", "/"}, elements(absolute), sys.Identity{}
	for links := 0; len(pending) > 0 && links <= maxLinks; {
		name := pending[0]
		if pending = pending[1:]; name == ".." {
			tr.note(here.named + "/.") // it has to be there, but may be empty
			if here, last = here.join(name), (sys.Identity{}); !mounttree.Within(here.named, tr.root) {
				here.named = here.at
			}
			continue
		}
		next, id, target, err := tr.step(here, name, len(pending) == 0)
		switch {
		case isMissing(err):
			if !slices.Contains(pending, "..") {
				tr.note(path.Join(here.named, name, strings.Join(pending, "/")))
			}
			return nil
		case err != nil:
			return err
		case target == "":
			here, last = next, id
		default:
			tr.note(next.named)
			if links, pending = links+1, append(elements(target), pending...); path.IsAbs(target) {
				here = place{"/", "/"}
			}
			last = sys.Identity{}
		}
	}
	if len(pending) == 0 {
		if tr.note(here.named); last.File != tr.top.File && last.File != (sys.FileID{}) {
			tr.route.Ends[last.File] = true
		}
	}
	return nil
}

// step looks one name up, and returns its text as well if it is a symlink.
func (tr *tracer) step(here place, name string, isLast bool) (next place, id sys.Identity, target string, err error) {
	dir, err := sys.PinDir(here.at)
	if err != nil {
		return next, id, "", err
	}
	defer sys.Close(dir)
	if id, err = tr.identifyAt(dir, name); err != nil {
		return next, id, "", err
	}
	dirID, err := tr.task.View.Identify(dir, "")
	if err != nil {
		return next, id, "", err
	}
	if id.Mount == dirID.Mount { // a mount's root is never a symlink, and may be dead
		if target, err = readLinkIfAny(dir, name); err != nil {
			return next, id, "", err
		}
	}
	need := Passage
	if isLast || target != "" {
		need = Whole
	}
	tr.route.need(Entry{dirID.File, name}, need)
	if dirID.Mount == tr.top.Mount && mounttree.Within(here.named, tr.root) {
		if tr.asked[here.at] == nil {
			tr.asked[here.at] = map[string]Need{}
		}
		tr.asked[here.at][name] = max(tr.asked[here.at][name], need)
	}
	spelled, err := tr.spell(dir, name, path.Join(here.at, name))
	if next = here.join(path.Base(spelled)); id.File == tr.top.File && id.File != (sys.FileID{}) {
		next.named = tr.root
	}
	return next, id, target, err
}

func (tr *tracer) spell(dir int, name, given string) (string, error) {
	pin, err := sys.Pin(dir, name)
	if sys.RootRefuses(dir, err) {
		return given, nil
	} else if err != nil {
		return given, err
	}
	defer sys.Close(pin)
	return spellingOf(tr.task.View, pin, given)
}

func (tr *tracer) note(named string) {
	if named != tr.root && mounttree.Within(named, tr.root) {
		tr.route.Paths = append(tr.route.Paths, named)
	}
}

// addListedNames is for a filesystem that folds case. It finds "Data" when asked for
// that, but lists it as "data", and the listing is what a removal goes by.
func (tr *tracer) addListedNames(dirPath string, names map[string]Need) error {
	dir, err := sys.PinDir(dirPath)
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	err = list(tr.task, dir, func(listed sys.Entry) (bool, error) {
		delete(names, listed.Name)
		return len(names) > 0, nil
	})
	if err != nil || len(names) == 0 {
		return err
	}
	dirID, err := sys.FileAt(dir, "")
	if err != nil {
		return err
	}
	unlisted := map[sys.Identity]Need{}
	for name, need := range names {
		id, err := tr.identifyAt(dir, name)
		if err != nil && !isMissing(err) {
			return err
		}
		unlisted[id] = max(unlisted[id], need)
	}
	return list(tr.task, dir, func(entry sys.Entry) (bool, error) {
		listed := entry.Name
		id, err := tr.identifyAt(dir, listed)
		if isMissing(err) {
			return true, nil
		}
		tr.route.need(Entry{dirID, listed}, unlisted[id])
		for name, need := range names {
			if strings.EqualFold(name, listed) { // FUSE may give each spelling an inode number of its own
				tr.route.need(Entry{dirID, listed}, need)
			}
		}
		return true, err
	})
}
