package survey

// This file is the first stage of a survey. It lists the processes, and reads their mount tables.

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// initialPIDNamespace is the target of /proc/PID/ns/pid for a process in the host's PID namespace.
// The kernel gives that namespace a fixed inode number, PROC_PID_INIT_INO.
const initialPIDNamespace = "pid:[4026531836]"

// A survey is one look at the machine, made on one worker task for all the queries that were waiting.
type survey struct {
	task *worker.Task
	proc *procfs

	own   *view   // the caller's view
	init  *view   // PID 1's view, which is own if the two are the same or /proc hides PID 1
	views []*view // all views, starting with own
	// selfPID is the caller's PID as /proc shows it.
	selfPID int
	// canUsePIDs reports whether the PIDs in /proc may be passed to kcmp and the pidfd system calls. It
	// is false under a seccomp filter, which may kill the process for a call that the filter does not
	// know. It is also false if /proc belongs to an outer PID namespace, whose PIDs are not ours.
	canUsePIDs bool

	users   users             // the second stage
	network networkNamespaces // what has been read of the network namespaces
	// loops returns the attached loop devices, and reads /sys only the first time.
	loops func() []sys.Loop
}

// A view is the mount table that some threads see. There is one for each mount namespace, and one more
// for each chroot, because mountinfo shows only the mounts below a thread's root directory.
type view struct {
	threads []thread
	// namespace is the name of the mount namespace, such as "mnt:[4026532301]". It is "" for the
	// caller's namespace, and if there is no right to read the name.
	namespace string
	// namespaceKey is equal for the views that are known to be of one namespace.
	namespaceKey string
	// dir is the directory in /proc through which the table was read. It is "" for the caller's view.
	dir string
	// root is the path of the threads' root directory, as the links in /proc show it to the caller.
	root string

	table    *mounttree.Table
	overlays map[uint64]string // as in kernel.Listing
	// isContainer is set if the threads' root directory is not PID 1's.
	isContainer bool

	lookups lookups
}

// A thread is a thread that the survey knows of. The first live thread of a process stands for the
// process. The others matter only if they have directories or descriptors of their own, as after
// unshare(2) with CLONE_FS or CLONE_FILES, which is how a Go program enters a namespace.
type thread struct {
	pid, tid int
	// dir is the thread's directory in /proc: its TID as a string. /proc/TID exists for every thread,
	// although a listing of /proc shows only processes (see proc(5)).
	dir     string
	viewKey string
	// firstTID is the thread that stands for the process, or 0 for that thread itself.
	firstTID int
	// sharesDirs is set if the thread is known to have the root and working directory of firstTID.
	sharesDirs bool
}

func newSurvey(t *worker.Task) *survey {
	s := &survey{task: t, proc: &procfs{task: t}, users: newUsers(), network: newNetworkNamespaces()}
	s.own = &view{root: "/", namespaceKey: "mnt:[" + strconv.FormatUint(t.Namespace.ID.Inode, 10) + "]"}
	s.init = s.own
	s.views = []*view{s.own}
	s.loops = sync.OnceValue(func() []sys.Loop {
		loops, err := sys.Loops()
		s.proc.err = cmp.Or(s.proc.err, err)
		return loops
	})
	return s
}

// readOwnTable reads the caller's mount table, and returns the listing that it came from.
func (s *survey) readOwnTable() (kernel.Listing, error) {
	listing, err := kernel.List(s.task, kernel.Scope{Depth: kernel.WholeTable})
	s.own.setTable(listing)
	return listing, err
}

func (v *view) setTable(listing kernel.Listing) {
	v.table = mounttree.NewTable(listing.All)
	v.overlays = listing.Overlays
}

// listThreads adds every thread in /proc to its view. The new views have no tables yet.
func (s *survey) listThreads() {
	s.selfPID, _ = strconv.Atoi(s.proc.readlink("self"))
	s.canUsePIDs = s.task.Namespace.HasNoSeccompFilter() && s.selfPID == os.Getpid()
	pids := slices.DeleteFunc(s.proc.list("."), func(name string) bool { return name[0] < '0' || name[0] > '9' })
	processes := make([][]thread, len(pids))
	s.inParallel(len(pids), func(proc *procfs, i int) { processes[i] = s.threadsOf(proc, pids[i]) })

	byKey := map[string]*view{s.proc.viewKey("thread-self"): s.own}
	for _, t := range slices.Concat(processes...) {
		v := byKey[t.viewKey]
		if v == nil {
			v = &view{namespaceKey: t.viewKey}
			byKey[t.viewKey] = v
			s.views = append(s.views, v)
		}
		v.threads = append(v.threads, t)
		if t.pid == 1 && t.firstTID == 0 {
			s.init = v
		}
	}
	others := s.views[1:]
	s.inParallel(len(others), func(proc *procfs, i int) { s.nameNamespace(proc, others[i]) })
}

// inParallel calls f for each index below n, on several threads, each call with a procfs of its own.
func (s *survey) inParallel(n int, f func(proc *procfs, i int)) {
	errs := make([]error, n)
	s.task.InParallel(n, func(i int) {
		if proc := (&procfs{task: s.task}); proc.result() == nil {
			f(proc, i)
			errs[i] = proc.err
		}
	})
	s.proc.err = cmp.Or(s.proc.err, cmp.Or(errs...))
}

// threadsOf returns the live threads of the process whose directory in /proc is leader.
func (s *survey) threadsOf(proc *procfs, leader string) (threads []thread) {
	dirs := []string{leader}
	// The directory "task" has two links, and one more for each thread.
	if st, _ := sys.Lstat(s.task.Namespace.ProcDir(), leader+"/task"); st.Nlink != 3 {
		dirs = append(dirs, slices.DeleteFunc(proc.list(leader+"/task"), func(dir string) bool { return dir == leader })...)
	}
	for _, dir := range dirs {
		t := thread{dir: dir}
		t.pid, _ = strconv.Atoi(leader)
		t.tid, _ = strconv.Atoi(dir)
		if len(threads) > 0 {
			t.firstTID = threads[0].tid
			t.sharesDirs = s.canUsePIDs && sys.SameRootAndCwd(t.firstTID, t.tid)
		}
		// Threads that share their directories cannot be in different mount namespaces (see setns(2)).
		if t.sharesDirs {
			t.viewKey = threads[0].viewKey
		} else {
			t.viewKey = proc.viewKey(dir)
		}
		// Without a key the thread has ended. Even if it was the first, the others may live on.
		if t.viewKey != "" {
			threads = append(threads, t)
		}
	}
	return threads
}

// viewKey returns a text that is equal for the threads of one view, or "" if the thread has ended.
//
// The key is the start of the thread's mountinfo, up to the first mount's filesystem type: a mount ID
// belongs to one namespace, and the mount's path depends on the root directory. The links ns/mnt and
// root would need CAP_SYS_PTRACE, while anyone may read mountinfo.
func (p *procfs) viewKey(dir string) string {
	if firstMount := p.readUpTo(dir+"/mountinfo", []byte(" - "), 96); firstMount != "" {
		return firstMount
	}
	// A chroot without mounts has an empty table, but its threads can still use their namespace's mounts.
	return p.readlink(dir + "/ns/mnt")
}

// nameNamespace sets the fields of v that come from the links in /proc, as far as those may be read.
func (s *survey) nameNamespace(proc *procfs, v *view) {
	for _, t := range v.threads {
		if name := proc.readlink(t.dir + "/ns/mnt"); name != "" {
			v.namespaceKey = name
			v.root = proc.readlink(t.dir + "/root")
			if name != s.own.namespaceKey {
				v.namespace = name
			}
			return
		}
	}
}

// readOtherTables reads the table of each view but the caller's. enoughOf, if not nil, gives the test
// by which the read of a view's table may stop early.
func (s *survey) readOtherTables(enoughOf func(*view) func([]mounttree.Mount) bool) {
	s.init.readTable(s.proc, nil)
	s.inParallel(len(s.views), func(proc *procfs, i int) {
		v := s.views[i]
		var enough func([]mounttree.Mount) bool
		if enoughOf != nil {
			enough = enoughOf(v)
		}
		v.readTable(proc, enough)
	})
	for _, v := range s.views {
		v.readTable(s.proc, nil) // If the survey is failing, a view may have been passed over.
		v.isContainer = v != s.init && !s.hasRootOfInit(v.table)
	}
}

// readTable sets v.table, unless it is set already. The table is empty if all of v's threads have ended.
func (v *view) readTable(proc *procfs, enough func([]mounttree.Mount) bool) {
	if v.table != nil {
		return
	}
	var listing kernel.Listing
	for _, t := range v.threads {
		if proc.result() != nil {
			break
		}
		read, err := kernel.TableOf(proc.task, t.dir, enough)
		if proc.failed(err) {
			continue
		}
		listing = read
		v.dir = t.dir
		// A thread that has just entered another namespace shows another table. Ask the next thread then.
		if len(read.All) == 0 || strings.HasPrefix(t.viewKey, strconv.FormatUint(read.All[0].ID, 10)+" ") {
			break
		}
	}
	v.setTable(listing)
}

// hasRootOfInit reports whether table has the same directory on "/" as PID 1's table.
func (s *survey) hasRootOfInit(table *mounttree.Table) bool {
	theirs := table.MountAt("/")
	inits := s.init.table.MountAt("/")
	return theirs != nil && inits != nil && theirs.ShowsSameDir(&inits.Mount)
}

// isHostWide reports whether v is of the caller's namespace or of PID 1's.
func (s *survey) isHostWide(v *view) bool {
	return v.namespaceKey == s.own.namespaceKey || v.namespaceKey == s.init.namespaceKey
}

// eachMount calls visit for the mounts of every view, parents before children. It leaves out the
// caller's own mounts where a chroot in the caller's namespace shows them again.
func (s *survey) eachMount(visit func(*view, *mounttree.Node)) {
	var descend func(*view, *mounttree.Node)
	descend = func(v *view, n *mounttree.Node) {
		if v == s.own || v.namespaceKey != s.own.namespaceKey || s.own.table.Node(n.ID) == nil {
			visit(v, n)
		}
		for _, child := range n.Children {
			descend(v, child)
		}
	}
	for _, v := range s.views {
		s.task.NoteProgress()
		for n := range v.table.Nodes() {
			if n.Parent == nil {
				descend(v, n)
			}
		}
	}
}

// noteHiddenProcesses records a limitation if /proc does not show every process of the machine.
func (s *survey) noteHiddenProcesses() {
	if s.proc.readlink("self/ns/pid") != initialPIDNamespace && s.proc.readlink("1/ns/pid") != initialPIDNamespace {
		s.users.addLimitation(limitOuterProcesses)
	}
	// PID 1 always exists, so if it is not in its view, /proc is mounted with hidepid.
	if !slices.ContainsFunc(s.init.threads, func(t thread) bool { return t.pid == 1 }) {
		s.users.addLimitation(limitNoPermission)
	}
}
