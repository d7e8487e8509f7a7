package cleanup_test

import (
	"testing"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// The root of a FUSE mount is never statted, so its inode cannot show that a kept path has entered it.
func TestKeepInAnotherCaseHoldsOnAShareThatIsEmptiedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fusetest.Mount(t, "/backing", "/share", fusetest.CaseBlind)
		h.Build(t, "file /backing/file", "file /backing/junk", "file /backing/dir/sub/file", "file /backing/dir/sub/junk")
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/share", cleanup.AllowNetwork(), cleanup.EmptyMountedRoot(),
			cleanup.Keep("/share/File", "/share/Dir/sub/File")))
		h.WantFiles(t, "/backing/file", "/backing/dir/sub/file")
		h.WantGone(t, "/backing/junk", "/backing/dir/sub/junk")
	})
}

func TestKeptLinkToItsOwnDirectoryKeepsThatDirectory(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/a/precious", "link /r/a/here .", "file /r/junk")
		h.Must(t, cleanup.Teardown(t.Context(), "/r", cleanup.Keep("/r/a/here")))
		h.WantFiles(t, "/r/a/here/precious")
		h.WantGone(t, "/r/junk")
	})
}

func TestKeptPathThatIsTheRootByWayOfALinkKeepsEverything(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/precious", "link /r/top /")
		keep := cleanup.Keep("/r/top/r")
		plan, err := cleanup.Preview(t.Context(), "/r", keep)
		if err != nil || plan.Entries != 0 {
			t.Errorf("got %+v, %v", plan, err)
		}
		h.Must(t, cleanup.Teardown(t.Context(), "/r", keep))
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", keep))
		h.WantFiles(t, "/r/top/r/precious")
	})
}
