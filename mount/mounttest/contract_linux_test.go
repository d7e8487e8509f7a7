package mounttest_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestMain(m *testing.M) { h.Main(m, resultsProgram, fusetest.Program) }

// A pair is the kernel and a fake that are given the same steps.
type pair struct {
	t     *testing.T
	arena *layouts.Real
	fake  *mounttest.Mounter
	steps []string
}

func newPair(t *testing.T) *pair {
	t.Helper()
	return &pair{t: t, arena: layouts.NewReal(t), fake: mounttest.New(layouts.Arena)}
}

func (p *pair) apply(s layouts.Step) {
	if s.FromPeer = false; !p.arena.Apply(s) {
		return
	}
	p.steps = append(p.steps, s.String())
	switch s.Verb {
	case "tmpfs":
		p.fake.Mount(s.Target, "tmpfs")
	case "bind":
		p.fake.Bind(s.Source, s.Target)
	case "rbind":
		p.fake.BindRecursive(s.Source, s.Target)
	default:
		p.fake.SetPropagation(s.Target, map[string]mounttest.Propagation{
			"private": mounttest.Private, "shared": mounttest.Shared, "slave": mounttest.Slave,
		}[s.Verb])
	}
}

// describe names each mount in the arena by the chain of mounts it sits on, and
// each peer group and filesystem by its first member, so that no ID shows.
func (p *pair) describe(m mount.Mounter) (lines []string, byName map[string]mount.Mount) {
	table, err := m.List(p.t.Context(), mount.Query{Root: layouts.Arena})
	h.Must(p.t, err)
	byID := map[uint64]mount.Mount{}
	for _, m := range table {
		if strings.HasPrefix(m.Path, layouts.Arena) {
			byID[m.ID] = m
		}
	}
	byName = map[string]mount.Mount{}
	for _, m := range byID {
		name := m.Path
		for parent, ok := byID[m.ParentID]; ok; parent, ok = byID[parent.ParentID] {
			name = parent.Path + " > " + name
		}
		byName[name], lines = m, append(lines, name)
	}
	slices.Sort(lines)
	groups, devices := map[uint64]int{0: 0}, map[uint32]int{}
	for i, name := range slices.Backward(lines) {
		if m := byName[name]; m.PeerGroup != 0 {
			groups[m.PeerGroup] = i + 1
		}
		devices[byName[name].Minor] = i + 1
	}
	for i, name := range lines {
		m := byName[name]
		lines[i] = fmt.Sprintf("%s: fs %d%s shared:%d master:%d", name, devices[m.Minor], m.FSRoot, groups[m.PeerGroup], groups[m.Master])
	}
	return lines, byName
}

func (p *pair) mustAgree() {
	p.t.Helper()
	kernel, _ := p.describe(mount.System())
	if fake, _ := p.describe(p.fake); !slices.Equal(kernel, fake) {
		p.t.Fatalf("after %q\nthe kernel has\n%s\nand the fake\n%s", p.steps, strings.Join(kernel, "\n"), strings.Join(fake, "\n"))
	}
}

// both makes one call on the mount of that name in each, and returns their common errno.
func (p *pair) both(name string, call func(mount.Mounter, mount.Mount) error) syscall.Errno {
	p.t.Helper()
	var errnos [2]syscall.Errno
	for i, mounter := range []mount.Mounter{mount.System(), p.fake} {
		_, byName := p.describe(mounter)
		errors.As(call(mounter, byName[name]), &errnos[i])
	}
	if errnos[0] != errnos[1] {
		p.t.Fatalf("after %q, on %s the kernel gives %q and the fake %q", p.steps, name, errnos[0], errnos[1])
	}
	p.mustAgree()
	return errnos[0]
}

func (p *pair) call(verb, name string) syscall.Errno {
	p.t.Helper()
	p.steps = append(p.steps, verb+" "+name)
	return p.both(name, func(mounter mount.Mounter, m mount.Mount) error {
		if verb == "make-rslave" {
			return mounter.MakeSlave(p.t.Context(), m)
		}
		return mounter.Unmount(p.t.Context(), m, mount.Mode{Detach: verb == "detach"})
	})
}

func TestContract(t *testing.T) {
	type step = layouts.Step
	tmpfs := func(path string) step { return step{Verb: "tmpfs", Target: path} }
	dev := []step{tmpfs("/w/a"), tmpfs("/w/a/b"), {Verb: "rbind", Source: "/w/a", Target: "/w/c"}}
	for name, c := range map[string]struct {
		steps      []step
		held       string
		verb, name string
		want       syscall.Errno
	}{
		"top layer":          {steps: []step{tmpfs("/w/a"), tmpfs("/w/a")}, verb: "unmount", name: "/w > /w/a > /w/a"},
		"lower layer":        {steps: []step{tmpfs("/w/a"), tmpfs("/w/a")}, verb: "unmount", name: "/w > /w/a", want: syscall.EINVAL},
		"hidden":             {steps: []step{tmpfs("/w/a/b"), tmpfs("/w/a")}, verb: "detach", name: "/w > /w/a/b", want: syscall.EINVAL},
		"parent":             {steps: dev, verb: "unmount", name: "/w > /w/c", want: syscall.EBUSY},
		"propagated unmount": {steps: dev, verb: "unmount", name: "/w > /w/c > /w/c/b"},
		"propagated detach":  {steps: dev, verb: "detach", name: "/w > /w/c"},
		"make-rslave":        {steps: dev, verb: "make-rslave", name: "/w > /w/c"},
		"held":               {steps: dev, held: "/w/c/b", verb: "unmount", name: "/w > /w/c > /w/c/b", want: syscall.EBUSY},
		"held twin":          {steps: dev, held: "/w/a/b", verb: "unmount", name: "/w > /w/c > /w/c/b", want: syscall.EBUSY},
		"held and detached":  {steps: dev, held: "/w/c/b", verb: "detach", name: "/w > /w/c > /w/c/b"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				p := newPair(t)
				for _, s := range c.steps {
					p.apply(s)
				}
				if c.held != "" {
					h.Hold(t, c.held)
					p.fake.Busy(c.held, -1)
				}
				if got := p.call(c.verb, c.name); got != c.want {
					t.Errorf("both give %q, want %q", got, c.want)
				}
			})
		})
	}
}

func TestRandomLayoutsAgreeWithTheKernel(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		total, cleared := layouts.Count(300), 0
		for seed := range uint64(total) {
			p := newPair(t)
			for _, s := range layouts.Tangled(seed) {
				p.apply(s)
			}
			p.mustAgree()
			lines, _ := p.describe(p.fake)
			if name, _, _ := strings.Cut(lines[int(seed)%len(lines)], ":"); name != layouts.Arena {
				_ = p.call([]string{"unmount", "detach", "make-rslave"}[seed%3], name)
			}
			// The order among the copies of one mount differs from kernel to kernel, and
			// UnmountTree reads ages from it, so go on from this kernel's.
			p.fake = capture(t)
			before := len(h.Table(t))
			kernelErr := mount.UnmountTree(t.Context(), layouts.Root, mount.WithMounter(h.Wrapped{Mounter: mount.System()}))
			if fakeErr := mount.UnmountTree(t.Context(), layouts.Root, mount.WithMounter(p.fake)); (kernelErr == nil) != (fakeErr == nil) {
				t.Fatalf("after %q the kernel gives %v and the fake %v", p.steps, kernelErr, fakeErr)
			}
			p.steps = append(p.steps, "UnmountTree")
			p.mustAgree()
			if kernelErr == nil && len(h.Table(t)) < before {
				cleared++
			}
			p.arena.Close()
		}
		if cleared < total/2 {
			t.Errorf("UnmountTree cleared only %d of %d layouts", cleared, total)
		}
	})
}

func capture(t *testing.T) *mounttest.Mounter {
	t.Helper()
	file, err := os.Open("/proc/self/mountinfo")
	h.Must(t, err)
	defer file.Close()
	fake, err := mounttest.Parse(file)
	h.Must(t, err)
	return fake
}

func TestParseReadsWhatTheKernelWrites(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Mount(t, "tmpfs", "/r/a b\t\n\\ #\xff", "")
		h.Must(t, syscall.Mount("", "/r", "tmpfs", 0, "")) // an empty source
		h.Build(t, "rbind /dev /r/dev", "slave /r/dev", "bind /proc/self/ns/net /r/ns")
		fake := capture(t)
		got, _ := fake.List(t.Context(), mount.Query{})
		want, _ := mount.System().List(t.Context(), mount.Query{})
		for i := range want {
			want[i].UniqueID = 0 // mountinfo has none
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v\nwant %v", got, want)
		}
		h.Must(t, mount.UnmountTree(t.Context(), "/r", mount.WithMounter(fake)))
		h.Must(t, mount.UnmountTree(t.Context(), "/r"))
		if want := h.Mounts(t, "/dev"); !slices.Equal(fake.Paths()[:len(want)], want) {
			t.Errorf("the fake has %q, want %q first", fake.Paths(), want)
		}
	})
}
