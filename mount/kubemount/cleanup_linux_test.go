package kubemount_test

import (
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

func realMounter() mountutils.MounterForceUnmounter {
	return mountutils.NewWithoutSystemd("").(mountutils.MounterForceUnmounter)
}

// A driver's own mounter wraps the real one, and so runs umount.
type driversMounter struct {
	mountutils.MounterForceUnmounter
}

// eachCleanup runs a test for each way to clean up for real. mount-utils' own mounter finds no program.
func eachCleanup(t *testing.T, test func(t *testing.T, clean func(path string) error)) {
	t.Helper()
	for name, clean := range map[string]func(string, mountutils.MounterForceUnmounter) error{
		"bare": func(path string, m mountutils.MounterForceUnmounter) error {
			return kubemount.CleanupMountPoint(path, m, false)
		},
		"inside SafeFormatAndMount": func(path string, m mountutils.MounterForceUnmounter) error {
			return kubemount.CleanupMountPoint(path, &mountutils.SafeFormatAndMount{Interface: m}, true)
		},
		"with force": func(path string, m mountutils.MounterForceUnmounter) error {
			return kubemount.CleanupMountWithForce(path, m, true, time.Second)
		},
		"a driver's": func(path string, m mountutils.MounterForceUnmounter) error {
			return kubemount.CleanupMountPoint(path, driversMounter{m}, true)
		},
		"a driver's with force": func(path string, m mountutils.MounterForceUnmounter) error {
			return kubemount.CleanupMountWithForce(path, driversMounter{m}, false, time.Minute)
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				m := realMounter()
				test(t, func(path string) error {
					if !strings.HasPrefix(name, "a driver's") {
						defer os.Setenv("PATH", os.Getenv("PATH"))
						os.Setenv("PATH", "")
					}
					return clean(path, m)
				})
			})
		})
	}
}

func TestCleanupTakesAllLayersAndSparesTheHost(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "tmpfs /k/stack", "tmpfs /k/stack", "file /data/precious", "bind /data /k/stack", "bind /data /k/same-disk", "bind /data/precious /k/block",
			"bind /source /k/subpath", "tmpfs /source", "dir /k/never-mounted")
		for _, name := range []string{"stack", "same-disk/", "block", "subpath", "never-mounted", "missing", "missing/below"} {
			h.Must(t, clean("/k/"+name))
		}
		h.WantEntries(t, "/k")
		h.WantFiles(t, "/data/precious")
		h.WantMounts(t, "/source", "/source")
	})
}

func TestCleanupNeverRecurses(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "file /k/target/written-while-unmounted", "tmpfs /k/target", "tmpfs /k/pod/volume")
		err := clean("/k/target")
		h.WantError(t, err, unix.ENOTEMPTY)
		h.WantText(t, err, "directory not empty", "may be the only copy")
		h.WantError(t, clean("/k/pod"))
		h.WantFiles(t, "/k/target/written-while-unmounted")
		h.WantMounts(t, "/k", "/k/pod/volume")
	})
}

func TestCleanupNeverDeletesAFileThatHasData(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "file /k/plain", "file /k/block", "bind /dev/null /k/block")
		for range 2 { // the retry finds nothing mounted
			h.WantError(t, clean("/k/plain"), unix.ENOTEMPTY)
			h.WantError(t, clean("/k/block"), unix.ENOTEMPTY)
		}
		h.WantFiles(t, "/k/plain", "/k/block")
	})
}

func TestCleanupLeavesNoLineInUtabAsRoot(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.NeedRoot(t, "libmount's utab")
		h.Build(t, "file /k/written/f", "link /k/link linked")
		for _, path := range []string{"/k/a b", "/k/a b", "/k/a", "/k/written", "/k/linked", "/k/nest", "/k/nest/inner"} {
			h.Mkdir(t, path)
			h.Expect(path)
			h.RunProgram(t, "mount", "-t", "tmpfs", "-o", "_netdev", "tmpfs", path)
		}
		h.Must(t, errors.Join(clean("/k/a b"), clean("/k/link")))
		h.WantError(t, clean("/k/written"), unix.ENOTEMPTY)
		h.WantError(t, clean("/k/nest"), unix.EBUSY)
		utab, err := os.ReadFile("/run/mount/utab")
		h.Must(t, err)
		if got := regexp.MustCompile(`TARGET=\S+`).FindAllString(string(utab), -1); !slices.Equal(got, []string{"TARGET=/k/a", "TARGET=/k/nest", "TARGET=/k/nest/inner"}) {
			t.Errorf("utab has:\n%s", utab)
		}
	})
}

func TestCleanupOfALinkIntoAHungNetworkMountReturnsAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		m, server := realMounter(), fusetest.Mount(t, "/backing", "/share")
		h.Build(t, "dir /share/dir", "link /k/deep /share/dir", "link /k/top /share")
		server.Stall()
		threads := h.Threads()
		for i := range 30 {
			for _, mounter := range []mountutils.MounterForceUnmounter{m, driversMounter{m}} {
				h.WantError(t, kubemount.CleanupMountWithForce("/k/deep", mounter, i%2 == 0, time.Duration(i)), mount.ErrInFlight)
			}
		}
		if grown := h.Threads() - threads; grown > 10 {
			t.Errorf("%d more threads", grown)
		}
		h.Must(t, kubemount.CleanupMountWithForce("/k/top", m, true, time.Second))
		h.WantEntries(t, "/k", "deep")
	})
}

func TestCleanupGivesARelativePathItsCallersDirectory(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "dir /k/plain", "dir /plain", "tmpfs /k/linked", "link /k/link linked", "link /link nowhere")
		h.OnOwnThread(t, func() { h.Must(t, errors.Join(unix.Chdir("/k"), clean("plain"), clean("link"))) })
		h.WantEntries(t, "/k", "linked")
		h.Must(t, errors.Join(os.Remove("/plain"), os.Remove("/link")))
	})
}

func TestCleanupOfASymlinkIsAsInMountUtils(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "tmpfs /w/mounted", "link /w/a mounted", "dir /w/plain", "link /w/b plain", "link /w/dangling nowhere",
			"file /w/file", "bind /w/file /w/block", "link /w/c block")
		h.Must(t, errors.Join(clean("/w/a"), clean("/w/b"), clean("/w/c"), clean("/w/dangling")))
		h.WantEntries(t, "/w", "mounted", "plain", "dangling", "file", "block")
		h.WantMounts(t, "/w")
	})
}

func TestCleanupNamesHoldersAndNeverForcesWhatIsBusyAsRoot(t *testing.T) {
	eachCleanup(t, func(t *testing.T, clean func(string) error) {
		h.Build(t, "file /backing/f")
		fusetest.Mount(t, "/backing", "/k/target")
		h.Hold(t, "/k/target/f")
		err := clean("/k/target")
		h.WantError(t, err, unix.EBUSY, mount.ErrMountsRemain)
		if failure := h.WantFailures(t, err, "/k/target")[0]; len(failure.Holders) != 1 || failure.Hint != "stop what uses it" || failure.Remedies != nil {
			t.Errorf("got %v", err)
		}
		h.WantFiles(t, "/k/target/f")
	})
}

func TestCleanupOfDeadAndHungMountsAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		m := realMounter()
		fusetest.Mount(t, "/backing", "/k/dead").Kill()
		fusetest.Mount(t, "/backing", "/k/hung").Stall()
		fusetest.Mount(t, "/backing", "/k/linked").Stall()
		h.Build(t, "link /k/link linked")
		for _, path := range []string{"/k/dead", "/k/hung", "/k/link"} {
			h.Must(t, kubemount.CleanupMountPoint(path, m, true))
		}
		h.WantEntries(t, "/k", "linked")
	})
}

func TestForceComesAfterTheTimeoutAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const timeout = 1200 * time.Millisecond
		m, server := realMounter(), fusetest.Mount(t, "/backing", "/k/target")
		server.Stall()
		h.BlockIn(t, "/k/target")
		start := time.Now()
		h.Must(t, kubemount.CleanupMountWithForce("/k/target", m, true, timeout))
		if h.WantEntries(t, "/k"); time.Since(start) < timeout {
			t.Errorf("it was forced after %v", time.Since(start))
		}
	})
}

// syscalls is a driver's mounter that runs no program. The calls that it does not know panic.
type syscalls struct {
	script
	unmount func(path string) error
}

func (s *syscalls) Unmount(path string) error {
	return errors.Join(s.script.Unmount(path), s.unmount(path))
}

func TestDriversMounterIsNeitherListedNorBelieved(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /k/target")
		liar := &syscalls{unmount: func(string) error { return nil }}
		h.WantError(t, kubemount.CleanupMountPoint("/k/target", liar, false), mount.ErrMountsRemain)

		// It still has a layer in a namespace of its own, which the removal would detach.
		elsewhere := &syscalls{script{layers: 2}, func(path string) error { return unix.Unmount(path, 0) }}
		h.WantError(t, kubemount.CleanupMountPoint("/k/target", elsewhere, false), mount.ErrMountsRemain)
		h.WantEntries(t, "/k", "target")
		if want := []string{"Unmount /k/target", "CanSafelySkipMountPointCheck", "IsLikelyNotMountPoint /k/target"}; !slices.Equal(elsewhere.calls, want) {
			t.Errorf("got %q, want %q", elsewhere.calls, want)
		}
	})
}

func TestCleanupWithAFakeMounterLeavesTheMachineAlone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "rbind /dev /k/dev")
		before := h.Table(t)
		fake, _ := fakeWith("/k/dev")
		h.WantError(t, kubemount.CleanupMountPoint("/k/dev", fake, false), unix.EBUSY)
		h.WantError(t, kubemount.CleanupMountPoint("/k/dev", nil, false), fs.ErrInvalid)
		for i, m := range h.Table(t) {
			if *m != *before[i] {
				t.Errorf("%v became %v", before[i], m)
			}
		}
	})
}

func TestDriversMounterIsNotGivenAPathThatLeadsElsewhere(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /out/target", "tmpfs /k/pod/target", "private /k/pod/target", "tmpfs /k/pod/target")
		err := kubemount.CleanupMountPoint("/k/pod/target", &syscalls{unmount: func(path string) error {
			defer h.Build(t, "tmpfs /k", "link /k/pod /out")
			return unix.Unmount(path, 0)
		}}, false)
		h.WantError(t, err, unix.ESTALE)
		h.WantMounts(t, "/out", "/out/target")
	})
}

// slow is a driver's mounter whose unmount blocks until it is released.
type slow struct {
	mountutils.Interface
	flushing bool // the mount has left the table by then
	calls    atomic.Int32
	release  chan struct{}
}

func (*slow) CanSafelySkipMountPointCheck() bool { return true }

func (s *slow) UnmountWithForce(path string, _ time.Duration) error { return s.Unmount(path) }

func (s *slow) Unmount(path string) error {
	if s.flushing {
		_ = unix.Unmount(path, 0)
	}
	s.calls.Add(1)
	<-s.release
	_ = unix.Unmount(path, 0)
	return nil
}

// The kubelet asks again while the driver's first answer is still pending, and the driver may
// pass other arguments.
func TestSecondCleanupWaitsForTheUnmountOfTheFirst(t *testing.T) {
	for name, flushing := range map[string]bool{"still listed": false, "flushing": true} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/target")
				m, results := &slow{flushing: flushing, release: make(chan struct{})}, make(chan error, 3)
				go func() { results <- kubemount.CleanupMountPoint("/k/target", m, false) }()
				h.Eventually(t, "the unmount to begin", func() bool { return m.calls.Load() == 1 })
				go func() {
					results <- kubemount.CleanupMountWithForce("/k/target/", &driversMounter{m}, true, time.Minute)
				}()
				go func() { results <- kubemount.CleanupMountPoint("/k/target", realMounter(), true) }()
				time.Sleep(500 * time.Millisecond)
				if calls := m.calls.Load(); calls > 1 || len(results) > 0 {
					t.Errorf("%d unmounts, and %d calls have returned", calls, len(results))
				}
				close(m.release)
				h.Must(t, errors.Join(<-results, <-results, <-results))
				h.WantEntries(t, "/k")
			})
		})
	}
}
