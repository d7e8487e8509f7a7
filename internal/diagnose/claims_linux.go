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

// This file finds what keeps a block device in use, for FindClaims. A device's "stack" is the
// device, its partitions, and the device-mapper or md devices that are built on those.

// addMountsOfDevice records as holders the mounts in table whose filesystem is on the subject's
// device stack. table is the mount table of t's namespace. In the caller's namespace every such mount
// is recorded. In another namespace only the first is, together with t's PID.
func (s *scan) addMountsOfDevice(t thread, subj *subject, table *mounttree.Table) {
	stack := s.stacks[subj]
	for m := range table.Mounts() {
		if !stack.Holds(m) {
			continue
		}
		s.addHolder(candidate{subject: subj, namespace: t.namespace}, Holder{How: mountHolder, PID: t.pid, Device: m.Path})
		if t.namespace != "" {
			return
		}
	}
}

// scanOtherClaims records the users of the subject's device other than mounts: stacked devices, loop
// devices and swap. Only if the device still has no holder after that does it inspect the processes,
// because that has to ask the filesystem of every open file for its device number.
func (s *scan) scanOtherClaims(subj *subject, stack sys.BlockStack, processes []thread) {
	device := candidate{subject: subj}
	for _, node := range stack.Above {
		s.addHolder(device, Holder{How: stackedDevice, Device: node})
	}
	loops, err := sys.LoopsOn(stack)
	s.proc.noteFailure(err)
	for _, node := range loops {
		s.addHolder(device, Holder{How: loopDevice, Device: node})
	}
	for _, path := range leadingPaths(s.proc.read("swaps")) {
		if stack.Nodes[path] {
			s.addHolder(device, Holder{How: swapFile, Device: path})
		}
	}
	hasHolder := false
	withLock(func() { hasHolder = len(subj.finding.Holders) > 0 })
	if !hasHolder {
		s.inspectEach("devices", processes, func(t thread) { s.scanFilesOnDevice(t, stack, device) })
	}
}

// scanFilesOnDevice records t as a holder of the device if t has a device node of the stack open, or
// uses a file on one of the stack's filesystems. That finds the users of a lazily unmounted
// filesystem, which is in no mount table. Files are matched by device number, so this does not work
// for btrfs, whose files do not carry the number of the block device.
func (s *scan) scanFilesOnDevice(t thread, stack sys.BlockStack, device candidate) {
	howByLink := map[string]string{"cwd": "working directory", "root": "root directory"}
	for _, fd := range s.proc.list(t.dir + "/fd") {
		howByLink["fd/"+fd] = "open file"
	}
	for _, link := range slices.Sorted(maps.Keys(howByLink)) {
		s.task.NoteProgress()
		switch target := s.proc.readlink(t.dir + "/" + link); {
		case s.task.Ctx.Err() != nil:
			return
		case stack.Nodes[target]:
			s.addHolder(device, t.holder(openDevice))
		case path.IsAbs(target) && stack.Numbers[s.proc.deviceOf(t.dir+"/"+link)]: // IsAbs skips "socket:[1]" and the like
			s.addHolder(device, t.holder(howByLink[link]))
		}
	}
	for line := range strings.Lines(s.proc.read(t.dir + "/maps")) {
		// The fourth column is the mapped file's device, as hexadecimal major:minor. The padding keeps
		// the index in range if the line was cut short.
		var major, minor uint32
		_, _ = fmt.Sscanf(strings.Fields(line + " - - -")[3], "%x:%x", &major, &minor)
		if stack.Numbers[unix.Mkdev(major, minor)] {
			s.addHolder(device, t.holder("mapping"))
		}
	}
}
