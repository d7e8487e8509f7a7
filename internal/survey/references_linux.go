package survey

// This file lists the references that keep a mount busy: first those of a thread, then those that the
// kernel holds without any process. proc(5) describes most of the files that are read here.

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// unknownPath is how /proc shows a file that has been moved out of the bind mount through which it was
// opened. A reference with this path can be on any mount.
const unknownPath = "/"

// A reference is one hold of a thread on a file.
type reference struct {
	how string // as in Holder.How
	// path is the file's path as the kernel shows it. That is a hint only: the file may be on an older
	// mount that is hidden, or on a mount of another namespace.
	path string
	// link is the link in /proc that leads to the file, if there is one.
	link string
	// fdinfo is the file in /proc that has the mount ID and the open flags, if this is a descriptor.
	fdinfo string
	// mountID is set if the mount is known already, and device if the file's device number is.
	mountID, device uint64
	// onlyReads is set if the reference is known not to change any file.
	onlyReads bool
}

// identify fills in r.mountID, unless the kernel will not tell, and a descriptor's r.onlyReads. It
// does not access the file, so a hung server does not block it.
func (p *procfs) identify(r *reference) {
	switch {
	case r.fdinfo != "":
		info := p.read(r.fdinfo)
		r.mountID = sys.ParseFdinfoMountID(info)
		_, flags, _ := strings.Cut(info, "\nflags:\t")
		flags, _, _ = strings.Cut(flags, "\n")
		mode, err := strconv.ParseUint(flags, 8, 64)
		r.onlyReads = err == nil && mode&unix.O_ACCMODE == unix.O_RDONLY
	case r.link != "":
		// This fails for a stale NFS directory. For a mapping it needs CAP_SYS_ADMIN or
		// CAP_CHECKPOINT_RESTORE in the initial user namespace (proc_map_files_get_link in fs/proc/base.c).
		id, err := p.task.Namespace.MountIDOf(p.task.Namespace.OpenProc(r.link, unix.O_PATH))
		if !p.failedOutside(err) {
			r.mountID = id
		}
	}
}

// eachLink calls visit for t's working directory, root directory, program and descriptors. It leaves
// out what t is known to share with the thread that stands for its process.
func (s *survey) eachLink(t thread, visit func(reference)) {
	follow := func(name, how string, onlyReads bool) {
		link := t.dir + "/" + name
		if target := s.proc.readlink(link); target != "" {
			visit(reference{how: how, path: target, link: link, onlyReads: onlyReads})
		}
	}
	if !t.sharesDirs {
		follow("cwd", "working directory", false)
		follow("root", "root directory", false)
	}
	if t.firstTID == 0 {
		follow("exe", "mapping", true) // The kernel keeps the program open even if none of it is mapped.
	} else if s.canUsePIDs && sys.SameFDTable(t.firstTID, t.tid) {
		return
	}
	for _, fd := range s.proc.list(t.dir + "/fd") {
		link := t.dir + "/fd/" + fd
		switch target := s.proc.readlink(link); {
		case s.proc.result() != nil:
			return
		case strings.HasPrefix(target, "socket:["):
			s.visitSocket(t, fd, target, visit)
		case target == "anon_inode:[io_uring]":
			s.visitRing(t.dir+"/fdinfo/"+fd, visit)
		case path.IsAbs(target), strings.HasPrefix(target, "mnt:["):
			visit(reference{how: "open file", path: target, link: link, fdinfo: t.dir + "/fdinfo/" + fd})
		}
	}
}

// visitRing visits the files that are registered with an io_uring. The ring keeps such a file open even
// after the file's own descriptor is closed. Older kernels list only each file's base name, which does
// not identify a mount and is ignored.
func (s *survey) visitRing(fdinfo string, visit func(reference)) {
	_, files, _ := strings.Cut(s.proc.read(fdinfo), "\nUserFiles:")
	for line := range strings.Lines(files) {
		if _, file, found := strings.Cut(line, ": /"); found {
			visit(reference{how: "open file", path: "/" + mounttree.Unescape(strings.TrimSuffix(file, "\n"))})
		}
	}
}

// visitSocket visits the file that t's descriptor fd is bound to, if it is such a Unix socket. target is
// what the descriptor's link in /proc shows, such as "socket:[1234]".
//
// Where possible, the file comes from the socket itself. The path that the socket was bound to is only
// a fallback, because that path may be relative, lead through symlinks, or have been deleted since.
func (s *survey) visitSocket(t thread, fd, target string, visit func(reference)) {
	s.readNetworkNamespace(t.dir)
	name, isBound := s.network.socketNames[target]
	if !isBound {
		return
	}
	r := reference{how: "bound socket", path: unknownPath}
	if s.canUsePIDs {
		number, _ := strconv.Atoi(fd)
		id, err := s.task.Namespace.MountIDOf(sys.OpenPathOfSocket(t.tid, number))
		if err == unix.EBADF { // The process has closed the socket in the meantime.
			return
		}
		s.proc.failedOutside(err)
		r.mountID = id
	}
	if r.mountID == 0 {
		s.users.addLimitation(limitSocketsByName)
		if !path.IsAbs(name) {
			name = s.proc.readlink(t.dir+"/cwd") + "/" + name
		}
		r.path = path.Clean(name)
	}
	visit(r)
}

// networkNamespaces holds the two tables that exist once for each network namespace.
type networkNamespaces struct {
	// seen has the names of the namespaces that have been read, and the threads that were asked for theirs.
	seen map[string]bool
	// socketNames maps a descriptor's link in /proc, such as "socket:[1234]", to the path that the Unix
	// socket was bound to.
	socketNames map[string]string
	exports     []string // the directories that the kernel's NFS server has exported
}

func newNetworkNamespaces() networkNamespaces {
	return networkNamespaces{seen: map[string]bool{}, socketNames: map[string]string{}}
}

// readNetworkNamespace adds to s.network the tables of the thread whose directory in /proc is dir.
func (s *survey) readNetworkNamespace(dir string) {
	if s.network.seen[dir] {
		return
	}
	s.network.seen[dir] = true
	namespace := s.proc.readlink(dir + "/ns/net")
	if s.network.seen[namespace] {
		return
	}
	sockets := s.proc.read(dir + "/net/unix")
	s.network.seen[namespace] = sockets != "" // If the thread has just ended, another has to be asked.
	for line := range strings.Lines(sockets) {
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
		s.network.socketNames["socket:["+inode+"]"] = name
	}
	// An entry in the NFS server's export cache keeps a mount busy, whatever /etc/exports says. That
	// includes entries that were refused or are still unanswered, which have a leading "# ". Only root
	// may read the cache, which says nothing of the right to inspect the thread.
	wasDenied := s.proc.denied
	cache := s.proc.read(dir + "/net/rpc/nfsd.export/content")
	s.proc.denied = wasDenied
	s.network.exports = append(s.network.exports, leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/"))...)
}

// eachMapping calls visit for the files that t has mapped into memory. It blocks while the process
// waits for a hung mount with its memory map locked.
func (p *procfs) eachMapping(t thread, visit func(reference)) {
	var previous reference
	for line := range strings.Lines(p.read(t.dir + "/maps")) {
		// A line looks like "00400000-00452000 r-xp 00000000 08:02 173521  /usr/bin/app".
		head, listed, isFile := strings.Cut(line, " /")
		fields := strings.Fields(head)
		if !isFile || len(fields) < 4 {
			continue
		}
		hex := func(digits string) uint32 {
			number, _ := strconv.ParseUint(digits, 16, 32)
			return uint32(number)
		}
		major, minor, _ := strings.Cut(fields[3], ":")
		r := reference{
			how:    "mapping",
			path:   "/" + strings.ReplaceAll(strings.TrimSuffix(listed, "\n"), `\012`, "\n"),
			device: unix.Mkdev(hex(major), hex(minor)),
			// Only a mapping that is both writable and shared changes the file.
			onlyReads: !strings.Contains(fields[1], "w") || !strings.Contains(fields[1], "s"),
		}
		if r == previous { // One file usually has several lines in a row.
			continue
		}
		previous = r
		// The name of a link in map_files has no leading zeros.
		start, end, _ := strings.Cut(fields[0], "-")
		r.link = t.dir + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")
		visit(r)
	}
}

// eachKernelReference calls visit with the path of each file that the kernel keeps open without any
// process: the files of loop devices, the sources of EROFS and eCryptfs mounts, swap files, and NFS
// exports. The kernel does not say in which mount namespace such a path was given.
func (s *survey) eachKernelReference(visit func(path string, h Holder)) {
	for _, l := range s.loops() {
		visit(l.Path, Holder{How: LoopDevice, Device: "/dev/" + l.Name})
	}
	for n := range s.own.table.Nodes() {
		if n.IsFileBacked() {
			visit(n.Source, Holder{How: FileBackedMount, Device: n.Path})
		}
	}
	for _, path := range s.proc.swapFiles() {
		visit(path, Holder{How: SwapFile, Device: path})
	}
	s.readNetworkNamespace("self")
	for _, path := range s.network.exports {
		visit(path, Holder{How: NFSExport, Device: path})
	}
}

// IsSwapFile reports whether the file at path is seen to be in use for swap.
func IsSwapFile(t *worker.Task, path string) bool {
	return slices.Contains((&procfs{task: t}).swapFiles(), path)
}

func (p *procfs) swapFiles() []string { return leadingPaths(p.read("swaps")) }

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
