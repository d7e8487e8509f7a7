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

// maxSymlinks is how many symlinks one walk follows before it fails with ELOOP. The kernel has the same
// limit, MAXSYMLINKS in include/linux/namei.h.
const maxSymlinks = 40

var errUnreachable = fault.New(fs.ErrInvalid, "it leads into another mount namespace, or under a mount that hides it",
	"use InNamespace for another namespace, and otherwise an absolute path that does not run through /proc")

// A walker looks up a path one element at a time, as the kernel would, to learn the path without
// symlinks. It uses O_PATH opens and readlink. filepath.EvalSymlinks cannot do this job, because it calls
// lstat on every element, and lstat blocks on the mount point of a dead network mount.
type walker struct {
	task *worker.Task
	// visit, if set, is called for each element that the walk finds, including "..", while the walker
	// is still in the directory that contains the element. An error from visit ends the walk.
	visit func(name string, isLink, isLast bool) error

	dirFD        sys.FD // an O_PATH descriptor of the directory that the walker is in
	path         string // the path of dirFD without symlinks, or "" before the first walk
	mountID      uint64 // the ID of the mount that dirFD is on, or 0 if the system gives no mount IDs
	followedLast bool   // the walk has followed a symlink in the last element of the path
}

// walk moves the walker to the directory that contains the last element of an absolute path, and returns
// that element, or "" if the path leads to "/". If followLast is set, a symlink in the last element is
// followed too, so the returned element is not a symlink.
//
// If a lookup fails, walk returns the error with the part of the path that is still unresolved.
func (w *walker) walk(absolute string, followLast bool) (rest string, err error) {
	pending := splitElements(absolute)
	symlinks := 0
	err = w.enterSlash(absolute)
	for err == nil && len(pending) > 0 {
		name := pending[0]
		isLast := len(pending) == 1
		switch {
		case name == "..":
			// Walk from "/" to the parent of w.path. Because w.path has no symlinks, that parent is
			// the directory that the kernel would reach through "..".
			if err = w.callVisit(name, false, isLast); err == nil {
				pending = append(splitElements(path.Dir(w.path)), pending[1:]...)
				err = w.enterSlash(absolute)
			}
			continue
		case isLast && !followLast:
			return name, nil
		}
		var linkTarget string
		linkTarget, err = w.step(absolute, name, isLast)
		if err != nil || isLast && linkTarget == "" {
			break
		}
		// Drop the element. If it was a symlink, the elements of the link's target take its place.
		pending = append(splitElements(linkTarget), pending[1:]...)
		if linkTarget == "" {
			continue
		}
		w.followedLast = w.followedLast || isLast
		symlinks++
		if symlinks > maxSymlinks {
			return "", unix.ELOOP
		}
		if path.IsAbs(linkTarget) {
			err = w.enterSlash(absolute)
		}
	}
	return strings.Join(pending, "/"), err
}

// splitElements splits a path at its slashes, and drops the empty elements and ".".
func splitElements(p string) []string {
	return slices.DeleteFunc(strings.Split(p, "/"), func(name string) bool { return name == "" || name == "." })
}

// enterSlash moves the walker to "/". absolute is the path that is being walked.
func (w *walker) enterSlash(absolute string) error {
	fd, err := sys.OpenPath(sys.Cwd, "/")
	if err != nil {
		return err
	}
	return w.enter(absolute, fd, "/", w.task.Namespace.ID.Root.MountID)
}

// enter moves the walker to the directory dirFD, which has the given path and mount ID, and takes
// ownership of dirFD. absolute is the path that is being walked.
//
// On each new mount, enter claims the work "look up this path on this mount". If an earlier call is
// blocked in the same work, the claim waits for that call. So a root whose own lookup hangs blocks one
// thread, however often the call is made. With a custom mounter the claim waits only for a lookup that
// its call has given up on, so each call that overlaps the first call blocks one more thread.
//
// The claim includes the mount ID so that, once the hung mount has been detached and a healthy mount
// has taken its path, a new walk does not wait for the old one.
func (w *walker) enter(absolute string, dirFD sys.FD, path string, mountID uint64) error {
	needsClaim := mountID != w.mountID || path == "/"
	w.close()
	w.dirFD = dirFD
	w.path = path
	w.mountID = mountID
	if !needsClaim {
		return w.task.Ctx.Err()
	}
	return w.task.Claim(worker.Work{Name: "look up " + absolute, ViaMountID: mountID})
}

// close closes the walker's directory, if it has entered one.
func (w *walker) close() {
	if w.path != "" {
		w.dirFD.Close()
	}
}

// step looks up the element name in the walker's directory. If name is a symlink, step returns the
// link's target and does not move. Otherwise step returns "" and, unless name is the last element of the
// path, moves the walker into the directory name.
func (w *walker) step(absolute, name string, isLast bool) (linkTarget string, err error) {
	w.task.NoteProgress()
	if !isLast {
		fd, mountID, err := w.task.Namespace.OpenPathSubdir(w.dirFD, w.mountID, name)
		if err == nil {
			// Enter the directory even if visit fails, so that the walker owns fd and closes it.
			visitErr := w.callVisit(name, false, false)
			enterErr := w.enter(absolute, fd, path.Join(w.path, name), mountID)
			return "", cmp.Or(visitErr, enterErr)
		}
		if err != unix.ENOTDIR { // After ENOTDIR, name may still be a symlink to a directory.
			return "", err
		}
	}
	linkTarget, err = w.readLink(name)
	switch {
	case err != nil:
		return "", err
	case linkTarget == "" && !isLast:
		return "", unix.ENOTDIR
	case linkTarget != "":
		err = w.checkProcLink(name, linkTarget)
	}
	return linkTarget, cmp.Or(err, w.callVisit(name, linkTarget != "", isLast))
}

func (w *walker) callVisit(name string, isLink, isLast bool) error {
	if w.visit == nil {
		return nil
	}
	return w.visit(name, isLink, isLast)
}

// readLink returns the target of the symlink name in the walker's directory, or "" if the entry exists
// and is not a symlink.
func (w *walker) readLink(name string) (string, error) {
	target, err := sys.Readlink(w.dirFD, name)
	if err == unix.EINVAL || sys.IsUnopenableMountRoot(w.dirFD, err) {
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
	if fstype, err := kernel.FSType(w.task, w.dirFD); fstype != "proc" {
		return err
	}
	if !path.IsAbs(target) {
		target = path.Join(w.path, target)
	}
	openThroughLink := func() (sys.FD, error) { return sys.Open(w.dirFD, name, unix.O_PATH) }
	return checkPathLeadsToMount(w.task.Namespace, target, openThroughLink)
}

// checkPathLeadsToMount returns errUnreachable unless reportedPath leads to the same mount as the file
// that openFile opens. reportedPath is the path that the kernel reports for that file, through getcwd or
// a link in /proc. Such a path leads elsewhere if the file is in another mount namespace or is hidden by
// a later mount, and ends in " (deleted)" if the file has been removed.
func checkPathLeadsToMount(ns *sys.Namespace, reportedPath string, openFile func() (sys.FD, error)) error {
	fileMountID, err := ns.MountIDOf(openFile())
	if err != nil {
		return err
	}
	pathMountID, err := ns.MountIDOf(sys.OpenPathAbs(reportedPath))
	switch {
	case isMissing(err), err == unix.ELOOP, err == unix.EACCES:
		return errUnreachable
	case err != nil:
		return err
	case pathMountID != fileMountID, strings.HasSuffix(reportedPath, " (deleted)"):
		return errUnreachable
	}
	return nil
}

// mountTablePath returns the path of pathFD as the mount table would show it. openedPath is the path by
// which pathFD was opened. The two differ on a case-insensitive filesystem, where opening /mnt/DATA can
// give a file that the kernel calls /mnt/data. In any doubt, mountTablePath returns openedPath.
func mountTablePath(ns *sys.Namespace, pathFD sys.FD, openedPath string) (string, error) {
	kernelPath, err := ns.RealPath(pathFD)
	if err != nil || kernelPath == openedPath {
		return openedPath, err
	}
	// A different number of elements is no mere difference in case. For example, the kernel can name a
	// namespace file "net:[1]".
	if strings.Count(kernelPath, "/") != strings.Count(openedPath, "/") {
		return openedPath, nil
	}
	// The two paths also differ if the file has just been renamed. Rule that out by opening openedPath
	// again and checking that the kernel reports the same path.
	reopenedFD, err := sys.OpenPathAbs(openedPath)
	if err != nil {
		return openedPath, unlessMissing(err)
	}
	defer reopenedFD.Close()
	if again, err := ns.RealPath(reopenedFD); err != nil || again != kernelPath {
		return openedPath, err
	}
	return kernelPath, nil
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
