package hosttest

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/moby/sys/mountinfo"
)

// fixtures are the paths at which the test has said there may be mounts.
var fixtures struct {
	sync.Mutex
	paths []string
}

// Expect declares that the test may leave mounts at or below the paths. The
// helpers that mount call it themselves.
func Expect(paths ...string) {
	fixtures.Lock()
	defer fixtures.Unlock()
	fixtures.paths = append(fixtures.paths, paths...)
}

func watchForLeaks(t *testing.T) {
	mounts, descriptors, goroutines := Table(t), Descriptors(), runtime.NumGoroutine()
	t.Cleanup(func() {
		fixtures.Lock()
		defer fixtures.Unlock()
		compareMounts(t, mounts, Table(t))
		if t.Failed() {
			return
		}
		if !await(func() bool { return runtime.NumGoroutine() <= goroutines }) {
			stacks := make([]byte, 1<<16)
			t.Errorf("leaked goroutines:\n%s", stacks[:runtime.Stack(stacks, true)])
		}
		if !await(func() bool { return len(Descriptors()) <= len(descriptors) }) {
			t.Errorf("leaked descriptors: had %q, have %q", descriptors, Descriptors())
		}
	})
}

func compareMounts(t *testing.T, before, after []*mountinfo.Info) {
	missing := map[int]string{}
	for _, m := range before {
		missing[m.ID] = m.Mountpoint
	}
	for _, m := range after {
		if missing[m.ID] == m.Mountpoint {
			delete(missing, m.ID)
		} else if !slices.ContainsFunc(fixtures.paths, func(p string) bool { return within(m.Mountpoint, p) }) {
			t.Errorf("leaked a mount at %q", m.Mountpoint)
		}
	}
	for _, path := range missing {
		t.Errorf("the host lost its mount at %q", path)
	}
}

func within(path, dir string) bool { return path == dir || strings.HasPrefix(path, dir+"/") }

// Descriptors lists what the process has open, apart from the runtime's poller.
func Descriptors() []string {
	entries, _ := os.ReadDir("/proc/self/fd")
	var open []string
	for _, entry := range entries {
		target, err := os.Readlink("/proc/self/fd/" + entry.Name())
		if !os.IsNotExist(err) && !strings.HasPrefix(target, "anon_inode:[event") {
			open = append(open, target)
		}
	}
	return open
}

// Threads counts the process's threads.
func Threads() int {
	tasks, _ := os.ReadDir("/proc/self/task")
	return len(tasks)
}
