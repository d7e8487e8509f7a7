package survey

// This file is the second stage of a survey. It looks at processes, for the users of the picked mounts.

import (
	"path"
	"slices"
	"strconv"
	"strings"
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

// addLimitation adds a reason to each of s.findings.
func (s *survey) addLimitation(reason string) {
	if s.limitations[reason] {
		return
	}
	s.limitations[reason] = true
	for _, f := range s.findings {
		withResults(func() { f.Add(Finding{Limitations: []string{reason}}) })
	}
}

// noteHiddenProcesses adds a limitation if /proc does not show every process of the machine.
func (s *survey) noteHiddenProcesses() {
	// The kernel gives the host's PID namespace a fixed inode number, PROC_PID_INIT_INO.
	const hosts = "pid:[4026531836]"
	if s.readlink("self/ns/pid") != hosts && s.readlink("1/ns/pid") != hosts {
		s.addLimitation(limitOuterProcesses)
	}
	if !s.seesInit() {
		s.addLimitation(limitNoPermission)
	}
}

// seesInit reports whether PID 1 is in its view. It always exists, so otherwise /proc is mounted with hidepid.
func (s *survey) seesInit() bool {
	return slices.ContainsFunc(s.init.threads, func(t *thread) bool { return t.pid == 1 })
}

// A pick is one query's wish to know the users of a mount.
type pick struct {
	mount
	point       string   // the mount point, as the links in /proc would show it
	users       *Finding // guarded by resultsMu
	writersOnly bool     // a user that only reads does not count
	ignoredPID  int      // a process that does not count, or 0
}

// pick makes findUsers add the users of m to a finding.
func (s *survey) pick(m mount, users *Finding) *pick {
	k := &pick{mount: m, point: path.Join(m.view.root, m.Path), users: users}
	s.picksByID[m.ID] = append(s.picksByID[m.ID], k)
	s.picksByPath[k.point] = append(s.picksByPath[k.point], k)
	return k
}

// add records h as a user of the mount.
func (k *pick) add(h Holder) {
	h.Namespace = k.view.namespace
	k.users.record(h)
}

// picksAbove returns the picks, from all namespaces, whose mount points are at or above path. It compares
// only the text of paths, so the file at path may in fact be on another mount.
func (s *survey) picksAbove(path string) (picks []*pick) {
	// /proc appends " (deleted)" to the path of an unlinked file. If that file is itself bind-mounted,
	// the mount is known by the path without the suffix.
	if withoutSuffix, deleted := strings.CutSuffix(path, " (deleted)"); deleted {
		picks = append(picks, s.picksByPath[withoutSuffix]...)
	}
	for dir := range mounttree.Upward(path) {
		picks = append(picks, s.picksByPath[dir]...)
	}
	return picks
}

// findUsers records in each pick the kernel's references to its mount, and those of the threads of views.
// patience is how long the read of one process's mappings may block.
func (s *survey) findUsers(views []*view, patience time.Duration) unseen {
	if len(s.picksByID) == 0 {
		return nil
	}
	s.eachKernelReference(s.recordKernelUse)
	exports := len(s.network.exports)
	missed := s.eachReference(views, patience, s.recordUse)
	if len(s.network.exports) > exports { // The threads have led to more network namespaces.
		s.eachKernelReference(s.recordKernelUse)
	}
	return missed
}

// recordKernelUse records h, which is a part of the kernel, as a user of the picked mounts above path.
func (s *survey) recordKernelUse(path string, h Holder) {
	for _, k := range s.picksAbove(path) {
		if k.point != "/" { // Every path lies under that.
			k.add(h)
		}
	}
}

// recordUse records t's process as a user of the mount that r is on, if that is picked.
func (s *survey) recordUse(p *reader, t *thread, r reference) {
	// Reading a path is three times as fast as asking for the mount, so ask only if the path fits.
	picks := s.picksAbove(r.path)
	if len(picks) == 0 && strings.TrimSuffix(r.path, " (deleted)") != unknownPath {
		return
	}
	if p.identify(&r); r.mountID != 0 {
		picks = s.picksByID[r.mountID]
	}
	var h Holder
	for _, k := range picks {
		isOnIt := r.mountID != 0 || k.view.namespaceKey == t.view.namespaceKey
		if !isOnIt || k.writersOnly && r.onlyReads || t.pid == k.ignoredPID {
			continue
		}
		if h.PID == 0 {
			h = p.holder(r.how, t)
		}
		k.add(h)
	}
}

// holder returns a Holder for the process of t.
func (p *reader) holder(how string, t *thread) Holder {
	if t.process.Load() == nil {
		// These names only go into messages, so a failure to read them must not fail the survey.
		names, dir := newReader(p.task), strconv.Itoa(t.pid)
		process := ownerOf(names.read(dir + "/cgroup"))
		process.PID, process.Command = t.pid, names.read(dir+"/comm")
		t.process.Store(&process)
	}
	h := *t.process.Load()
	h.How = how
	return h
}

// mountHolder returns a Holder for m. For another view than the caller's, it also names a process that
// has the view.
func (s *survey) mountHolder(m mount) Holder {
	h := Holder{How: HowMount}
	if m.view != s.own {
		h = s.holder(HowMount, m.view.threads[0])
	}
	h.Namespace, h.Device = m.view.namespace, m.Path
	return h
}

// unseen has, by namespaceKey, the threads that could not be inspected in full. They may use any mount
// of their namespace, for all that the survey can tell.
type unseen map[string][]suspect

type suspect struct {
	*thread
	reason string
}

// eachReference calls visit for every reference that the threads of views have. Several calls may run at
// once, each with the reader of its goroutine. A caller's time may run out, so each kind of look is taken at
// all processes before the next, cheapest first.
func (s *survey) eachReference(views []*view, patience time.Duration, visit visitor) unseen {
	missed := unseen{}
	miss := func(t *thread, reason string) {
		s.addLimitation(reason)
		if len(missed[t.view.namespaceKey]) == 0 {
			s.holder(HowMount, t) // The names of the first are needed after the survey has ended.
		}
		missed[t.view.namespaceKey] = append(missed[t.view.namespaceKey], suspect{t, reason})
	}
	// visitLinks returns the threads whose links it had the right to read.
	visitLinks := func(firstThreads bool) (seen []*thread) {
		for _, v := range views {
			for _, t := range v.threads {
				switch {
				case (t.firstTID == 0) != firstThreads || s.err() != nil:
				case s.eachLink(t, visit):
					seen = append(seen, t)
				default:
					miss(t, limitNoPermission)
				}
			}
		}
		return seen
	}

	// All threads of a process have the same mappings. Whoever may read the links may read those too.
	processes := visitLinks(true)
	var steps []worker.Step
	for _, t := range processes {
		steps = append(steps, s.step("mappings of "+t.dir, func(p *reader) { p.eachMapping(t, visit) }))
	}
	for _, i := range s.runSteps(steps, patience) {
		miss(processes[i], limitStuckProcess)
	}
	visitLinks(false)
	return missed
}
