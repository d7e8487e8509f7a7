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

// scanLikelyReferences goes by the text of links, which proves nothing but is three times as fast.
// So on a crowded host most holders are found before the time has run out.
func (t thread) scanLikelyReferences() {
	if len(t.candidatesContaining(t.readlink(t.dir+"/cwd"))) > 0 {
		t.scanCwdAndRoot()
	}
	for _, fd := range t.list(t.dir + "/fd") {
		link := t.readlink(t.dir + "/fd/" + fd)
		if len(t.candidatesContaining(cmp.Or(t.socketNames[link], link))) > 0 || t.task.Ctx.Err() != nil {
			t.scanMountTable()
			t.scanOpenFiles()
			return
		}
	}
}

func (t thread) scanCwdAndRoot() {
	t.scanMountTable()
	t.scanLink("cwd", "working directory")
	t.scanLink("root", "root directory")
}

func (t thread) scanLink(name, how string) {
	if id, err := t.mountIDOf(t.dir + "/" + name); err == nil {
		t.recordUse(id, t.holder(how))
	} else {
		t.recordUseByPath(t.readlink(t.dir+"/"+name), t.holder(how)) // a stale NFS directory
	}
}

func (t thread) scanOpenFiles() {
	for _, fd := range t.list(t.dir + "/fdinfo") {
		if t.task.Ctx.Err() != nil {
			return
		}
		info := t.read(t.dir + "/fdinfo/" + fd)
		id := sys.MountIDIn(info)
		if id == 0 {
			continue
		}
		t.recordUse(id, t.holder("open file"))
		t.scanIOUringFiles(info)
		// All sockets are on one mount, so one look tells for the others.
		if isSocket, known := t.isSocketMount[id]; isSocket || !known {
			if link := t.readlink(t.dir + "/fd/" + fd); link != "" {
				if t.isSocketMount[id] = strings.HasPrefix(link, "socket:["); t.isSocketMount[id] {
					t.scanSocket(fd, link)
				}
			}
		}
	}
}

// scanIOUringFiles are held by an io_uring, with no descriptor. Older kernels list only
// their last names, which tell nothing.
func (t thread) scanIOUringFiles(info string) {
	_, files, _ := strings.Cut(info, "\nUserFiles:")
	for line := range strings.Lines(files) {
		if _, file, found := strings.Cut(line, ": /"); found {
			t.recordUseByPath("/"+mounttree.Unescape(strings.TrimSuffix(file, "\n")), t.holder("open file"))
		}
	}
}

// scanSocket asks the socket itself for its mount. The name that it was bound to may be
// relative, lead through symlinks, or have been deleted since.
func (t thread) scanSocket(fd, link string) {
	t.scanNetNamespace(t.dir)
	name, isBound := t.socketNames[link]
	if !isBound {
		return
	}
	h := t.holder("bound socket")
	if number, _ := strconv.Atoi(fd); t.canUsePIDs {
		if pin, err := sys.OpenPathOfSocket(t.tid, number); err == nil {
			defer sys.Close(pin)
			if id, err := t.task.Namespace.MountID(pin); err == nil {
				t.recordUse(id, h)
				return
			}
		} else if err == unix.EBADF { // closed since
			return
		}
	}
	t.addLimitation(limitSocketsByName)
	if !path.IsAbs(name) {
		name = t.readlink(t.dir+"/cwd") + "/" + name
	}
	t.recordUseByPath(path.Clean(name), h)
}

// scanNetNamespace reads what is listed for each network namespace, for that of one thread.
func (s *scan) scanNetNamespace(dir string) {
	namespace := s.readlink(dir + "/ns/net")
	if s.seenNamespaces[namespace] {
		return
	}
	s.seenNamespaces[namespace] = true
	s.scanNFSExports(dir)
	for line := range strings.Lines(s.read(dir + "/net/unix")) {
		const inodeColumn = 6
		if fields := strings.Fields(line); len(fields) > inodeColumn+1 && fields[inodeColumn+1][0] != '@' { // not abstract
			inode := fields[inodeColumn]
			_, s.socketNames["socket:["+inode+"]"], _ = strings.Cut(strings.TrimSuffix(line, "\n"), " "+inode+" ")
		}
	}
}

// scanMappings includes the program, whose file is held even if none of it is mapped any more.
func (t thread) scanMappings() {
	h := t.holder("mapping")
	if len(t.candidatesContaining(t.readlink(t.dir+"/exe"))) > 0 {
		t.scanLink("exe", h.How)
	}
	previous := ""
	for line := range strings.Lines(t.read(t.dir + "/maps")) {
		_, file, found := strings.Cut(line, " /")
		if !found || file == previous {
			continue
		}
		previous, file = file, "/"+strings.ReplaceAll(strings.TrimSuffix(file, "\n"), `\012`, "\n")
		if len(t.candidatesContaining(file)) == 0 {
			continue
		}
		// The path may be of a layer beneath. The link tells, but only to the machine's root.
		start, end, _ := strings.Cut(line[:strings.IndexByte(line, ' ')], "-")
		if id, err := t.mountIDOf(t.dir + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")); err == nil {
			t.recordUse(id, h)
		} else {
			t.recordUseByPath(file, h)
		}
	}
}

// scanKernelReferences are those that the kernel holds for no process.
func (s *scan) scanKernelReferences(mounts []mounttree.Mount) {
	files, err := sys.LoopFiles()
	s.noteFailure(err)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		s.recordUseByPath(files[name], Holder{How: loopDevice, Device: "/dev/" + name})
	}
	for _, m := range mounts {
		if m.IsFileBacked() {
			s.recordUseByPath(m.Source, Holder{How: fileBackedMount, Device: m.Path})
		}
	}
	for _, path := range leadingPaths(s.read("swaps")) {
		s.recordUseByPath(path, Holder{How: swapFile, Device: path})
	}
	s.scanNetNamespace("self")
}

// scanNFSExports reads the NFS server's cache for a thread's network namespace. It is the cache
// that holds a mount, not /etc/exports, and so does an entry that is marked as refused or unanswered.
func (s *scan) scanNFSExports(dir string) {
	cache := s.read(dir + "/net/rpc/nfsd.export/content")
	for _, path := range leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/")) {
		s.recordUseByPath(path, Holder{How: nfsExport, Device: path})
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
