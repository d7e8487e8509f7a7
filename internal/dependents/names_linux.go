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

// names resolves the paths that the table gives for layers and backing files. They are as whoever
// made the mount spelled them: with symlinks, relative, or by the host's names in a container.
//
// A node has thousands, and none may make this call wait for another's dead server. So this is no
// job for rootpath's walker: each directory is asked once, and none on a share.
type names struct {
	task   *worker.Task
	tree   *mounttree.Tree
	mounts []mounttree.Mount
	err    error
	// passedGoing is set once a path has run through a mount that is to go.
	passedGoing bool

	realPaths map[string]string // "" for a path that leads nowhere
	unasked   map[string]bool   // mounts that may block, mount something, or answer for this process only
	going     map[string]bool   // mounts that are to be unmounted
	holders   []*mounttree.Node // the mounts that the roots lie in, at any remove
}

func (n *names) prepare() {
	n.realPaths, n.unasked, n.going = map[string]string{"": "/"}, map[string]bool{}, map[string]bool{}
	for _, m := range n.tree.UnmountOrder {
		n.going[m.Path] = true
	}
	for i := range n.mounts {
		if m := &n.mounts[i]; m.Path != "/" && (m.IsNetwork() || m.FSType == "autofs" || m.FSType == "proc") {
			n.unasked[m.Path] = true
		}
	}
	for _, root := range n.tree.Roots() {
		for holder := root.ContainingMount; holder != nil && !slices.Contains(n.holders, holder); holder = holder.Parent {
			n.holders = append(n.holders, holder)
		}
	}
}

// entry returns the entry of a root that name stands for, or "".
func (n *names) entry(name string, near ...string) string {
	if found := n.locate(name, near...); found != "" {
		return n.tree.EntryAt(found)
	}
	return ""
}

// locate returns the real path of the first thing that name may stand for, or "" if none exists.
func (n *names) locate(name string, near ...string) string {
	if n.realPaths == nil {
		n.prepare()
	}
	for _, guess := range n.guesses(name, near) {
		if found := n.resolve(guess); found != "" {
			return found
		}
	}
	return ""
}

func (n *names) guesses(name string, near []string) (guesses []string) {
	switch {
	case name == "":
		return nil
	case path.IsAbs(name):
		guesses = append(guesses, name)
		for _, holder := range n.holders { // the host's /var/lib/x is a pod's /host/var/lib/x
			if mounttree.Within(name, holder.FSRoot) {
				guesses = append(guesses, mounttree.Rebase(name, holder.FSRoot, holder.Path))
			}
		}
		return guesses
	}
	// To fit many layers in one page, containerd and Docker change to the directory that has them all.
	// The upper layer or the mount point lies in that too.
	for _, each := range near {
		for dir := range mounttree.Upward(each) {
			guesses = append(guesses, dir+"/"+name)
		}
	}
	for _, root := range n.tree.Roots() {
		guesses = append(guesses, root.Path+"/"+name)
	}
	return guesses
}

// resolve follows the symlinks in an absolute path. It returns "" if that leads nowhere.
func (n *names) resolve(absolute string) string {
	if found, known := n.realPaths[absolute]; known {
		return found
	}
	n.realPaths[absolute] = "" // which ends a loop of symlinks
	slash := strings.LastIndexByte(absolute, '/')
	dir := n.resolve(absolute[:slash])
	if dir == "" || n.task.Ctx.Err() != nil {
		return ""
	}
	found := path.Join(dir, absolute[slash+1:])
	n.passedGoing = n.passedGoing || n.going[found]
	if !mounttree.Nearest(n.unasked, found) {
		n.task.NoteProgress()
		switch text, err := sys.Readlink(unix.AT_FDCWD, found); {
		case err == nil && path.IsAbs(text):
			found = n.resolve(text)
		case err == nil:
			found = n.resolve(dir + "/" + text)
		case err == unix.ENOENT || err == unix.ENOTDIR:
			found = ""
		case sys.IsOutOfResources(err):
			n.err = err
		}
	}
	n.realPaths[absolute] = found
	return found
}
