package diagnose

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

// initialPIDNamespace is the target of /proc/PID/ns/pid for a process in the host's PID namespace.
// The kernel gives that namespace a fixed inode number, PROC_PID_INIT_INO.
const initialPIDNamespace = "pid:[4026531836]"

// A thread is one thread that the scan inspects. Usually one thread represents its whole process.
// Another thread of the process is inspected only if it may have a separate working directory, mount
// namespace or descriptor table.
type thread struct {
	pid int // the process
	tid int // the thread
	// dir is the thread's directory in /proc: its TID as a string. /proc/TID exists for every thread,
	// although a listing of /proc shows only processes (see proc(5)).
	dir string
	// namespace is the thread's mount namespace, such as "mnt:[4026532301]", or "" for the caller's.
	namespace string
}

// scanProcesses records every reference that the processes have to a candidate mount. The scan may
// run out of time, so each kind of check is made for all processes before the next, cheapest first.
func (s *scan) scanProcesses(processes []thread) {
	var withOwnFDTable []thread
	s.inspectEach("links", processes, s.scanLikelyReferences)
	s.inspectEach("directories", processes, s.scanCwdAndRoot)
	s.inspectEach("files", processes, s.scanOpenFiles)
	s.inspectEach("threads", processes, func(t thread) { withOwnFDTable = append(withOwnFDTable, s.scanOtherThreads(t)...) })
	s.inspectEach("mappings", processes, s.scanMappings)
	s.inspectEach("files", withOwnFDTable, s.scanOpenFiles)
}

// inspectEach calls check for each thread, through inspect. what names the kind of check, so that a
// later scan can skip the one check of the one thread in which this scan gets stuck.
func (s *scan) inspectEach(what string, threads []thread, check func(thread)) {
	for _, t := range threads {
		s.inspect(what+" of "+t.dir, func() { check(t) })
	}
}

// listProcesses returns one live thread for each process in /proc, and records a limitation if some
// processes are hidden from the caller. Processes in the caller's mount namespace come first, because
// inspecting the others costs a read of each namespace's mount table. It also sets s.canUsePIDs.
func (s *scan) listProcesses() []thread {
	s.canUsePIDs = s.task.Namespace.HasNoSeccompFilter() && s.proc.readlink("self") == strconv.Itoa(os.Getpid())
	// /proc shows all processes only if it belongs to the host's PID namespace.
	if s.proc.readlink("self/ns/pid") != initialPIDNamespace && s.proc.readlink("1/ns/pid") != initialPIDNamespace {
		s.addLimitation(limitOuterProcesses)
	}
	var all, inOurNamespace, inOtherNamespaces []thread
	names := s.proc.list(".")
	if !slices.Contains(names, "1") { // PID 1 always exists, so /proc is mounted with hidepid
		s.addLimitation(limitNoPermission)
	}
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			all = append(all, thread{pid: pid, dir: name})
		}
	}
	s.inspectEach("namespace", all, func(leader thread) {
		t, err := s.newThread(leader.pid, leader.dir)
		if err == unix.ENOENT { // the main thread has exited, but other threads may still be running
			for _, other := range s.proc.list(leader.dir + "/task") {
				if t, err = s.newThread(leader.pid, other); err == nil {
					break
				}
			}
		}
		switch {
		case err == unix.EACCES || err == unix.EPERM:
			s.addLimitation(limitNoPermission)
		case t.namespace == "":
			inOurNamespace = append(inOurNamespace, t)
		default:
			inOtherNamespaces = append(inOtherNamespaces, t)
		}
	})
	return append(inOurNamespace, inOtherNamespaces...)
}

// newThread returns the thread of process pid whose directory in /proc is dir. If the thread's mount
// namespace cannot be read, newThread returns that error and a thread whose namespace is "".
func (s *scan) newThread(pid int, dir string) (thread, error) {
	namespace, err := s.task.Namespace.ReadProcLink(dir + "/ns/mnt")
	s.proc.noteFailure(err)
	if namespace == "mnt:["+strconv.FormatUint(s.task.Namespace.ID.Inode, 10)+"]" {
		namespace = ""
	}
	tid, _ := strconv.Atoi(dir)
	return thread{pid: pid, tid: tid, dir: dir, namespace: namespace}, err
}

// scanOtherThreads handles the other threads of t's process. After unshare(2) with CLONE_FS or
// CLONE_FILES, a thread has directories or descriptors that /proc/PID does not show.
//
// It checks the working and root directories of each thread that may not share them with t. It
// returns the threads that may not share t's descriptor table, for the caller to check later. If
// kcmp(2) cannot be used to compare threads, every thread is assumed to share nothing.
func (s *scan) scanOtherThreads(t thread) (withOwnFDTable []thread) {
	for _, dir := range s.proc.list(t.dir + "/task") {
		if dir == t.dir || s.task.Ctx.Err() != nil {
			continue
		}
		tid, _ := strconv.Atoi(dir)
		sameDirs := s.canUsePIDs && sys.SameRootAndCwd(t.tid, tid)
		sameFiles := s.canUsePIDs && sys.SameFDTable(t.tid, tid)
		if sameDirs && sameFiles {
			continue
		}
		other, _ := s.newThread(t.pid, dir)
		if !sameDirs {
			s.scanCwdAndRoot(other)
		}
		if !sameFiles {
			withOwnFDTable = append(withOwnFDTable, other)
		}
	}
	return withOwnFDTable
}
