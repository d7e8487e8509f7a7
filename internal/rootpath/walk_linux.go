package rootpath

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// maxSymlinks is how many symlinks one walk follows before it fails with ELOOP. The kernel has the same
// limit, MAXSYMLINKS in include/linux/namei.h.
const maxSymlinks = 40

// A walker looks up a path one element at a time, as the kernel would, to learn the path without
// symlinks. It uses O_PATH opens and readlink. filepath.EvalSymlinks cannot do this job, because it calls
// lstat on every element, and lstat blocks on the mount point of a dead network mount.
//
// A walker only moves down. A symlink or ".." becomes an absolute path, and the walk starts again at "/".
type walker struct {
	task       *worker.Task
	identifies bool // each step is to identify its files, which costs system calls

	work         string // the name of the work that enter claims
	dir          sys.FD // an O_PATH descriptor of the directory that the walker is in, for the owner to close
	path         string // the path of dir without symlinks
	mountID      uint64 // the ID of the mount that dir is on, or 0 if the system gives no mount IDs
	steps        []step // the lookups so far
	followedLast bool   // the walk has followed a symlink in the last element of the path
}

// A step is the lookup of one element in one directory.
type step struct {
	dirPath string
	mountID uint64 // the mount that the directory is on
	name    string
	isLast  bool     // no element was left after this one
	leadsTo string   // the absolute path that takes the place of a symlink or "..", or else ""
	missing []string // if the lookup found nothing, this element and those after it

	// The remaining fields are set only if the walker identifies.

	dir sys.FileID
	// file is zero if the entry is missing, or is the root directory of a network mount, where a stat
	// could block.
	file sys.FileID
	// tableName is the name as the mount table would show it. It is "." for "..", and the whole of
	// missing if that is set.
	tableName string
}

// walk moves the walker to the directory that contains the last element of an absolute path, and returns
// that element, or "" if the path leads to "/". If followLast is set, a symlink in the last element is
// followed too, so the returned element is not a symlink.
//
// If a lookup fails, walk returns the error with the part of the path that is still unresolved.
func (w *walker) walk(absolute string, followLast bool) (rest string, err error) {
	w.work = "look up " + absolute
	pending := splitElements(absolute)
	err = w.enterSlash()
	for symlinks := 0; err == nil && len(pending) > 0; {
		s := step{dirPath: w.path, mountID: w.mountID, name: pending[0], isLast: len(pending) == 1}
		if s.isLast && !followLast && s.name != ".." {
			break
		}
		if err = w.take(&s); isMissing(err) {
			s.missing, s.tableName = pending, strings.Join(pending, "/")
		}
		w.steps = append(w.steps, s)
		if err != nil || s.isLast && s.leadsTo == "" {
			break
		}
		pending = append(splitElements(s.leadsTo), pending[1:]...)
		if s.leadsTo == "" {
			continue
		}
		if s.name != ".." {
			w.followedLast = w.followedLast || s.isLast
			symlinks++
		}
		if symlinks > maxSymlinks {
			return "", unix.ELOOP
		}
		err = w.enterSlash()
	}
	return strings.Join(pending, "/"), err
}

// splitElements splits a path at its slashes, and drops the empty elements and ".".
func splitElements(p string) []string {
	return slices.DeleteFunc(strings.Split(p, "/"), func(name string) bool { return name == "" || name == "." })
}

// take makes the lookup s in the walker's directory. For a symlink or "..", it sets s.leadsTo and does
// not move. Otherwise it moves the walker into the entry, unless that is the last element of the path.
func (w *walker) take(s *step) error {
	w.task.NoteProgress()
	if w.identifies {
		if err := s.identify(w.task, w.dir); err != nil {
			return err
		}
	}
	if s.name == ".." {
		// w.path has no symlinks, so its parent is the directory that the kernel would reach through "..".
		s.leadsTo = path.Dir(w.path)
		return nil
	}
	if !s.isLast {
		dir, mountID, err := w.task.Namespace.OpenPathSubdir(w.dir, w.mountID, s.name)
		if err == nil {
			return w.enter(dir, path.Join(w.path, s.name), mountID)
		}
		if err != unix.ENOTDIR { // After ENOTDIR, the entry may still be a symlink to a directory.
			return err
		}
	}
	target, err := w.readLink(s.name)
	switch {
	case err != nil, target == "" && s.isLast:
		return err
	case target == "":
		return unix.ENOTDIR
	case !path.IsAbs(target):
		target = w.path + "/" + target // Cleaning it would drop a symlink that is followed by "..".
	}
	s.leadsTo = target
	return w.checkProcLink(s.name, target)
}

func (w *walker) enterSlash() error {
	dir, err := sys.OpenPath(sys.Cwd, "/")
	if err != nil {
		return err
	}
	return w.enter(dir, "/", w.task.Namespace.ID.Root.MountID)
}

// enter moves the walker to the directory dir, which has the given path and mount ID, and takes dir.
//
// On each new mount, enter claims the work "look up this path on this mount". If an earlier call is
// blocked in the same work, the claim waits for that call. So a root whose own lookup hangs blocks one
// thread, however often the call is made. With a custom mounter the claim waits only for a lookup that
// its call has given up on, so each call that overlaps the first call blocks one more thread.
//
// The claim includes the mount ID so that, once the hung mount has been detached and a healthy mount
// has taken its path, a new walk does not wait for the old one.
func (w *walker) enter(dir sys.FD, path string, mountID uint64) error {
	needsClaim := mountID != w.mountID || path == "/"
	w.dir.Close()
	w.dir, w.path, w.mountID = dir, path, mountID
	if !needsClaim {
		return w.task.Ctx.Err()
	}
	return w.task.Claim(worker.Work{Name: w.work, ViaMountID: mountID})
}

// readLink returns the target of the symlink name in the walker's directory, or "" if the entry exists
// and is not a symlink.
func (w *walker) readLink(name string) (string, error) {
	target, err := sys.Readlink(w.dir, name)
	if err == unix.EINVAL || sys.IsUnopenableMountRoot(w.dir, err) {
		return "", nil
	}
	return target, err
}

// checkProcLink returns errUnreachable if name is a symlink in /proc that leads to a different mount
// than its target text does.
//
// The walker follows a symlink by its text, but the kernel follows the "magic links" in /proc straight
// to a file (see openat2(2)). For example, /proc/1/root reads "/" even if process 1 is in another mount
// namespace. Following the text would turn /proc/1/root/data into the caller's own /data.
func (w *walker) checkProcLink(name, target string) error {
	if w.mountID == 0 {
		return nil
	}
	if fstype, err := kernel.FSType(w.task, w.dir); fstype != "proc" {
		return err
	}
	openThroughLink := func() (sys.FD, error) { return sys.Open(w.dir, name, unix.O_PATH) }
	return checkPathLeadsToMount(w.task.Namespace, path.Clean(target), openThroughLink)
}

// unlessMissing returns err, or nil if err only says that a path does not exist.
func unlessMissing(err error) error {
	if isMissing(err) {
		return nil
	}
	return err
}

// isMissing reports whether err says that a path does not exist. That includes ENOTDIR, which the kernel
// gives for "file/x".
func isMissing(err error) bool { return err == unix.ENOENT || err == unix.ENOTDIR }
