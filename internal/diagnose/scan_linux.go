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

// These are the reasons why a scan may miss a holder. They go into Finding.Limitations, and appear in
// the error if no holder was found.
const (
	// limitOuterProcesses applies when the caller is in a container with a PID namespace of its own,
	// such as a pod without hostPID.
	limitOuterProcesses = "processes outside this PID namespace cannot be seen"
	// limitNoPermission applies when the caller lacks CAP_SYS_PTRACE, or /proc is mounted with hidepid.
	limitNoPermission = "there is no right to look at some processes"
	// limitSocketsByName applies when a bound Unix socket could not be asked which mount it is on.
	// Asking needs Linux 5.6, CAP_NET_ADMIN and no seccomp filter. The scan then relies on the path that
	// the socket was bound to, and misses a socket whose path runs through a symlink.
	limitSocketsByName = "sockets could be told only by the names they were bound to"
	// limitStuckProcess applies when a process waits for a hung mount while its memory map is locked,
	// which blocks every reader of /proc/PID/maps. That costs this library one blocked thread, however
	// many scans follow, and the other processes are still inspected.
	limitStuckProcess = "a process that is stuck could not be looked at in full"
)

// A scan is one search of /proc and /sys for the users of some subjects: busy mounts, entries that
// are about to be deleted, or block devices. It first works out which mounts matter to the subjects,
// in any namespace, and calls those candidates. It then looks for references to the candidates.
//
// The scan runs on a worker. Once it has started, the goroutine that waits for it reads only
// stuckAfter and inspecting.
type scan struct {
	task     *worker.Task
	proc     procfs
	subjects []*subject
	// stuckAfter is how long a check of one process may block before that process counts as stuck.
	stuckAfter time.Duration
	// inspecting is true while the scan is checking a process, which is when stuckAfter applies.
	inspecting atomic.Bool

	// dirs has, for each subject that is a removal, the directories to be removed. They are indexed by
	// filesystem and location, so that they are recognized under any path in any namespace.
	dirs map[*subject]mounttree.DirIndex
	// stacks has, for each subject that is a block device, that device and all devices built on it.
	stacks map[*subject]sys.BlockStack
	// busyAndParents has, by ID, the busy mounts whose parent is shared, and those parents. Nothing else
	// from the caller's mount table is needed to find propagated copies in another namespace.
	busyAndParents map[uint64]mounttree.Mount

	candidatesByID   map[uint64][]candidate // keyed by mount ID
	candidatesByPath map[string][]candidate // keyed by the mount point's path in the mount's namespace
	// usersByID has the users seen so far of every mount, by mount ID. A mount can become a candidate
	// after its users were seen, when the table of its namespace is read.
	usersByID map[uint64][]Holder

	// seenNamespaces has the mount namespaces and network namespaces whose tables have been read.
	seenNamespaces map[string]bool
	// socketNames maps a descriptor's link in /proc, such as "socket:[1234]", to the path that the Unix
	// socket was bound to.
	socketNames map[string]string
	// isSocketMount records, by mount ID, whether a mount is the kernel's internal mount for sockets.
	isSocketMount map[uint64]bool
	// canUsePIDs reports whether the PIDs in /proc may be passed to kcmp and the pidfd system calls. It
	// is false under a seccomp filter, which may kill the process for a call that the filter does not
	// know. It is also false if /proc belongs to an outer PID namespace, whose PIDs are not ours.
	canUsePIDs bool
}

func newScan(subjects []*subject) *scan {
	s := &scan{
		subjects:         subjects,
		stuckAfter:       worker.BlockedAfter,
		dirs:             map[*subject]mounttree.DirIndex{},
		stacks:           map[*subject]sys.BlockStack{},
		busyAndParents:   map[uint64]mounttree.Mount{},
		candidatesByID:   map[uint64][]candidate{},
		candidatesByPath: map[string][]candidate{},
		usersByID:        map[uint64][]Holder{},
		seenNamespaces:   map[string]bool{},
		socketNames:      map[string]string{},
		isSocketMount:    map[uint64]bool{},
	}
	// Before a removal, wait longer for each process. A large, healthy process can keep its memory map
	// locked for a while, and skipping that process could let the removal detach a mount that it uses.
	if s.isForRemoval() {
		s.stuckAfter = scanTimeout
	}
	return s
}

// scanForWaiting scans for the holders of all unanswered subjects that are waiting in the pool's mount
// namespace, and marks them as answered if the scan succeeds. The caller must hold scanSlot.
//
// Reading /proc/PID/maps blocks while that process waits for a hung mount with its memory map locked.
// scanForWaiting then abandons the blocked scan and starts a new one. The blocked task stays in
// package worker's registry, so every later scan knows which check to skip (see inspect).
func scanForWaiting(ctx context.Context, pool *worker.Pool) error {
	var subjects []*subject
	withLock(func() { subjects = slices.Collect(maps.Keys(waiting.subjects)) })
	subjects = slices.DeleteFunc(subjects, func(s *subject) bool { return s.answered || s.namespace != pool.Namespace.ID })
	for {
		s := newScan(subjects)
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
			for _, subj := range subjects {
				subj.answered = task.Result() == nil
			}
			return task.Result()
		case ctx.Err() != nil:
			pool.WaitBriefly(task)
			return ctx.Err()
		case !s.inspecting.Load() && task.StalledFor() >= pool.StallTimeout:
			// The scan is blocked outside the check of a process, in a step that cannot be skipped.
			return task.InFlightError(nil)
		}
	}
}

// isForRemoval reports whether any of the subjects comes from FindHoldersBelow.
func (s *scan) isForRemoval() bool {
	return slices.ContainsFunc(s.subjects, func(subj *subject) bool { return subj.dirs != nil })
}

// run performs the scan on the worker task t. It returns an error if the scan is incomplete because
// the caller's mount table could not be read, the context ended, or descriptors or memory ran out.
func (s *scan) run(t *worker.Task) error {
	s.task = t
	s.proc.task = t
	mounts, err := kernel.Table(t, nil)
	if err != nil {
		return err
	}
	table := mounttree.NewTable(mounts)
	s.subjects = slices.DeleteFunc(slices.Clone(s.subjects), func(subj *subject) bool { return !s.prepare(subj, table) })
	if len(s.subjects) == 0 {
		return nil
	}
	s.addCandidates(thread{}, table)
	processes := s.listProcesses()
	// For a removal or a block device, the only relevant mounts may be in other namespaces, so all
	// tables are read first. For a busy mount, a namespace's table is read only later, when a process in
	// that namespace is checked.
	if len(s.dirs)+len(s.stacks) > 0 {
		s.inspectEach("tables", processes, s.scanMountTablesOfAllThreads)
	}
	// Checking the files of every process is expensive, and needless if no mount is a candidate.
	if len(s.candidatesByID) > 0 {
		s.scanKernelReferences(mounts)
		s.scanProcesses(processes)
	}
	for subj, stack := range s.stacks {
		s.scanOtherClaims(subj, stack, processes)
	}
	return cmp.Or(t.Ctx.Err(), s.proc.resourceErr)
}

// prepare stores what the scan needs to know about subj in s.dirs, s.stacks or s.busyAndParents.
// table is the caller's mount table. prepare returns false if subj is a mount that is not in that
// table, and so cannot be searched for.
func (s *scan) prepare(subj *subject, table *mounttree.Table) bool {
	n := table.Node(subj.mount.ID)
	switch {
	case subj.dirs != nil:
		s.dirs[subj] = mounttree.DirIndex{}
		for _, dir := range subj.dirs {
			if containing := table.Node(dir.MountID); containing != nil && mounttree.Within(dir.Path, containing.Path) {
				s.dirs[subj].Add(&containing.Mount, dir.Path)
			}
		}
	case subj.device != "":
		stack, err := sys.StackOn(subj.device)
		s.stacks[subj] = stack
		s.proc.noteFailure(err)
	case !table.Contains(subj.mount):
		withLock(func() { subj.finding.Searched = false })
		return false
	case n.Parent != nil && n.Parent.PeerGroup != 0:
		// An unmount propagates to other namespaces only if the parent mount is shared.
		s.busyAndParents[n.ID] = n.Mount
		s.busyAndParents[n.ParentID] = n.Parent.Mount
	}
	return true
}

// inspect calls check, which reads one kind of information about one process. name identifies that
// check across scans, as in "mappings of 412".
//
// If an earlier scan is still inside the same check, inspect waits for that scan. If the earlier scan
// has been blocked there for s.stuckAfter, inspect skips the check and records a limitation, so that
// a stuck process does not block one more thread with every scan.
func (s *scan) inspect(name string, check func()) {
	s.inspecting.Store(true)
	defer s.inspecting.Store(false)
	stuck := false
	err := s.task.ClaimAfter(&worker.Work{Name: name}, func(others []*worker.Task) *worker.Task {
		i := slices.IndexFunc(others, func(other *worker.Task) bool { return other.Work.Name == name })
		stuck = i >= 0 && others[i].StalledFor() >= s.stuckAfter
		if i < 0 || stuck {
			return nil
		}
		return others[i]
	})
	if stuck {
		s.addLimitation(limitStuckProcess)
	} else if err == nil {
		check()
	}
}

// addHolder adds h, a user of the candidate c, to the results of c's subject. For a process it fills
// in the command name. For a process, and for any holder that stands in the way of a removal, it sets
// h.Namespace to the namespace of the mount that is held.
func (s *scan) addHolder(c candidate, h Holder) {
	if h.PID != 0 {
		h.Command = strings.TrimSuffix(s.proc.read(strconv.Itoa(h.PID)+"/comm"), "\n")
	}
	if h.PID != 0 || c.entry != "" {
		h.Namespace = c.namespace
	}
	waiting.mu.Lock()
	defer waiting.mu.Unlock()
	if c.entry != "" {
		c.subject.byEntry[c.entry] = withHolder(c.subject.byEntry[c.entry], h)
	} else {
		c.subject.finding.Holders = withHolder(c.subject.finding.Holders, h)
	}
}

// addLimitation adds a reason why the scan may miss a holder to the results of every subject, once.
func (s *scan) addLimitation(reason string) {
	waiting.mu.Lock()
	defer waiting.mu.Unlock()
	for _, subj := range s.subjects {
		if !slices.Contains(subj.finding.Limitations, reason) {
			subj.finding.Limitations = append(subj.finding.Limitations, reason)
		}
	}
}
