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

// This file finds the references that keep a mount busy: first those of a thread, then those that
// the kernel holds without any process. proc(5) describes most of the files that are read here.

// holder returns a Holder for t's process. how is the kind of reference, such as "open file".
func (t thread) holder(how string) Holder {
	return Holder{How: how, PID: t.pid, Namespace: t.namespace}
}

// scanLikelyReferences is a quick first check of t. It reads the links of t's working directory and
// descriptors, and makes the exact check by mount ID only if a link's path lies under a candidate.
// A path proves nothing, but reading it is three times as fast. So on a host with thousands of
// processes, most holders are found before the scan runs out of time.
func (s *scan) scanLikelyReferences(t thread) {
	if len(s.candidatesContaining(s.proc.readlink(t.dir+"/cwd"))) > 0 {
		s.scanCwdAndRoot(t)
	}
	for _, fd := range s.proc.list(t.dir + "/fd") {
		link := s.proc.readlink(t.dir + "/fd/" + fd)
		filePath := cmp.Or(s.socketNames[link], link)
		if len(s.candidatesContaining(filePath)) > 0 || s.task.Ctx.Err() != nil {
			s.scanMountTable(t)
			s.scanOpenFiles(t)
			return
		}
	}
}

// scanCwdAndRoot records the mounts of t's working directory and root directory as used by t. It
// first adds the candidates in t's mount namespace.
func (s *scan) scanCwdAndRoot(t thread) {
	s.scanMountTable(t)
	s.scanLink(t, "cwd", "working directory")
	s.scanLink(t, "root", "root directory")
}

// scanLink records that t uses the mount that the link /proc/TID/name leads to. If the link cannot be
// opened, as when it leads to a stale NFS directory, scanLink matches the link's path instead.
func (s *scan) scanLink(t thread, name, how string) {
	if id, err := s.proc.mountIDOf(t.dir + "/" + name); err == nil {
		s.recordUse(id, t.holder(how))
	} else {
		s.recordUseByPath(s.proc.readlink(t.dir+"/"+name), t.holder(how))
	}
}

// scanOpenFiles records the mount of each of t's descriptors as used by t. The mount's ID comes from
// /proc/TID/fdinfo, so the file itself is not accessed. An io_uring or a Unix socket can hold further
// mounts, which are recorded too.
func (s *scan) scanOpenFiles(t thread) {
	for _, fd := range s.proc.list(t.dir + "/fdinfo") {
		if s.task.Ctx.Err() != nil {
			return
		}
		info := s.proc.read(t.dir + "/fdinfo/" + fd)
		id := sys.ParseFdinfoMountID(info)
		if id == 0 {
			continue
		}
		s.recordUse(id, t.holder("open file"))
		s.scanIOUringFiles(t, info)
		// The readlink below only tests whether the descriptor is a socket. All sockets are on the
		// kernel's sockfs mount, so skip it if this mount ID is already known not to be sockfs.
		if isSocket, known := s.isSocketMount[id]; known && !isSocket {
			continue
		}
		link := s.proc.readlink(t.dir + "/fd/" + fd)
		if link == "" {
			continue
		}
		s.isSocketMount[id] = strings.HasPrefix(link, "socket:[")
		if s.isSocketMount[id] {
			s.scanSocket(t, fd, link)
		}
	}
}

// scanIOUringFiles records the files that are registered with an io_uring, given the text of a
// descriptor's fdinfo. The ring keeps such a file open even after the file's own descriptor is closed.
// Older kernels list only each file's base name, which does not identify a mount and is ignored.
func (s *scan) scanIOUringFiles(t thread, info string) {
	_, files, _ := strings.Cut(info, "\nUserFiles:")
	for line := range strings.Lines(files) {
		if _, file, found := strings.Cut(line, ": /"); found {
			s.recordUseByPath("/"+mounttree.Unescape(strings.TrimSuffix(file, "\n")), t.holder("open file"))
		}
	}
}

// scanSocket checks whether t's descriptor fd is a Unix socket that is bound to a file, and records
// that file's mount as used by t. link is the descriptor's link in /proc, such as "socket:[1234]".
//
// Where possible, scanSocket gets the file from the socket itself (the SIOCUNIXFILE ioctl). The path
// that the socket was bound to is only a fallback, because that path may be relative, lead through
// symlinks, or have been deleted since.
func (s *scan) scanSocket(t thread, fd, link string) {
	s.scanNetNamespace(t.dir)
	name, isBound := s.socketNames[link]
	if !isBound {
		return
	}
	h := t.holder("bound socket")
	if s.canUsePIDs {
		number, _ := strconv.Atoi(fd)
		if pathFD, err := sys.OpenPathOfSocket(t.tid, number); err == nil {
			defer sys.Close(pathFD)
			if id, err := s.task.Namespace.MountID(pathFD); err == nil {
				s.recordUse(id, h)
				return
			}
		} else if err == unix.EBADF { // the process has closed the socket in the meantime
			return
		}
	}
	s.addLimitation(limitSocketsByName)
	if !path.IsAbs(name) {
		name = s.proc.readlink(t.dir+"/cwd") + "/" + name
	}
	s.recordUseByPath(path.Clean(name), h)
}

// scanNetNamespace reads the two tables that exist once per network namespace: the NFS exports, and
// the bound Unix sockets, which it adds to s.socketNames. dir is the directory in /proc of a thread in
// the namespace. Each namespace is read only once.
func (s *scan) scanNetNamespace(dir string) {
	namespace := s.proc.readlink(dir + "/ns/net")
	if s.seenNamespaces[namespace] {
		return
	}
	s.seenNamespaces[namespace] = true
	s.scanNFSExports(dir)
	for line := range strings.Lines(s.proc.read(dir + "/net/unix")) {
		const (
			inodeColumn = 6
			pathColumn  = 7
		)
		// An unbound socket has no path. An abstract socket, shown with a leading '@', has no file.
		fields := strings.Fields(line)
		if len(fields) <= pathColumn || fields[pathColumn][0] == '@' {
			continue
		}
		// The path may contain spaces, so take the whole rest of the line after the inode number.
		inode := fields[inodeColumn]
		_, name, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " "+inode+" ")
		s.socketNames["socket:["+inode+"]"] = name
	}
}

// scanMappings records the mounts of the files that t has mapped into memory. It includes t's
// executable, which the kernel keeps open even if no part of it is mapped any more.
func (s *scan) scanMappings(t thread) {
	h := t.holder("mapping")
	if len(s.candidatesContaining(s.proc.readlink(t.dir+"/exe"))) > 0 {
		s.scanLink(t, "exe", h.How)
	}
	previous := ""
	for line := range strings.Lines(s.proc.read(t.dir + "/maps")) {
		// A line looks like "00400000-00452000 r-xp 00000000 08:02 173521  /usr/bin/app". One file
		// usually has several consecutive lines, of which only the first is checked.
		_, listed, found := strings.Cut(line, " /")
		if !found || listed == previous {
			continue
		}
		previous = listed
		file := "/" + strings.ReplaceAll(strings.TrimSuffix(listed, "\n"), `\012`, "\n")
		if len(s.candidatesContaining(file)) == 0 {
			continue
		}
		// The file's path is inside one of the mounts that the scan is looking for. But a path does not
		// prove that the file is on that mount: it may be on an older mount which that one hides. The
		// link in map_files gives the exact mount. Following that link needs CAP_SYS_ADMIN or
		// CAP_CHECKPOINT_RESTORE in the initial user namespace (proc_map_files_get_link in
		// fs/proc/base.c), so the path is the fallback. The link's name has no leading zeros.
		start, end, _ := strings.Cut(line[:strings.IndexByte(line, ' ')], "-")
		link := t.dir + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")
		if id, err := s.proc.mountIDOf(link); err == nil {
			s.recordUse(id, h)
		} else {
			s.recordUseByPath(file, h)
		}
	}
}

// scanKernelReferences records the files that the kernel keeps open without any process: the backing
// files of loop devices, the sources of EROFS and eCryptfs mounts, swap files, and NFS exports.
// mounts is the caller's mount table.
func (s *scan) scanKernelReferences(mounts []mounttree.Mount) {
	files, err := sys.LoopFiles()
	s.proc.noteFailure(err)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		s.recordUseByPath(files[name], Holder{How: loopDevice, Device: "/dev/" + name})
	}
	for _, m := range mounts {
		if m.IsFileBacked() {
			s.recordUseByPath(m.Source, Holder{How: fileBackedMount, Device: m.Path})
		}
	}
	for _, path := range leadingPaths(s.proc.read("swaps")) {
		s.recordUseByPath(path, Holder{How: swapFile, Device: path})
	}
	s.scanNetNamespace("self")
}

// scanNFSExports records the directories in the kernel NFS server's export cache, for the network
// namespace of the thread whose directory in /proc is dir. An entry in this cache keeps a mount busy,
// whatever /etc/exports says. That includes entries that were refused or are still unanswered, which
// the kernel prints with a leading "# ".
func (s *scan) scanNFSExports(dir string) {
	cache := s.proc.read(dir + "/net/rpc/nfsd.export/content")
	for _, path := range leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/")) {
		s.recordUseByPath(path, Holder{How: nfsExport, Device: path})
	}
}

// leadingPaths returns the absolute paths in the first column of a kernel table such as /proc/swaps.
// It decodes the octal escapes, such as \040, that the kernel writes for spaces and tabs in a path.
func leadingPaths(table string) (paths []string) {
	for line := range strings.Lines(table) {
		if end := strings.IndexAny(line, " \t"); end > 0 && line[0] == '/' {
			paths = append(paths, mounttree.Unescape(line[:end]))
		}
	}
	return paths
}
