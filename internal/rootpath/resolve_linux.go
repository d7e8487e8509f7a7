package rootpath

import (
	"cmp"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

var errOutOfView = fault.New(fs.ErrInvalid, "it leads into another mount namespace, or under a mount that hides it",
	"use InNamespace for another namespace, and otherwise an absolute path that does not run through /proc")

// prepare does on the calling thread what depends on its working directory, and nothing
// that can block.
func prepare(view *sys.View, given string, rules Rules, a *anchors) (func(*worker.Task) (Root, error), string, error) {
	if path.IsAbs(given) {
		return func(t *worker.Task) (Root, error) { return resolver{t, rules, a}.resolve(given, 0) }, given, nil
	}
	absolute, err := Absolute(given)
	if err != nil {
		return nil, "", err
	}
	pinCwd := view.WorkingDirectory()
	return func(t *worker.Task) (Root, error) {
		cwd, err := pinCwd()
		if err != nil {
			return Root{}, err
		}
		id, err := t.View.Identify(cwd, "")
		if sys.Close(cwd); err == nil {
			err = leadsTo(t.View, strings.TrimSuffix(absolute, given), id)
		}
		if err != nil {
			return Root{}, err
		}
		return resolver{t, rules, a}.resolve(absolute, 0)
	}, absolute, nil
}

// Absolute puts the calling thread's working directory before a relative path.
func Absolute(given string) (string, error) {
	if path.IsAbs(given) {
		return given, nil
	}
	cwd, err := unix.Getwd()
	if err != nil {
		return "", fault.New(err, "the working directory has no path: "+err.Error(), "give an absolute path")
	}
	return cwd + "/" + given, nil
}

type resolver struct {
	task    *worker.Task
	rules   Rules
	anchors *anchors // nil if the rules are read-only
}

func (r resolver) resolve(absolute string, links int) (Root, error) {
	parent, name := path.Split(strings.TrimRight(absolute, "/"))
	if name == "" || name == "." || name == ".." {
		return r.resolveDir(absolute, links)
	}
	dir, err := pinDir(r.task.View, parent)
	root := Root{Path: strings.TrimSuffix(dir.path, "/") + "/" + name}
	if err != nil {
		return root.missingIf(err)
	}
	defer sys.Close(dir.fd)
	if dir.id.Mount == 0 && !r.rules.Faked {
		return Root{}, sys.ErrNoMountID
	}
	// From here on the root is this one entry, whatever becomes of its name.
	pin, err := sys.Pin(dir.fd, name)
	if root.Mounted = sys.RootRefuses(dir.fd, err); root.Mounted {
		return root, r.anchor(dir, name, -1, true)
	} else if err != nil {
		return root.missingIf(err)
	}
	defer sys.Close(pin)
	if root.Mounted, err = r.isMountRoot(dir, pin); err != nil {
		return Root{}, err
	}
	if !root.Mounted && (r.rules.Follow || !r.rules.LinkAlone) {
		target, err := readLinkIfAny(dir.fd, name)
		if err != nil {
			return root.missingIf(err)
		}
		if target != "" && r.rules.Follow {
			return r.followLink(dir, name, target, links)
		}
		root.Link = target != "" && r.countsAsLink(dir.fd, name)
	}
	if root.Path, err = spellingOf(r.task.View, pin, root.Path); err != nil {
		return Root{}, err
	}
	return root, r.anchor(dir, name, pin, root.Mounted)
}

func (r resolver) isMountRoot(dir pinnedDir, pin int) (bool, error) {
	if dir.id.Mount == 0 {
		return false, nil
	}
	mount, err := r.task.View.MountID(pin)
	return mount != dir.id.Mount, err
}

// readLinkIfAny returns "" for anything but a symlink.
func readLinkIfAny(dir int, name string) (string, error) {
	target, err := sys.Readlink(dir, name)
	if err == unix.EINVAL {
		return "", nil
	}
	return target, err
}

// countsAsLink is false for a symlink that leads nowhere, which is just a file.
func (r resolver) countsAsLink(dir int, link string) bool {
	if r.rules.AnyLink {
		return true
	}
	end, err := sys.Open(dir, link, unix.O_PATH)
	if err == nil {
		sys.Close(end)
	}
	return !isMissing(err) && err != unix.ELOOP
}

// anchor notes what the root is, so that it can be told from a successor. pin is -1 for
// a mount whose root cannot be opened.
func (r resolver) anchor(dir pinnedDir, name string, pin int, mounted bool) (err error) {
	a := r.anchors
	if a == nil || dir.id.Mount == 0 {
		return nil
	}
	if a.fstype, err = kernel.FSType(r.task, dir.fd); err != nil {
		return err
	}
	if a.parent, err = a.take(r.task.View, dir.fd); err != nil {
		return err
	}
	if pin == -1 {
		return a.lookBeneath(r.task, dir.fd, name)
	}
	var self *anchor
	if mounted {
		self, err = mountAnchor(r.task, pin)
	} else {
		self, err = a.take(r.task.View, pin)
	}
	switch {
	case err != nil:
		return err
	case self.File == r.task.View.ID.Root.File: // under another name, such as a bind of it
		return ErrSlash
	case !mounted || r.rules.KeepsMount:
		a.self, a.keepsMount = self, r.rules.KeepsMount
		return nil
	}
	return a.lookBeneath(r.task, dir.fd, name)
}

func (r resolver) resolveDir(absolute string, links int) (Root, error) {
	dir, err := pinDir(r.task.View, absolute)
	if err != nil {
		return Root{Path: dir.path}.missingIf(err)
	}
	sys.Close(dir.fd)
	if dir.path == "/" {
		return Root{Path: "/", Mounted: true}, nil
	}
	return r.resolve(dir.path, links)
}

func (r resolver) followLink(dir pinnedDir, name, target string, links int) (Root, error) {
	end, err := sys.Open(dir.fd, name, unix.O_PATH)
	if err == nil {
		defer sys.Close(end)
	} else if sys.Exhausted(err) {
		return Root{}, err
	}
	if links == maxLinks {
		return Root{}, unix.ELOOP
	}
	if !path.IsAbs(target) {
		target = dir.path + "/" + target
	}
	root, resolveErr := r.resolve(target, links+1)
	root.Followed = true
	if resolveErr == nil && err == nil && dir.id.Mount != 0 {
		resolveErr = r.checkHolds(root, end)
	}
	return root, resolveErr
}

// checkHolds checks that root is on the same mount as fd. The text of a link in
// /proc need not lead where the link does.
func (r resolver) checkHolds(root Root, fd int) error {
	pin, err := sys.PinPath(root.Path)
	if err != nil {
		return orOutOfView(err)
	}
	defer sys.Close(pin)
	byText, textErr := r.task.View.MountID(pin)
	byLink, linkErr := r.task.View.MountID(fd)
	if err = cmp.Or(textErr, linkErr); err == nil && byText != byLink {
		return errOutOfView
	}
	return err
}

func orOutOfView(err error) error {
	if isMissing(err) || err == unix.ELOOP || err == unix.EACCES {
		return errOutOfView
	}
	return err
}

func unlessMissing(err error) error {
	if isMissing(err) {
		return nil
	}
	return err
}

func isMissing(err error) bool { return err == unix.ENOENT || err == unix.ENOTDIR }

func (root Root) missingIf(err error) (Root, error) {
	if root.Missing = isMissing(err); root.Missing {
		return root, nil
	}
	return Root{}, err
}
