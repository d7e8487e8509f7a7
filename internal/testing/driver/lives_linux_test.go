package driver_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
)

// retries is how often the kubelet makes a call before the volume counts as stuck.
const retries = 6

// The ways in which a life can go wrong.
const (
	stuck      = "stuck"
	falseNil   = "nil with a file open"
	lostMount  = "another path lost its mount"
	leftBehind = "nil with a mount left"
	notRefused = "a mount inside was not refused"
)

// A life is one volume's, from its stage to its unstage. The seed decides all of it.
type life struct {
	*rand.Rand
	t      *testing.T
	call   string
	driver *container
	story  []string

	paths    []string            // the staging path, and the targets that are still published
	open     map[string]*os.File // by target; opened on the host
	restaged bool
	wrong    string // the first thing that went wrong
}

func live(t *testing.T, seed uint64, call string) *life {
	t.Helper()
	l := &life{Rand: rand.New(rand.NewPCG(seed, 1)), t: t, call: call, paths: []string{staging}, open: map[string]*os.File{}}
	dir := kubeletDirs[l.IntN(len(kubeletDirs))]
	defer buildNode(t, dir.layout)()
	l.driver = startContainer(t, pod{Volumes: volumeSets[l.IntN(len(volumeSets))], HostPID: l.IntN(2) == 0})
	defer func() { l.driver.stop() }()
	defer l.closeFiles()
	l.tell(fmt.Sprintf("%s %+v", dir.name, l.driver.pod))

	l.driver.must("tmpfs", staging, "first")
	for pod := range 1 + l.IntN(3) {
		l.tell("publish " + target(pod))
		l.driver.must("bind", target(pod), staging)
		l.paths = append(l.paths, target(pod))
	}
	for step := range l.IntN(6) {
		l.happen(step)
	}
	for len(l.paths) > 0 && l.wrong == "" {
		if l.IntN(4) == 0 {
			l.restart()
		}
		path := staging
		if targets := l.paths[1:]; len(targets) > 0 {
			path = targets[l.IntN(len(targets))]
		}
		l.paths = slices.DeleteFunc(l.paths, func(other string) bool { return other == path })
		l.cleanUp(path)
	}
	return l
}

func (l *life) tell(line string) { l.story = append(l.story, line) }

func (l *life) restart() {
	l.tell("restart")
	l.driver.restart()
}

// happen makes one of the things happen that come between a publish and its unpublish.
func (l *life) happen(step int) {
	path := l.paths[1+l.IntN(len(l.paths)-1)]
	name := fmt.Sprint("fs", step)
	switch l.IntN(6) {
	case 0, 1:
		l.tell("publish again " + path)
		l.driver.must("bind", path, staging)
	case 2:
		l.tell("stage again")
		l.driver.must("tmpfs", staging, name)
		l.restaged = true
	case 3:
		l.tell("mount inside " + path)
		h.Must(l.t, mountFilesystem(path+"/inner", name))
	case 4:
		l.restart()
	case 5:
		if l.open[path] == nil {
			l.tell("open a file in " + path)
			file, err := os.Open(path + "/data")
			h.Must(l.t, err)
			l.open[path] = file
		}
	}
}

func (l *life) closeFiles() {
	for path, file := range l.open {
		file.Close()
		delete(l.open, path)
	}
}

func (l *life) fail(how string) {
	if l.wrong == "" {
		l.wrong = how
	}
}

// othersShow says what the paths that stay show, on the host and in the container.
func (l *life) othersShow() (seen []string) {
	for _, path := range l.paths {
		seen = append(seen, shows(path), l.driver.ask("read", path, "").Text)
	}
	return seen
}

// try makes a call once, and checks what must hold whatever its result.
func (l *life) try(call, path string) reply {
	before := l.othersShow()
	r := l.driver.ask(call, path, "")
	l.tell(call + " " + path + ": " + r.Error)
	if !slices.Equal(before, l.othersShow()) {
		l.fail(lostMount)
	}
	if r.Error == "" && !isGone(l.t, path) {
		l.fail(leftBehind)
	}
	return r
}

func (l *life) hasInner(path string) bool { return len(mountsOf(l.t, path+"/inner")) > 0 }

// cleanUp unpublishes or unstages, as the kubelet has the driver do.
func (l *life) cleanUp(path string) {
	call := l.call
	if l.hasInner(path) && call != removeMountPoint && !l.getRidOfInner(path) {
		call = removeMountPoint // the way on for a mount that a later layer hides
	}
	if file := l.open[path]; file != nil {
		l.tryInUse(call, path)
		file.Close()
		delete(l.open, path)
	}
	for range retries {
		r := l.try(call, path)
		if r.Error == "" {
			return
		}
		// The kernel refuses an unmount while a copy on another pod's target is in use. Only
		// a driver that sees the holder can know that its own target is idle.
		if call == mountUtils || r.Busy && !l.driver.pod.HostPID {
			l.closeFiles()
		}
	}
	l.fail(stuck)
}

// getRidOfInner checks that the mounts inside a target are refused, and then unmounts those
// that it can reach, as their owner would. It reports whether the life's call can go on.
func (l *life) getRidOfInner(path string) bool {
	if l.call != mountUtils {
		before := h.Mounts(l.t, arena)
		if r := l.try(l.call, path); !strings.Contains(r.Error, path+"/inner") || !slices.Equal(before, h.Mounts(l.t, arena)) {
			l.fail(notRefused)
		}
	}
	for unix.Unmount(path+"/inner", 0) == nil {
		l.tell("unmount inside " + path)
	}
	if l.call == mountUtils {
		// It takes the layers off one by one, so that the owner can reach the hidden ones.
		for tries := 0; tries < retries && l.hasInner(path); tries++ {
			l.try(l.call, path)
			for unix.Unmount(path+"/inner", 0) == nil {
				l.tell("unmount inside " + path)
			}
		}
		return true
	}
	return !l.hasInner(path)
}

// tryInUse tries twice, since the first failure may have changed what the second call sees.
func (l *life) tryInUse(call, path string) {
	// In these cases no unmount can take the host's copy and spare the other paths. The
	// rmdir does, and a holder in another PID namespace cannot be seen.
	canTell := l.driver.pod.HostPID || !l.restaged && !l.hasInner(path)
	for range 2 {
		if r := l.try(call, path); r.Error == "" && canTell {
			l.fail(falseNil)
		}
	}
}

// eachBatch runs batches of lives side by side, each on a host of its own, since most of
// their time is spent waiting for a busy mount.
func eachBatch(t *testing.T, test func(t *testing.T, seeds []uint64)) {
	t.Helper()
	const batches = 4
	lives := layouts.Count(100)
	if testing.Short() {
		lives = 8
	}
	var running sync.WaitGroup
	for batch := range batches {
		var seeds []uint64
		for seed := batch; seed < lives; seed += batches {
			seeds = append(seeds, uint64(seed))
		}
		running.Add(1)
		go func() {
			defer running.Done()
			t.Run(fmt.Sprint(batch), func(t *testing.T) { h.Run(t, func(t *testing.T) { test(t, seeds) }) })
		}()
	}
	running.Wait()
}

func TestEveryLifeOfAVolumeGoesRight(t *testing.T) {
	for _, call := range []string{dropIn, dropInWithForce, dropInOwnMounter, removeMountPoint} {
		t.Run(call, func(t *testing.T) {
			if !testing.Short() { // in an emulated guest each would slow the other down too far
				t.Parallel()
			}
			eachBatch(t, func(t *testing.T, seeds []uint64) {
				for _, seed := range seeds {
					if l := live(t, seed, call); l.wrong != "" {
						t.Errorf("seed %d: %s:\n%s", seed, l.wrong, strings.Join(l.story, "\n"))
					}
				}
			})
		})
	}
}

// The control shows that the judge can tell right from wrong.
func TestMountUtilsLosesOtherPathsMountsInSomeLives(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		lives, results := layouts.Count(100), map[string]int{}
		for seed := range uint64(lives) {
			results[live(t, seed, mountUtils).wrong]++
			if testing.Short() && results[""] > 0 && results[lostMount] > 0 {
				break
			}
		}
		t.Log("right:", results[""], "of", lives, results)
		if results[""] == 0 || results[lostMount] == 0 {
			t.Error("the control is to get some lives right, and to lose a mount in others")
		}
	})
}
