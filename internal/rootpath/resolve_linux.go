package rootpath

import (
	"context"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Absolute validates a path and, if the path is relative, puts the calling thread's working directory
// in front of it. The result is not cleaned, because removing ".." after a symlink changes the meaning.
func Absolute(given string, rules Rules) (string, error) {
	if err := Validate(given, rules); err != nil || path.IsAbs(given) {
		return given, err
	}
	cwd, err := unix.Getwd()
	if err != nil {
		return "", fault.New(err, "the working directory has no path: "+err.Error(), "give an absolute path")
	}
	return cwd + "/" + given, nil
}

// resolve does the lookups for Resolve. They run on workers, because a lookup can block for ever on a
// hung mount. absolute is the result of Absolute for the given path.
func resolve(ctx context.Context, pool *worker.Pool, given, absolute string, rules Rules) (Root, error) {
	if given != absolute {
		// For a relative path, check that the working directory's path still leads to the working
		// directory. After "cd /a; mount /dev/sdb /a", the paths "x" and "/a/x" name different files.
		cwd := path.Clean(strings.TrimSuffix(absolute, given))
		openCwd := pool.Namespace.WorkingDirectory()
		check := func(t *worker.Task) error { return checkPathLeadsToMount(t.Namespace, cwd, openCwd) }
		if err := pool.RunExclusive(ctx, worker.Work{Name: "check " + cwd}, check); err != nil {
			return Root{}, err
		}
	}
	// If Run fails, a blocked worker may still write to root, so only known may be used afterwards.
	root := new(Root)
	known := new(identity)
	err := pool.Run(ctx, func(t *worker.Task) error {
		root.identity = known
		return root.lookUp(t, absolute, rules)
	})
	if err != nil {
		known.release()
		return Root{}, err
	}
	return *root, nil
}

// lookUp walks the absolute path and fills in the Root with what the walk finds.
func (root *Root) lookUp(t *worker.Task, absolute string, rules Rules) error {
	w := walker{task: t}
	defer w.dir.Close()
	// In "link/." the symlink is not the last element, so it is followed whatever the rules say.
	followLast := rules.Follow || path.Base(absolute) == "."
	name, err := w.walk(absolute, followLast)
	root.Path = strings.TrimSuffix(w.path, "/") + "/" + name
	root.Followed = w.followedLast
	root.identity.path = root.Path
	switch {
	case err != nil:
	case name == "": // The path leads to "/".
		root.Mounted = true
	case w.mountID == 0 && !t.HasCustomMounter():
		// Without mount IDs the library cannot tell mounts apart, so it refuses. A custom mounter is let
		// through, because it may be a fake, which needs no mount IDs.
		err = sys.ErrNoMountID
	default:
		err = root.inspectLastElement(&w, name, rules)
	}
	root.Missing = isMissing(err)
	if root.IsSymlink && !rules.ReportDanglingLink {
		// A symlink that dangles or loops counts as an ordinary file. Follow the link to find out.
		_, targetErr := w.walk(root.Path, true)
		root.IsSymlink = !isMissing(targetErr) && targetErr != unix.ELOOP
	}
	return unlessMissing(err)
}

// inspectLastElement opens the entry name in the walker's directory, finds out whether the entry is a
// mount point or a symlink, and records its identity. From then on the root is the file that was opened
// here, and never another file that later takes its name.
func (root *Root) inspectLastElement(w *walker, name string, rules Rules) error {
	pathFD, err := sys.OpenPath(w.dir, name)
	if sys.IsUnopenableMountRoot(w.dir, err) {
		// An NFSv3 mount whose export was withdrawn cannot be opened, but it can still be unmounted.
		root.Mounted = true
		return root.recordIdentity(w, name, sys.FD{}, rules)
	}
	if err != nil {
		return err
	}
	defer pathFD.Close()
	if w.mountID != 0 {
		mountID, err := w.task.Namespace.MountID(pathFD)
		if err != nil {
			return err
		}
		root.Mounted = mountID != w.mountID
	}
	if !root.Mounted && !rules.LinkIsFile {
		target, err := w.readLink(name)
		if err != nil {
			return err
		}
		root.IsSymlink = target != ""
	}
	root.Path, err = mountTablePath(w.task.Namespace, pathFD, root.Path)
	if err != nil {
		return err
	}
	return root.recordIdentity(w, name, pathFD, rules)
}
