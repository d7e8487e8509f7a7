package diagnose

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// A candidate is a mount whose users count as holders of a subject. It is one of:
//
//   - the busy mount that the caller asked about;
//   - a mount, in any namespace, that would be unmounted with the busy mount by propagation;
//   - a mount, in any namespace, that would be detached by the removal that the caller plans.
//
// The scan stores candidates under the mount's ID and path. For a block device, a candidate only
// tells addHolder which subject to add a holder to.
type candidate struct {
	subject *subject
	// entry is set only for a removal. It is the path, in the caller's namespace, of the file or
	// directory whose removal would detach the mount.
	entry string
	// namespace is the mount's namespace, such as "mnt:[4026532301]", or "" for the caller's.
	namespace string
}

// addCandidates finds each subject's candidates in table, the mount table of t's namespace. The zero
// thread stands for the caller.
func (s *scan) addCandidates(t thread, table *mounttree.Table) {
	for _, subj := range s.subjects {
		add := func(entry string, n *mounttree.Node) {
			// Skip the caller's own mounts, which scanMountTable adds to other namespaces' tables.
			if _, isOurs := s.busyAndParents[n.ID]; isOurs && t.namespace != "" {
				return
			}
			c := candidate{subject: subj, entry: entry, namespace: t.namespace}
			s.candidatesByID[n.ID] = append(s.candidatesByID[n.ID], c)
			s.candidatesByPath[n.Path] = append(s.candidatesByPath[n.Path], c)
			// The scan may have seen users of this mount before it read the mount's table.
			for _, h := range s.usersByID[n.ID] {
				s.addHolder(c, h)
			}
		}
		switch n := table.Node(subj.mount.ID); {
		case subj.dirs != nil:
			table.EachMountIn(s.dirs[subj], add)
		case subj.device != "":
			s.addMountsOfDevice(t, subj, table)
		case n != nil:
			for _, selfOrTwin := range table.SelfAndTwins(n) {
				add("", selfOrTwin)
			}
		}
	}
}

// scanMountTable reads the mount table of t and adds the candidates in it. It does nothing if t is in
// the caller's mount namespace, if no subject can have candidates in other namespaces, or if the same
// table has been read already.
func (s *scan) scanMountTable(t thread) {
	if t.namespace == "" || len(s.busyAndParents)+len(s.dirs)+len(s.stacks) == 0 {
		return
	}
	// mountinfo shows only the mounts below a thread's root directory, so two threads in one namespace
	// have different tables if one of them is in a chroot.
	tableKey := t.namespace + s.proc.readlink(t.dir+"/root")
	if s.seenNamespaces[tableKey] {
		return
	}
	theirs, err := kernel.TableOf(s.task, t.dir)
	if s.proc.noteFailure(err) {
		return
	}
	s.seenNamespaces[tableKey] = true
	// Mount IDs and peer group IDs mean the same in every namespace. So once the caller's busy mounts
	// and their parents are added to this table, SelfAndTwins finds their propagated copies in it.
	s.addCandidates(t, mounttree.NewTable(slices.AppendSeq(theirs, maps.Values(s.busyAndParents))))
}

// scanMountTablesOfAllThreads calls scanMountTable for t, and for each other thread of t's process
// that may be in a different mount namespace. A single thread can change its namespace, which is how
// Go programs enter one. Threads that share their root and working directories (CLONE_FS) cannot do
// that (see setns(2)), so they are skipped.
func (s *scan) scanMountTablesOfAllThreads(t thread) {
	s.scanMountTable(t)
	for _, dir := range s.proc.list(t.dir + "/task") {
		tid, _ := strconv.Atoi(dir)
		if dir == t.dir || s.canUsePIDs && sys.SameRootAndCwd(t.tid, tid) {
			continue
		}
		other, _ := s.newThread(t.pid, dir)
		s.scanMountTable(other)
	}
}

// recordUse records that h uses the mount with the given ID. If that mount is a candidate, h becomes
// a holder at once. The use is remembered in any case, since the mount may become a candidate later.
func (s *scan) recordUse(id uint64, h Holder) {
	if more := withHolder(s.usersByID[id], h); len(more) > len(s.usersByID[id]) {
		s.usersByID[id] = more
		for _, c := range s.candidatesByID[id] {
			s.addHolder(c, h)
		}
	}
}

// recordUseByPath records h as a holder of each candidate that is mounted at or above path. It is
// for references whose mount ID is not available.
//
// The path of a process's file is compared only with mounts in that process's namespace. The path of
// a holder without a PID is compared with mounts in all namespaces, because the kernel does not say
// in which namespace a loop device or swap file was set up.
func (s *scan) recordUseByPath(path string, h Holder) {
	for _, c := range s.candidatesContaining(path) {
		if c.namespace == h.Namespace || h.PID == 0 {
			s.addHolder(c, h)
		}
	}
}

// candidatesContaining returns the candidates, from all namespaces, that are mounted at path or on a
// directory above it other than "/". It compares only the text of paths, so the file at path may in
// fact be on another mount.
func (s *scan) candidatesContaining(path string) (candidates []candidate) {
	// /proc appends " (deleted)" to the path of an unlinked file. If that file is itself bind-mounted,
	// the mount is known by the path without the suffix. Clip keeps the appends below from writing
	// into the map's slice.
	if withoutSuffix, deleted := strings.CutSuffix(path, " (deleted)"); deleted {
		candidates = slices.Clip(s.candidatesByPath[withoutSuffix])
	}
	for dir := range mounttree.Upward(path) {
		if dir != "/" {
			candidates = append(candidates, s.candidatesByPath[dir]...)
		}
	}
	return candidates
}
