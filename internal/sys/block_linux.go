package sys

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// This file reads information about block devices from /sys. If /sys is not mounted, the functions
// find no devices and return no error.

const blockDir = "/sys/class/block/"

// LoopFiles maps the name of each loop device that is in use, such as "loop0", to the path of the
// device's backing file.
func LoopFiles() (map[string]string, error) {
	var sysfs sysfsReader
	files := map[string]string{}
	for _, name := range sysfs.list("/sys/block") {
		if !strings.HasPrefix(name, "loop") {
			continue
		}
		if file := sysfs.read(blockDir + name + "/loop/backing_file"); file != "" {
			files[name] = file
		}
	}
	return files, sysfs.err
}

// BlockName returns the kernel's name for a block device number, such as "sdb1". It returns "" if
// /sys does not list the device.
func BlockName(device uint64) string {
	link, _ := Readlink(unix.AT_FDCWD, fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	_, name := path.Split(link)
	return name
}

// A BlockStack is a block device, its partitions, and all the devices that are built on any of
// them. An example is sdb, its partition sdb1, and an LVM volume on sdb1.
type BlockStack struct {
	// Numbers holds the device number of every device in the stack.
	Numbers map[uint64]bool
	// Nodes holds the usual /dev paths of every device in the stack. If one of the devices belongs
	// to a btrfs filesystem, Nodes also holds the other devices of that filesystem.
	Nodes map[string]bool
	// Above lists the /dev paths of the devices that are built on another device of the stack, as
	// device-mapper and md devices are.
	Above []string
}

// StackOn returns the BlockStack whose bottom device has the given kernel name, such as "sdb". The
// stack is empty if name is "" or the device does not exist.
func StackOn(name string) (BlockStack, error) {
	var sysfs sysfsReader
	s := BlockStack{Numbers: map[uint64]bool{}, Nodes: map[string]bool{}}
	if name != "" {
		s.add(&sysfs, name)
	}
	return s, sysfs.err
}

// add adds the named device to the stack, and then, recursively, the device's partitions and the
// devices that are built on it.
func (s *BlockStack) add(sysfs *sysfsReader, name string) {
	var major, minor uint32
	if _, err := fmt.Sscanf(sysfs.read(blockDir+name+"/dev"), "%d:%d", &major, &minor); err != nil {
		return
	}
	s.Numbers[unix.Mkdev(major, minor)] = true
	// A btrfs filesystem can span several devices, and the mount table gives only one of them as
	// the mount's source. Record them all, so that Holds recognizes the mount by any of them.
	members := []string{name}
	if found, _ := filepath.Glob("/sys/fs/btrfs/*/devices/" + name); len(found) > 0 {
		members = sysfs.list(path.Dir(found[0]))
	}
	for _, member := range members {
		s.Nodes["/dev/"+member] = true
		s.Nodes[sysfs.devPath(member)] = true
	}
	for _, entry := range sysfs.list(blockDir + name) {
		if strings.HasPrefix(entry, name) { // a partition, such as sdb1 in the directory of sdb
			s.add(sysfs, entry)
		}
	}
	for _, above := range sysfs.list(blockDir + name + "/holders") {
		s.Above = append(s.Above, sysfs.devPath(above))
		s.add(sysfs, above)
	}
}

// LoopsOn returns the /dev paths of the loop devices whose backing file is a device of the stack,
// as after "losetup -f /dev/sdb". A loop device does not open its backing device exclusively, so
// neither BlockStack.Above nor an open with O_EXCL reveals it.
func LoopsOn(s BlockStack) (nodes []string, err error) {
	files, err := LoopFiles()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if s.Nodes[files[name]] {
			nodes = append(nodes, "/dev/"+name)
		}
	}
	return nodes, err
}

// Holds reports whether m's filesystem is stored on a device of the stack. A btrfs mount is matched
// by its source path, because the device number that btrfs reports is not that of a block device.
func (s BlockStack) Holds(m *mounttree.Mount) bool {
	return s.Numbers[unix.Mkdev(m.Major, m.Minor)] || m.FSType == "btrfs" && s.Nodes[m.Source]
}

// A sysfsReader reads files and directories in /sys. It treats a missing or forbidden one as empty,
// because a device can be removed at any moment.
type sysfsReader struct {
	err error // the first failure that had another cause, such as EMFILE
}

// recordError stores the errno of a failed read in r.err, unless an error is stored already or the
// errno only means that the file or its device is missing or forbidden.
func (r *sysfsReader) recordError(err error) {
	if !fault.IsAny(err, unix.ENODEV, unix.ENXIO) {
		r.err = cmp.Or(r.err, ignoreAbsent(errors.Unwrap(err)))
	}
}

func (r *sysfsReader) read(file string) string {
	text, err := os.ReadFile(file)
	r.recordError(err)
	return strings.TrimSuffix(string(text), "\n")
}

func (r *sysfsReader) list(dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	r.recordError(err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// devPath returns the path under which users know the named device: /dev/mapper/vg-data for a
// device-mapper device such as dm-0, and /dev/<name> for any other device.
func (r *sysfsReader) devPath(name string) string {
	if mapped := r.read(blockDir + name + "/dm/name"); mapped != "" {
		return "/dev/mapper/" + mapped
	}
	return "/dev/" + name
}
