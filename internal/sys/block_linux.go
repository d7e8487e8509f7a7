package sys

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// This file reads information about block devices from /sys. If /sys is not mounted, the functions
// find no devices and return no error.

const blockDir = "/sys/class/block/"

// A Loop is a loop device that is attached to a file.
type Loop struct {
	Name string // the kernel's name, such as "loop0"
	// Path is the file's path through the mount by which the file was opened. That mount may be in
	// another namespace. If it has been detached, Path starts at that mount's root.
	Path string
	Size int64 // the device's size in bytes, which is at most the file's
}

// Loops returns the machine's attached loop devices. It never waits for the filesystems of their files.
func Loops() (loops []Loop, err error) {
	var sysfs sysfsReader
	for _, name := range sysfs.list("/sys/block") {
		if !strings.HasPrefix(name, "loop") {
			continue
		}
		if file := sysfs.read(blockDir + name + "/loop/backing_file"); file != "" {
			loops = append(loops, Loop{Name: name, Path: file, Size: sysfs.size(name)})
		}
	}
	return loops, sysfs.err
}

// LoopBacking asks the loop device that is open as fd for its number, and for the identity of its file.
// device is the file's own device number if the file is a device node, and otherwise 0. The call blocks
// if the file's server hangs, and fails with ENXIO if the loop device is not attached.
func LoopBacking(fd FD) (number uint32, file FileID, device uint64, err error) {
	status, err := unix.IoctlLoopGetStatus64(fd.Int())
	if err != nil {
		return 0, FileID{}, 0, err
	}
	return status.Number, FileID{status.Device, status.Inode}, status.Rdevice, nil
}

// BlockName returns the kernel's name for a block device number, such as "sdb1". It returns "" if
// /sys does not list the device.
func BlockName(device uint64) string {
	link, _ := Readlink(Cwd, fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	_, name := path.Split(link)
	return name
}

// A BlockStack is a block device, its partitions, and all the devices that are built on any of
// them. An example is sdb, its partition sdb1, and an LVM volume on sdb1. The zero BlockStack is empty.
type BlockStack struct {
	// Numbers holds the device number of every device in the stack.
	Numbers map[uint64]bool
	// Sizes holds the size in bytes of every device in the stack.
	Sizes map[int64]bool
	// Nodes holds the usual /dev paths of every device in the stack. If one of the devices belongs
	// to a btrfs filesystem, Nodes also holds the other devices of that filesystem.
	Nodes map[string]bool
	// Above lists the /dev paths of the devices that are built on another device of the stack, as
	// device-mapper and md devices are.
	Above []string
}

// Add adds the device with the given kernel name, such as "sdb", to the stack, with its partitions and
// the devices that are built on those. It adds nothing if the device does not exist.
func (s *BlockStack) Add(name string) error {
	if s.Numbers == nil {
		*s = BlockStack{Numbers: map[uint64]bool{}, Nodes: map[string]bool{}, Sizes: map[int64]bool{}}
	}
	var sysfs sysfsReader
	s.add(&sysfs, name)
	return sysfs.err
}

// add adds the named device to the stack, and then, recursively, the device's partitions and the
// devices that are built on it.
func (s *BlockStack) add(sysfs *sysfsReader, name string) {
	var major, minor uint32
	if _, err := fmt.Sscanf(sysfs.read(blockDir+name+"/dev"), "%d:%d", &major, &minor); err != nil {
		return
	}
	s.Numbers[unix.Mkdev(major, minor)] = true
	s.Sizes[sysfs.size(name)] = true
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

// size returns the size of the named device in bytes. /sys counts in units of 512 on every device.
func (r *sysfsReader) size(name string) int64 {
	sectors, _ := strconv.ParseInt(r.read(blockDir+name+"/size"), 10, 64)
	return sectors * 512
}

// devPath returns the path under which users know the named device: /dev/mapper/vg-data for a
// device-mapper device such as dm-0, and /dev/<name> for any other device.
func (r *sysfsReader) devPath(name string) string {
	if mapped := r.read(blockDir + name + "/dm/name"); mapped != "" {
		return "/dev/mapper/" + mapped
	}
	return "/dev/" + name
}
