package unmount

import (
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
)

// A schedule puts the attempts of one pass in order, with the cuts that they need before them.
type schedule struct {
	tree   *mounttree.Tree
	strict bool // an unmount that waits for a cut is under strict isolation

	ready             []*attempt // the last is next
	childrenUnmounted map[*mounttree.Node]int
	hides             map[*mounttree.Node][]*mounttree.Node
	awaitingRslave    map[*mounttree.Node][]*attempt
	isRslave          map[*mounttree.Node]bool
	nextOuter         int // where in the tree's Enclosures to look first
}

func newSchedule(tree *mounttree.Tree) *schedule {
	s := &schedule{
		tree: tree, childrenUnmounted: map[*mounttree.Node]int{}, hides: map[*mounttree.Node][]*mounttree.Node{},
		awaitingRslave: map[*mounttree.Node][]*attempt{}, isRslave: map[*mounttree.Node]bool{},
	}
	for _, n := range tree.UnmountOrder {
		if n.HiddenBy != nil {
			s.hides[n.HiddenBy] = append(s.hides[n.HiddenBy], n)
		}
	}
	return s
}

// add puts unmounts ahead of the others, so that one at a time they come in the tree's Order.
// It returns those that would take a foreign mount along, with no cut to prevent that.
func (s *schedule) add(unmounts []*attempt) (refused []*attempt) {
	for _, a := range slices.Backward(unmounts) {
		switch target, ok := a.node.RslaveTarget(a.mode); {
		case !ok:
			refused = append(refused, a)
		case target != nil && !s.isRslave[target]:
			s.awaitingRslave[target] = append(s.awaitingRslave[target], a)
			s.strict = s.strict || a.node.Root.Strict
		default:
			s.ready = append(s.ready, a)
		}
	}
	return refused
}

// next returns the attempt to start, given how many are pending, or nil.
//
// A cut strands every copy below it. So it is put off until there is nothing else to do,
// and the innermost comes first. Strict isolation wants the opposite: no unmount while a
// cut is due.
func (s *schedule) next(pending int) *attempt {
	cutDue := len(s.awaitingRslave) > 0
	if last := len(s.ready) - 1; last >= 0 && (!s.strict || !cutDue) {
		a := s.ready[last]
		s.ready = s.ready[:last]
		return a
	}
	for cutDue && pending == 0 {
		target := s.tree.OuterMounts[s.nextOuter]
		if s.nextOuter = (s.nextOuter + 1) % len(s.tree.OuterMounts); s.awaitingRslave[target] != nil {
			return &attempt{node: target, makeRslave: true}
		}
	}
	return nil
}

// rslaveEnded makes the unmounts that waited for it ready. If it failed it returns them instead.
func (s *schedule) rslaveEnded(target *mounttree.Node, ok bool) (stopped []*attempt) {
	waiting := s.awaitingRslave[target]
	if delete(s.awaitingRslave, target); !ok {
		return waiting
	}
	s.isRslave[target] = true
	s.ready = append(s.ready, waiting...)
	return nil
}

// leavesAfter returns the mounts that waited for nothing but the one that has gone.
func (s *schedule) leavesAfter(gone *mounttree.Node) (leaves []*mounttree.Node) {
	for _, hidden := range s.hides[gone] {
		leaves = hidden.Leaves(leaves)
	}
	if parent := gone.Parent; parent != nil && parent.ToUnmount() {
		if s.childrenUnmounted[parent]++; s.childrenUnmounted[parent] == len(parent.Children) {
			leaves = append(leaves, parent)
		}
	}
	return leaves
}
