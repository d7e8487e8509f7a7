package cleanup_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// race removes /r while attack is repeated, and then again in peace. It returns how many attacks
// succeeded after the walk had removed its first entry.
func race(t *testing.T, attack func(i int) error) (hits int64) {
	t.Helper()
	var over, walking atomic.Bool
	var tries atomic.Int64
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := 0; !over.Load(); i++ {
			if midWalk := walking.Load(); attack(i) == nil && midWalk {
				hits++
			}
			tries.Add(1)
		}
	}()
	err := cleanup.SafeRemoveAll(t.Context(), "/r", atFirstRemoval("/r", func() {
		// On a busy machine the walk could end before the attacker has had a turn.
		walking.Store(true)
		for start := tries.Load(); tries.Load() <= start+victimCount; {
			runtime.Gosched()
		}
	}))
	over.Store(true)
	<-done
	if !walking.Load() {
		t.Fatalf("nothing was removed: %v", err)
	}
	if err != nil {
		h.WantError(t, err)
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r"))
	}
	h.WantGone(t, "/r")
	return hits
}

const victimCount = 8

func victims(t *testing.T) {
	t.Helper()
	for i := range victimCount {
		h.Build(t, fmt.Sprint("file /r/", i, "/sub/junk"))
	}
}

func TestRaceWithMounts(t *testing.T) {
	onEachKernel(t, layout("file /data/precious", "file /data/sub/precious"), func(t *testing.T) {
		var hits int64
		for range scaled(200) {
			victims(t)
			hits += race(t, func(i int) error {
				target := fmt.Sprint("/r/", i%victimCount)
				err := unix.Mount("/data", target, "", unix.MS_BIND, "")
				if err == nil {
					_ = unix.Unmount(target, unix.MNT_DETACH)
				}
				return err
			})
			h.WantFiles(t, "/data/precious", "/data/sub/precious")
		}
		if hits == 0 {
			t.Error("no mount arrived during a walk")
		}
	})
}

func TestRaceWithSymlinks(t *testing.T) {
	onEachKernel(t, layout("file /data/precious", "file /data/sub/precious"), func(t *testing.T) {
		var hits int64
		for range scaled(200) {
			victims(t)
			for i := range victimCount {
				h.Must(t, os.Symlink("/data", fmt.Sprint("/r/link", i)))
			}
			hits += race(t, func(i int) error {
				return unix.Renameat2(unix.AT_FDCWD, fmt.Sprint("/r/", i%victimCount), unix.AT_FDCWD, fmt.Sprint("/r/link", i%victimCount), unix.RENAME_EXCHANGE)
			})
			h.WantFiles(t, "/data/precious", "/data/sub/precious")
		}
		if hits == 0 {
			t.Error("no directory was swapped for a symlink during a walk")
		}
	})
}

// atFirstRemoval runs f once the walk has removed something below dir.
func atFirstRemoval(dir string, f func()) cleanup.Option {
	f = sync.OnceFunc(f)
	return cleanup.OnEvent(func(e cleanup.Event) {
		if strings.HasPrefix(e.Path, dir) {
			f()
		}
	})
}

// A kept sibling is the harder target, since going up from it leads to the right place.
// The link is relative, since RESOLVE_NO_XDEV stops an absolute one by itself.
func TestDirectorySwappedForASymlinkAfterItWasListed(t *testing.T) {
	for name, target := range map[string]string{"outside": "/data", "kept": "/r/kept"} {
		t.Run(name, func(t *testing.T) {
			onEachKernel(t, layout(
				"file "+target+"/precious", "link /link .."+target, "file /r/dir/junk", "file /r/1", "file /r/2", "file /r/3",
			), func(t *testing.T) {
				// A batch's files go before its directories, so the swap falls between the two.
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Keep("/r/kept"), atFirstRemoval("/r", func() {
					h.Must(t, unix.Renameat2(unix.AT_FDCWD, "/r/dir", unix.AT_FDCWD, "/link", unix.RENAME_EXCHANGE))
				})))
				h.WantFiles(t, target+"/precious", "/link/junk")
			})
		})
	}
}

func TestDirectoryMovedOutIsLeftAlone(t *testing.T) {
	const files = 500
	for name, moved := range map[string]string{"an ancestor": "/r/a/b", "the root": "/r"} {
		t.Run(name, func(t *testing.T) {
			onEachKernel(t, func(t *testing.T) {
				for i := range files {
					h.Write(t, fmt.Sprint("/r/a/b/c/", i))
				}
			}, func(t *testing.T) {
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", atFirstRemoval("/r/a/b/c", func() { h.Must(t, os.Rename(moved, "/out")) })))
				if left, _ := os.ReadDir(strings.Replace("/r/a/b/c", moved, "/out", 1)); len(left) < files-32 {
					t.Errorf("only %d of %d files are left in the moved directory", len(left), files)
				}
				h.WantGone(t, "/r")
			})
		})
	}
}

// The walker is far below the move, so it is the climb that has to notice.
func TestClimbingOutOfAMovedDirectory(t *testing.T) {
	bottom := "/r/a/b" + strings.Repeat("/d", 100)
	for name, home := range map[string]string{"outside": "/out/a", "kept": "/r/kept"} {
		t.Run(name, func(t *testing.T) {
			onEachKernel(t, layout("file "+bottom+"/1", "file "+bottom+"/2", "file "+bottom+"/3", "file "+home+"/precious"), func(t *testing.T) {
				move := atFirstRemoval(bottom, func() { h.Must(t, os.Rename("/r/a/b", home+"/b")) })
				h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/r", cleanup.Keep("/r/kept"), move))
				h.WantEntries(t, home, "b", "precious")
			})
		})
	}
}

func TestParentReplacedAfterTheRootWasResolved(t *testing.T) {
	for name, swap := range map[string]func(t *testing.T){
		"by a mount":   layout("bind /data /p"),
		"by a symlink": func(t *testing.T) { h.Must(t, os.Rename("/p", "/old")); h.Build(t, "link /p /data") },
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /p/r/junk", "file /data/r/precious")
				h.WantError(t, cleanup.SafeRemoveAll(t.Context(), "/p/r", cleanup.Guard(func(context.Context) error {
					swap(t)
					return nil
				})), unix.ESTALE)
				h.WantFiles(t, "/data/r/precious")
			})
		})
	}
}

func TestWriterThatNeverStopsEndsTheCall(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/1", "file /r/2", "file /r/3")
		// An event holds the walk back, so there is always a new file before it ends.
		n := 0
		err := cleanup.SafeRemoveAll(context.Background(), "/r", cleanup.KeepDir(), cleanup.OnEvent(func(cleanup.Event) {
			n++
			h.Write(t, fmt.Sprint("/r/new", n))
		}))
		h.WantError(t, err, unix.ENOTEMPTY)
	})
}

func TestConcurrentTeardownsOfOverlappingTrees(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Write(t, "/data/precious")
		for range scaled(20) {
			roots := []string{"/r", "/r"}
			for i := range 10 {
				pod := fmt.Sprint("/r/", i)
				h.Build(t, "bind /data "+pod+"/v", "rbind /dev "+pod+"/dev", "file "+pod+"/a/b/c/d/e/junk")
				roots = append(roots, pod, pod+"/a")
			}
			var group sync.WaitGroup
			for _, root := range roots {
				group.Add(1)
				go func() {
					defer group.Done()
					if err := cleanup.Teardown(t.Context(), root); err != nil {
						t.Error(err)
					}
				}()
			}
			group.Wait()
			h.WantGone(t, "/r")
			h.WantFiles(t, "/data/precious")
		}
	})
}
