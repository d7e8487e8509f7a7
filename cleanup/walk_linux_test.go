package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	"github.com/teardown/teardown/internal/testing/host"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// plant fills dir with a random tree, and returns every path in it.
func plant(t *testing.T, random *rand.Rand, dir string, depth int) (paths []string) {
	t.Helper()
	h.Mkdir(t, dir)
	for i := range random.IntN(6) {
		path := fmt.Sprint(dir, "/", []string{"plain", "sp ace", "new\nline", "\xff", "-rf", ".hidden", "..."}[random.IntN(7)], i)
		paths = append(paths, path)
		switch kind := random.IntN(8); {
		case kind < 3 && depth > 0:
			paths = append(paths, plant(t, random, path, depth-1)...)
		case kind == 3:
			h.Must(t, os.Symlink([]string{"..", ".", "nowhere", strings.Repeat("../", 6-depth) + "outside"}[random.IntN(4)], path))
		case kind == 4:
			h.Must(t, unix.Mkfifo(path, 0o600))
		default:
			h.Write(t, path)
		}
	}
	return paths
}

func listing(t *testing.T, dir string) (entries []string) {
	t.Helper()
	h.Must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		entries = append(entries, fmt.Sprint(strings.TrimPrefix(path, dir), entry.Type()))
		return err
	}))
	return entries
}

func TestSameResultAsRemoveAll(t *testing.T) {
	onEachKernel(t, layout(), func(t *testing.T) {
		for seed := range uint64(scaled(200)) {
			var results [2][]string
			for i, remove := range []func(string) error{os.RemoveAll, func(path string) error { return cleanup.SafeRemoveAll(t.Context(), path) }} {
				random, dir := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("/", i, "/", seed)
				h.Write(t, dir+"/outside/precious")
				targets := append(plant(t, random, dir+"/r", 5), dir+"/r", dir+"/r/", dir+"/r/missing/too")
				h.Must(t, remove(targets[len(targets)-1-min(random.IntN(len(targets)), random.IntN(len(targets)))]))
				results[i] = listing(t, dir)
			}
			if !slices.Equal(results[0], results[1]) {
				t.Fatalf("seed %d: os.RemoveAll leaves %q, and we %q", seed, results[0], results[1])
			}
		}
	})
}

// dig makes a chain of directories with a sibling and a file on some levels, and
// leaves the working directory at its bottom.
func dig(t *testing.T, top string, levels int) {
	t.Helper()
	h.Mkdir(t, top)
	h.Must(t, os.Chdir(top))
	for level := range levels {
		h.Must(t, os.Mkdir("d", 0o755))
		if level%100 == 0 {
			h.Must(t, errors.Join(os.MkdirAll("side/way", 0o755), os.WriteFile("f", nil, 0o644)))
		}
		h.Must(t, os.Chdir("d"))
	}
}

func TestDeepTreeWithFewDescriptors(t *testing.T) {
	levels := func(t *testing.T) int {
		if strings.HasSuffix(t.Name(), "openat2") {
			return scaled(100_000)
		}
		return scaled(5_000)
	}
	onEachKernel(t, func(t *testing.T) {
		dig(t, "/r/deep", levels(t))
		for i := range 20 {
			dig(t, fmt.Sprint("/r/", i), 200)
		}
		h.Must(t, os.Chdir("/"))
	}, func(t *testing.T) {
		h.Must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: 64}))
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r"))
		h.WantGone(t, "/r")
	})
}

// Each subdirectory is deep enough to make the walker close and reopen the wide one.
func TestWideDirectoryOnDiskAndInMemory(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		for _, root := range []string{"/r", host.ScratchDir + "/r"} {
			h.Mkdir(t, root)
			for i := range scaled(20_000) {
				if path := fmt.Sprint(root, "/", strings.Repeat("n", 40), i); i%100 == 0 {
					h.Mkdir(t, path+"/a/b/c/d/e")
				} else {
					h.Must(t, unix.Mknod(path, unix.S_IFREG, 0))
				}
			}
			h.Must(t, cleanup.SafeRemoveAll(t.Context(), root))
			h.WantGone(t, root)
		}
	})
}

func TestOddListingsAndInterruptsAsRoot(t *testing.T) {
	for _, quirk := range []fusetest.Quirk{fusetest.Untyped, fusetest.Skipping, fusetest.Interrupting} {
		t.Run(string(quirk), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				fusetest.Mount(t, "/backing", "/share", quirk)
				h.Build(t, "file /outside/precious", "link /backing/r/link /outside")
				for i := range 40 {
					h.Build(t, fmt.Sprint("file /backing/r/f", i), fmt.Sprint("file /backing/r/d/e/f", i))
				}
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/share/r", cleanup.AllowNetwork(), cleanup.KeepDir()))
				h.WantEntries(t, "/backing/r")
				h.WantFiles(t, "/outside/precious")
			})
		})
	}
}

func TestThousandsOfFailuresAreCounted(t *testing.T) {
	const files = 3000
	onEachKernel(t, func(t *testing.T) {
		for i := range files {
			h.Write(t, fmt.Sprint("/r/full/", i))
		}
		h.Build(t, "dir /r/a/b/c", "dir /r/z")
	}, func(t *testing.T) {
		errs := multierr.Errors(cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.EmptyDirsOnly()))
		if len(errs) != 101 || !strings.Contains(errs[100].Error(), fmt.Sprint(files-100, " more")) {
			t.Fatalf("got %d errors, the last %v", len(errs), errs[len(errs)-1])
		}
		h.WantError(t, errs[100], unix.ENOTEMPTY)
		h.WantEntries(t, "/r", "full")
	})
}

func TestCancellationStopsTheWalk(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		for i := range 100 {
			h.Write(t, fmt.Sprint("/r/", i))
		}
		ctx, cancel := context.WithCancel(t.Context())
		h.WantError(t, cleanup.SafeRemoveAll(ctx, "/r", cleanup.OnEvent(func(cleanup.Event) { cancel() })), context.Canceled)
		if left := len(listing(t, "/r")) - 1; left < 98 {
			t.Errorf("%d files are left, want all but the one reported and one begun", left)
		}
	})
}

func TestEventsNameEveryEntryOnce(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		want := append(plant(t, rand.New(rand.NewPCG(5, 0)), "/r/a", 6), "/r/a", "/r")
		var got []string
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.OnEvent(func(e cleanup.Event) { got = append(got, e.Path) })))
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestKeep(t *testing.T) {
	onEachKernel(t, layout(
		"file /r/a/kept/f", "file /r/a/junk", "file /r/b/junk", "file /r/real/kept", "file /r/real/junk", "link /r/link real",
		"tmpfs /r/v", "file /r/v/kept", "file /r/v/foreign", "link /via /r",
	), func(t *testing.T) {
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Keep("/via/a/kept/", "r/link/kept", "/r/v/kept", "/r/b/missing")))
		h.WantFiles(t, "/r/a/kept/f", "/r/link/kept", "/r/v/foreign")
		h.WantGone(t, "/r/a/junk", "/r/b", "/r/real/junk")
		for _, outside := range []string{"a", "/r", "/r-backup/x", ""} {
			h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Keep(outside)), fs.ErrInvalid)
		}
		h.WantFiles(t, "/r/a/kept/f")
	})
}
