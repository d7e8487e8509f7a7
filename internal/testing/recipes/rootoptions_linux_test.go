package recipes

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// TestWhatBecomesOfTheRoot checks the table of options in docs/guarantees.md.
func TestWhatBecomesOfTheRoot(t *testing.T) {
	layouts := [][]string{
		{"file /state/file"},
		{"tmpfs /state", "file /state/file"},
		{"file /target/file", "link /state /target"},
	}
	teardownWith := func(opts ...cleanup.Option) func(*testing.T) error {
		return func(t *testing.T) error { return cleanup.Teardown(t.Context(), "/state", opts...) }
	}
	for name, c := range map[string]struct {
		call func(*testing.T) error
		want [3]string // of a plain directory, a mount point and a symlink
	}{
		"none":                   {teardownWith(), [3]string{"gone", "gone", "refused, link, dir, file"}},
		"KeepDir":                {teardownWith(cleanup.KeepDir()), [3]string{"dir", "dir", "refused, link, dir, file"}},
		"EmptyMountedRoot":       {teardownWith(cleanup.EmptyMountedRoot()), [3]string{"dir", "mounted, dir", "refused, link, dir, file"}},
		"EmptyIfMountedOrLinked": {teardownWith(cleanup.EmptyIfMountedOrLinked()), [3]string{"gone", "mounted, dir", "link, dir"}},
		"EmptyDirsOnly":          {teardownWith(cleanup.EmptyDirsOnly()), [3]string{"not empty, dir, file", "gone", "refused, link, dir, file"}},
		"FollowRoot":             {teardownWith(cleanup.FollowRoot()), [3]string{"gone", "gone", "link, gone"}},
		"KeepRoot": {
			func(t *testing.T) error { return mount.UnmountTree(t.Context(), "/state", mount.KeepRoot()) },
			[3]string{"dir, file", "mounted, dir, file", "refused, link, dir, file"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				for i, layout := range layouts {
					h.Build(t, layout...)
					if got := describeRoot(t, c.call(t)); got != c.want[i] {
						t.Errorf("%q: got %q, want %q", layout, got, c.want[i])
					}
					shell(t, "umount /state 2>/dev/null || true; rm -rf /state /target")
				}
			})
		})
	}
}

func describeRoot(t *testing.T, err error) string {
	var facts []string
	note := func(fact string, holds bool) {
		if holds {
			facts = append(facts, fact)
		}
	}
	_, linkErr := os.Readlink("/state")
	_, dirErr := os.Stat("/state")
	_, fileErr := os.Stat("/state/file")
	note("refused", errors.Is(err, fs.ErrInvalid))
	note("not empty", errors.Is(err, syscall.ENOTEMPTY))
	note("failed", err != nil && len(facts) == 0)
	note("link", linkErr == nil)
	note("mounted", len(h.Mounts(t, "/state")) > 0)
	note("gone", dirErr != nil)
	note("dir", dirErr == nil)
	note("file", fileErr == nil)
	return strings.Join(facts, ", ")
}
