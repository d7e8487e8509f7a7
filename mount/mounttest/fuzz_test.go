package mounttest_test

import (
	"errors"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

var namesItsLine = regexp.MustCompile(`^(read )?mountinfo:? (line \d+: \S|has no lines$)`)

// FuzzParse requires an error with its line, or a fake that works.
func FuzzParse(f *testing.F) {
	f.Add(captured)
	for _, c := range mistakes {
		f.Add(c.text)
	}
	for _, s := range shapes {
		f.Add(format(list(f, s.build(10))))
	}
	f.Fuzz(exercise)
}

// FuzzTables writes lines that are well formed, so that the time goes on how they relate.
func FuzzTables(f *testing.F) {
	f.Add([]byte{0, 0, 0, 1, 1, 1, 1, 2, 2, 1, 1, 2, 1, 5, 1, 2})
	paths := []string{"/", "/a", "/a/a", "/a/b", "/b", "/b/a", "/b/b", "/a/a/a"}
	f.Fuzz(func(t *testing.T, choices []byte) {
		var mounts []mount.Mount
		for c := range slices.Chunk(choices[:min(len(choices), 64)/4*4], 4) {
			mounts = append(mounts, mount.Mount{
				ID: uint64(len(mounts) + 1), ParentID: uint64(c[0] % 18), Path: paths[c[1]%8], FSRoot: paths[c[1]/8%8],
				FSType: "tmpfs", Minor: uint32(c[2] % 3), PeerGroup: uint64(c[3] % 4), Master: uint64(c[3] / 4 % 4),
			})
		}
		exercise(t, format(mounts))
	})
}

func exercise(t *testing.T, text string) {
	fake, err := mounttest.Parse(strings.NewReader(text))
	if err != nil {
		if !namesItsLine.MatchString(err.Error()) {
			t.Fatalf("no line in %q", err)
		}
		return
	}
	mounts := list(t, fake)
	if again := parse(t, format(mounts)); !slices.Equal(again, mounts) {
		t.Fatalf("got %v, and from that %v", mounts, again)
	}
	last := mounts[len(mounts)-1].Path
	fake.Mount(last+"/new", "tmpfs").BindRecursive(last, "/bound")
	roots := []string{"/bound"}
	for _, m := range mounts {
		if top, _, _ := strings.Cut(m.Path[1:], "/"); top != "" && !slices.Contains(roots, "/"+top) {
			roots = append(roots, "/"+top)
		}
	}
	for _, root := range roots {
		with := mount.WithMounter(fake)
		// A table that no kernel would make may have mounts that cannot go, but must not pass for clean.
		err := mount.UnmountTree(t.Context(), root, with, mount.RetryBusy(0))
		left, listErr := mount.List(t.Context(), root, with)
		if err == nil && (len(left) > 0 || listErr != nil) || err != nil && !errors.Is(err, mount.ErrMountsRemain) {
			t.Fatalf("%s: got %v, and then %v, %v", root, err, left, listErr)
		}
		mounted, askErr := mount.IsMountPoint(t.Context(), root, with)
		if err == nil && (mounted || askErr != nil && !errors.Is(askErr, fs.ErrNotExist)) {
			t.Fatalf("%s: IsMountPoint gives %v, %v after the unmount", root, mounted, askErr)
		}
	}
	_, err = mount.Refs(t.Context(), "/", mount.WithMounter(fake))
	if len(list(t, fake)) > 0 {
		h.Must(t, err)
	}
}
