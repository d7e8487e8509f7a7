package mounttest

import (
	"maps"
	"slices"
	"syscall"
)

func (w *world) cut(n *node) {
	for _, each := range n.subtree() {
		w.setPropagation(each, Slave)
	}
}

func (w *world) unmount(n *node, lazy bool) error {
	if !lazy && (n.hasChildren() || w.held(n)) {
		return syscall.EBUSY
	}
	doomed := map[*node]bool{}
	type origin struct {
		group uint64
		site  string
	}
	asked := map[origin]bool{} // the layers of a doubled stack are all twins of each other
	var twins []*node
	for _, each := range n.subtree() {
		doomed[each] = true
		if from := (origin{each.parent.PeerGroup, each.site}); !asked[from] {
			asked[from], twins = true, append(twins, w.twins(each)...)
		}
	}
	spare(doomed, twins)
	w.remove(doomed)
	return nil
}

// held counts one unmount against the orders of Busy. A copy that would have to go
// along holds the mount too.
func (w *world) held(n *node) bool {
	for _, each := range append(w.twins(n), n) {
		if left := w.busy[each.Path]; left != 0 && !each.hasChildren() {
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
	reached := map[uint64]bool{n.parent.PeerGroup: true}
	for queue := []uint64{n.parent.PeerGroup}; len(queue) > 0; queue = queue[1:] {
		g := w.group(queue[0])
		for _, receiver := range slices.Concat(g.peers.showing(n.site), g.slaves.showing(n.site)) {
			twins = append(twins, receiver.bySite[n.site]...)
		}
		for relay := range g.relays {
			if !reached[relay.PeerGroup] {
				reached[relay.PeerGroup], queue = true, append(queue, relay.PeerGroup)
			}
		}
	}
	return oldestFirst(slices.DeleteFunc(twins, func(twin *node) bool { return twin == n }))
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
			for _, child := range twin.children() {
				if doomed[twin] && child != twin.cover() && slices.ContainsFunc(child.subtree(), survives) {
					delete(doomed, twin)
					changed = true
				}
			}
		}
	}
}

func (w *world) remove(doomed map[*node]bool) {
	var covers []*node
	for _, n := range oldestFirst(slices.Collect(maps.Keys(doomed))) {
		covers = append(covers, slices.DeleteFunc(n.children(), func(child *node) bool { return doomed[child] })...)
		w.setPropagation(n, Private)
		n.lift()
		w.strike(n)
	}
	for _, n := range oldestFirst(covers) {
		bottom := n.parent
		for doomed[bottom.parent] {
			bottom = bottom.parent
		}
		if bottom.parent.childAt(bottom.site) != nil { // which n is about to hide
			for under := bottom.parent; under != nil; under = under.parent {
				under.lastTop = nil
			}
		}
		n.placeOn(bottom.parent, bottom.site)
	}
}
