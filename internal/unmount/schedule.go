package unmount

import (
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
)

// A schedule puts the attempts of one pass in order. It also puts a make-rslave before each unmount
// that would otherwise propagate to a foreign mount, which is a mount that the caller must not
// unmount. For example, on a host whose mounts are shared, as systemd leaves them:
//
//	mount --rbind /dev /sandbox/dev
//	umount /sandbox/dev/pts            # also unmounts the host's /dev/pts
//
// /sandbox/dev is a peer of /dev, and the kernel repeats an unmount under every peer and slave of the
// mount's parent. See mount_namespaces(7), and propagate_umount in fs/pnode.c. So the schedule
// produces this order instead:
//
//	mount --make-rslave /sandbox/dev   # unmounts below it no longer propagate to /dev
//	umount /sandbox/dev/pts            # the host's /dev/pts stays
//	umount /sandbox/dev
//
// Package mounttree decides which unmounts need a make-rslave, and on which mount. The schedule
// holds each such unmount back until its make-rslave has succeeded.
type schedule struct {
	tree *mounttree.Tree
	// strict is set once an unmount under StrictIsolation has had to wait for a make-rslave.
	strict bool

	// ready has the unmounts that may start now. It is a stack: the last element starts first.
	ready []*attempt
	// childrenUnmounted counts, for each mount, the children that this pass has unmounted.
	childrenUnmounted map[*mounttree.Node]int
	// hides maps a mount to the mounts that it hides. A mount on /a hides an older mount on /a/b.
	hides map[*mounttree.Node][]*mounttree.Node

	// awaitingRslave maps a mount that must be made a recursive slave to the unmounts waiting for
	// that.
	awaitingRslave map[*mounttree.Node][]*attempt
	// isRslave has the mounts that this pass has made recursive slaves.
	isRslave map[*mounttree.Node]bool
	// nextOuter is the index in tree.OuterMounts where the search for the next make-rslave resumes.
	nextOuter int
}

func newSchedule(tree *mounttree.Tree) *schedule {
	s := &schedule{
		tree:              tree,
		childrenUnmounted: map[*mounttree.Node]int{},
		hides:             map[*mounttree.Node][]*mounttree.Node{},
		awaitingRslave:    map[*mounttree.Node][]*attempt{},
		isRslave:          map[*mounttree.Node]bool{},
	}
	for _, n := range tree.UnmountOrder {
		if n.HiddenBy != nil {
			s.hides[n.HiddenBy] = append(s.hides[n.HiddenBy], n)
		}
	}
	return s
}

// add schedules unmounts. They go ahead of the unmounts that were added earlier, so that attempts
// which run one at a time follow the tree's UnmountOrder. add returns the unmounts that it refuses,
// which must not be started.
func (s *schedule) add(unmounts []*attempt) (refused []*attempt) {
	for _, a := range slices.Backward(unmounts) {
		outer, allowed := a.node.RslaveTarget(a.mode)
		switch {
		case !allowed:
			// The unmount may propagate to a foreign mount, and no make-rslave can safely prevent
			// that.
			refused = append(refused, a)
		case outer != nil && !s.isRslave[outer]:
			// The unmount must wait until outer is a recursive slave. To unmount /sandbox/dev/pts in
			// a recursive bind of /dev, for example, outer is /sandbox/dev.
			s.awaitingRslave[outer] = append(s.awaitingRslave[outer], a)
			s.strict = s.strict || a.node.Root.Strict
		default:
			// The unmount needs no make-rslave, or this pass has already made it.
			s.ready = append(s.ready, a)
		}
	}
	return refused
}

// next returns the attempt to start now, or nil if there is none. pending is the number of attempts
// that the pass is still waiting for.
//
// A make-rslave stops the propagation of every unmount below the mount, so it also leaves behind
// propagated copies that ought to be unmounted. Therefore next returns a make-rslave only when no
// unmount is ready or pending, and picks inner mounts before outer ones. StrictIsolation wants the
// opposite: no unmount starts while a make-rslave is due.
func (s *schedule) next(pending int) *attempt {
	rslaveDue := len(s.awaitingRslave) > 0
	holdUnmounts := s.strict && rslaveDue
	if last := len(s.ready) - 1; last >= 0 && !holdUnmounts {
		a := s.ready[last]
		s.ready = s.ready[:last]
		return a
	}
	if !rslaveDue || pending != 0 {
		return nil
	}
	// Every key of awaitingRslave is in OuterMounts, so this search ends.
	for {
		outer := s.tree.OuterMounts[s.nextOuter]
		s.nextOuter = (s.nextOuter + 1) % len(s.tree.OuterMounts)
		if s.awaitingRslave[outer] != nil {
			return &attempt{node: outer, makeRslave: true}
		}
	}
}

// rslaveEnded takes the result of the make-rslave on outer. If it succeeded, the unmounts that waited
// for it become ready. Otherwise rslaveEnded drops those unmounts from the schedule and returns them.
func (s *schedule) rslaveEnded(outer *mounttree.Node, succeeded bool) (stopped []*attempt) {
	waiting := s.awaitingRslave[outer]
	delete(s.awaitingRslave, outer)
	if !succeeded {
		return waiting
	}
	s.isRslave[outer] = true
	s.ready = append(s.ready, waiting...)
	return nil
}

// noteUnmounted records that a mount has been unmounted, and returns the mounts that can now be tried.
// Those are the childless mounts that it was hiding, and its parent if no other child is left.
func (s *schedule) noteUnmounted(unmounted *mounttree.Node) (leaves []*mounttree.Node) {
	for _, hidden := range s.hides[unmounted] {
		leaves = hidden.AppendLeaves(leaves)
	}
	if parent := unmounted.Parent; parent != nil && parent.ToUnmount() {
		s.childrenUnmounted[parent]++
		if s.childrenUnmounted[parent] == len(parent.Children) {
			leaves = append(leaves, parent)
		}
	}
	return leaves
}
