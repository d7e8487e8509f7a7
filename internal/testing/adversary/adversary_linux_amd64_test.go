package adversary_test

import (
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestMain(m *testing.M) { h.Main(m, victimProgram) }

// An interleaving is one act before one step.
type interleaving struct {
	act act
	nth int
}

// sample returns all interleavings if TEARDOWN_INTERLEAVINGS is "all", and else a seeded few
// for each act. Half of those fall on or just before a destructive step, where most is at stake.
func sample(random *rand.Rand, steps []step) (picked []interleaving) {
	var risky []int
	for i, s := range steps {
		if s.destroys() {
			risky = append(risky, i+1, i+1, i, i-1)
		}
	}
	if len(risky) == 0 { // The call is refused, which it decides at its end.
		risky = []int{len(steps)}
	}
	for _, a := range acts {
		switch {
		case os.Getenv("TEARDOWN_INTERLEAVINGS") == "all":
			for i := range steps {
				picked = append(picked, interleaving{a, i + 1})
			}
		case !testing.Short():
			for range 2 {
				picked = append(picked, interleaving{a, 1 + random.IntN(len(steps))}, interleaving{a, risky[random.IntN(len(risky))]})
			}
		case random.IntN(7) == 0:
			picked = append(picked, interleaving{a, risky[random.IntN(len(risky))]})
		}
	}
	return picked
}

func TestAnAdversaryAtEveryStep(t *testing.T) {
	const shares = 2 // of the scenarios, side by side
	names := slices.Sorted(maps.Keys(scenarios))
	for k, kernel := range slices.Sorted(maps.Keys(h.Kernels)) {
		t.Run(kernel, func(t *testing.T) {
			for share := range shares {
				t.Run(strconv.Itoa(share), func(t *testing.T) {
					if !testing.Short() { // in an emulated guest each would slow the other down too far
						t.Parallel()
					}
					h.Run(t, func(t *testing.T) {
						keepToOneCPU(t, share)
						c := contest{t: t, tracer: startVictim(t, kernel), kernel: kernel, inWindow: map[string]int{}}
						random := rand.New(rand.NewPCG(uint64(share), uint64(len(kernel))))
						for i := share; i < len(names); i += shares {
							// Only the machine's root may force.
							if testing.Short() && i%len(h.Kernels) != k || scenarios[names[i]].force != 0 && h.InUserNamespace() {
								continue
							}
							for _, each := range sample(random, c.play(names[i], interleaving{}).steps) {
								c.play(names[i], each)
							}
						}
						t.Logf("%d interleavings; those with a loss, by window: %v", c.played, c.inWindow)
					})
				})
			}
		})
	}
}

// A poll follows each read of the table, so a mount that goes there has a line and no unique ID.
func TestMountThatGoesDuringAListingIsNotTakenForANewOne(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const name = "RemoveMountPoint of a restaged target"
		unmount := acts[slices.IndexFunc(acts, func(a act) bool { return a.name == "unmount the mount at hand" })]
		c := contest{t: t, tracer: startVictim(t, "native"), kernel: "native", inWindow: map[string]int{}}
		for i, s := range c.play(name, interleaving{}).steps {
			if s.name == "poll" {
				c.play(name, interleaving{unmount, i + 1})
			}
		}
		if c.played == 0 {
			t.Error("no mount was unmounted during a listing")
		}
	})
}

// keepToOneCPU is for speed: the tracer and the victim wake each other at every step.
func keepToOneCPU(t *testing.T, nth int) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	var allowed, one unix.CPUSet
	h.Must(t, unix.SchedGetaffinity(0, &allowed))
	nth %= allowed.Count()
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			if nth--; nth < 0 {
				one.Set(cpu)
			}
		}
	}
	h.Must(t, unix.SchedSetaffinity(0, &one))
}

// A contest is the interleavings on one kind of kernel.
type contest struct {
	t      *testing.T
	tracer *tracer
	kernel string

	played   int
	inWindow map[string]int
	failures int
}

func (c *contest) play(name string, i interleaving) (hi *history) {
	// Another worker can be between its check of the context and its call, so only a late
	// call that comes every time is a fault.
	for tries := 0; tries == 0 || tries < 4 && (hi.missed || hi.cancelled && len(hi.late) > 0); tries++ {
		if hi != nil && hi.missed {
			c.record(name, i, hi)
		}
		hi = &history{scenario: scenarios[name], t: c.t, tracer: c.tracer, kernel: c.kernel}
		hi.run(name, i.act, i.nth)
	}
	if c.record(name, i, hi); hi.held.name != "" && !hi.idle {
		c.played++
		if hi.window != nil && len(hi.losses) > 0 {
			c.inWindow[hi.window.name]++
		}
	}
	return hi
}

func (c *contest) record(name string, i interleaving, hi *history) {
	wrong := hi.faults
	if hi.window == nil {
		wrong = append(wrong, hi.losses...)
	}
	if len(wrong) == 0 {
		return
	}
	c.t.Errorf("%s; %s before step %d (%v, after %v): %q", name, i.act.name, i.nth, hi.held, hi.steps[max(len(hi.steps)-2, 0):], wrong)
	if c.failures++; c.failures == 300 {
		c.t.FailNow()
	}
}

func TestNoFailedSystemCallHidesAnUnmountInFlight(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Mkdir(t, root)
		tr := startVictim(t, "old")
		tr.call(order{Scenario: whileFlushing}, func(step) {})
		// The steps that identify the namespace come before the root is looked up.
		for nth, resolved := 1, false; !resolved; nth++ {
			n := 0
			r, _ := tr.call(order{Scenario: whileFlushing}, func(s step) {
				if n++; n == nth {
					tr.fail(s, unix.EMFILE)
					resolved = s.path == path.Base(root)
				}
			})
			if n < nth {
				t.Fatal("the root was never looked up")
			}
			if !slices.Contains(r.Errnos, unix.EMFILE) && !strings.Contains(r.Error, "still running") {
				t.Errorf("EMFILE at step %d gave %+v", nth, r)
			}
		}
	})
}

// A process is stopped, as by its CPU limit, while some mount of the host changes.
func TestPauseCostsNoReadOfTheTable(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		tr := startVictim(t, "filtered")
		tablesOpened := func(pause time.Duration) (opened int) {
			h.Build(t, "tmpfs "+root+"/v")
			interfere := sync.OnceFunc(func() { h.Build(t, "tmpfs /elsewhere"); time.Sleep(pause) })
			r, _ := tr.call(order{Scenario: "UnmountTree with Keep"}, func(s step) {
				if s.name == "umount2" {
					interfere()
				} else if path.Base(s.path) == "mountinfo" {
					opened++
				}
			})
			if r.Error != "" {
				t.Error(r.Error)
			}
			return opened
		}
		// The pause is shorter than a block, after which the engine does look again.
		h.Eventually(t, "a pause to cost nothing", func() bool { return tablesOpened(60*time.Millisecond) <= tablesOpened(0) })
	})
}

// qemu-user gives the mask bit of statx's mount ID, and 0 for the ID. It has no openat2.
func TestMountIDOfZeroIsNoID(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const mountIDAt = 0x90 // in struct statx
		tr := startVictim(t, "filtered")
		emulate := func(s step) {
			switch s.name {
			case "openat2", "name_to_handle_at":
				tr.fail(s, unix.ENOSYS)
			case "statx":
				tr.atExit[s.thread] = func(*unix.PtraceRegs) {
					_, err := unix.PtracePokeData(s.thread, uintptr(s.args[4]+mountIDAt), make([]byte, 8))
					h.Must(t, err)
				}
			}
		}
		h.Build(t, "file /data/precious", "bind /data "+root+"/v", "file "+root+"/junk")
		if r, _ := tr.call(order{Scenario: "SafeRemoveAll"}, emulate); r.Error == "" {
			t.Error("it did not stop at the mount")
		}
		h.WantEntries(t, root, "v")
		if r, _ := tr.call(order{Scenario: "Teardown of a bundle"}, emulate); r.Error != "" {
			t.Error(r.Error)
		}

		// With no other way left, it refuses.
		h.Build(t, "bind /data "+root+"/v", "file "+root+"/junk")
		h.HideProc(t)
		if r, _ := tr.call(order{Scenario: "SafeRemoveAll"}, emulate); r.Error == "" {
			t.Error("it did not refuse")
		}
		h.WantFiles(t, "/data/precious", root+"/junk")
	})
}

// Before Linux 3.15, and in some sandboxes, fdinfo is there and has no mount ID.
func TestFdinfoWithoutAMountIDIsPassedOver(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /data/precious", "bind /data "+root+"/v", "file "+root+"/junk")
		tr, reading := startVictim(t, "native"), false
		r, _ := tr.call(order{Scenario: "SafeRemoveAll"}, func(s step) {
			if s.name == "openat2" {
				tr.fail(s, unix.ENOSYS)
			} else if s.name == "read" && reading {
				tr.fail(s, 0)
			}
			reading = strings.Contains(s.path, "fdinfo")
		})
		if h.WantEntries(t, root, "v"); !strings.Contains(r.Error, "it is a mount point") {
			t.Errorf("got %q", r.Error)
		}
		h.WantFiles(t, "/data/precious")
	})
}

// SELinux refuses statmount for a filesystem that the caller may not statfs.
func TestMountThatIsHiddenFromStatmountFailsNoListing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs "+root+"/v", "tmpfs "+root+"/v/inner")
		tr := startVictim(t, "native")
		listed := false
		r, _ := tr.call(order{Scenario: "UnmountTree of a bundle"}, func(s step) {
			switch {
			case s.name == "listmount":
				listed = true
				h.Build(t, "tmpfs /elsewhere") // so that each mount has to be asked for its ID
			case s.name == "statmount" && listed:
				tr.fail(s, unix.EACCES)
			}
		})
		if r.Error != "" || listed != h.KernelAtLeast(6, 8) {
			t.Errorf("got %q; listmount was called: %v", r.Error, listed)
		}
		h.WantMounts(t, root)
	})
}

func TestCallsReadNoMoreThanTheyNeed(t *testing.T) {
	for scenario, c := range map[string]struct {
		lines   []string
		surveys int
	}{
		"Teardown of a bundle":          {bundle.lines, 2}, // before the unmount, and before the deletion
		"SafeRemoveAll":                 {files.lines, 1},
		"Teardown, ignoring dependents": {bundle.lines, 0},
		"UnmountTree of a bundle":       {bundle.lines, 0},
		"RemoveMountPoint of a stack":   {stack.lines, 0},
		"kubemount on a stack":          {stack.lines, 0},
	} {
		t.Run(scenario, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Start(t, h.Sleeper(""))
				tr := startVictim(t, "native")
				// A mount anywhere on the machine can spoil a lockless lookup, and the next try then does better.
				h.Eventually(t, "a call that does so", func() bool {
					h.Must(t, cleanup.Teardown(t.Context(), root))
					h.Build(t, c.lines...)
					time.Sleep(20 * time.Millisecond) // a clock tick, for kernels with coarse timestamps
					surveys, processes := 0, 0
					r, _ := tr.call(order{Scenario: scenario}, func(s step) {
						if strings.HasSuffix("/"+s.path, "/1/mountinfo") {
							surveys++
						} else if path.Base(s.path) == "maps" {
							processes++
						}
					})
					if r.Error != "" {
						t.Fatal(r.Error)
					}
					if surveys == 0 && c.surveys > 0 {
						t.Fatal("no survey was seen to read the table of PID 1")
					}
					// Before Linux 6.13 a directory that has just changed cannot be walked in place of the table.
					return processes == 0 && (surveys <= c.surveys || !h.KernelAtLeast(6, 13) && surveys == 1 && scenarios[scenario].ignoresDependents)
				})
			})
		})
	}
}
