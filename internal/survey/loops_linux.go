package survey

// This file finds out what each loop device is attached to. /sys gives only a path, which may have been
// given in a container that has ended. The device itself gives the file's device and inode number.

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// loopMajor is the major device number of every loop device.
const loopMajor = 7

// A loop is an attached loop device.
type loop struct {
	name string // the kernel's name, such as "loop0"
	// path is the file's path through the mount by which the file was opened. That mount may be in
	// another namespace. If it has been detached, path starts at that mount's root.
	path string
	size int64 // the device's size in bytes, which is at most the file's

	// identifyLoops fills in the remaining fields.

	// id is the identity of the loop's file, and device the file's own number if it is a block device.
	// id is zero if the loop could not be asked: its node is out of reach, or its file's server hangs.
	id         sys.FileID
	device     uint64
	isDetached bool // it has been detached since /sys was read
	// file is the loop's file, or nil if path does not lead to it.
	file *file
}

func (l *loop) node() string      { return "/dev/" + l.name }
func (l *loop) holder() Holder    { return Holder{How: HowLoopDevice, Device: l.node()} }
func (l *loop) hasAnswered() bool { return l.id != sys.FileID{} }

// listLoops returns the machine's attached loop devices. It never waits for the filesystems of their files.
func (p *reader) listLoops() (loops []loop) {
	for _, name := range p.listDevices("/sys/block", "loop") {
		if path := p.read(blockDir + name + "/loop/backing_file"); path != "" {
			loops = append(loops, loop{name: name, path: path, size: p.sizeOf(name)})
		}
	}
	return loops
}

// identifyLoops returns the attached loop devices, with what could be learned of their files.
func (s *survey) identifyLoops() (loops []*loop) {
	var steps []worker.Step
	answers := slices.Clone(s.loops()) // guarded by resultsMu
	for i, l := range answers {
		for _, v := range s.hostViews() { // A container's /dev often lacks the node.
			if node := s.lookUp(v, l.node()); unix.Major(node.blockDevice()) == loopMajor {
				steps = append(steps, s.step("file of "+l.name, func(p *reader) {
					p.failedOutside(s.askLoop(&l, node))
					withResults(func() { answers[i] = l })
				}))
				break
			}
		}
	}
	// Little patience is safe, because a loop that gives no answer matches more files, not fewer.
	s.runSteps(steps, worker.BlockedAfter)
	for i := range answers {
		var l loop
		if withResults(func() { l = answers[i] }); !l.isDetached {
			s.confirmPath(&l)
			loops = append(loops, &l)
		}
	}
	return loops
}

// askLoop fills in what the device itself tells of l. It blocks if the server of the loop's file hangs.
func (s *survey) askLoop(l *loop, node *file) error {
	fd, err := s.openFile(node, unix.O_RDONLY|unix.O_NONBLOCK)
	if err == nil {
		defer fd.Close()
		var status *unix.LoopInfo64
		// A container may have been given another device under this name.
		if status, err = unix.IoctlLoopGetStatus64(fd.Int()); err == nil && fmt.Sprint("loop", status.Number) == l.name {
			l.id, l.device = sys.FileID{Device: status.Device, Inode: status.Inode}, status.Rdevice
		}
	}
	l.isDetached = err == unix.ENXIO
	return err
}

// confirmPath sets l.file if l.path leads to the loop's file, as far as can be told.
func (s *survey) confirmPath(l *loop) {
	for _, v := range s.hostViews() {
		switch f := s.lookUp(v, l.path); {
		case f == nil, l.file != nil:
		case !l.hasAnswered() && (f.blockDevice() != 0 || mounttree.IsNetwork(f.fence)):
			l.file, l.device = f, f.blockDevice()
		case f.stat != nil && l.mayHaveImage(f.stat):
			l.file = f
		}
	}
}

// mayHaveImage reports whether the file with that status can be the loop's image. If the loop has not
// answered, any regular file that is large enough can.
func (l *loop) mayHaveImage(st *unix.Stat_t) bool {
	if l.hasAnswered() {
		return l.id == sys.FileID{Device: uint64(st.Dev), Inode: st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS.
	}
	return st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size >= l.size
}

// isOn reports whether the loop is attached to a device of the stack.
func (l *loop) isOn(st *stack) bool {
	return st.numbers[l.device] || !l.hasAnswered() && st.nodes[l.path]
}

// mayBeOn is isOn with the doubtful cases. If nothing is known of a loop's file, it may be a bind of the
// node of any other device that has the loop's size.
func (l *loop) mayBeOn(st *stack) bool {
	isUnknown := !l.hasAnswered() && l.file == nil && !strings.HasPrefix(l.path, "/dev/")
	return l.isOn(st) || isUnknown && st.sizes[l.size] && !st.nodes[l.node()]
}
