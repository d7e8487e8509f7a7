package diagnose

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// initialPIDNamespace has a fixed inode number, PROC_PID_INIT_INO.
const initialPIDNamespace = "pid:[4026531836]"

// A newThread stands for its process, or for what it does not share with the rest of that.
type thread struct {
	*scan
	pid, tid  int
	dir       string // in /proc, which has one for every thread, though it lists processes only
	namespace string // empty for ours
}

// scanProcesses makes the cheap looks first, since its time may run out.
func (s *scan) scanProcesses(leaders []thread) {
	var ownFiles []thread
	s.inspectEach("links", leaders, thread.scanLikelyReferences)
	s.inspectEach("directories", leaders, thread.scanCwdAndRoot)
	s.inspectEach("files", leaders, thread.scanOpenFiles)
	s.inspectEach("threads", leaders, func(t thread) { ownFiles = append(ownFiles, t.scanOtherThreads()...) })
	s.inspectEach("mappings", leaders, thread.scanMappings)
	s.inspectEach("files", ownFiles, thread.scanOpenFiles)
}

func (s *scan) inspectEach(what string, threads []thread, look func(thread)) {
	for _, t := range threads {
		s.inspect(what+" of "+t.dir, func() { look(t) })
	}
}

// listProcesses returns one live thread of each process. Those of our namespace come first,
// since each other namespace costs a table.
func (s *scan) listProcesses() []thread {
	// A seccomp filter may kill for a call that it does not know, and the PIDs of an outer
	// namespace's /proc are not ours.
	s.canUsePIDs = s.task.Namespace.HasNoSeccompFilter() && s.readlink("self") == strconv.Itoa(os.Getpid())
	if s.readlink("self/ns/pid") != initialPIDNamespace && s.readlink("1/ns/pid") != initialPIDNamespace {
		s.addLimitation(limitOuterProcesses)
	}
	var all, ours, others []thread
	names := s.list(".")
	if !slices.Contains(names, "1") { // mounted with hidepid
		s.addLimitation(limitNoPermission)
	}
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			all = append(all, thread{scan: s, pid: pid, dir: name})
		}
	}
	s.inspectEach("namespace", all, func(first thread) {
		t, err := s.newThread(first.pid, first.dir)
		if err == unix.ENOENT { // the first thread can end before the others
			for _, other := range s.list(first.dir + "/task") {
				if t, err = s.newThread(first.pid, other); err == nil {
					break
				}
			}
		}
		switch {
		case err == unix.EACCES || err == unix.EPERM:
			s.addLimitation(limitNoPermission)
		case t.namespace == "":
			ours = append(ours, t)
		default:
			others = append(others, t)
		}
	})
	return append(ours, others...)
}

func (s *scan) newThread(pid int, dir string) (thread, error) {
	namespace, err := s.task.Namespace.ReadProcLink(dir + "/ns/mnt")
	if namespace == "mnt:["+strconv.FormatUint(s.task.Namespace.ID.Inode, 10)+"]" {
		namespace = ""
	}
	tid, _ := strconv.Atoi(dir)
	return thread{s, pid, tid, dir, namespace}, err
}

// scanOtherThreads looks at the threads that may have a working directory of their own, and
// returns those that may have descriptors of their own.
func (t thread) scanOtherThreads() (ownFiles []thread) {
	for _, dir := range t.list(t.dir + "/task") {
		if dir == t.dir || t.task.Ctx.Err() != nil {
			continue
		}
		tid, _ := strconv.Atoi(dir)
		sameDirs, sameFiles := t.canUsePIDs && sys.SameRootAndCwd(t.tid, tid), t.canUsePIDs && sys.SameFDTable(t.tid, tid)
		if sameDirs && sameFiles {
			continue
		}
		other, _ := t.newThread(t.pid, dir)
		if !sameDirs {
			other.scanCwdAndRoot()
		}
		if !sameFiles {
			ownFiles = append(ownFiles, other)
		}
	}
	return ownFiles
}

// procfs reads a view's /proc. A process may end at any moment, so failure reads as empty.
type procfs struct {
	task   *worker.Task
	buffer []byte
	// resourceErr is a failure for want of descriptors or memory, which may have hidden a holder.
	resourceErr error
}

func (p *procfs) noteFailure(err error) bool {
	if sys.IsOutOfResources(err) {
		p.resourceErr = err
	}
	return err != nil
}

func (p *procfs) list(path string) []string {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.noteFailure(err) {
		return nil
	}
	dir := os.NewFile(uintptr(fd), path)
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return names
}

func (p *procfs) read(path string) string {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.noteFailure(err) {
		return ""
	}
	defer sys.Close(fd)
	for p.buffer = p.buffer[:0]; p.task.Ctx.Err() == nil; p.task.NoteProgress() {
		p.buffer = slices.Grow(p.buffer, os.Getpagesize())
		n, _ := unix.Read(fd, p.buffer[len(p.buffer):cap(p.buffer)])
		if n <= 0 {
			break
		}
		p.buffer = p.buffer[:len(p.buffer)+n]
	}
	return string(p.buffer)
}

func (p *procfs) readlink(path string) string {
	target, _ := p.task.Namespace.ReadProcLink(path)
	return target
}

// mountIDOf pins where a link leads, which asks that filesystem nothing.
func (p *procfs) mountIDOf(link string) (uint64, error) {
	id, err := p.task.Namespace.MountIDOf(p.task.Namespace.OpenProc(link, unix.O_PATH))
	p.noteFailure(err)
	return id, err
}
