package survey

// This file ends the first stage of a survey. It reads the mount table of each view.

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
)

// A table is the mount table of a view.
type table struct {
	*mounttree.Table
	overlays map[uint64]string // as in kernel.Listing
	newestID uint64            // as in kernel.Listing
	isOld    bool              // the table is from an earlier survey, and some of its mounts may have gone
}

func newTable(listing kernel.Listing) table {
	return table{Table: mounttree.NewTable(listing.All), overlays: listing.Overlays, newestID: listing.NewestID}
}

func noTable() table { return newTable(kernel.Listing{}) }

// A mount is a mount, with the view that lists it.
type mount struct {
	*mounttree.Node
	view *view
}

func deviceOf(n *mounttree.Node) uint64 { return unix.Mkdev(n.Major, n.Minor) }

// readOwnTable reads the caller's mount table.
func (s *survey) readOwnTable() error {
	listing, err := kernel.List(s.task, kernel.Scope{Depth: kernel.WholeTable})
	s.own.table = newTable(listing)
	return err
}

// An enoughFunc reports whether the mounts that have been read of a view's table will do.
type enoughFunc func(v *view, soFar []mounttree.Mount) bool

func neverEnough(*view, []mounttree.Mount) bool { return false }

// readOtherTables reads the table of each view but the caller's. PID 1's comes first, and is read in full.
func (s *survey) readOtherTables(enough enoughFunc) {
	if s.init != s.own {
		s.readTable(s.init, neverEnough)
	}
	s.inParallel(len(s.views), func(p *reader, i int) {
		if v := s.views[i]; v != s.own && v != s.init {
			p.readTable(v, enough)
		}
	})
}

// readTable sets v.table, unless all of v's threads have ended.
func (p *reader) readTable(v *view, enough enoughFunc) {
	for _, t := range v.threads {
		listing, err := kernel.TableOf(p.task, t.dir, func(soFar []mounttree.Mount) bool { return enough(v, soFar) })
		if !p.failed(err) {
			v.table, v.rootLink = newTable(listing), t.dir+"/root"
			// A thread that has just entered another namespace shows another table. Ask the next thread then.
			if len(listing.All) == 0 || strings.HasPrefix(t.viewKey, fmt.Sprint(listing.All[0].ID, " ")) {
				return
			}
		} else if p.err() != nil {
			return
		}
	}
}

// listMounts sets s.mounts, and each view's isContainer. It leaves out the caller's own mounts where a
// chroot in the caller's namespace shows them again.
func (s *survey) listMounts() {
	var add func(*mounttree.Node, *view)
	add = func(n *mounttree.Node, v *view) {
		if v == s.own || v.namespaceKey != s.own.namespaceKey || s.own.Node(n.ID) == nil {
			s.mounts = append(s.mounts, mount{n, v})
		}
		for _, child := range n.Children {
			add(child, v)
		}
	}
	for _, v := range s.views {
		s.task.NoteProgress()
		v.isContainer = v != s.init && !s.hasRootOfInit(v.Table)
		for n := range v.Nodes() {
			if n.Parent == nil {
				add(n, v)
			}
		}
	}
}

// hasRootOfInit reports whether table has the same directory on "/" as PID 1's table.
func (s *survey) hasRootOfInit(table *mounttree.Table) bool {
	theirs, inits := table.MountAt("/"), s.init.MountAt("/")
	return theirs != nil && inits != nil && theirs.ShowsSameDir(&inits.Mount)
}
