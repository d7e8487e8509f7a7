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
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A usersQuery is one call of FindUsers.
type usersQuery struct {
	scope Scope
	found *usage // Each survey starts afresh, since the one before may have failed.
}

// A usage is what one survey has found for one query.
type usage struct {
	*reach
	processes map[int]Holder // one use for each process, by PID; guarded by resultsMu
	devices   []Holder
	doubts    []Doubt
}

// An inUse is a survey for the queries of FindUsers.
type inUse struct {
	*survey
	usages []*usage
}

var usersQueries worker.Shared[*usersQuery]

// FindUsers returns the users of the scope: first the processes, by PID, and then the parts of the kernel.
// If there are doubts or an error, the list may be incomplete.
func FindUsers(ctx context.Context, pool *worker.Pool, scope Scope) (users []Holder, doubts []Doubt, err error) {
	if !pool.Namespace.HasProc() {
		return nil, nil, fault.New(unix.ENOSYS, "/proc is not mounted", "mount it")
	}
	q := &usersQuery{scope: scope}
	if err := pool.Run(ctx, func(t *worker.Task) error { return usersQueries.Ask(t, q, (&inUse{survey: newSurvey(t)}).answer) }); err != nil {
		return nil, nil, err
	}
	withResults(func() {
		users = slices.SortedFunc(maps.Values(q.found.processes), func(a, b Holder) int { return a.PID - b.PID })
	})
	return append(users, q.found.devices...), q.found.doubts, nil
}

func (u *inUse) answer(queries []*usersQuery) error {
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
	for _, q := range queries {
		u.task.NoteProgress()
		q.found = &usage{reach: newReach(q.scope, u.own, u.mounts), processes: map[int]Holder{}}
		u.usages = append(u.usages, q.found)
	}
	u.doubtHiddenProcesses()
	u.addNamespaces()
	u.addDevices()

	// A large, healthy process can keep its memory map locked for a while.
	missed := u.eachReference(u.views, time.Second, u.addReference)
	u.doubtSuspects(missed, limitNoPermission, grantPtrace)
	u.doubtSuspects(missed, limitStuckProcess, "end it, or bring back the server that it waits for")
	return u.err()
}

// add records h, unless a use by its process is known already.
func (g *usage) add(h Holder, v *view, entry string) {
	h.Path, h.Namespace = entry, v.namespace
	withResults(func() { g.processes[h.PID] = cmp.Or(g.processes[h.PID], h) })
}

// addReference records t's process as a user if r is a file of the roots or of their mounts. The
// caller's own process is no user.
func (u *inUse) addReference(p *reader, t *thread, r reference) {
	if !path.IsAbs(r.path) || t.pid == u.selfPID {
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
	for _, g := range u.usages {
		var entry string
		withResults(func() { entry = g.fileOf(t.view, r) }) // The tables fill their caches as they are asked.
		// A directory that is only emptied stays, and so may a shell in it.
		if entry != "" && (r.how != HowWorkingDirectory || g.Removes(entry)) {
			g.add(p.holder(r.how, t), t.view, entry)
		}
	}
}

// addNamespaces records the processes of each other namespace whose mounts depend on the roots.
func (u *inUse) addNamespaces() {
	// The container that the caller runs in has mounts from the kubelet's directory like any other. Only a
	// process's first thread tells where that is, since another may be visiting some other container.
	ours, parents := map[string]bool{u.own.namespaceKey: true}, u.lineage()
	for _, v := range u.views {
		if slices.ContainsFunc(v.threads, func(t *thread) bool { return parents[t.pid] && t.firstTID == 0 }) {
			ours[v.namespaceKey] = true
		}
	}
	for _, v := range u.views {
		if ours[v.namespaceKey] {
			continue
		}
		isKubelet := slices.ContainsFunc(v.threads, func(t *thread) bool { return u.holder("", t).Command == "kubelet" })
		theirs := slices.DeleteFunc(slices.Clone(v.threads), func(t *thread) bool { return t.pid == u.selfPID })
		for _, g := range u.usages {
			if entry, point := g.mountOf(v, isKubelet); entry != "" {
				for _, t := range theirs {
					h := u.holder(HowMount, t)
					h.Device = point
					g.add(h, v, entry)
				}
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
	add := func(g *usage, v *view, file string, h Holder) {
		if h.Path = g.fileOf(v, reference{path: file}); h.Path != "" && !slices.Contains(g.devices, h) {
			g.devices = append(g.devices, h)
		}
	}
	loops := u.identifyLoops()
	for _, l := range loops {
		mounts := u.mountsThatRelease(l, loops)
		for _, g := range u.usages {
			if l.file != nil && !slices.ContainsFunc(mounts, g.goes) {
				add(g, l.file.view, l.file.path, l.holder())
			}
		}
	}
	u.eachKernelReference(func(file string, h Holder) {
		for _, g := range u.usages {
			if h.How == HowSwapFile || h.How == HowNFSExport {
				add(g, u.own, file, h)
			}
		}
	})
}

// mountsThatRelease returns the caller's mounts of l, if the kernel is going to detach l together with its
// filesystem, as it does after "mount -o loop".
func (u *inUse) mountsThatRelease(l *loop, all []*loop) (mounts []*mounttree.Node) {
	if l.file == nil || u.read(blockDir+l.name+"/loop/autoclear") != "1" {
		return nil
	}
	st := u.stackOn(l.name, all, (*loop).isOn)
	for n := range u.own.Nodes() {
		if u.isStoredOn(mount{n, u.own}, st) {
			mounts = append(mounts, n)
		}
	}
	return mounts
}
