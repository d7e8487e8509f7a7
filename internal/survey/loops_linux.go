package survey

// This file finds out what each loop device is attached to. /sys gives only a path, which may have been
// given in a container that has ended. The device itself gives the file's device and inode number.

import (
	"cmp"
	"fmt"
	"path"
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
	sysfs sys.Loop
	// id is the identity of the loop's file, and device the file's own number if it is a block device.
	// id is zero if the loop could not be asked: its node is out of reach, or its file's server hangs.
	id     sys.FileID
	device uint64
	// file is the loop's file, or nil if the path in /sys does not lead to it.
	file *file
}

// identifyLoops returns the attached loop devices, with what could be learned of their files.
func (s *survey) identifyLoops() (loops []*loop) {
	var steps []worker.Step
	answers := make([]loop, len(s.loops())) // guarded by resultsMu
	detached := make([]bool, len(answers))
	for i, l := range s.loops() {
		answers[i].sysfs = l
		node := s.loopNode(l.Name)
		if node == nil {
			continue
		}
		steps = append(steps, worker.Step{Name: "file of " + l.Name, Run: func(t *worker.Task) error {
			id, device, err := s.askLoop(node, l.Name)
			withResults(func() {
				answers[i] = loop{sysfs: l, id: id, device: device}
				detached[i] = err == unix.ENXIO
			})
			proc := procfs{task: t}
			proc.failedOutside(err)
			return proc.err
		}})
	}
	// Little patience is safe, because a loop that gives no answer matches more files, not fewer.
	s.runSteps(steps, worker.BlockedAfter)
	withResults(func() {
		for i, l := range answers {
			if !detached[i] {
				loops = append(loops, &l)
			}
		}
	})
	for _, l := range loops {
		s.confirmPath(l)
	}
	return loops
}

// loopNode returns the node of the named loop device, or nil. A container's /dev often lacks it.
func (s *survey) loopNode(name string) *file {
	for _, v := range s.hostViews() {
		if node := s.lookUp(v, "/dev/"+name); unix.Major(node.blockDevice()) == loopMajor {
			return node
		}
	}
	return nil
}

// askLoop returns the values for the fields id and device of the named loop.
func (s *survey) askLoop(node *file, name string) (sys.FileID, uint64, error) {
	fd, err := s.open(node, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return sys.FileID{}, 0, err
	}
	defer fd.Close()
	number, id, device, err := sys.LoopBacking(fd)
	if fmt.Sprint("loop", number) != name { // A container may have been given another device under this name.
		return sys.FileID{}, 0, err
	}
	return id, device, err
}

// confirmPath sets l.file if the path in /sys leads to the loop's file, as far as can be told.
func (s *survey) confirmPath(l *loop) {
	for _, v := range s.hostViews() {
		switch f := s.lookUp(v, l.sysfs.Path); {
		case f == nil, l.file != nil:
		case !l.hasAnswered() && (f.blockDevice() != 0 || mounttree.IsNetwork(f.fence)):
			l.file = f
			l.device = f.blockDevice()
		case f.stat != nil && l.mayHaveImage(f.stat):
			l.file = f
		}
	}
}

func (l *loop) hasAnswered() bool { return l.id != sys.FileID{} }

// mayHaveImage reports whether the file with that status can be the loop's image. If the loop has not
// answered, any regular file that is large enough can.
func (l *loop) mayHaveImage(st *unix.Stat_t) bool {
	if l.hasAnswered() {
		return l.id == sys.FileID{Device: uint64(st.Dev), Inode: st.Ino} //nolint:unconvert // Dev has 32 bits on MIPS.
	}
	return st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size >= l.sysfs.Size
}

// imageNames returns the names that the loop's image may have. The last element of the path in /sys is
// always current, unless the image alone was bound into a container. If that container has ended, the
// name is "/", which stands for any.
func (s *survey) imageNames(l *loop) []string {
	names := []string{path.Base(l.sysfs.Path)}
	for _, v := range s.views {
		if v.table.IsMountPoint(l.sysfs.Path) {
			names = append(names, path.Base(v.table.MountAt(l.sysfs.Path).FSRoot))
		}
	}
	return names
}

// isOn reports whether the loop is attached to a device of the stack.
func (l *loop) isOn(stack sys.BlockStack) bool {
	return stack.Numbers[l.device] || !l.hasAnswered() && stack.Nodes[l.sysfs.Path]
}

// mayBeOn is isOn with the doubtful cases. If nothing is known of a loop's file, it may be a bind of the
// node of any other device that has the loop's size.
func (l *loop) mayBeOn(stack sys.BlockStack) bool {
	isUnknown := !l.hasAnswered() && l.file == nil && !strings.HasPrefix(l.sysfs.Path, "/dev/")
	return l.isOn(stack) || isUnknown && stack.Sizes[l.sysfs.Size] && !stack.Nodes["/dev/"+l.sysfs.Name]
}

// stackOn returns the named block device with everything that is built on it. That includes the loop
// devices for which isOn returns true, whose names it also returns.
func (s *survey) stackOn(name string, loops []*loop, isOn func(*loop, sys.BlockStack) bool) (stack sys.BlockStack, above []string) {
	loops = slices.Clone(loops)
	for {
		s.proc.err = cmp.Or(s.proc.err, stack.Add(name))
		i := slices.IndexFunc(loops, func(l *loop) bool { return isOn(l, stack) })
		if i < 0 {
			return stack, above
		}
		name = loops[i].sysfs.Name
		above = append(above, name)
		loops = slices.Delete(loops, i, i+1)
	}
}

// isStoredOn reports whether the filesystem of n is on a device of the stack. The table
// tells a btrfs mount's device only by the path that it was mounted by, which may be a symlink.
func (s *survey) isStoredOn(n *mounttree.Node, stack sys.BlockStack) bool {
	if n.FSType != "btrfs" || !path.IsAbs(n.Source) || stack.Holds(&n.Mount) {
		return stack.Holds(&n.Mount)
	}
	return slices.ContainsFunc(s.hostViews(), func(v *view) bool { return stack.Numbers[s.lookUp(v, n.Source).blockDevice()] })
}
