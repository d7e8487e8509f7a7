package holders

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// This file has the references that the kernel holds for no process.

func (s *scan) kernelReferences() {
	s.loopDevices()
	s.swapFiles()
	s.addNetwork("self")
}

func (s *scan) loopDevices() {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		if backing, err := os.ReadFile(file); err == nil {
			device := "/dev/" + strings.Split(file, "/")[3]
			s.usesPath(strings.TrimSuffix(string(backing), "\n"), Holder{How: LoopDevice, Device: device})
		}
	}
}

func (s *scan) swapFiles() {
	for _, path := range SwapFiles(s.task) {
		s.usesPath(path, Holder{How: SwapFile, Device: path})
	}
}

// SwapFiles returns the paths that are in use as swap.
func SwapFiles(t *worker.Task) []string {
	return leadingPaths((&procfs{task: t}).read("swaps"))
}

// exports reads the NFS server's cache for a thread's network namespace. It is the cache
// that holds a mount, not /etc/exports, and so does an entry that is marked as refused or unanswered.
func (s *scan) exports(dir string) {
	cache := s.read(dir + "/net/rpc/nfsd.export/content")
	for _, path := range leadingPaths(strings.ReplaceAll(cache, "\n# /", "\n/")) {
		s.usesPath(path, Holder{How: NFSExport, Device: path})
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
