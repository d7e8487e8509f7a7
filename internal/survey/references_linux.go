package survey

// This file lists the references by which a thread keeps a mount busy. proc(5) describes most of the
// files that are read here.

import (
	"cmp"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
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

// A visitor is called for one reference of a thread, with the reader of the calling goroutine.
type visitor func(*reader, *thread, reference)

// identify fills in r.mountID, unless the kernel will not tell, and a descriptor's r.onlyReads. It
// does not access the file, so a hung server does not block it.
func (p *reader) identify(r *reference) {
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

// eachLink calls visit for t's links, and reports whether there was the right to read them all.
func (s *survey) eachLink(t *thread, visit visitor) bool {
	s.denied = false
	s.visitLinks(t, func(r reference) { visit(s.reader, t, r) })
	if !s.denied {
		return true
	}
	// /proc also gives EACCES for a thread that is just ending (proc_fd_access_allowed in fs/proc/base.c).
	// Such a thread has no mount table any more.
	s.denied = false
	fd, lives := s.open(t.dir + "/mountinfo")
	fd.Close()
	return !lives && !s.denied
}

// visitLinks visits t's working directory, root directory, program and descriptors. It leaves out what t
// is known to share with the thread that stands for its process.
func (s *survey) visitLinks(t *thread, visit func(reference)) {
	follow := func(name, how string) {
		link := t.dir + "/" + name
		if target := s.readlink(link); target != "" {
			visit(reference{how: how, path: target, link: link, onlyReads: name == "exe"})
		}
	}
	if !t.sharesDirs {
		follow("cwd", HowWorkingDirectory)
		follow("root", HowRootDirectory)
	}
	if t.firstTID == 0 {
		follow("exe", HowMapping) // The kernel keeps the program open even if none of it is mapped.
	} else if s.canUsePIDs && sys.SameFDTable(t.firstTID, t.tid) {
		return
	}
	for _, fd := range s.list(t.dir + "/fd") {
		link, fdinfo := t.dir+"/fd/"+fd, t.dir+"/fdinfo/"+fd
		switch target := s.readlink(link); {
		case s.err() != nil:
			return
		case strings.HasPrefix(target, "socket:["):
			s.visitSocket(t, fd, target, visit)
		case target == "anon_inode:[io_uring]":
			s.visitRing(fdinfo, visit)
		case path.IsAbs(target), strings.HasPrefix(target, "mnt:["):
			visit(reference{how: HowOpenFile, path: target, link: link, fdinfo: fdinfo})
		}
	}
}

// visitRing visits the files that are registered with an io_uring. The ring keeps such a file open even
// after the file's own descriptor is closed. Older kernels list only each file's base name, which does
// not identify a mount and is ignored.
func (s *survey) visitRing(fdinfo string, visit func(reference)) {
	_, files, _ := strings.Cut(s.read(fdinfo), "\nUserFiles:")
	for line := range strings.SplitSeq(files, "\n") {
		if _, file, found := strings.Cut(line, ": /"); found {
			visit(reference{how: HowOpenFile, path: "/" + mounttree.Unescape(file)})
		}
	}
}

// visitSocket visits the file that t's descriptor fd is bound to, if it is such a Unix socket. target is
// what the descriptor's link in /proc shows, such as "socket:[1234]".
//
// Where possible, the file comes from the socket itself. The path that the socket was bound to is only
// a fallback, because that path may be relative, lead through symlinks, or have been deleted since.
func (s *survey) visitSocket(t *thread, fd, target string, visit func(reference)) {
	s.readNetworkNamespace(t.dir)
	name, isBound := s.network.socketNames[target]
	if !isBound {
		return
	}
	r := reference{how: HowBoundSocket, path: unknownPath}
	if s.canUsePIDs {
		number, _ := strconv.Atoi(fd)
		file, err := sys.OpenPathOfSocket(t.tid, number)
		switch err {
		case unix.EBADF: // The process has closed the socket in the meantime.
			return
		case nil:
			r.path = cmp.Or(s.readlink("thread-self/fd/"+strconv.Itoa(file.Int())), unknownPath)
		}
		id, err := s.task.Namespace.MountIDOf(file, err)
		s.failedOutside(err)
		r.mountID = id
	}
	if r.mountID == 0 {
		s.addLimitation(limitSocketsByName)
		if !path.IsAbs(name) {
			name = s.readlink(t.dir+"/cwd") + "/" + name
		}
		r.path = path.Clean(name)
	}
	visit(r)
}

// eachMapping calls visit for the files that t has mapped into memory. It blocks while the process
// waits for a hung mount with its memory map locked.
func (p *reader) eachMapping(t *thread, visit visitor) {
	var previous reference
	for line := range strings.SplitSeq(p.read(t.dir+"/maps"), "\n") {
		// A line looks like "00400000-00452000 r-xp 00000000 08:02 173521  /usr/bin/app".
		head, listed, isFile := strings.Cut(line, " /")
		fields := strings.Fields(head)
		if !isFile || len(fields) < 4 {
			continue
		}
		r := reference{
			how:    HowMapping,
			path:   "/" + strings.ReplaceAll(listed, `\012`, "\n"),
			device: parseDevice(fields[3], 16),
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
		visit(p, t, r)
	}
}

// parseDevice parses a device number such as "8:1". It returns 0 for an empty text.
func parseDevice(text string, base int) uint64 {
	before, after, _ := strings.Cut(text, ":")
	major, _ := strconv.ParseUint(before, base, 32)
	minor, _ := strconv.ParseUint(after, base, 32)
	return unix.Mkdev(uint32(major), uint32(minor))
}
