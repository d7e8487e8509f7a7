package utab

import (
	"cmp"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Forget removes the lines of the targets that wasUnmounted accepts, unless they are mount points by now.
// It ignores all errors: the unmount itself has succeeded, and a retry would not help.
func Forget(t *worker.Task, wasUnmounted func(target string) bool) {
	path := cmp.Or(os.Getenv("LIBMOUNT_UTAB"), "/run/mount/utab")
	if _, found := readWithout(path, wasUnmounted); !found {
		return
	}
	_ = sys.RewriteUtab(path, func() (string, bool) {
		// Check for a mount only while holding the lock. Otherwise mount could mount the target again and
		// add its line right after the check, and that new line would be removed.
		rest, found := readWithout(path, func(target string) bool { return wasUnmounted(target) && isVacant(t, target) })
		return rest, found && t.Ctx.Err() == nil
	})
}

// readWithout returns the text of the file at path without the lines whose targets are stale. found
// reports whether there were any such lines, and is false if the file cannot be read.
func readWithout(path string, isStale func(target string) bool) (rest string, found bool) {
	text, err := os.ReadFile(path)
	var kept strings.Builder
	for line := range strings.Lines(string(text)) {
		_, target, _ := strings.Cut(" "+strings.TrimSuffix(line, "\n"), " TARGET=")
		if target, _, _ = strings.Cut(target, " "); target == "" || !isStale(mounttree.Unescape(target)) {
			kept.WriteString(line)
		}
	}
	return kept.String(), err == nil && kept.Len() < len(text)
}

// isVacant reports whether path is missing or is known to be no mount point. It sends no request to a
// filesystem that is mounted there, which may be hung.
func isVacant(t *worker.Task, path string) bool {
	t.NoteProgress()
	dir, name, err := sys.OpenPathParent(path)
	mounted := false
	if err == nil {
		mounted, err = t.Namespace.IsMountPoint(dir, name)
		dir.Close()
	}
	return err == unix.ENOENT || err == nil && !mounted
}
