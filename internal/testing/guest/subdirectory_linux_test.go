//go:build guest

package guest_test

import (
	"slices"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestBindOfAnNFSSubdirectoryKeepsTheOriginalsInIt(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/out")
		h.Build(t, "tmpfs /out/dir/inner", "rbind /out/dir /r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/r"))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/out", "/out", "/out/dir/inner")
	})
}

func TestRefsTellNFSSubdirectoriesApart(t *testing.T) {
	eachVersion(t, func(t *testing.T, s server) {
		s.mount("/staged")
		h.Build(t, "bind /staged/dir /pod/a", "bind /staged/dir/inner /pod/sub")
		h.Bind(t, "/staged/other dir", "/pod/b", 0)
		for path, want := range map[string][]string{
			"/staged":           {"/pod/a", "/pod/sub", "/pod/b"},
			"/staged/dir":       {"/pod/a", "/pod/sub"},
			"/staged/other dir": {"/pod/b"},
			"/pod/a":            {"/pod/sub"},
			"/pod/b":            nil,
		} {
			refs, err := mount.Refs(t.Context(), path)
			var got []string
			for _, ref := range refs {
				got = append(got, ref.Path)
			}
			if err != nil || !slices.Equal(got, want) {
				t.Errorf("%s: got %q, %v, want %q", path, got, err, want)
			}
		}
	})
}
