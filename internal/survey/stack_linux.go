package survey

// This file reads in /sys what is built on a block device. If /sys is not mounted, it finds no devices.

import (
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

const blockDir = "/sys/class/block/"

// A stack is a block device, its partitions, and all the devices that are built on any of them. An
// example is sdb, its partition sdb1, and an LVM volume on sdb1.
type stack struct {
	numbers map[uint64]bool // the device number of every device
	sizes   map[int64]bool  // the size in bytes of every device
	// nodes has the usual /dev paths of every device. If one of the devices belongs to a btrfs
	// filesystem, it also has the other devices of that filesystem.
	nodes map[string]bool
	// above has the /dev paths of the devices that the kernel lists as built on another of the stack,
	// as device-mapper and md devices are. loops has the loop devices that are attached to one.
	above []string
	loops []*loop
}

// stackOn returns the stack of the device with a name such as "sdb". isOn says which loops belong to it.
func (p *reader) stackOn(name string, loops []*loop, isOn func(*loop, *stack) bool) *stack {
	st := &stack{numbers: map[uint64]bool{}, sizes: map[int64]bool{}, nodes: map[string]bool{}}
	for {
		p.addDevice(st, name)
		i := slices.IndexFunc(loops, func(l *loop) bool { return isOn(l, st) && !slices.Contains(st.loops, l) })
		if i < 0 {
			return st
		}
		st.loops = append(st.loops, loops[i])
		name = loops[i].name
	}
}

// addDevice adds the named device to the stack if it exists, and then, recursively, the device's
// partitions and the devices that are built on it.
func (p *reader) addDevice(st *stack, name string) {
	number := parseDevice(p.read(blockDir+name+"/dev"), 10)
	if number == 0 {
		return
	}
	st.numbers[number] = true
	st.sizes[p.sizeOf(name)] = true
	// A btrfs filesystem can span several devices, and the mount table gives only one of them as
	// the mount's source. Record them all, so that holds recognizes the mount by any of them.
	members := []string{name}
	if found, _ := filepath.Glob("/sys/fs/btrfs/*/devices/" + name); len(found) > 0 {
		members = p.list(path.Dir(found[0]))
	}
	for _, member := range members {
		st.nodes["/dev/"+member] = true
		st.nodes[p.usualNode(member)] = true
	}
	for _, entry := range p.listDevices(blockDir+name, name) { // a partition, such as sdb1 in the directory of sdb
		p.addDevice(st, entry)
	}
	for _, above := range p.listDevices(blockDir+name+"/holders", "") {
		st.above = append(st.above, p.usualNode(above))
		p.addDevice(st, above)
	}
}

// listDevices returns, in order, the names in a directory that have the prefix.
func (p *reader) listDevices(dir, prefix string) []string {
	names := slices.DeleteFunc(p.list(dir), func(name string) bool { return !strings.HasPrefix(name, prefix) })
	slices.Sort(names)
	return names
}

// sizeOf returns the size of the named device in bytes. /sys counts in units of 512 on every device.
func (p *reader) sizeOf(name string) int64 {
	sectors, _ := strconv.ParseInt(p.read(blockDir+name+"/size"), 10, 64)
	return sectors * 512
}

// usualNode returns the path under which users know the named device: /dev/mapper/vg-data for a
// device-mapper device such as dm-0, and /dev/<name> for any other device.
func (p *reader) usualNode(name string) string {
	if mapped := p.read(blockDir + name + "/dm/name"); mapped != "" {
		return "/dev/mapper/" + mapped
	}
	return "/dev/" + name
}

// holds reports whether m's filesystem is stored on a device of the stack. A btrfs mount is matched
// by its source path, because the device number that btrfs reports is not that of a block device.
func (st *stack) holds(m mounttree.Mount) bool {
	return st.numbers[unix.Mkdev(m.Major, m.Minor)] || m.FSType == "btrfs" && st.nodes[m.Source]
}

// isStoredOn is st.holds, but also follows a btrfs mount's source, which may be a symlink.
func (s *survey) isStoredOn(m mount, st *stack) bool {
	leadsToStack := func(v *view) bool { return st.numbers[s.lookUp(v, m.Source).blockDevice()] }
	return st.holds(m.Mount) || m.FSType == "btrfs" && path.IsAbs(m.Source) && slices.ContainsFunc(s.hostViews(), leadsToStack)
}
