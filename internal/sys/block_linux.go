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

// This file has what /sys shows of block devices. Without /sys there seem to be none.

const blockDir = "/sys/class/block/"

// LoopFiles returns the path of each loop device's backing file, by the device's name.
func LoopFiles() (map[string]string, error) {
	var r sysfs
	files := map[string]string{}
	for _, name := range r.list("/sys/block") {
		if !strings.HasPrefix(name, "loop") {
			continue
		}
		if file := r.read(blockDir + name + "/loop/backing_file"); file != "" {
			files[name] = file
		}
	}
	return files, r.err
}

// BlockName returns the kernel's name for a device number, such as "sdb1", or "".
func BlockName(device uint64) string {
	link, _ := Readlink(unix.AT_FDCWD, fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(device), unix.Minor(device)))
	_, name := path.Split(link)
	return name
}

// A BlockStack is a block device, its partitions, and all the devices that are built on those.
type BlockStack struct {
	// Numbers and Nodes have each one's device number, and its usual paths in /dev.
	Numbers map[uint64]bool
	Nodes   map[string]bool
	// Above has the paths of the devices that are built on another, as by device-mapper or md.
	Above []string
}

// StackOn returns the stack on the device with that name.
func StackOn(name string) (BlockStack, error) {
	var r sysfs
	s := BlockStack{Numbers: map[uint64]bool{}, Nodes: map[string]bool{}}
	if name != "" {
		s.add(&r, name)
	}
	return s, r.err
}

func (s *BlockStack) add(r *sysfs, name string) {
	var major, minor uint32
	if _, err := fmt.Sscanf(r.read(blockDir+name+"/dev"), "%d:%d", &major, &minor); err != nil {
		return
	}
	s.Numbers[unix.Mkdev(major, minor)] = true
	// The table names only one of the devices of a btrfs.
	members := []string{name}
	if found, _ := filepath.Glob("/sys/fs/btrfs/*/devices/" + name); len(found) > 0 {
		members = r.list(path.Dir(found[0]))
	}
	for _, each := range members {
		s.Nodes["/dev/"+each], s.Nodes[r.node(each)] = true, true
	}
	for _, entry := range r.list(blockDir + name) {
		if strings.HasPrefix(entry, name) { // a partition
			s.add(r, entry)
		}
	}
	for _, holder := range r.list(blockDir + name + "/holders") {
		s.Above = append(s.Above, r.node(holder))
		s.add(r, holder)
	}
}

// LoopsOn returns the loop devices that are set up on a device of the stack, which they do not claim.
func LoopsOn(s BlockStack) (nodes []string, err error) {
	files, err := LoopFiles()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if s.Nodes[files[name]] {
			nodes = append(nodes, "/dev/"+name)
		}
	}
	return nodes, err
}

// Holds reports whether m is a mount of a filesystem in the stack. btrfs has device numbers of its own.
func (s BlockStack) Holds(m *mounttree.Mount) bool {
	return s.Numbers[unix.Mkdev(m.Major, m.Minor)] || m.FSType == "btrfs" && s.Nodes[m.Source]
}

// sysfs reads as empty what is not there, since a device may go at any moment.
type sysfs struct{ err error }

func (r *sysfs) note(err error) {
	if !fault.IsAny(err, unix.ENODEV, unix.ENXIO) {
		r.err = cmp.Or(r.err, unlessAbsent(errors.Unwrap(err)))
	}
}

func (r *sysfs) read(file string) string {
	text, err := os.ReadFile(file)
	r.note(err)
	return strings.TrimSuffix(string(text), "\n")
}

func (r *sysfs) list(dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	r.note(err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// node returns the path by which people know a device.
func (r *sysfs) node(name string) string {
	if mapped := r.read(blockDir + name + "/dm/name"); mapped != "" {
		return "/dev/mapper/" + mapped
	}
	return "/dev/" + name
}
