package survey

// This file has the reasons why FindUsers may have missed a user.

import (
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const grantPtrace = "run as root, with CAP_SYS_PTRACE"

// doubt adds d for every query.
func (u *inUse) doubt(d Doubt) {
	for _, g := range u.usages {
		g.doubts = append(g.doubts, d)
	}
}

// doubtHiddenProcesses adds a doubt if /proc is known to leave out processes that may use the roots. A PID
// namespace alone is no such sign, because a node can itself be a container.
func (u *inUse) doubtHiddenProcesses() {
	hasHidepid := func(line string) bool { return strings.Contains(line, " /proc ") && strings.Contains(line, "hidepid=") }
	// Our /proc is that of the thread's namespace, or else that of the process's.
	mayHide := !u.task.Namespace.Capable(unix.CAP_SYS_PTRACE) &&
		slices.ContainsFunc(strings.Split(u.read("thread-self/mountinfo")+"\n"+u.read("self/mountinfo"), "\n"), hasHidepid)
	if mayHide || !u.seesInit() {
		u.doubt(Doubt{Reason: "/proc hides some processes (hidepid)", Hint: grantPtrace})
	}
	for _, v := range u.views {
		if !slices.ContainsFunc(v.threads, func(t *thread) bool { return t.pid == u.selfPID && t.firstTID == 0 }) {
			continue
		}
		for _, g := range u.usages {
			if u.isPodWithoutHostPID(v, g) {
				g.doubts = append(g.doubts, Doubt{Reason: "this is a pod of the node, and " + limitOuterProcesses, Hint: "give the pod hostPID"})
			}
		}
	}
}

// isPodWithoutHostPID reports whether v has a file of the roots where the kubelet gives one to every
// container, while PID 1 is not the node's. That would be outside v and could reach the same file, which
// a pod's pause process cannot.
func (u *inUse) isPodWithoutHostPID(v *view, g *usage) bool {
	return slices.ContainsFunc([]string{"/etc/hosts", "/dev/termination-log"}, func(point string) bool {
		n := v.MountAt(point)
		if n == nil || n.Path != point || g.sourceOf(n) == "" {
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
		u.doubt(Doubt{Reason: reason, Hint: hint, Suspects: found.Holders})
	}
}
