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

// addMountsOfDevice names the device's mounts in our namespace, and one for each other namespace.
func (t thread) addMountsOfDevice(of *subject, table *mounttree.Table) {
	stack := t.stacks[of]
	for m := range table.Mounts() {
		if !stack.Holds(m) {
			continue
		}
		t.addHolder(candidate{subject: of, namespace: t.namespace}, Holder{How: mountHolder, PID: t.pid, Device: m.Path})
		if t.namespace != "" {
			return
		}
	}
}

// scanOtherClaims looks at the processes only if there is nothing else to name, since it has to ask
// the filesystem of each open file for its device.
func (s *scan) scanOtherClaims(of *subject, stack sys.BlockStack, leaders []thread) {
	m := candidate{subject: of}
	for _, node := range stack.Above {
		s.addHolder(m, Holder{How: stackedDevice, Device: node})
	}
	loops, err := sys.LoopsOn(stack)
	s.noteFailure(err)
	for _, node := range loops {
		s.addHolder(m, Holder{How: loopDevice, Device: node})
	}
	for _, path := range leadingPaths(s.read("swaps")) {
		if stack.Nodes[path] {
			s.addHolder(m, Holder{How: swapFile, Device: path})
		}
	}
	named := false
	withLock(func() { named = len(of.finding.Holders) > 0 })
	if !named {
		s.inspectEach("devices", leaders, func(t thread) { t.scanFilesOnDevice(stack, m) })
	}
}

// scanFilesOnDevice finds the files that keep a detached mount alive, and an open device itself.
func (t thread) scanFilesOnDevice(stack sys.BlockStack, m candidate) {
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
			t.addHolder(m, t.holder(openDevice))
		case path.IsAbs(target) && stack.Numbers[t.deviceOf(t.dir+"/"+link)]: // and not such as "socket:[1]"
			t.addHolder(m, t.holder(links[link]))
		}
	}
	for line := range strings.Lines(t.read(t.dir + "/maps")) {
		var major, minor uint32
		_, _ = fmt.Sscanf(strings.Fields(line + " - - -")[3], "%x:%x", &major, &minor)
		if stack.Numbers[unix.Mkdev(major, minor)] {
			t.addHolder(m, t.holder("mapping"))
		}
	}
}

func (p *procfs) deviceOf(link string) uint64 {
	pin, err := p.task.Namespace.OpenProc(link, unix.O_PATH)
	if p.noteFailure(err) {
		return 0
	}
	defer sys.Close(pin)
	file, _ := sys.FileAt(pin, "")
	return file.Device
}
