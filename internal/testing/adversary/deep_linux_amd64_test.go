package adversary_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// On a bind of a subdirectory, the kernel checks after each ".." that it is still inside the mount,
// by visiting every level above. So a walk that climbs by ".." makes few system calls and still takes
// quadratic time. The test counts both the calls and those visits.
func TestDeepTreeOnABindIsRemovedWithLinearWork(t *testing.T) {
	const (
		callsPerLevel  = 40
		visitsPerLevel = 1000 // ".." from every level would average half the depth
	)
	levels := 30_000
	if testing.Short() {
		levels = 300 // which checks only the calls
	}
	h.Run(t, func(t *testing.T) {
		depths := dig(t, "/disk/p/r", levels)
		h.Build(t, "bind /disk/p "+parent)
		keepToOneCPU(t, 0)
		tr := startVictim(t, "native")

		calls, visits := 0, 0
		result, _ := tr.call(order{Scenario: "SafeRemoveAll"}, func(s step) {
			calls++
			if s.name == "statx" || s.name == "fstatat" || s.name == "name_to_handle_at" {
				s.path = tr.readString(s.thread, s.args[1])
			}
			if ups := strings.Count(s.path, ".."); ups > 0 {
				var dir unix.Stat_t
				h.Must(t, unix.Stat(fmt.Sprint("/proc/", s.thread, "/fd/", s.args[0]), &dir))
				visits += ups * depths[dir.Ino]
			}
			if calls > callsPerLevel*levels || visits > visitsPerLevel*levels {
				t.Fatalf("%d levels have taken %d system calls so far, and %d visits for \"..\"", levels, calls, visits)
			}
		})
		t.Logf("%d levels took %d system calls, and %d visits for \"..\"", levels, calls, visits)
		if result.Error != "" || result.Leaked != "" {
			t.Errorf("got the error %q, and leaked %q", result.Error, result.Leaked)
		}
		if calls < levels {
			t.Errorf("the tracer saw only %d system calls", calls)
		}
		h.WantEntries(t, "/disk/p")
	})
}

// dig makes a chain of directories below top, and returns their depths by inode number.
func dig(t *testing.T, top string, levels int) map[uint64]int {
	t.Helper()
	h.Mkdir(t, top)
	h.Must(t, os.Chdir(top))
	depths := map[uint64]int{}
	for level := range levels {
		var dir unix.Stat_t
		h.Must(t, os.Mkdir("d", 0o755))
		h.Must(t, os.Chdir("d"))
		h.Must(t, unix.Stat(".", &dir))
		depths[dir.Ino] = level + 1
	}
	h.Must(t, os.Chdir("/"))
	return depths
}
