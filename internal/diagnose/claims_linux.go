package diagnose

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// This file has what can claim a block device.

// mountClaims names the device's mounts in our namespace, and one for each other namespace.
func (t thread) mountClaims(of *subject, table *mounttree.Table) {
	stack := t.stacks[of]
	for m := range table.Mounts() {
		if !stack.Holds(m) {
			continue
		}
		t.blame(suspect{of: of, namespace: t.namespace}, Holder{How: mounted, PID: t.pid, Device: m.Path})
		if t.namespace != "" {
			return
		}
	}
}

// otherClaims looks at the processes only if there is nothing else to name, since it has to ask
// the filesystem of each open file for its device.
func (s *scan) otherClaims(of *subject, stack sys.BlockStack, leaders []thread) {
	m := suspect{of: of}
	for _, node := range stack.Above {
		s.blame(m, Holder{How: stackedDevice, Device: node})
	}
	loops, err := sys.LoopsOn(stack)
	s.failed(err)
	for _, node := range loops {
		s.blame(m, Holder{How: loopDevice, Device: node})
	}
	for _, path := range leadingPaths(s.read("swaps")) {
		if stack.Nodes[path] {
			s.blame(m, Holder{How: swapFile, Device: path})
		}
	}
	named := false
	locked(func() { named = len(of.found.Holders) > 0 })
	if !named {
		s.each("devices", leaders, func(t thread) { t.filesOn(stack, m) })
	}
}

// filesOn finds the files that keep a detached mount alive, and an open device itself.
func (t thread) filesOn(stack sys.BlockStack, m suspect) {
	links := map[string]string{"cwd": "working directory", "root": "root directory"}
	for _, fd := range t.list(t.dir + "/fd") {
		links["fd/"+fd] = "open file"
	}
	for _, link := range slices.Sorted(maps.Keys(links)) {
		t.task.NoteProgress()
		switch target := t.readlink(t.dir + "/" + link); {
		case t.task.Ctx.Err() != nil:
			return
		case stack.Nodes[target]:
			t.blame(m, t.holder(openDevice))
		case path.IsAbs(target) && stack.Numbers[t.deviceOf(t.dir+"/"+link)]: // and not such as "socket:[1]"
			t.blame(m, t.holder(links[link]))
		}
	}
	for line := range strings.Lines(t.read(t.dir + "/maps")) {
		var major, minor uint32
		_, _ = fmt.Sscanf(strings.Fields(line + " - - -")[3], "%x:%x", &major, &minor)
		if stack.Numbers[unix.Mkdev(major, minor)] {
			t.blame(m, t.holder("mapping"))
		}
	}
}

func (p *procfs) deviceOf(link string) uint64 {
	pin, err := p.task.Namespace.OpenProc(link, unix.O_PATH)
	if p.failed(err) {
		return 0
	}
	defer sys.Close(pin)
	file, _ := sys.FileAt(pin, "")
	return file.Device
}
