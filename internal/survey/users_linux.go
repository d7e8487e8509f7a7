package survey

// This file is the second stage of a survey. It looks at processes, for the users of the picked mounts.

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// These are the reasons why a survey may miss a holder, for Finding.Limitations.
const (
	// limitOuterProcesses applies when the caller is in a container with a PID namespace of its own,
	// such as a pod without hostPID.
	limitOuterProcesses = "processes outside this PID namespace cannot be seen"
	// limitNoPermission also applies when /proc is mounted with hidepid.
	limitNoPermission = "there is no right to look at some processes (CAP_SYS_PTRACE)"
	// limitSocketsByName applies when a bound Unix socket could not be asked which mount it is on.
	// Asking needs Linux 5.6, CAP_NET_ADMIN and no seccomp filter. The survey then relies on the path
	// that the socket was bound to, and misses a socket whose path runs through a symlink.
	limitSocketsByName = "sockets could be told only by the names they were bound to"
	// limitStuckProcess applies when a process waits for a hung mount while its memory map is locked,
	// which blocks every reader of /proc/PID/maps.
	limitStuckProcess = "a process that is stuck could not be looked at in full"
)

// resultsMu guards whatever a survey has found so far. A caller reads that when its time is up, while
// the survey may still be running, and a read that was stuck may add to it at any time.
var resultsMu sync.Mutex

// withResults calls f with resultsMu held.
func withResults(f func()) {
	resultsMu.Lock()
	defer resultsMu.Unlock()
	f()
}

// A pick is a mount whose users some query wants to know.
type pick struct {
	view *view
	// all has the mount's users, and writers those of them that do more than read. resultsMu guards both.
	all, writers Finding
}

// users is the state of the second stage.
type users struct {
	byID map[uint64]*pick
	// byPath has the picks by their mount points, as the links in /proc would show those.
	byPath map[string][]*pick
	// namespaces has the namespaceKey of each view that has a pick.
	namespaces map[string]bool
	// limitations has every reason for which a holder may have been missed. resultsMu guards it.
	limitations *Finding
}

func newUsers() users {
	return users{
		byID:        map[uint64]*pick{},
		byPath:      map[string][]*pick{},
		namespaces:  map[string]bool{},
		limitations: new(Finding),
	}
}

// pick makes findUsers look for the users of n, which is a mount in v.
func (u *users) pick(v *view, n *mounttree.Node) *pick {
	p := u.byID[n.ID]
	if p == nil || p.view != v {
		p = cmp.Or(p, &pick{view: v})
		u.byID[n.ID] = p
		point := path.Join(v.root, n.Path)
		u.byPath[point] = append(u.byPath[point], p)
		u.namespaces[v.namespaceKey] = true
	}
	return p
}

func (u *users) addLimitation(reason string) {
	withResults(func() { u.limitations.Add(Finding{Limitations: []string{reason}}) })
}

// picksAbove returns the picks, from all namespaces, whose mount points are at or above path. It compares
// only the text of paths, so the file at path may in fact be on another mount.
func (u *users) picksAbove(path string) (picks []*pick) {
	// /proc appends " (deleted)" to the path of an unlinked file. If that file is itself bind-mounted,
	// the mount is known by the path without the suffix.
	if withoutSuffix, deleted := strings.CutSuffix(path, " (deleted)"); deleted {
		picks = append(picks, u.byPath[withoutSuffix]...)
	}
	for dir := range mounttree.Upward(path) {
		picks = append(picks, u.byPath[dir]...)
	}
	return picks
}

// findUsers records in each pick the kernel's references to it, and those of the threads of views.
// patience is how long the read of one process's mappings may block.
func (s *survey) findUsers(views []*view, patience time.Duration) unseen {
	if len(s.users.byID) == 0 {
		return nil
	}
	recordKernelReferences := func() {
		s.eachKernelReference(func(path string, h Holder) {
			for _, p := range s.users.picksAbove(path) {
				if !slices.Contains(s.users.byPath["/"], p) { // Every path lies under that.
					p.add(h, false)
				}
			}
		})
	}
	recordKernelReferences()
	exports := len(s.network.exports)
	missed := s.eachReference(views, patience, s.recordUse)
	if len(s.network.exports) > exports { // The threads have led to more network namespaces.
		recordKernelReferences()
	}
	return missed
}

// recordUse records t, a thread of v, as a user of the picked mount that r is on, if any.
func (s *survey) recordUse(proc *procfs, v *view, t thread, r reference) {
	// Reading a path is three times as fast as asking for the mount, so ask only if the path fits.
	picks := s.users.picksAbove(r.path)
	if len(picks) == 0 && strings.TrimSuffix(r.path, " (deleted)") != unknownPath {
		return
	}
	proc.identify(&r)
	if r.mountID != 0 {
		picks = []*pick{s.users.byID[r.mountID]}
	}
	for _, p := range picks {
		if p != nil && (r.mountID != 0 || p.view.namespaceKey == v.namespaceKey) {
			p.add(proc.holder(r.how, t.pid), r.onlyReads)
		}
	}
}

// add records h as a user of the mount.
func (p *pick) add(h Holder, onlyReads bool) {
	h.Namespace = p.view.namespace
	withResults(func() {
		p.all.addHolder(h)
		if !onlyReads {
			p.writers.addHolder(h)
		}
	})
}

// holder returns a Holder for a process.
func (p *procfs) holder(how string, pid int) Holder {
	return Holder{How: how, PID: pid, Command: strings.TrimSuffix(p.read(strconv.Itoa(pid)+"/comm"), "\n")}
}

// A visitor is called for one reference of a thread of a view, on the task that proc belongs to.
// Several calls may run at once.
type visitor func(proc *procfs, v *view, t thread, r reference)

// unseen has, by namespaceKey, a process that could not be inspected in full, and the reasons.
type unseen map[string]Finding

// eachReference calls visit for every reference that the threads of views have, and returns the
// processes that it could not inspect in full. A caller's time may run out, so each kind of look is
// taken at all processes before the next, cheapest first.
func (s *survey) eachReference(views []*view, patience time.Duration, visit visitor) unseen {
	missed := unseen{}
	var steps []worker.Step
	var noteStuck []func()
	s.eachThread(views, true, func(v *view, t thread) {
		if !s.visitLinks(v, t, visit) {
			s.noteUnseen(missed, v, t, limitNoPermission)
			return
		}
		// All threads of a process have the same mappings. Whoever may read the links may read those too.
		steps = append(steps, worker.Step{Name: "mappings of " + t.dir, Run: func(task *worker.Task) error {
			proc := &procfs{task: task}
			proc.eachMapping(t, func(r reference) { visit(proc, v, t, r) })
			return proc.result()
		}})
		noteStuck = append(noteStuck, func() { s.noteUnseen(missed, v, t, limitStuckProcess) })
	})
	for _, i := range s.runSteps(steps, patience) {
		noteStuck[i]()
	}
	s.eachThread(views, false, func(v *view, t thread) {
		if !s.visitLinks(v, t, visit) {
			s.noteUnseen(missed, v, t, limitNoPermission)
		}
	})
	return missed
}

// eachThread calls visit for the threads of views that stand for their processes, or else for the others.
func (s *survey) eachThread(views []*view, first bool, visit func(*view, thread)) {
	for _, v := range views {
		for _, t := range v.threads {
			if (t.firstTID == 0) == first && s.proc.result() == nil {
				visit(v, t)
			}
		}
	}
}

// visitLinks calls visit for t's links, and reports whether there was the right to read them all.
func (s *survey) visitLinks(v *view, t thread, visit visitor) bool {
	s.proc.denied = false
	s.eachLink(t, func(r reference) { visit(s.proc, v, t, r) })
	// /proc also gives EACCES for a thread that is just ending (proc_fd_access_allowed in fs/proc/base.c).
	// Such a thread has no mount table any more.
	return !s.proc.denied || !s.proc.exists(t.dir+"/mountinfo")
}

// runSteps runs reads that may block for ever, and returns the indexes of those that are stuck.
func (s *survey) runSteps(steps []worker.Step, patience time.Duration) (stuck []int) {
	stuck, err := s.task.RunSteps(steps, patience)
	s.proc.err = cmp.Or(s.proc.err, err)
	return stuck
}

// noteUnseen records that t may use any mount of its namespace, for all that the survey can tell.
func (s *survey) noteUnseen(missed unseen, v *view, t thread, reason string) {
	s.users.addLimitation(reason)
	if _, known := missed[v.namespaceKey]; !known {
		h := s.proc.holder(MountHolder, t.pid)
		h.Namespace = v.namespace
		missed[v.namespaceKey] = Finding{Holders: []Holder{h}, Limitations: []string{reason}}
	}
}
