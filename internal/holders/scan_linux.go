package holders

import (
	"cmp"
	"slices"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A suspect is a mount whose users keep a busy one from going: that mount itself, or a copy
// that its unmount would have to take along. Or it is one that a removal would detach.
type suspect struct {
	busy      uint64 // the key in Findings
	namespace string // empty for ours
}

type scan struct {
	*procfs
	found *Findings
	// busy and parents are all that is needed of our table to find copies elsewhere.
	busy, parents []mounttree.Mount
	// points take their place in a scan before a removal.
	points []mounttree.MountPoint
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

func newScan(t *worker.Task, found *Findings) *scan {
	return &scan{
		procfs: &procfs{task: t}, found: found, byID: map[uint64][]suspect{}, byPath: map[string][]suspect{},
		users: map[uint64][]Holder{}, namespaces: map[string]bool{}, bound: map[string]string{}, isSocket: map[uint64]bool{},
	}
}

func find(t *worker.Task, root string, busy []mounttree.Mount, found *Findings) error {
	mounts, err := kernel.Table(t, root)
	if err != nil {
		return err
	}
	s := newScan(t, found)
	table := mounttree.Link(mounts)
	for _, m := range busy {
		if table.Lists(m) {
			s.watch(table.Node(m.ID))
		} else {
			found.skip(m.ID)
		}
	}
	if len(s.busy) == 0 {
		return nil
	}
	s.addCopies(table, "")
	s.kernelReferences()
	return s.processes(s.leaders())
}

// findOn stops as soon as it can: an entry that is mounted nowhere costs no read of /proc, and
// one that is mounted in no namespace in sight costs no look at any process's files.
func findOn(t *worker.Task, root string, points []mounttree.MountPoint, found *Findings) error {
	if !slices.ContainsFunc(points, func(p mounttree.MountPoint) bool { return kernel.MayBeMountedOn(p.Path) }) {
		return nil
	}
	mounts, err := kernel.Table(t, root)
	if err != nil {
		return err
	}
	s := newScan(t, found)
	s.points = points
	s.addMountsOnPoints(mounttree.Link(mounts), "")
	leaders := s.leaders()
	s.each(leaders, func(leader thread) { s.addNamespace(leader.dir, leader.namespace) })
	if len(s.byID) > 0 {
		s.kernelReferences()
		err = s.processes(leaders)
	}
	return cmp.Or(err, t.Err(), s.exhausted)
}

func (s *scan) addMountsOnPoints(table *mounttree.Table, namespace string) {
	for i, point := range s.points {
		for _, n := range table.MountsOn(point.Site) {
			s.suspect(n, suspect{uint64(i), namespace})
		}
	}
}

func (s *scan) watch(n *mounttree.Node) {
	s.busy = append(s.busy, n.Mount)
	s.suspect(n, suspect{busy: n.ID})
	if n.Parent != nil && n.Parent.PeerGroup != 0 && !slices.Contains(s.parents, n.Parent.Mount) {
		s.parents = append(s.parents, n.Parent.Mount)
	}
}

func (s *scan) suspect(n *mounttree.Node, m suspect) {
	s.byID[n.ID], s.byPath[n.Path] = append(s.byID[n.ID], m), append(s.byPath[n.Path], m)
	for _, h := range s.users[n.ID] {
		s.blame(m, h)
	}
}

func (s *scan) addCopies(table *mounttree.Table, namespace string) {
	var nodes []*mounttree.Node
	for _, m := range s.busy {
		nodes = append(nodes, table.Node(m.ID))
	}
	for n, copies := range table.Copies(nodes) {
		for _, c := range copies {
			if known := s.byID[c.ID]; namespace == "" || len(known) == 0 || known[0].namespace != "" {
				s.suspect(c, suspect{n.ID, namespace})
			}
		}
	}
}

// addNamespace looks for copies in the table of a thread in another namespace.
// Mount IDs and peer groups are the same throughout the machine.
func (s *scan) addNamespace(dir, namespace string) {
	if namespace == "" || s.namespaces[namespace] || len(s.parents)+len(s.points) == 0 {
		return
	}
	theirs, err := kernel.TableOf(s.task, dir)
	if s.failed(err) {
		return
	}
	s.namespaces[namespace] = true
	table := mounttree.Link(slices.Concat(s.parents, s.busy, theirs))
	s.addCopies(table, namespace)
	s.addMountsOnPoints(table, namespace)
}

func (s *scan) blame(m suspect, h Holder) {
	if h.PID != 0 {
		h.Namespace, h.Command = m.namespace, s.command(h.PID)
	}
	s.found.add(m.busy, h)
}

// uses notes that h has a reference to a mount.
func (s *scan) uses(id uint64, h Holder) {
	if known := s.users[id]; len(known) < maxHolders && !slices.Contains(known, h) {
		s.users[id] = append(known, h)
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

// suspectsOver returns those that path may lie on, in whichever namespace.
func (s *scan) suspectsOver(path string) (suspects []suspect) {
	for ; len(path) > 1 && path[0] == '/'; path, _ = mounttree.Split(path) {
		suspects = append(suspects, s.byPath[path]...)
	}
	return suspects
}
