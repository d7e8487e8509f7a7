package holders

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// firstPIDNamespace has a fixed inode number, PROC_PID_INIT_INO.
const firstPIDNamespace = "pid:[4026531836]"

// A thread stands for its process, or for what it does not share with the rest of that.
type thread struct {
	*scan
	pid, tid  int
	dir       string // in /proc, which has one for every thread, though it lists processes only
	namespace string // empty for ours
}

// processes makes the cheap looks first, since its time may run out.
func (s *scan) processes(leaders []thread) error {
	// A seccomp filter may kill for a call that it does not know, and the PIDs of an outer
	// namespace's /proc are not ours.
	s.direct = s.task.View.Unfiltered() && s.readlink("self") == strconv.Itoa(os.Getpid())
	if s.readlink("self/ns/pid") != firstPIDNamespace && s.readlink("1/ns/pid") != firstPIDNamespace {
		s.found.mayMiss(outerProcesses)
	}
	var ownFiles []thread
	s.each(leaders, thread.likelyReferences)
	s.each(leaders, func(t thread) { t.directories(); t.openFiles() })
	s.each(leaders, func(t thread) { ownFiles = append(ownFiles, t.otherThreads()...) })
	// Reading a process's mappings waits for it, if it is stuck in a page fault.
	s.each(leaders, thread.mappings)
	s.each(ownFiles, thread.openFiles)
	return s.task.Err()
}

func (s *scan) each(threads []thread, look func(thread)) {
	for _, t := range threads {
		if s.task.Err() != nil {
			return
		}
		look(t)
		s.task.Beat()
	}
}

// leaders returns one live thread of each process. Those of our namespace come first,
// since each other namespace costs a table.
func (s *scan) leaders() []thread {
	var ours, others []thread
	names := s.list(".")
	if !slices.Contains(names, "1") { // mounted with hidepid
		s.found.mayMiss(noRight)
	}
	for _, name := range names {
		pid, err := strconv.Atoi(name)
		if err != nil || s.task.Err() != nil {
			continue
		}
		t, err := s.thread(pid, name)
		if err == unix.ENOENT { // the first thread can end before the others
			for _, other := range s.list(name + "/task") {
				if t, err = s.thread(pid, other); err == nil {
					break
				}
			}
		}
		switch {
		case err == unix.EACCES || err == unix.EPERM:
			s.found.mayMiss(noRight)
		case t.namespace == "":
			ours = append(ours, t)
		default:
			others = append(others, t)
		}
	}
	return append(ours, others...)
}

func (s *scan) thread(pid int, dir string) (thread, error) {
	namespace, err := s.task.View.ReadProcLink(dir + "/ns/mnt")
	if namespace == "mnt:["+strconv.FormatUint(s.task.View.ID.Namespace, 10)+"]" {
		namespace = ""
	}
	tid, _ := strconv.Atoi(dir)
	return thread{s, pid, tid, dir, namespace}, err
}

// otherThreads looks at the threads that may have a working directory of their own, and
// returns those that may have descriptors of their own.
func (t thread) otherThreads() (ownFiles []thread) {
	for _, dir := range t.list(t.dir + "/task") {
		if dir == t.dir || t.task.Err() != nil {
			continue
		}
		tid, _ := strconv.Atoi(dir)
		sameDirs, sameFiles := t.direct && sys.ShareDirectories(t.tid, tid), t.direct && sys.ShareFiles(t.tid, tid)
		if sameDirs && sameFiles {
			continue
		}
		other, _ := t.thread(t.pid, dir)
		if !sameDirs {
			other.directories()
		}
		if !sameFiles {
			ownFiles = append(ownFiles, other)
		}
	}
	return ownFiles
}
