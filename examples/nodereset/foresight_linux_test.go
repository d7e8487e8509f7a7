package main

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A scene is a random node under /w, and the flags to reset it with.
type scene struct {
	*rand.Rand
	layout, args []string
	dirs, paths  []string // those that exist
}

func (s *scene) oneOf(list []string) string { return list[s.IntN(len(list))] }

// build makes one line of the layout. Mounts go on new directories, since a plan cannot see under one.
func (s *scene) build(t *testing.T, n int) {
	p := fmt.Sprint(s.oneOf(s.dirs), "/", n)
	line := "dir " + p
	switch kind := s.IntN(10); {
	case kind < 3:
		s.dirs = append(s.dirs, p)
	case kind < 5:
		line = "file " + p
	case kind < 6:
		line = "link " + p + " " + s.oneOf(s.paths)
	case kind < 7:
		line, s.dirs = "tmpfs "+p, append(s.dirs, p)
	default:
		line, s.dirs = s.oneOf([]string{"bind ", "bind ", "rbind "})+s.oneOf(s.dirs)+" "+p, append(s.dirs, p)
	}
	s.layout, s.paths = append(s.layout, line), append(s.paths, p)
	h.Build(t, line)
}

func newScene(t *testing.T, seed uint64) *scene {
	s := &scene{Rand: rand.New(rand.NewPCG(seed, 30)), dirs: []string{"/w/a", "/w/b", "/w/c"}, paths: []string{"/w/a", "/w/b", "/w/c"}}
	h.Build(t, "tmpfs /w", "dir /w/a", "dir /w/b", "dir /w/c")
	for n := range 3 + s.IntN(8) {
		s.build(t, n)
	}
	for i := range 1 + s.IntN(4) {
		flags := []string{"--remove", "--remove", "--empty", "--remove-if-empty", "--keep"}
		if i == 0 {
			flags = flags[:3]
		}
		s.args = append(s.args, s.oneOf(flags), s.oneOf([]string{s.oneOf(s.paths[:3]), s.oneOf(s.paths)}))
	}
	if s.IntN(8) == 0 {
		s.args = append(s.args, anyway)
	}
	return s
}

// entries has every directory entry under /w, under each path that it has. An entry is known by its directory
// and name, so that one which has two paths counts once.
func entries(t *testing.T) (byPath map[string]string) {
	byPath = map[string]string{}
	h.Must(t, filepath.WalkDir("/w", func(p string, _ fs.DirEntry, err error) error {
		byPath[p] = fmt.Sprint(identify(path.Dir(p)), path.Base(p))
		if errors.Is(err, fs.ErrNotExist) { // a bind whose source has been deleted
			return nil
		}
		return err
	}))
	return byPath
}

// check makes a dry run and a run, and returns how the two differ.
func (s *scene) check(t *testing.T) (status int, fault string) {
	before, mounts := entries(t), h.Mounts(t, "/w")
	foreseen, plan := tryJSON(t, append(s.args, "--dry-run")...)
	if len(entries(t)) != len(before) || !slices.Equal(mounts, h.Mounts(t, "/w")) {
		return foreseen, "the dry run has changed something"
	}
	status, done := tryJSON(t, s.args...)
	if status != foreseen {
		return status, fmt.Sprintf("exit status %d, then %d:\n%s\n%s", foreseen, status, plan.Summary, done.Summary)
	} else if status != 0 {
		return status, ""
	}
	var deleted, unmounted []string
	planned := 0
	for _, target := range plan.Targets {
		planned += target.Entries
		for _, p := range target.Delete {
			deleted = append(deleted, string(p))
		}
		for _, m := range target.Mounts {
			unmounted = append(unmounted, string(m.Path))
		}
	}
	if planned != done.Deleted || len(unmounted) < done.Unmounted {
		return status, fmt.Sprintf("%d entries and %d mounts were planned:\n%s", planned, len(unmounted), done.Summary)
	}
	return status, compare(before, entries(t), deleted, unmounted, slices.DeleteFunc(mounts, func(m string) bool { return slices.Contains(h.Mounts(t, m), m) }))
}

// compare checks that what was planned has gone, and that nothing else has.
func compare(before, after map[string]string, deleted, unmounted, mountsGone []string) (fault string) {
	planned := map[string]bool{}
	for p, entry := range before {
		if withinAny(p, deleted) {
			planned[entry] = true
		}
	}
	for _, p := range deleted {
		if after[p] != "" || before[p] == "" {
			return p + " was planned, and has not gone"
		}
	}
	for _, p := range unmounted {
		if !slices.Contains(mountsGone, p) {
			return "the mount on " + p + " was planned, and has not gone"
		}
	}
	for p, entry := range before {
		if after[p] == "" && !planned[entry] && !withinAny(path.Dir(p), mountsGone) {
			return p + " has gone, and was not planned"
		}
	}
	return ""
}

func TestDryRunForeseesTheRun(t *testing.T) {
	onHost(t, func(t *testing.T) {
		scenes := uint64(150)
		if testing.Short() {
			scenes = 20
		}
		if more, err := strconv.ParseUint(os.Getenv("TEARDOWN_SCENES"), 10, 64); err == nil {
			scenes = more
		}
		statuses := map[int]int{}
		for seed := range scenes {
			s := newScene(t, seed)
			status, fault := s.check(t)
			if statuses[status]++; fault != "" {
				t.Errorf("seed %d: %s\n  %s\n  %s", seed, strings.Join(s.args, " "), strings.Join(s.layout, "; "), fault)
			}
			h.Must(t, unix.Unmount("/w", unix.MNT_DETACH))
		}
		if t.Log(statuses); statuses[0] < int(scenes/2) || statuses[3] == 0 {
			t.Errorf("the scenes are too much alike: their exit statuses are %v", statuses)
		}
	})
}

func TestDryRunForeseesAMountInADirectoryThatIsNotUnmounted(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "bind /b/data /c/m")
		wantRefusal(t, []string{"--remove-if-empty", "/c", "--remove", "/b"}, "/b/data", "/c/m")
	})
}
