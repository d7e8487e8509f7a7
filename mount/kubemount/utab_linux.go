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

// The mount program records options that the kernel does not know, such as _netdev, in
// /run/mount/utab, and the umount program removes the record again. This package unmounts without
// running umount, so it has to remove the record itself. The file has one line for each such mount:
//
//	SRC=/dev/sdb TARGET=/var/lib/kubelet/a\040b ROOT=/ OPTS=_netdev

// updateUtab removes the lines for target from utab, unless target is still a mount point. It ignores
// all errors, as umount does: the unmount itself has succeeded, and a retry would not help.
func updateUtab(pool *worker.Pool, target string) {
	utab := cmp.Or(os.Getenv("LIBMOUNT_UTAB"), "/run/mount/utab")
	_ = pool.RunExclusive(context.Background(), worker.Work{Name: "update utab for " + target}, func(t *worker.Task) error {
		if _, found := utabWithout(utab, target); !found {
			return nil
		}
		// Take the lock that libmount, the library behind mount and umount, takes. The lock is on a
		// separate file because every update replaces utab with a new file.
		lock, err := os.OpenFile(utab+".lock", os.O_RDWR|os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		defer lock.Close()
		if err := sys.Retry(func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX) }); err != nil {
			return err
		}
		// Check for a mount only while holding the lock. Otherwise mount could mount the target again and
		// add its line right after the check, and that new line would be removed.
		if mounted, err := isMountPoint(t, target); mounted || err != nil {
			return err
		}
		// Read the file again, since it may have changed before the lock was taken.
		if rest, found := utabWithout(utab, target); found && t.Ctx.Err() == nil {
			return replaceFile(utab, rest)
		}
		return nil
	})
}

// utabWithout reads the file utab and returns its text without the lines for target. found reports
// whether there were any such lines, and is false if the file cannot be read.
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

// isMountPoint reports whether the kernel has a mount on path, and returns false for a missing path. It
// sends no request to the mounted filesystem, which may be hung.
func isMountPoint(t *worker.Task, path string) (mounted bool, err error) {
	dir, name, err := sys.OpenPathParent(path)
	if err == nil {
		defer dir.Close()
		mounted, err = t.Namespace.IsMountPoint(dir, name)
	}
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return mounted, err
}

// replaceFile replaces the contents of path atomically, by renaming a new file over it. libmount reads
// utab without taking the lock, and must never see a half-written file.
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
