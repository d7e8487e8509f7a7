package diagnose

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// This file has the references that a thread can hold, and the kernel itself.

func (t thread) holder(how string) Holder {
	return Holder{How: how, PID: t.pid, Namespace: t.namespace}
}

// likelyReferences goes by the text of links, which proves nothing but is three times as fast.
// So on a crowded host most holders are found before the time has run out.
func (t thread) likelyReferences() {
	if len(t.suspectsOver(t.readlink(t.dir+"/cwd"))) > 0 {
		t.directories()
	}
	for _, fd := range t.list(t.dir + "/fd") {
		link := t.readlink(t.dir + "/fd/" + fd)
		if len(t.suspectsOver(cmp.Or(t.bound[link], link))) > 0 || t.task.Ctx.Err() != nil {
			t.addNamespace()
			t.openFiles()
			return
		}
	}
}

func (t thread) directories() {
	t.addNamespace()
	t.link("cwd", "working directory")
	t.link("root", "root directory")
}

func (t thread) link(name, how string) {
	if id, err := t.mountOf(t.dir + "/" + name); err == nil {
		t.uses(id, t.holder(how))
	} else {
		t.usesPath(t.readlink(t.dir+"/"+name), t.holder(how)) // a stale NFS directory
	}
}

func (t thread) openFiles() {
	for _, fd := range t.list(t.dir + "/fdinfo") {
		if t.task.Ctx.Err() != nil {
			return
		}
		info := t.read(t.dir + "/fdinfo/" + fd)
		id := sys.MountIDIn(info)
		if id == 0 {
			continue
		}
		t.uses(id, t.holder("open file"))
		t.registeredFiles(info)
		// All sockets are on one mount, so one look tells for the others.
		if isSocket, known := t.isSocket[id]; isSocket || !known {
			if link := t.readlink(t.dir + "/fd/" + fd); link != "" {
				if t.isSocket[id] = strings.HasPrefix(link, "socket:["); t.isSocket[id] {
					t.socket(fd, link)
				}
			}
		}
	}
}

// registeredFiles are held by an io_uring, with no descriptor. Older kernels list only
// their last names, which tell nothing.
func (t thread) registeredFiles(info string) {
	_, files, _ := strings.Cut(info, "\nUserFiles:")
	for line := range strings.Lines(files) {
		if _, file, found := strings.Cut(line, ": /"); found {
			t.usesPath("/"+mounttree.Unescape(strings.TrimSuffix(file, "\n")), t.holder("open file"))
		}
	}
}

// socket asks the socket itself for its mount. The name that it was bound to may be
// relative, lead through symlinks, or have been deleted since.
func (t thread) socket(fd, link string) {
	t.addNetwork(t.dir)
	name, isBound := t.bound[link]
	if !isBound {
		return
	}
	h := t.holder("bound socket")
	if number, _ := strconv.Atoi(fd); t.direct {
		if pin, err := sys.OpenPathOfSocket(t.tid, number); err == nil {
			defer sys.Close(pin)
			if id, err := t.task.Namespace.MountID(pin); err == nil {
				t.uses(id, h)
				return
			}
		} else if err == unix.EBADF { // closed since
			return
		}
	}
	t.mayMiss(socketsByName)
	if !path.IsAbs(name) {
		name = t.readlink(t.dir+"/cwd") + "/" + name
	}
	t.usesPath(path.Clean(name), h)
}

// addNetwork reads what is listed for each network namespace, for that of one thread.
func (s *scan) addNetwork(dir string) {
	namespace := s.readlink(dir + "/ns/net")
	if s.namespaces[namespace] {
		return
	}
	s.namespaces[namespace] = true
	s.exports(dir)
	for line := range strings.Lines(s.read(dir + "/net/unix")) {
		const inodeColumn = 6
		if fields := strings.Fields(line); len(fields) > inodeColumn+1 && fields[inodeColumn+1][0] != '@' { // not abstract
			inode := fields[inodeColumn]
			_, s.bound["socket:["+inode+"]"], _ = strings.Cut(strings.TrimSuffix(line, "\n"), " "+inode+" ")
		}
	}
}

// mappings includes the program, whose file is held even if none of it is mapped any more.
func (t thread) mappings() {
	h := t.holder("mapping")
	if len(t.suspectsOver(t.readlink(t.dir+"/exe"))) > 0 {
		t.link("exe", h.How)
	}
	previous := ""
	for line := range strings.Lines(t.read(t.dir + "/maps")) {
		_, file, found := strings.Cut(line, " /")
		if !found || file == previous {
			continue
		}
		previous, file = file, "/"+strings.ReplaceAll(strings.TrimSuffix(file, "\n"), `\012`, "\n")
		if len(t.suspectsOver(file)) == 0 {
			continue
		}
		// The path may be of a layer beneath. The link tells, but only to the machine's root.
		start, end, _ := strings.Cut(line[:strings.IndexByte(line, ' ')], "-")
		if id, err := t.mountOf(t.dir + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")); err == nil {
			t.uses(id, h)
		} else {
			t.usesPath(file, h)
		}
	}
}

// kernelReferences are those that the kernel holds for no process.
func (s *scan) kernelReferences(mounts []mounttree.Mount) {
	files, err := sys.LoopFiles()
	s.failed(err)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		s.usesPath(files[name], Holder{How: loopDevice, Device: "/dev/" + name})
	}
	for _, m := range mounts {
		if m.IsFileBacked() {
			s.usesPath(m.Source, Holder{How: fileBackedMount, Device: m.Path})
		}
	}
	for _, path := range leadingPaths(s.read("swaps")) {
		s.usesPath(path, Holder{How: swapFile, Device: path})
	}
	s.addNetwork("self")
}

// exports reads the NFS server's cache for a thread's network namespace. It is the cache
// that holds a mount, not /etc/exports, and so does an entry that is marked as refused or unanswered.
func (s *scan) exports(dir string) {
	cache := s.read(dir + "/net/rpc/nfsd.export/content")
	for _, path := range leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/")) {
		s.usesPath(path, Holder{How: nfsExport, Device: path})
	}
}

// leadingPaths returns the first column of a table in which the kernel escapes spaces and tabs.
func leadingPaths(table string) (paths []string) {
	for line := range strings.Lines(table) {
		if end := strings.IndexAny(line, " \t"); end > 0 && line[0] == '/' {
			paths = append(paths, mounttree.Unescape(line[:end]))
		}
	}
	return paths
}
