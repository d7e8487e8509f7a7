package diagnose

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// The reasons why a scan may miss a holder.
const (
	limitOuterProcesses = "processes outside this PID namespace cannot be seen"
	limitNoPermission   = "there is no right to look at some processes"
	limitSocketsByName  = "sockets could be told only by the names they were bound to"
	limitStuckProcess   = "a process that is stuck could not be looked at in full"
)

// A candidate is a mount whose users keep a subject from going: a busy mount itself, a copy
// that its unmount would have to take along, or a mount that a removal would detach.
type candidate struct {
	subject   *subject
	entry     string // the one of the subject's that it would be detached from
	namespace string // empty for ours
}

type scan struct {
	procfs
	subjects []*subject
	// stuckAfter is how long a look at one process may block before that counts as stuck.
	stuckAfter time.Duration
	inspecting atomic.Bool

	dirs   map[*subject]mounttree.DirIndex
	stacks map[*subject]sys.BlockStack
	// busyAndParents has the busy mounts and their parents: all that is needed of our table to find copies elsewhere.
	busyAndParents   map[uint64]mounttree.Mount
	candidatesByID   map[uint64][]candidate
	candidatesByPath map[string][]candidate
	// usersByID are those of the mounts that may yet turn out to be copies.
	usersByID map[uint64][]Holder

	seenNamespaces map[string]bool   // of mounts and of the network, once they have been read
	socketNames    map[string]string // the names of Unix sockets, by the text of a descriptor's link
	isSocketMount  map[uint64]bool   // by mount ID
	// canUsePIDs is set if system calls may be aimed at the PIDs that /proc shows.
	canUsePIDs bool
}

// scanForWaiting answers every subject that is waiting in the pool's view.
//
// Reading a process's mappings blocks while it is stuck on a hung mount with its memory map locked.
// The scan is then left behind and begun again. That one thread stays in the registry, and
// every later scan leaves out what it is stuck in.
func scanForWaiting(ctx context.Context, pool *worker.Pool) error {
	var subjects []*subject
	withLock(func() { subjects = slices.Collect(maps.Keys(waiting.subjects)) })
	subjects = slices.DeleteFunc(subjects, func(s *subject) bool { return s.answered || s.namespace != pool.Namespace.ID })
	for {
		s := &scan{
			subjects: subjects, stuckAfter: worker.BlockedAfter, busyAndParents: map[uint64]mounttree.Mount{}, candidatesByID: map[uint64][]candidate{}, candidatesByPath: map[string][]candidate{},
			dirs: map[*subject]mounttree.DirIndex{}, stacks: map[*subject]sys.BlockStack{},
			usersByID: map[uint64][]Holder{}, seenNamespaces: map[string]bool{}, socketNames: map[string]string{}, isSocketMount: map[uint64]bool{},
		}
		if s.isForRemoval() {
			s.stuckAfter = scanTimeout // a large process can hold that lock for a while, and may be the holder
		}
		task := pool.Start(ctx, worker.WithClaim(worker.Work{Name: "scan"}, s.run))
		pool.Wait(ctx, func(*worker.Task) time.Duration {
			if s.inspecting.Load() {
				return s.stuckAfter
			}
			return pool.StallTimeout
		}, task)
		ended := task.HasEnded()
		task.Abandon()
		switch {
		case ended:
			for _, each := range subjects {
				each.answered = task.Result() == nil
			}
			return task.Result()
		case ctx.Err() != nil:
			pool.WaitBriefly(task)
			return ctx.Err()
		case !s.inspecting.Load() && task.StalledFor() >= pool.StallTimeout:
			return task.InFlightError(nil)
		}
	}
}

func (s *scan) isForRemoval() bool {
	return slices.ContainsFunc(s.subjects, func(each *subject) bool { return each.dirs != nil })
}

// run stops as soon as it can: with no suspect in any namespace, it looks at no process's files.
func (s *scan) run(t *worker.Task) error {
	s.task = t
	mounts, err := kernel.Table(t, nil)
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	s.subjects = slices.DeleteFunc(slices.Clone(s.subjects), func(each *subject) bool { return !s.prepare(each, table) })
	if len(s.subjects) == 0 {
		return nil
	}
	thread{scan: s}.addCandidates(table)
	leaders := s.listProcesses()
	if len(s.dirs)+len(s.stacks) > 0 {
		s.inspectEach("tables", leaders, thread.scanMountTablesOfAllThreads)
	}
	if len(s.candidatesByID) > 0 {
		s.scanKernelReferences(mounts)
		s.scanProcesses(leaders)
	}
	for each, stack := range s.stacks {
		s.scanOtherClaims(each, stack, leaders)
	}
	return cmp.Or(t.Ctx.Err(), s.resourceErr)
}

// prepare reports whether our table shows what is needed to look for a subject's holders.
func (s *scan) prepare(each *subject, table *mounttree.Table) bool {
	n := table.Node(each.mount.ID)
	switch {
	case each.dirs != nil:
		s.dirs[each] = mounttree.DirIndex{}
		for _, dir := range each.dirs {
			if n := table.Node(dir.Mount); n != nil && mounttree.Within(dir.Path, n.Path) {
				s.dirs[each].Add(&n.Mount, dir.Path)
			}
		}
	case each.device != "":
		stack, err := sys.StackOn(each.device)
		s.stacks[each] = stack
		s.noteFailure(err)
	case !table.Contains(each.mount):
		withLock(func() { each.finding.Searched = false })
		return false
	case n.Parent != nil && n.Parent.PeerGroup != 0:
		s.busyAndParents[n.ID], s.busyAndParents[n.ParentID] = n.Mount, n.Parent.Mount
	}
	return true
}

// inspect makes one look at a process, unless an earlier scan is stuck in the same look.
func (s *scan) inspect(what string, look func()) {
	s.inspecting.Store(true)
	defer s.inspecting.Store(false)
	stuck := false
	err := s.task.ClaimAfter(&worker.Work{Name: what}, func(others []*worker.Task) *worker.Task {
		i := slices.IndexFunc(others, func(other *worker.Task) bool { return other.Work.Name == what })
		stuck = i >= 0 && others[i].StalledFor() >= s.stuckAfter
		if i < 0 || stuck {
			return nil
		}
		return others[i]
	})
	if stuck {
		s.addLimitation(limitStuckProcess)
	} else if err == nil {
		look()
	}
}

// addCandidates goes through the table of the thread's namespace.
func (t thread) addCandidates(table *mounttree.Table) {
	for _, each := range t.subjects {
		add := func(entry string, n *mounttree.Node) {
			if _, isOurs := t.busyAndParents[n.ID]; isOurs && t.namespace != "" {
				return
			}
			m := candidate{each, entry, t.namespace}
			t.candidatesByID[n.ID], t.candidatesByPath[n.Path] = append(t.candidatesByID[n.ID], m), append(t.candidatesByPath[n.Path], m)
			for _, h := range t.usersByID[n.ID] {
				t.addHolder(m, h)
			}
		}
		switch n := table.Node(each.mount.ID); {
		case each.dirs != nil:
			table.EachMountIn(t.dirs[each], add)
		case each.device != "":
			t.addMountsOfDevice(each, table)
		case n != nil:
			for _, copied := range table.SelfAndTwins(n) {
				add("", copied)
			}
		}
	}
}

// scanMountTable looks for suspects in the table of a thread in another namespace.
// Mount IDs and peer groups are the same throughout the machine.
func (t thread) scanMountTable() {
	if t.namespace == "" || len(t.busyAndParents)+len(t.dirs)+len(t.stacks) == 0 {
		return
	}
	view := t.namespace + t.readlink(t.dir+"/root") // a chroot shows only a part of the table
	if t.seenNamespaces[view] {
		return
	}
	if theirs, err := kernel.TableOf(t.task, t.dir); !t.noteFailure(err) {
		t.seenNamespaces[view] = true
		t.addCandidates(mounttree.NewTable(slices.AppendSeq(theirs, maps.Values(t.busyAndParents))))
	}
}

// scanMountTablesOfAllThreads allows for a thread that has left its process's namespace, as a Go program's does.
func (t thread) scanMountTablesOfAllThreads() {
	t.scanMountTable()
	for _, dir := range t.list(t.dir + "/task") {
		if tid, _ := strconv.Atoi(dir); dir != t.dir && (!t.canUsePIDs || !sys.SameRootAndCwd(t.tid, tid)) {
			other, _ := t.newThread(t.pid, dir)
			other.scanMountTable()
		}
	}
}

func (s *scan) addHolder(m candidate, h Holder) {
	if h.PID != 0 {
		h.Command = strings.TrimSuffix(s.read(strconv.Itoa(h.PID)+"/comm"), "\n")
	}
	if h.PID != 0 || m.entry != "" {
		h.Namespace = m.namespace
	}
	waiting.Lock()
	defer waiting.Unlock()
	if m.entry != "" {
		m.subject.byEntry[m.entry] = withHolder(m.subject.byEntry[m.entry], h)
	} else {
		m.subject.finding.Holders = withHolder(m.subject.finding.Holders, h)
	}
}

func (s *scan) addLimitation(reason string) {
	waiting.Lock()
	defer waiting.Unlock()
	for _, each := range s.subjects {
		if !slices.Contains(each.finding.Limitations, reason) {
			each.finding.Limitations = append(each.finding.Limitations, reason)
		}
	}
}

// recordUse notes that h has a reference to a mount.
func (s *scan) recordUse(id uint64, h Holder) {
	if more := withHolder(s.usersByID[id], h); len(more) > len(s.usersByID[id]) {
		s.usersByID[id] = more
		for _, m := range s.candidatesByID[id] {
			s.addHolder(m, h)
		}
	}
}

// recordUseByPath is for a reference that is known only by its path in h's namespace. The kernel does
// not say in which namespace a loop device or a swap file was set up.
func (s *scan) recordUseByPath(path string, h Holder) {
	for _, m := range s.candidatesContaining(path) {
		if m.namespace == h.Namespace || h.PID == 0 {
			s.addHolder(m, h)
		}
	}
}

// candidatesContaining returns those that path may lie on, in whichever namespace. The kernel marks a
// file that has no name left, also one that is itself the root of a mount.
func (s *scan) candidatesContaining(path string) (suspects []candidate) {
	if alive, deleted := strings.CutSuffix(path, " (deleted)"); deleted {
		suspects = slices.Clip(s.candidatesByPath[alive])
	}
	for dir := range mounttree.Upward(path) {
		if dir != "/" {
			suspects = append(suspects, s.candidatesByPath[dir]...)
		}
	}
	return suspects
}
