package mounttest

import (
	"cmp"
	"maps"
	"slices"
)

// A group is the listed mounts that one peer group sends to.
type group struct {
	peers, slaves views
	// relays are the slaves that have a peer group of their own. They are not in slaves.
	relays map[*node]bool
}

// views are mounts by their FSRoot. Thousands of binds from one disk are all peers, and
// few of them show any one site.
type views map[string]map[*node]bool

func (v views) add(n *node) {
	if v[n.FSRoot] == nil {
		v[n.FSRoot] = map[*node]bool{}
	}
	v[n.FSRoot][n] = true
}

func (v views) drop(n *node) {
	if delete(v[n.FSRoot], n); len(v[n.FSRoot]) == 0 {
		delete(v, n.FSRoot)
	}
}

func (v views) showing(site string) (nodes []*node) {
	for dir := range prefixes(site) {
		nodes = slices.AppendSeq(nodes, maps.Keys(v[dir]))
	}
	return oldestFirst(nodes)
}

// slavesFor returns the slaves that show site, and those that may pass it on.
func (g *group) slavesFor(site string) []*node {
	return oldestFirst(slices.AppendSeq(g.slaves.showing(site), maps.Keys(g.relays)))
}

func (g *group) allSlaves() []*node {
	slaves := slices.Collect(maps.Keys(g.relays))
	for _, same := range g.slaves {
		slaves = slices.AppendSeq(slaves, maps.Keys(same))
	}
	return slaves
}

func (w *world) group(id uint64) *group {
	if w.groups == nil {
		w.groups = map[uint64]*group{}
	}
	if w.groups[id] == nil {
		w.groups[id] = &group{peers: views{}, slaves: views{}, relays: map[*node]bool{}}
	}
	return w.groups[id]
}

func (w *world) join(n *node) {
	if n.PeerGroup != 0 {
		w.group(n.PeerGroup).peers.add(n)
	}
	if n.Master != 0 && n.PeerGroup != 0 {
		w.group(n.Master).relays[n] = true
	} else if n.Master != 0 {
		w.group(n.Master).slaves.add(n)
	}
}

// regroup is the only way in which a listed mount changes its groups.
func (w *world) regroup(n *node, peerGroup, master uint64) {
	if n.listed && n.PeerGroup != 0 {
		w.group(n.PeerGroup).peers.drop(n)
	}
	if n.listed && n.Master != 0 {
		w.group(n.Master).slaves.drop(n)
		delete(w.group(n.Master).relays, n)
	}
	if n.PeerGroup, n.Master = peerGroup, master; n.listed {
		w.join(n)
	}
}

func (w *world) setPropagation(n *node, p Propagation) {
	if p == Shared {
		if n.PeerGroup == 0 {
			w.lastGroup++
			w.regroup(n, w.lastGroup, n.Master)
		}
		return
	}
	former := n.PeerGroup
	w.regroup(n, 0, n.Master)
	if former != 0 && len(w.group(former).peers) == 0 {
		for _, slave := range w.group(former).allSlaves() {
			w.regroup(slave, slave.PeerGroup, n.Master)
		}
		former = 0
	}
	if p == Private {
		w.regroup(n, 0, 0)
	} else {
		w.regroup(n, 0, cmp.Or(former, n.Master))
	}
}
