package cleanup_test

import (
	"os"
	"strings"
	"testing"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// Neither the name that the server lists nor its inode number is that of the kept path.
func TestKeepInAnotherCaseHoldsWhereEachSpellingHasItsOwnInodeAsRoot(t *testing.T) {
	for name, keep := range map[string]string{
		"a file":                     "/File",
		"a directory":                "/DIR",
		"a file in a directory":      "/dir/File",
		"the directory above a file": "/Dir/file",
		"a file and its directory":   "/Dir/File",
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				const root, stored = "/share/r", "/backing/r"
				fusetest.Mount(t, "/backing", "/share", fusetest.CaseBlind)
				files := []string{"/junk", "/file", "/dir/file", "/dir/junk"}
				for _, file := range files {
					h.Write(t, stored+file)
				}
				given, err := os.Stat(root + keep)
				h.Must(t, err)
				listed, err := os.Stat(root + strings.ToLower(keep))
				h.Must(t, err)
				if os.SameFile(given, listed) {
					t.Fatal("the server gives both spellings one inode number")
				}

				h.Must(t, cleanup.SafeRemoveAll(t.Context(), root, cleanup.AllowNetwork(), cleanup.Keep(root+keep)))
				for _, file := range files {
					if strings.HasPrefix(file, strings.ToLower(keep)) {
						h.WantFiles(t, stored+file)
					} else {
						h.WantGone(t, stored+file)
					}
				}
			})
		})
	}
}
