package survey

// This file reads the kernel's own tables of files: those that it holds without any process, and the names
// of Unix sockets.

import (
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// eachKernelReference calls visit with the path of each file that the kernel keeps open without any
// process: the files of loop devices, the sources of EROFS and eCryptfs mounts, swap files, and NFS
// exports. The kernel does not say in which mount namespace such a path was given.
func (s *survey) eachKernelReference(visit func(path string, h Holder)) {
	for _, l := range s.loops() {
		visit(l.path, l.holder())
	}
	for n := range s.own.Nodes() {
		if n.IsFileBacked() {
			visit(n.Source, Holder{How: HowFileBackedMount, Device: n.Path})
		}
	}
	for _, path := range s.swapFiles() {
		visit(path, Holder{How: HowSwapFile, Device: path})
	}
	s.readNetworkNamespace("self")
	for _, path := range s.network.exports {
		visit(path, Holder{How: HowNFSExport, Device: path})
	}
}

// IsSwapFile reports whether the file at path is seen to be in use for swap.
func IsSwapFile(t *worker.Task, path string) bool {
	return slices.Contains(newReader(t).swapFiles(), path)
}

func (p *reader) swapFiles() []string { return leadingPaths(p.read("swaps")) }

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

// networkTables holds the two tables that exist once for each network namespace.
type networkTables struct {
	// seen has the names of the namespaces that have been read, and the threads that were asked for theirs.
	seen map[string]bool
	// socketNames maps a descriptor's link in /proc, such as "socket:[1234]", to the path that the Unix
	// socket was bound to.
	socketNames map[string]string
	exports     []string // the directories that the kernel's NFS server has exported
}

// readNetworkNamespace adds to s.network the tables of the thread whose directory in /proc is dir.
func (s *survey) readNetworkNamespace(dir string) {
	if s.network.seen[dir] {
		return
	}
	s.network.seen[dir] = true
	namespace := s.readlink(dir + "/ns/net")
	if s.network.seen[namespace] {
		return
	}
	sockets := s.read(dir + "/net/unix")
	s.network.seen[namespace] = sockets != "" // If the thread has just ended, another has to be asked.
	for line := range strings.SplitSeq(sockets, "\n") {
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
		_, name, _ := strings.Cut(line, " "+inode+" ")
		s.network.socketNames["socket:["+inode+"]"] = name
	}
	// An entry in the NFS server's export cache keeps a mount busy, whatever /etc/exports says. That
	// includes entries that were refused or are still unanswered, which have a leading "# ". Only root
	// may read the cache, which says nothing of the right to inspect the thread.
	wasDenied := s.denied
	cache := s.read(dir + "/net/rpc/nfsd.export/content")
	s.denied = wasDenied
	s.network.exports = append(s.network.exports, leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/"))...)
}
