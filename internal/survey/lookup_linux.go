package survey

// This file follows the paths that mount options and /sys show. The kernel shows such a path as
// somebody else once gave it: it may contain symlinks, be relative to an unknown directory, or belong to
// another mount namespace. So what it leads to now is a guess.
//
// Package rootpath also resolves paths, but does not fit this job. A node has thousands of these
// paths, and an unrelated mount with a hung server must not block the survey.

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// A file is what a path leads to in one view.
type file struct {
	view  *view
	path  string   // with the symlinks resolved, as far as they could be read
	links []string // the paths of those symlinks
	// stat is nil if the file could not or must not be examined. It is then assumed to exist.
	stat *unix.Stat_t
	// fence is the type of the filesystem that ended the examination, at or above the file.
	fence string
}

// hostViews returns the caller's view, and PID 1's if that is another. Most paths were given in those.
func (s *survey) hostViews() []*view { return slices.Compact([]*view{s.own, s.init}) }

// lookUp returns the file at an absolute path in v, or nil if there is none. It examines each prefix
// of a path only once.
func (s *survey) lookUp(v *view, absolute string) *file {
	if v.files == nil {
		s.prepareLookups(v)
	}
	if f, known := v.files[absolute]; known {
		return f
	}
	// Note the path as missing while it is being resolved, so that a loop of symlinks ends here.
	v.files[absolute] = nil
	slash := strings.LastIndexByte(absolute, '/')
	dir := s.lookUp(v, absolute[:slash])
	if dir == nil || s.err() != nil {
		return nil
	}
	f := s.examine(dir, absolute[slash+1:])
	v.files[absolute] = f
	return f
}

// prepareLookups sets v.fences, and begins v.files.
func (s *survey) prepareLookups(v *view) {
	v.fences = map[string]string{}
	for n := range v.Nodes() {
		// Network and FUSE mounts may block, and so may an overlay with a layer on one. autofs would
		// mount something. A link in procfs, such as /proc/self/fd/3, meant something else to its giver.
		if n.Path != "/" && (n.IsNetwork() || slices.Contains([]string{"overlay", "autofs", "proc"}, n.FSType)) {
			v.fences[n.Path] = n.FSType
		}
	}
	// lookUp recurses on the text before the last slash, and the entry for "" ends that. A container's
	// "/" is usually an overlay, so paths in a container go by the mount table alone.
	slash := &file{view: v, path: "/"}
	if v != s.own && v != s.init {
		slash.fence = "overlay"
	}
	v.files = map[string]*file{"": slash}
}

// examine returns the file that name in dir leads to, or nil if there is none.
func (s *survey) examine(dir *file, name string) *file {
	v := dir.view
	f := &file{view: v, path: path.Join(dir.path, name), links: dir.links}
	f.fence = cmp.Or(dir.fence, v.fences[f.path])
	if f.fence != "" {
		return f
	}
	st, err := sys.Lstat(s.reach(f))
	if err == unix.ENOENT || err == unix.ENOTDIR {
		return nil
	} else if s.failedOutside(err) {
		return f
	}
	if st.Mode&unix.S_IFMT != unix.S_IFLNK {
		f.stat = &st
		return f
	}
	target, err := sys.Readlink(s.reach(f))
	if s.failedOutside(err) {
		return f
	}
	if !path.IsAbs(target) {
		target = dir.path + "/" + target
	}
	found := s.lookUp(v, target)
	if found == nil {
		return nil
	}
	through := *found
	through.links = slices.Concat(dir.links, []string{f.path}, found.links)
	return &through
}

// reach returns the directory descriptor and the path by which a system call reaches f. In the caller's
// view the path is absolute, and the kernel ignores the descriptor.
func (s *survey) reach(f *file) (dir sys.FD, path string) {
	return s.task.Namespace.ProcDir(), f.view.rootLink + f.path
}

// openFile opens f with flags. It does not follow a symlink in the last element.
func (s *survey) openFile(f *file, flags int) (sys.FD, error) {
	dir, path := s.reach(f)
	return sys.Open(dir, path, flags|unix.O_NOFOLLOW)
}

// blockDevice returns the device number of f if f is the node of a block device, and otherwise 0.
func (f *file) blockDevice() uint64 {
	if f == nil || f.stat == nil || f.stat.Mode&unix.S_IFMT != unix.S_IFBLK {
		return 0
	}
	return uint64(f.stat.Rdev) //nolint:unconvert // Rdev has 32 bits on MIPS.
}
