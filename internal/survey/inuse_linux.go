package survey

// This file finds everything that still uses the roots, before anything is unmounted. It asks more than a
// removal does: an open file loses nothing by being unlinked, but shows that the node is still at work.
// reach_linux.go decides which files and mounts are the roots'.

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/worker"
)

// An inUse is the survey of one call of FindUsers.
type inUse struct {
	*survey
	*reach
	// processes has one use for each process, by PID. It is guarded by resultsMu.
	processes map[int]Holder
	devices   []Holder
	doubts    []Doubt
}

// FindUsers returns the users of the scope: first the processes, by PID, and then the parts of the kernel.
// If there are doubts or an error, the list may be incomplete.
func FindUsers(ctx context.Context, pool *worker.Pool, scope Scope) (users []Holder, doubts []Doubt, err error) {
	if !pool.Namespace.HasProc() {
		return nil, nil, fault.New(unix.ENOSYS, "/proc is not mounted", "mount it")
	}
	u := &inUse{processes: map[int]Holder{}}
	if err := pool.Run(ctx, func(t *worker.Task) error { return u.answer(t, scope) }); err != nil {
		return nil, nil, err
	}
	withResults(func() {
		users = slices.SortedFunc(maps.Values(u.processes), func(a, b Holder) int { return a.PID - b.PID })
	})
	return append(users, u.devices...), u.doubts, nil
}

func (u *inUse) answer(t *worker.Task, scope Scope) error {
	u.survey = newSurvey(t)
	if err := u.readOwnTable(); err != nil {
		return err
	}
	if u.own.MountAt("/") == nil {
		return fault.New(unix.ENOSYS, "the mount table does not show which filesystem this chroot is on",
			"bind the chroot's directory on itself before entering it")
	}
	u.listThreads()
	u.readOtherTables(neverEnough)
	u.listMounts()
	u.reach = newReach(scope, u.own, u.mounts)
	u.doubtHiddenProcesses()
	u.addNamespaces()
	u.addDevices()

	// A large, healthy process can keep its memory map locked for a while.
	missed := u.eachReference(u.views, time.Second, u.addReference)
	u.doubtSuspects(missed, limitNoPermission, "run as root, with CAP_SYS_PTRACE")
	u.doubtSuspects(missed, limitStuckProcess, "end it, or bring back the server that it waits for")
	return u.err()
}

// add records the first use by t's process. The caller's own process is no user.
func (u *inUse) add(p *reader, t *thread, how, entry, device string) {
	if entry == "" || t.pid == u.selfPID {
		return
	}
	h := p.holder(how, t)
	h.Path, h.Namespace, h.Device = entry, t.view.namespace, device
	withResults(func() { u.processes[t.pid] = cmp.Or(u.processes[t.pid], h) })
}

// addReference records t's process as a user if r is a file of the roots or of their mounts.
func (u *inUse) addReference(p *reader, t *thread, r reference) {
	if !path.IsAbs(r.path) {
		return
	}
	p.identify(&r)
	r.path = strings.TrimSuffix(r.path, " (deleted)")
	if r.how == HowBoundSocket && r.mountID == 0 && !t.view.isContainer {
		// This is the name that the socket was bound to, which may lead through a symlink, as /var/run is.
		if f := u.lookUp(u.own, r.path); f != nil {
			r.path = f.path
		}
	}
	var entry string
	withResults(func() { entry = u.fileOf(t.view, r) }) // The tables fill their caches as they are asked.
	// A directory that is only emptied stays, and so may a shell in it.
	if entry != "" && (r.how != HowWorkingDirectory || u.Removes(entry)) {
		u.add(p, t, r.how, entry, "")
	}
}

// addNamespaces records the processes of each other namespace whose mounts depend on the roots.
func (u *inUse) addNamespaces() {
	// The container that the caller runs in has mounts from the kubelet's directory like any other.
	ours, parents := map[string]bool{u.own.namespaceKey: true}, u.lineage()
	for _, v := range u.views {
		if slices.ContainsFunc(v.threads, func(t *thread) bool { return parents[t.pid] }) {
			ours[v.namespaceKey] = true
		}
	}
	for _, v := range u.views {
		if ours[v.namespaceKey] {
			continue
		}
		isKubelet := slices.ContainsFunc(v.threads, func(t *thread) bool { return u.holder("", t).Command == "kubelet" })
		if entry, point := u.mountOf(v, isKubelet); entry != "" {
			for _, t := range v.threads {
				u.add(u.reader, t, HowMount, entry, point)
			}
		}
	}
}

// lineage returns the PIDs of the caller's process and of its ancestors.
func (u *inUse) lineage() map[int]bool {
	pids := map[int]bool{}
	for pid := u.selfPID; pid > 0 && !pids[pid]; {
		pids[pid] = true
		_, rest, _ := strings.Cut(u.read(strconv.Itoa(pid)+"/status"), "\nPPid:\t")
		parent, _, _ := strings.Cut(rest, "\n")
		pid, _ = strconv.Atoi(parent)
	}
	return pids
}

// addDevices records the loop devices, swap files and NFS exports.
func (u *inUse) addDevices() {
	add := func(v *view, file string, h Holder) {
		if h.Path = u.fileOf(v, reference{path: file}); h.Path != "" && !slices.Contains(u.devices, h) {
			u.devices = append(u.devices, h)
		}
	}
	loops := u.identifyLoops()
	for _, l := range loops {
		if l.file != nil && !u.goesWithItsMount(l, loops) {
			add(l.file.view, l.file.path, l.holder())
		}
	}
	u.eachKernelReference(func(file string, h Holder) {
		if h.How == HowSwapFile || h.How == HowNFSExport {
			add(u.own, file, h)
		}
	})
}

// goesWithItsMount reports whether the kernel detaches l when a mount of the roots is unmounted, as it
// does after "mount -o loop".
func (u *inUse) goesWithItsMount(l *loop, all []*loop) bool {
	if u.read(blockDir+l.name+"/loop/autoclear") != "1" {
		return false
	}
	st := u.stackOn(l.name, all, (*loop).isOn)
	return slices.ContainsFunc(u.mounts, func(m mount) bool { return m.view == u.own && u.goes(m.Node) && u.isStoredOn(m, st) })
}

// doubtHiddenProcesses adds a doubt if /proc is known to leave out processes that may use the roots. A PID
// namespace alone is no such sign, because a node can itself be a container.
func (u *inUse) doubtHiddenProcesses() {
	hasHidepid := func(line string) bool { return strings.Contains(line, " /proc ") && strings.Contains(line, "hidepid=") }
	// Our /proc is that of the thread's namespace, or else that of the process's.
	mayHide := !u.task.Namespace.Capable(unix.CAP_SYS_PTRACE) &&
		slices.ContainsFunc(strings.Split(u.read("thread-self/mountinfo")+"\n"+u.read("self/mountinfo"), "\n"), hasHidepid)
	if mayHide || !u.seesInit() {
		u.doubts = append(u.doubts, Doubt{Reason: "/proc hides some processes (hidepid)", Hint: "run as root, with CAP_SYS_PTRACE"})
	}
	for _, v := range u.views {
		if slices.ContainsFunc(v.threads, func(t *thread) bool { return t.pid == u.selfPID }) && u.isPodWithoutHostPID(v) {
			u.doubts = append(u.doubts, Doubt{Reason: "this is a pod of the node, and " + limitOuterProcesses, Hint: "give the pod hostPID"})
		}
	}
}

// isPodWithoutHostPID reports whether v has a file of the roots where the kubelet gives one to every
// container, while PID 1 is not the node's. That would be outside v and could reach the same file, which
// a pod's pause process cannot.
func (u *inUse) isPodWithoutHostPID(v *view) bool {
	return slices.ContainsFunc([]string{"/etc/hosts", "/dev/termination-log"}, func(point string) bool {
		n := v.MountAt(point)
		if n == nil || n.Path != point || u.sourceOf(n) == "" {
			return false
		}
		return v.namespaceKey == u.init.namespaceKey || !canReach(u.init, n)
	})
}

// doubtSuspects adds one doubt for all the processes that were missed for that reason.
func (u *inUse) doubtSuspects(missed unseen, reason, hint string) {
	var found Finding
	for _, key := range slices.Sorted(maps.Keys(missed)) {
		for _, s := range missed[key] {
			if s.reason == reason && s.pid != u.selfPID && len(found.Holders) < maxHolders {
				found.addHolder(u.holder(HowUnknown, s.thread))
			}
		}
	}
	if len(found.Holders) > 0 {
		u.doubts = append(u.doubts, Doubt{Reason: reason, Hint: hint, Suspects: found.Holders})
	}
}
