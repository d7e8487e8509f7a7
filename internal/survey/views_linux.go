package survey

// This file begins the first stage of a survey. It lists the threads, and groups them by what they see.

import (
	"os"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/teardown/teardown/internal/sys"
)

// A view is the mount table that some threads see. There is one for each mount namespace, and one more
// for each chroot, because mountinfo shows only the mounts below a thread's root directory.
type view struct {
	table
	threads []*thread
	// namespace is the name of the mount namespace, such as "mnt:[4026532301]". It is "" for the
	// caller's namespace, and if there is no right to read the name.
	namespace string
	// namespaceKey is equal for the views that are known to be of one namespace.
	namespaceKey string
	// root is the path of the threads' root directory, as the links in /proc show it to the caller.
	root string
	// rootLink is the link in /proc that leads to that directory. It is "" for the caller's view.
	rootLink string

	isHostWide  bool // the view is of the caller's namespace or of PID 1's
	isContainer bool // the threads' root directory is not PID 1's

	files  map[string]*file  // the results of lookUp so far; nil for a path that does not exist
	fences map[string]string // the filesystem type at each mount point that lookUp never enters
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
	view    *view
	// firstTID is the thread that stands for the process, or 0 for that thread itself.
	firstTID int
	// sharesDirs is set if the thread is known to have the root and working directory of firstTID.
	sharesDirs bool
	// process has the names of the process, once reader.holder has read them.
	process atomic.Pointer[Holder]
}

// listThreads adds every thread in /proc to its view. The new views have empty tables.
func (s *survey) listThreads() {
	s.selfPID, _ = strconv.Atoi(s.readlink("self"))
	s.canUsePIDs = s.task.Namespace.HasNoSeccompFilter() && s.selfPID == os.Getpid()
	pids := slices.DeleteFunc(s.list("."), func(name string) bool { return name[0] < '0' || name[0] > '9' })
	processes := make([][]*thread, len(pids))
	s.inParallel(len(pids), func(p *reader, i int) { processes[i] = s.threadsOf(p, pids[i]) })

	byKey := map[string]*view{s.viewKey("thread-self"): s.own}
	for _, t := range slices.Concat(processes...) {
		if t.view = byKey[t.viewKey]; t.view == nil {
			t.view = &view{table: noTable(), namespaceKey: t.viewKey}
			byKey[t.viewKey] = t.view
			s.views = append(s.views, t.view)
		}
		t.view.threads = append(t.view.threads, t)
		if t.pid == 1 && t.firstTID == 0 {
			s.init = t.view
		}
	}
	others := s.views[1:]
	s.inParallel(len(others), func(p *reader, i int) { p.readLinks(others[i]) })
	for _, v := range others {
		v.isHostWide = v.namespaceKey == s.own.namespaceKey || v.namespaceKey == s.init.namespaceKey
		if v.namespace == s.own.namespaceKey {
			v.namespace = ""
		}
	}
}

// threadsOf returns the live threads of the process whose directory in /proc is leader.
func (s *survey) threadsOf(p *reader, leader string) (threads []*thread) {
	dirs := []string{leader}
	// The directory "task" has two links, and one more for each thread.
	if st, _ := sys.Lstat(s.task.Namespace.ProcDir(), leader+"/task"); st.Nlink != 3 {
		dirs = append(dirs, slices.DeleteFunc(p.list(leader+"/task"), func(dir string) bool { return dir == leader })...)
	}
	for _, dir := range dirs {
		t := &thread{dir: dir}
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
			t.viewKey = p.viewKey(dir)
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
func (p *reader) viewKey(dir string) string {
	if firstMount := p.readUpTo(dir+"/mountinfo", []byte(" - "), 96); firstMount != "" {
		return firstMount
	}
	// A chroot without mounts has an empty table, but its threads can still use their namespace's mounts.
	return p.readlink(dir + "/ns/mnt")
}

// readLinks sets the fields of v that come from the links in /proc, as far as those may be read.
func (p *reader) readLinks(v *view) {
	for _, t := range v.threads {
		if v.namespace = p.readlink(t.dir + "/ns/mnt"); v.namespace != "" {
			v.namespaceKey, v.root = v.namespace, p.readlink(t.dir+"/root")
			return
		}
	}
}
