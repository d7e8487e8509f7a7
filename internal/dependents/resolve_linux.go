package dependents

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A pathResolver works out which files are meant by the paths of overlay layers and backing files.
// The kernel shows such a path as the creator of the mount gave it. The path may contain symlinks,
// may be relative to an unknown directory, or may be a host path although this process is in a pod.
//
// Package rootpath also resolves paths, but does not fit this job. A node has thousands of these
// paths, and an unrelated mount with a hung server must not block the teardown. So a pathResolver
// calls readlink only once for each path prefix, and never on a network or FUSE mount other than "/".
type pathResolver struct {
	task   *worker.Task
	tree   *mounttree.Tree
	mounts []mounttree.Mount // the whole mount table
	err    error             // set if readlink failed because descriptors or memory ran out
	// crossedPendingUnmount is set once a path has passed through a mount that is to be unmounted.
	crossedPendingUnmount bool

	// The remaining fields are filled in by prepare, when the first path is resolved.

	// realPaths caches the results of resolve. The value is "" for a path that does not exist.
	realPaths map[string]string
	// noReadlink holds the mount points at and below which readlink is never called. Network and
	// FUSE mounts may block, autofs would mount something, and links in procfs such as
	// /proc/self/fd/3 mean something different to this process than to the creator of the mount.
	noReadlink map[string]bool
	// pendingUnmounts holds the mount points of the mounts that are to be unmounted.
	pendingUnmounts map[string]bool
	// containingMounts lists the mounts that contain a root, and all the ancestors of those mounts.
	containingMounts []*mounttree.Node
}

// prepare builds the resolver's lookup tables from the mount table and the tree.
func (r *pathResolver) prepare() {
	// resolve recurses on the text before the last slash. The entry for "" ends that recursion.
	r.realPaths = map[string]string{"": "/"}
	r.noReadlink = map[string]bool{}
	r.pendingUnmounts = map[string]bool{}
	for _, m := range r.tree.UnmountOrder {
		r.pendingUnmounts[m.Path] = true
	}
	for i := range r.mounts {
		if m := &r.mounts[i]; m.Path != "/" && (m.IsNetwork() || m.FSType == "autofs" || m.FSType == "proc") {
			r.noReadlink[m.Path] = true
		}
	}
	for _, root := range r.tree.Roots() {
		for n := root.ContainingMount; n != nil && !slices.Contains(r.containingMounts, n); n = n.Parent {
			r.containingMounts = append(r.containingMounts, n)
		}
	}
}

// entryInRoot finds the file that the given path means, as locate does. If that file lies in a root,
// entryInRoot returns the file's path starting with the root's path. Otherwise it returns "".
func (r *pathResolver) entryInRoot(given string, near ...string) string {
	if found := r.locate(given, near...); found != "" {
		return r.tree.EntryAt(found)
	}
	return ""
}

// locate tries each absolute path that the given path may mean, and returns the first that exists,
// with its symlinks resolved. It returns "" if none exists. A relative path is tried in each of the
// near directories and their ancestors, and then in each root.
func (r *pathResolver) locate(given string, near ...string) string {
	if r.realPaths == nil {
		r.prepare()
	}
	for _, candidate := range r.candidates(given, near) {
		if found := r.resolve(candidate); found != "" {
			return found
		}
	}
	return ""
}

// candidates returns the absolute paths that the given path may mean, in the order to try them.
func (r *pathResolver) candidates(given string, near []string) (paths []string) {
	switch {
	case given == "":
		return nil
	case path.IsAbs(given):
		paths = append(paths, given)
		// The path may be a host path that this process sees under another name. For example, in a
		// pod that has the host's /var/lib bound on /host/var/lib, also try /var/lib/x as
		// /host/var/lib/x.
		for _, n := range r.containingMounts {
			if mounttree.Within(given, n.FSRoot) {
				paths = append(paths, mounttree.Rebase(given, n.FSRoot, n.Path))
			}
		}
		return paths
	}
	// The path is relative to a working directory that the kernel does not record. containerd and
	// Docker use relative paths to fit many layers into the one page that mount options may fill.
	// They change to the directory that contains all the layers. That directory is also an ancestor
	// of the overlay's upper directory or of its mount point, which the caller passes in near.
	for _, nearby := range near {
		for dir := range mounttree.Upward(nearby) {
			paths = append(paths, dir+"/"+given)
		}
	}
	for _, root := range r.tree.Roots() {
		paths = append(paths, root.Path+"/"+given)
	}
	return paths
}

// resolve returns an absolute path with its symlinks resolved. It returns "" if the path does not
// exist or the task's context has ended. An element that cannot or may not be examined, such as one
// on a network mount, is assumed to exist and not to be a symlink.
func (r *pathResolver) resolve(absolute string) string {
	if found, known := r.realPaths[absolute]; known {
		return found
	}
	// Cache the path as missing while it is being resolved. If symlinks form a loop, the recursion
	// comes back to this entry and stops.
	r.realPaths[absolute] = ""
	slash := strings.LastIndexByte(absolute, '/')
	dir := r.resolve(absolute[:slash])
	if dir == "" || r.task.Ctx.Err() != nil {
		return ""
	}
	found := path.Join(dir, absolute[slash+1:])
	r.crossedPendingUnmount = r.crossedPendingUnmount || r.pendingUnmounts[found]
	if !mounttree.Nearest(r.noReadlink, found) {
		r.task.NoteProgress()
		switch target, err := sys.Readlink(unix.AT_FDCWD, found); {
		case err == nil && path.IsAbs(target):
			found = r.resolve(target)
		case err == nil:
			found = r.resolve(dir + "/" + target)
		case err == unix.ENOENT || err == unix.ENOTDIR:
			found = ""
		case sys.IsOutOfResources(err):
			r.err = err
		}
	}
	r.realPaths[absolute] = found
	return found
}
