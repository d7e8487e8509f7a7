package rootpath

import (
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

const maxLinks = 40 // as in the kernel

type pinnedDir struct {
	fd   int
	path string // without symlinks; set even on failure, as far as it can be known
	id   sys.Identity
}

// pinDir opens a directory as the kernel would, and works out its real path.
// filepath.EvalSymlinks would stat every element, and hang on a dead mount.
func pinDir(view *sys.View, absolute string) (dir pinnedDir, err error) {
	plain := true
	dir.path = path.Clean(absolute)
	if dir.fd, err = sys.PinDir(absolute); err == unix.ELOOP || isMissing(err) {
		if dir.path, err = realPath(absolute, inspect); err == nil {
			dir.fd, err = sys.PinDirFollowing(absolute)
		}
		plain = false
	}
	if err != nil {
		return dir, err
	}
	if dir.id, err = view.Identify(dir.fd, ""); err == nil && !plain {
		err = leadsTo(view, dir.path, dir.id)
	}
	if err != nil {
		sys.Close(dir.fd)
	}
	return dir, err
}

// leadsTo checks a real path against the directory that the kernel reached. They
// differ for /proc/1/root/var, whose text says /var.
func leadsTo(view *sys.View, realPath string, want sys.Identity) error {
	dir, err := sys.PinDir(realPath)
	if err != nil {
		return orOutOfView(err)
	}
	defer sys.Close(dir)
	id, err := view.Identify(dir, "")
	if err == nil && id != want {
		return errOutOfView
	}
	return err
}

// realPath replaces symlinks by their text. From the first element that is
// missing, the rest is left as it stands, ".." too.
func realPath(absolute string, inspect func(parent, name string) (isDir bool, target string, err error)) (string, error) {
	resolved, pending := "/", elements(absolute)
	for links := 0; len(pending) > 0; {
		isDir, target, err := inspect(resolved, pending[0])
		switch {
		case unlessMissing(err) != nil:
			return "", err
		case isDir:
			resolved, pending = path.Join(resolved, pending[0]), pending[1:]
			continue
		case target == "" || links == maxLinks:
			return strings.TrimSuffix(resolved, "/") + "/" + strings.Join(pending, "/"), nil
		case path.IsAbs(target):
			resolved = "/"
		}
		links++
		pending = append(elements(target), pending[1:]...)
	}
	return resolved, nil
}

func inspect(parent, name string) (isDir bool, target string, err error) {
	dir, err := sys.PinDir(parent)
	if err != nil {
		return false, "", err
	}
	defer sys.Close(dir)
	child, err := sys.Open(dir, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW)
	switch err {
	case nil:
		sys.Close(child)
		return true, "", nil
	case unix.ENOTDIR:
		target, err = readLinkIfAny(dir, name)
	}
	return false, target, err
}

func elements(p string) (names []string) {
	for name := range strings.SplitSeq(p, "/") {
		if name != "" && name != "." {
			names = append(names, name)
		}
	}
	return names
}
