//go:build !linux

package remove

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// This file is the removal for unit tests on other systems than Linux. It gives the results of the Linux
// walk, but goes by path: it follows no symlink, yet is not proof against a process that races with it.
// So it runs only with fake mounters, whose mounts the caller has marked in Request.Keep.

// A step is an entry that the walk has reached, as it was found.
type step struct {
	parent *step // nil for the root
	path   string
	fs.FileInfo
}

// byPath stands for every directory in Request.Gone, whose names are then whole paths.
var byPath = sys.FileID{}

// walkRoot walks the root once.
func (r *removal) walkRoot() error {
	if !r.MountsAreFake {
		return errors.ErrUnsupported
	}
	info, err := r.Root.Stat()
	if info == nil {
		return err
	}
	above, err := os.Lstat(rootpath.Native(path.Dir(r.Root.Path)))
	if err != nil {
		return errors.Unwrap(err)
	} else if isOtherVolume(info, above) && !r.EmptyMountedRoot {
		return r.MountedRootError()
	}
	r.removeTree(&step{path: r.Root.Path, FileInfo: info})
	return nil
}

// removeTree removes s with its contents, and reports whether s has gone.
func (r *removal) removeTree(s *step) bool {
	isRoot, mark := s.parent == nil, r.Keep.OnPath(s.path)
	onlyEmptied := isRoot && r.KeepDir
	switch inUse := r.InUseElsewhere[s.path]; {
	case r.Gone.has(byPath, s.path):
		return true
	case !isRoot && mark&(rootpath.KeptWhole|rootpath.NotEntered) != 0, mark != 0 && !s.IsDir():
		r.noteKept(s.path)
		return false
	case inUse != nil && !r.DryRun && !onlyEmptied && mark == 0:
		return r.settle(s.path, inUse)
	case !isRoot && isOtherVolume(s, s.parent):
		return r.settle(s.path, r.BoundaryError())
	case !s.IsDir():
		return r.removeFile(s)
	case r.RootOnly && !onlyEmptied:
	case !r.empty(s), onlyEmptied, r.Keep.OnPath(s.path+"/.") != 0:
		return false
	case inUse != nil && !r.DryRun:
		return r.settle(s.path, inUse)
	}
	return r.delete(s)
}

// removeFile removes s, which is no directory, if the request allows that.
func (r *removal) removeFile(s *step) bool {
	switch {
	case r.RootOnly && s.Mode().IsRegular() && s.Size() > 0:
		return r.settle(s.path, ErrHasData)
	case r.EmptyDirsOnly:
		return r.settle(s.path, errIsFile)
	}
	return r.delete(s)
}

// empty removes the entries of dir, and reports whether they have all gone.
func (r *removal) empty(dir *step) bool {
	var entries []fs.DirEntry
	isEmpty := r.settle(dir.path, r.actIn(dir, func() (err error) {
		entries, err = os.ReadDir(rootpath.Native(dir.path))
		return err
	}))
	for _, entry := range entries {
		s := &step{parent: dir, path: dir.path + "/" + entry.Name()}
		err := r.actIn(dir, func() (err error) {
			s.FileInfo, err = os.Lstat(rootpath.Native(s.path))
			return err
		})
		if errors.Is(err, errChanged) {
			return r.settle(dir.path, err)
		}
		isEmpty = r.settle(s.path, err) && r.removeTree(s) && isEmpty
	}
	return isEmpty
}

// delete removes the entry s, or in a dry run only says so. It reports whether s has gone.
func (r *removal) delete(s *step) bool {
	err := r.actIn(s.parent, func() error {
		if r.DryRun {
			return nil
		}
		return sys.Remove(rootpath.Native(s.path))
	})
	if err == nil {
		r.removedAny.Store(true)
		r.Gone.add(byPath, s.path)
		r.emitAndWait(Event{Path: s.path})
	} else if errors.Is(err, fs.ErrExist) { // The directory is not empty.
		if err = errChanged; r.RootOnly {
			err = errHasFiles
		}
	}
	return r.settle(s.path, err)
}

// errChanged leaves an entry to the next round.
var errChanged = errors.New("the tree has changed")

// actIn calls act, a call of package os on the entries of dir, unless the context has ended or the path
// of dir leads elsewhere by now. With Request.Unlock, it lifts a mode of dir that is in the way.
func (r *removal) actIn(dir *step, act func() error) error {
	r.task.NoteProgress()
	for s := dir; s != nil; s = s.parent {
		if now, err := os.Lstat(rootpath.Native(s.path)); err != nil || !now.IsDir() || !os.SameFile(now, s.FileInfo) {
			return errChanged
		}
	}
	if r.task.Ctx.Err() != nil {
		return errChanged // There will be no next round.
	}
	err := act()
	if errors.Is(err, fs.ErrPermission) && r.Unlock && !r.DryRun && dir != nil && dir.Mode()&0o700 != 0o700 &&
		r.task.Ctx.Err() == nil && sys.AddOwnerRights(rootpath.Native(dir.path), dir.Mode()) == nil {
		r.removedAny.Store(true) // That is progress, which the next round uses.
		r.emitAndWait(Event{Path: dir.path, Unlocked: true})
		return errChanged
	}
	return errors.Unwrap(err) // The failure will name the path.
}

// settle deals with the result of an action on path, and reports whether the action has worked.
func (r *removal) settle(path string, err error) bool {
	if fault.IsAny(err, errChanged, fs.ErrNotExist, syscall.ENOTDIR) {
		r.treeChanged.Store(true)
	} else if err != nil {
		r.addFailure(path, err)
	}
	return err == nil
}

// emitAndWait returns once the handlers have returned, so that the next checks see what they have changed.
func (r *removal) emitAndWait(event Event) {
	if r.emit(event); r.OnEvent != nil {
		r.task.RunOnCaller(func() {})
	}
}

func (*removal) runOnDeferred(*worker.Task, []mounttree.DeferredMountPoint) error {
	return errors.ErrUnsupported
}
