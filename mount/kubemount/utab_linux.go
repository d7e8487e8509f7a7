package kubemount

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// The mount program notes the options that the kernel does not know, such as _netdev, in a
// file with one line for each mount. The umount program takes the line out again:
//
//	SRC=/dev/sdb TARGET=/var/lib/kubelet/a\040b ROOT=/ OPTS=_netdev

// updateUtab takes out the target's lines if nothing is mounted there any more. As with umount, a
// file that cannot be written fails no call: the mount has gone, and a retry would not help.
func updateUtab(pool *worker.Pool, target string) {
	utab := cmp.Or(os.Getenv("LIBMOUNT_UTAB"), "/run/mount/utab")
	_ = pool.RunExclusive(context.Background(), worker.Work{Name: "update utab for " + target}, func(t *worker.Task) error {
		if _, found := utabWithout(utab, target); !found {
			return nil
		}
		// libmount locks this file, since it replaces the other.
		lock, err := os.OpenFile(utab+".lock", os.O_RDWR|os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		defer lock.Close()
		if err := sys.Retry(func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX) }); err != nil {
			return err
		}
		// Asked under the lock, so that the line of a mount that has just been made stays.
		if mounted, err := isMountPoint(t, target); mounted || err != nil {
			return err
		}
		if rest, found := utabWithout(utab, target); found && t.Ctx.Err() == nil {
			return replaceFile(utab, rest)
		}
		return nil
	})
}

// utabWithout returns the text of the file without the target's lines, and whether it has any.
func utabWithout(utab, target string) (rest string, found bool) {
	text, err := os.ReadFile(utab)
	if err != nil {
		return "", false
	}
	isTarget := func(field string) bool { return mounttree.Unescape(field) == "TARGET="+target }
	var kept strings.Builder
	for line := range strings.Lines(string(text)) {
		if !slices.ContainsFunc(strings.Split(strings.TrimSuffix(line, "\n"), " "), isTarget) {
			kept.WriteString(line)
		}
	}
	return kept.String(), kept.Len() < len(text)
}

// isMountPoint asks the mount nothing.
func isMountPoint(t *worker.Task, path string) (mounted bool, err error) {
	dir, name, err := sys.OpenPathParent(path)
	if err == nil {
		defer sys.Close(dir)
		mounted, err = t.Namespace.IsMountPoint(dir, name)
	}
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return mounted, err
}

// replaceFile renames a new file into place, because libmount reads without the lock.
func replaceFile(path, text string) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.WriteString(text)
	if err := errors.Join(err, file.Chmod(0o644), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
