package rootpath

import (
	"cmp"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

const maxLinks = 40 // as in the kernel

var errOutOfView = fault.New(fs.ErrInvalid, "it leads into another mount namespace, or under a mount that hides it",
	"use InNamespace for another namespace, and otherwise an absolute path that does not run through /proc")

// A walker looks a path up as the kernel would, one element at a time, and so learns its real
// path. It makes no stat: filepath.EvalSymlinks does, and hangs on a dead mount.
type walker struct {
	task *worker.Task
	// visit, if set, is called for each name that is found in dir, and for each "..".
	visit func(name string, isLink, isLast bool) error

	dir      int    // an O_PATH descriptor of the directory that it has reached
	path     string // of dir, without symlinks
	mount    uint64 // of dir, or 0 where there are no mount IDs
	followed bool   // the last element was a symlink
}

// walk goes to the directory that holds the last element of a path, and returns that element:
// "" for /. With follow, that is no symlink. If walk fails, it returns all that was left of the path.
func (w *walker) walk(absolute string, follow bool) (rest string, err error) {
	pending, links := elements(absolute), 0
	for err = w.restart(absolute); err == nil && len(pending) > 0; {
		name, isLast := pending[0], len(pending) == 1
		var text string
		switch {
		case name == "..": // w.path has no symlinks, so its parent is the kernel's too
			if err = w.note(name, false, isLast); err == nil {
				pending = append(elements(path.Dir(w.path)), pending[1:]...)
				err = w.restart(absolute)
			}
			continue
		case isLast && !follow:
			return name, nil
		}
		if text, err = w.step(absolute, name, isLast); err != nil || isLast && text == "" {
			break
		}
		pending = append(elements(text), pending[1:]...)
		if text == "" {
			continue
		}
		w.followed = w.followed || isLast
		if links++; links > maxLinks {
			return "", unix.ELOOP
		}
		if path.IsAbs(text) {
			err = w.restart(absolute)
		}
	}
	return strings.Join(pending, "/"), err
}

func elements(p string) []string {
	return slices.DeleteFunc(strings.Split(p, "/"), func(name string) bool { return name == "" || name == "." })
}

func (w *walker) restart(absolute string) error {
	slash, err := sys.OpenPath(unix.AT_FDCWD, "/")
	if err != nil {
		return err
	}
	return w.enter(absolute, slash, "/", w.task.Namespace.ID.Root.MountID)
}

// enter moves to a directory, and says which mount the walk is now asking. So a walk that repeats
// one which is blocked on a dead server waits for that, and blocks no second thread. But once
// the dead mount has been detached and a healthy one has its path, the walk goes ahead.
func (w *walker) enter(absolute string, dir int, path string, mount uint64) error {
	asksAnother := mount != w.mount || path == "/"
	w.close()
	w.dir, w.path, w.mount = dir, path, mount
	if !asksAnother {
		return w.task.Ctx.Err()
	}
	return w.task.Claim(worker.Work{Name: "look up " + absolute, ViaMountID: mount})
}

func (w *walker) close() {
	if w.path != "" {
		sys.Close(w.dir)
	}
}

// step returns the text of name if that is a symlink. If not it enters name, unless that is the last.
func (w *walker) step(absolute, name string, isLast bool) (text string, err error) {
	w.task.NoteProgress()
	if !isLast {
		next, mount, err := w.task.Namespace.OpenPathSubdir(w.dir, w.mount, name)
		if err == nil {
			return "", cmp.Or(w.note(name, false, false), w.enter(absolute, next, path.Join(w.path, name), mount))
		}
		if err != unix.ENOTDIR {
			return "", err
		}
	}
	switch text, err = w.readLink(name); {
	case err != nil:
		return "", err
	case text == "" && !isLast:
		return "", unix.ENOTDIR
	case text != "":
		err = w.checkLink(name, text)
	}
	return text, cmp.Or(err, w.note(name, text != "", isLast))
}

func (w *walker) note(name string, isLink, isLast bool) error {
	if w.visit == nil {
		return nil
	}
	return w.visit(name, isLink, isLast)
}

// readLink returns "" for anything but a symlink.
func (w *walker) readLink(name string) (string, error) {
	text, err := sys.Readlink(w.dir, name)
	if err == unix.EINVAL || sys.IsUnopenableMountRoot(w.dir, err) {
		return "", nil
	}
	return text, err
}

// checkLink is for the links in /proc, which the kernel does not follow by their text:
// /proc/1/root reads "/", and leads into another mount namespace.
func (w *walker) checkLink(name, text string) error {
	if w.mount == 0 {
		return nil
	}
	if fstype, err := kernel.FSType(w.task, w.dir); fstype != "proc" {
		return err
	}
	if !path.IsAbs(text) {
		text = path.Join(w.path, text)
	}
	return leadsThere(w.task.Namespace, text, func() (int, error) { return sys.Open(w.dir, name, unix.O_PATH) })
}

// leadsThere checks that the path which the kernel gives for a file leads to the file's own mount.
func leadsThere(view *sys.Namespace, realPath string, pinFile func() (int, error)) error {
	want, err := view.MountIDOf(pinFile())
	if err != nil {
		return err
	}
	got, err := view.MountIDOf(sys.OpenPathAbs(realPath))
	switch {
	case err != nil && !isMissing(err) && err != unix.ELOOP && err != unix.EACCES:
		return err
	case err != nil || got != want || strings.HasSuffix(realPath, " (deleted)"):
		return errOutOfView
	}
	return nil
}

// trueName returns the path of a pinned file as the mount table has it. That differs from the
// path that led there on a filesystem that folds case.
func trueName(view *sys.Namespace, pin int, given string) (string, error) {
	name, err := view.RealPath(pin)
	if err != nil || name == given || strings.Count(name, "/") != strings.Count(given, "/") { // such as "net:[1]"
		return given, err
	}
	// Or it has just been renamed. Then the given path no longer leads there.
	again, err := sys.OpenPathAbs(given)
	if err != nil {
		return given, unlessMissing(err)
	}
	defer sys.Close(again)
	if now, err := view.RealPath(again); err != nil || now != name {
		return given, err
	}
	return name, nil
}

func unlessMissing(err error) error {
	if isMissing(err) {
		return nil
	}
	return err
}

func isMissing(err error) bool { return err == unix.ENOENT || err == unix.ENOTDIR }
