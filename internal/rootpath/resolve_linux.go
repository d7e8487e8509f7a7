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

// Absolute validates a path, and puts the calling thread's working directory before a relative one.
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

func resolve(ctx context.Context, pool *worker.Pool, given, absolute string, rules Rules) (Root, error) {
	if given != absolute { // a mount may have covered the working directory
		cwd, pinCwd := path.Clean(strings.TrimSuffix(absolute, given)), pool.Namespace.WorkingDirectory()
		check := func(t *worker.Task) error { return leadsThere(t.Namespace, cwd, pinCwd) }
		if err := pool.RunExclusive(ctx, worker.Work{Name: "check " + cwd}, check); err != nil {
			return Root{}, err
		}
	}
	found, a := new(Root), new(anchors)
	err := pool.Run(ctx, func(t *worker.Task) error {
		found.anchors = a
		return found.find(t, absolute, rules)
	})
	if err != nil {
		a.release()
		return Root{}, err
	}
	return *found, nil
}

// find fills the root in.
func (root *Root) find(t *worker.Task, absolute string, rules Rules) error {
	w := walker{task: t}
	defer w.close()
	name, err := w.walk(absolute, rules.Follow || path.Base(absolute) == ".")
	root.Path, root.Followed = strings.TrimSuffix(w.path, "/")+"/"+name, w.followed
	root.anchors.path = root.Path
	switch {
	case err != nil:
	case name == "":
		root.Mounted = true
	case w.mount == 0 && !t.HasCustomMounter():
		err = sys.ErrNoMountID
	default:
		err = root.inspect(&w, name, rules)
	}
	root.Missing = isMissing(err)
	if root.IsSymlink && !rules.ReportDanglingLink { // a symlink that leads nowhere is just a file
		_, endErr := w.walk(root.Path, true)
		root.IsSymlink = !isMissing(endErr) && endErr != unix.ELOOP
	}
	return unlessMissing(err)
}

// inspect looks at the walk's last element. From here on the root is this one entry, whatever
// becomes of its name.
func (root *Root) inspect(w *walker, name string, rules Rules) error {
	pin, err := sys.OpenPath(w.dir, name)
	if sys.IsUnopenableMountRoot(w.dir, err) {
		root.Mounted = true
		return root.anchor(w, name, unopened, rules)
	}
	if err != nil {
		return err
	}
	defer sys.Close(pin)
	if w.mount != 0 {
		mount, err := w.task.Namespace.MountID(pin)
		if err != nil {
			return err
		}
		root.Mounted = mount != w.mount
	}
	if !root.Mounted && !rules.LinkIsFile {
		text, err := w.readLink(name)
		if err != nil {
			return err
		}
		root.IsSymlink = text != ""
	}
	if root.Path, err = trueName(w.task.Namespace, pin, root.Path); err != nil {
		return err
	}
	return root.anchor(w, name, pin, rules)
}
