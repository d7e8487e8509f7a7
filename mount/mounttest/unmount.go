package mounttest

import (
	"slices"
	"syscall"
)

func (w *world) cut(n *node) {
	for _, each := range n.subtree() {
		w.setPropagation(each, Slave)
	}
}

func (w *world) unmount(n *node, lazy bool) error {
	if !lazy && (len(n.children) > 0 || w.held(n)) {
		return syscall.EBUSY
	}
	doomed := map[*node]bool{}
	var twins []*node
	for _, each := range n.subtree() {
		doomed[each] = true
		twins = append(twins, w.twins(each)...)
	}
	spare(doomed, twins)
	w.remove(doomed)
	return nil
}

// held counts one unmount against the orders of Busy. A copy that would have to go
// along holds the mount too.
func (w *world) held(n *node) bool {
	for _, each := range append(w.twins(n), n) {
		if left := w.busy[each.Path]; left != 0 && len(each.children) == 0 {
			w.busy[each.Path] = max(left-1, -1)
			return true
		}
	}
	return false
}

// twins returns the mounts at n's site on everything that its parent sends to.
func (w *world) twins(n *node) (twins []*node) {
	if n.parent.PeerGroup == 0 {
		return nil
	}
	groups := map[uint64]bool{n.parent.PeerGroup: true}
	for grew := true; grew; {
		grew = false
		for _, slave := range w.nodes {
			if groups[slave.Master] && slave.PeerGroup != 0 && !groups[slave.PeerGroup] {
				groups[slave.PeerGroup], grew = true, true
			}
		}
	}
	for _, other := range w.nodes {
		if p := other.parent; p != nil && other != n && other.site == n.site && (groups[p.PeerGroup] || groups[p.Master]) {
			twins = append(twins, other)
		}
	}
	return twins
}

// spare dooms the twins, except those with a surviving mount inside them. A cover
// is not inside: it drops into its parent's place.
func spare(doomed map[*node]bool, twins []*node) {
	twins = slices.DeleteFunc(twins, func(twin *node) bool { return doomed[twin] })
	for _, twin := range twins {
		doomed[twin] = true
	}
	survives := func(n *node) bool { return !doomed[n] }
	for changed := true; changed; {
		changed = false
		for _, twin := range twins {
			for _, child := range twin.children {
				if doomed[twin] && child != twin.cover() && slices.ContainsFunc(child.subtree(), survives) {
					doomed[twin], changed = false, true
				}
			}
		}
	}
}

func (w *world) remove(doomed map[*node]bool) {
	for _, n := range w.nodes {
		if doomed[n] {
			w.setPropagation(n, Private)
			n.lift()
			continue
		}
		bottom := n
		for bottom.parent != nil && doomed[bottom.parent] {
			bottom = bottom.parent
		}
		if bottom != n {
			n.placeOn(bottom.parent, bottom.site)
		}
	}
	w.nodes = slices.DeleteFunc(w.nodes, func(n *node) bool { return doomed[n] })
}
