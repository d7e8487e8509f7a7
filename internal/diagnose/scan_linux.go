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
	outerProcesses = "processes outside this PID namespace cannot be seen"
	noRight        = "there is no right to look at some processes"
	socketsByName  = "sockets could be told only by the names they were bound to"
	stuckProcess   = "a process that is stuck could not be looked at in full"
)

// A suspect is a mount whose users keep a subject from going: a busy mount itself, a copy
// that its unmount would have to take along, or a mount that a removal would detach.
type suspect struct {
	of        *subject
	entry     string // the one of the subject's that it would be detached from
	namespace string // empty for ours
}

type scan struct {
	procfs
	subjects []*subject
	// patience is how long a look at one process may block before that counts as stuck.
	patience  time.Duration
	inProcess atomic.Bool

	dirs   map[*subject]mounttree.DirIndex
	stacks map[*subject]sys.BlockStack
	// ours has the busy mounts and their parents: all that is needed of our table to find copies elsewhere.
	ours   map[uint64]mounttree.Mount
	byID   map[uint64][]suspect
	byPath map[string][]suspect
	// users are those of the mounts that may yet turn out to be copies.
	users map[uint64][]Holder

	namespaces map[string]bool   // of mounts and of the network, once they have been read
	bound      map[string]string // the names of Unix sockets, by the text of a descriptor's link
	isSocket   map[uint64]bool   // by mount ID
	// direct is set if system calls may be aimed at the PIDs that /proc shows.
	direct bool
}

// scanForAll answers every subject that is waiting in the pool's view.
//
// Reading a process's mappings blocks while it is stuck on a hung mount with its memory map locked.
// The scan is then left behind and begun again. That one thread stays in the registry, and
// every later scan leaves out what it is stuck in.
func scanForAll(ctx context.Context, pool *worker.Pool) error {
	var subjects []*subject
	locked(func() { subjects = slices.Collect(maps.Keys(waiting.subjects)) })
	subjects = slices.DeleteFunc(subjects, func(s *subject) bool { return s.answered || s.view != pool.Namespace.ID })
	for {
		s := &scan{
			subjects: subjects, patience: worker.BlockedAfter, ours: map[uint64]mounttree.Mount{}, byID: map[uint64][]suspect{}, byPath: map[string][]suspect{},
			dirs: map[*subject]mounttree.DirIndex{}, stacks: map[*subject]sys.BlockStack{},
			users: map[uint64][]Holder{}, namespaces: map[string]bool{}, bound: map[string]string{}, isSocket: map[uint64]bool{},
		}
		if s.beforeRemoval() {
			s.patience = scanTime // a large process can hold that lock for a while, and may be the holder
		}
		task := pool.Start(ctx, worker.WithClaim(worker.Work{Name: "scan"}, s.run))
		pool.Wait(ctx, func(*worker.Task) time.Duration {
			if s.inProcess.Load() {
				return s.patience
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
		case !s.inProcess.Load() && task.StalledFor() >= pool.StallTimeout:
			return task.InFlightError(nil)
		}
	}
}

func (s *scan) beforeRemoval() bool {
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
	thread{scan: s}.addSuspects(table)
	leaders := s.leaders()
	if len(s.dirs)+len(s.stacks) > 0 {
		s.each("tables", leaders, thread.addEveryNamespace)
	}
	if len(s.byID) > 0 {
		s.kernelReferences(mounts)
		s.processes(leaders)
	}
	for each, stack := range s.stacks {
		s.otherClaims(each, stack, leaders)
	}
	return cmp.Or(t.Ctx.Err(), s.exhausted)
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
		s.failed(err)
	case !table.Contains(each.mount):
		locked(func() { each.found.Searched = false })
		return false
	case n.Parent != nil && n.Parent.PeerGroup != 0:
		s.ours[n.ID], s.ours[n.ParentID] = n.Mount, n.Parent.Mount
	}
	return true
}

// inspect makes one look at a process, unless an earlier scan is stuck in the same look.
func (s *scan) inspect(what string, look func()) {
	s.inProcess.Store(true)
	defer s.inProcess.Store(false)
	stuck := false
	err := s.task.ClaimAfter(&worker.Work{Name: what}, func(others []*worker.Task) *worker.Task {
		i := slices.IndexFunc(others, func(other *worker.Task) bool { return other.Work.Name == what })
		stuck = i >= 0 && others[i].StalledFor() >= s.patience
		if i < 0 || stuck {
			return nil
		}
		return others[i]
	})
	if stuck {
		s.mayMiss(stuckProcess)
	} else if err == nil {
		look()
	}
}

// addSuspects goes through the table of the thread's namespace.
func (t thread) addSuspects(table *mounttree.Table) {
	for _, each := range t.subjects {
		add := func(entry string, n *mounttree.Node) {
			if _, isOurs := t.ours[n.ID]; isOurs && t.namespace != "" {
				return
			}
			m := suspect{each, entry, t.namespace}
			t.byID[n.ID], t.byPath[n.Path] = append(t.byID[n.ID], m), append(t.byPath[n.Path], m)
			for _, h := range t.users[n.ID] {
				t.blame(m, h)
			}
		}
		switch n := table.Node(each.mount.ID); {
		case each.dirs != nil:
			table.EachMountIn(t.dirs[each], add)
		case each.device != "":
			t.mountClaims(each, table)
		case n != nil:
			for _, copied := range table.SelfAndTwins(n) {
				add("", copied)
			}
		}
	}
}

// addNamespace looks for suspects in the table of a thread in another namespace.
// Mount IDs and peer groups are the same throughout the machine.
func (t thread) addNamespace() {
	if t.namespace == "" || len(t.ours)+len(t.dirs)+len(t.stacks) == 0 {
		return
	}
	view := t.namespace + t.readlink(t.dir+"/root") // a chroot shows only a part of the table
	if t.namespaces[view] {
		return
	}
	if theirs, err := kernel.TableOf(t.task, t.dir); !t.failed(err) {
		t.namespaces[view] = true
		t.addSuspects(mounttree.NewTable(slices.AppendSeq(theirs, maps.Values(t.ours))))
	}
}

// addEveryNamespace allows for a thread that has left its process's namespace, as a Go program's does.
func (t thread) addEveryNamespace() {
	t.addNamespace()
	for _, dir := range t.list(t.dir + "/task") {
		if tid, _ := strconv.Atoi(dir); dir != t.dir && (!t.direct || !sys.SameRootAndCwd(t.tid, tid)) {
			other, _ := t.thread(t.pid, dir)
			other.addNamespace()
		}
	}
}

func (s *scan) blame(m suspect, h Holder) {
	if h.PID != 0 {
		h.Command = strings.TrimSuffix(s.read(strconv.Itoa(h.PID)+"/comm"), "\n")
	}
	if h.PID != 0 || m.entry != "" {
		h.Namespace = m.namespace
	}
	waiting.Lock()
	defer waiting.Unlock()
	if m.entry != "" {
		m.of.byEntry[m.entry] = withHolder(m.of.byEntry[m.entry], h)
	} else {
		m.of.found.Holders = withHolder(m.of.found.Holders, h)
	}
}

func (s *scan) mayMiss(reason string) {
	waiting.Lock()
	defer waiting.Unlock()
	for _, each := range s.subjects {
		if !slices.Contains(each.found.Limitations, reason) {
			each.found.Limitations = append(each.found.Limitations, reason)
		}
	}
}

// uses notes that h has a reference to a mount.
func (s *scan) uses(id uint64, h Holder) {
	if more := withHolder(s.users[id], h); len(more) > len(s.users[id]) {
		s.users[id] = more
		for _, m := range s.byID[id] {
			s.blame(m, h)
		}
	}
}

// usesPath is for a reference that is known only by its path in h's namespace. The kernel does
// not say in which namespace a loop device or a swap file was set up.
func (s *scan) usesPath(path string, h Holder) {
	for _, m := range s.suspectsOver(path) {
		if m.namespace == h.Namespace || h.PID == 0 {
			s.blame(m, h)
		}
	}
}

// suspectsOver returns those that path may lie on, in whichever namespace. The kernel marks a
// file that has no name left, also one that is itself the root of a mount.
func (s *scan) suspectsOver(path string) (suspects []suspect) {
	if alive, deleted := strings.CutSuffix(path, " (deleted)"); deleted {
		suspects = slices.Clip(s.byPath[alive])
	}
	for dir := range mounttree.Upward(path) {
		if dir != "/" {
			suspects = append(suspects, s.byPath[dir]...)
		}
	}
	return suspects
}
