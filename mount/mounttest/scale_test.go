package mounttest_test

import (
	"fmt"
	"io"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

const kubelet = "/var/lib/kubelet"

// A shape builds a node with about that many mounts, of which left are not the kubelet's.
type shape struct {
	name  string
	left  int
	build func(mounts int) *mounttest.Mounter
}

func repeat(fake *mounttest.Mounter, times int, add func(fake *mounttest.Mounter, pod string)) *mounttest.Mounter {
	for i := range times {
		add(fake, fmt.Sprintf("%s/pods/%d", kubelet, i))
	}
	return fake
}

func addVolumes(fake *mounttest.Mounter, pod string) {
	fake.Mount(pod+"/volumes/token", "tmpfs").Mount(pod+"/staging", "ext4").Bind(pod+"/staging", pod+"/volumes/data")
	fake.Bind(pod+"/volumes/data/logs", pod+"/subpaths/0").Bind("/srv"+pod, pod+"/volumes/local")
}

var shapes = []shape{
	{"flat", 0, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New(), n, func(fake *mounttest.Mounter, pod string) { fake.Mount(pod, "tmpfs") })
	}},
	{"pods", 0, func(n int) *mounttest.Mounter { return repeat(mounttest.New(), n/5, addVolumes) }},
	{"bound", 1, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New("/mnt/disk").Bind("/mnt/disk/kubelet", kubelet), n/10, addVolumes)
	}},
	{"selfbound", 0, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New().Bind(kubelet, kubelet), n/10, addVolumes)
	}},
	{"peers", 1, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New("/share"), n, func(fake *mounttest.Mounter, pod string) { fake.Bind("/share", pod) })
	}},
	{"rbinds", 2, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New("/dev", "/dev/pts"), n/2, func(fake *mounttest.Mounter, pod string) { fake.BindRecursive("/dev", pod) })
	}},
	{"hostpaths", 0, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New(), n, func(fake *mounttest.Mounter, pod string) { fake.BindRecursive("/srv"+pod, pod) })
	}},
	{"slaves", 0, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New(), n, func(fake *mounttest.Mounter, pod string) {
			fake.Bind("/srv"+pod, pod).SetPropagation(pod, mounttest.Slave)
		})
	}},
	{"stack", 0, func(n int) *mounttest.Mounter {
		return repeat(mounttest.New(), n, func(fake *mounttest.Mounter, _ string) { fake.Mount(kubelet+"/v", "tmpfs") })
	}},
	{"doubled", 0, func(n int) *mounttest.Mounter {
		fake := mounttest.New()
		for layers := 2; layers <= n; layers *= 2 {
			fake.Bind(kubelet+"/v", kubelet+"/v")
		}
		return fake
	}},
	{"copiedback", 1, func(n int) *mounttest.Mounter {
		fake := mounttest.New("/share").Bind("/share", kubelet+"/v")
		return repeat(fake, n/2, func(fake *mounttest.Mounter, _ string) { fake.Mount(kubelet+"/v", "tmpfs") })
	}},
}

func (s shape) tearDown(t testing.TB, fake *mounttest.Mounter) {
	t.Helper()
	h.Must(t, mount.UnmountTree(t.Context(), kubelet, mount.WithMounter(fake)))
	if left := fake.Paths(); len(left) != s.left {
		t.Fatalf("%s: %d mounts are left, want %d", s.name, len(left), s.left)
	}
}

func TestEveryShapeIsTornDownBuiltOrParsed(t *testing.T) {
	for _, s := range shapes {
		built := s.build(50)
		parsed, err := mounttest.Parse(strings.NewReader(format(list(t, built))))
		h.Must(t, err)
		s.tearDown(t, built)
		s.tearDown(t, parsed)
	}
}

// BenchmarkScale shows whether ten times the mounts cost ten times as much.
func BenchmarkScale(b *testing.B) {
	for _, s := range shapes {
		for _, mounts := range []int{2500, 25000} {
			b.Run(fmt.Sprint(s.name, "/build/", mounts), func(b *testing.B) {
				for b.Loop() {
					s.tearDown(b, s.build(mounts))
				}
			})
			b.Run(fmt.Sprint(s.name, "/parse/", mounts), func(b *testing.B) {
				text := format(list(b, s.build(mounts)))
				for b.Loop() {
					fake, err := mounttest.Parse(strings.NewReader(text))
					h.Must(b, err)
					s.tearDown(b, fake)
				}
			})
		}
	}
}

// An endless reader repeats one byte.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = byte(e)
	}
	return len(p), nil
}

func BenchmarkEmptyLines(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		if _, err := mounttest.Parse(io.LimitReader(endless('\n'), 47<<20)); err == nil {
			b.Fatal("it was accepted")
		}
	}
}
