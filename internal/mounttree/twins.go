package mounttree

import (
	"math"
	"slices"
	"strings"
)

// A Dentry is the directory entry that a mount sits on.
type Dentry struct {
	device   device
	location string
}

func (n *Node) site() Dentry { return n.Parent.DentryAt(n.Path) }

// DentryAt returns the entry at a path in m.
func (m *Mount) DentryAt(path string) Dentry { return Dentry{m.device(), m.locate(path)} }

// DirIndex has directories by their places in their filesystems, so that what lies in one is known
// through whichever mount it is seen. The values are their paths.
type DirIndex map[device]map[string]string

// Add notes the directory at a path in m.
func (d DirIndex) Add(m *Mount, path string) {
	if d[m.device()] == nil {
		d[m.device()] = map[string]string{}
	}
	d[m.device()][m.locate(path)] = path
}

// Find returns the innermost directory that site is within, and the site's path there, or "".
func (d DirIndex) Find(site Dentry) (dir, entry string) {
	if byLocation := d[site.device]; byLocation != nil {
		for location := range Upward(site.location) {
			if dir := byLocation[location]; dir != "" {
				return dir, Rebase(site.location, location, dir)
			}
		}
	}
	return "", ""
}

// PropagationDentry returns what n has in common with every mount that its unmount can reach,
// or that can reach it.
func (n *Node) PropagationDentry() Dentry {
	if n.Parent == nil || n.Parent.PeerGroup == 0 && n.Parent.Master == 0 {
		return Dentry{location: n.Path}
	}
	return n.site()
}

// A twinSet is all that the kernel unmounts along with a mount at one site under
// one peer group. Sharing it keeps a stack of n doubled layers from costing n².
type twinSet struct {
	inside  []*Node // mounts that are to go anyway
	outside []*Node
	foreign []*Node // those of outside that no rule has let go
	// firstOutside is the age of the oldest mount at the site that is not the tree's,
	// be it a twin or not.
	firstOutside int
	spreads      bool // some mount of inside goes without a cut
}

type twinKey struct {
	site   Dentry
	group  uint64
	allows Mode
}

type twinIndex struct {
	bySite  map[Dentry][]*Node
	masters map[uint64]uint64
	sets    map[twinKey]*twinSet
	orphans []*Node
}

func (t *Table) twinIndex() *twinIndex {
	if t.twins != nil {
		return t.twins
	}
	x := &twinIndex{bySite: make(map[Dentry][]*Node, len(t.nodes)), masters: map[uint64]uint64{}, sets: map[twinKey]*twinSet{}}
	for i := range t.nodes {
		n := &t.nodes[i]
		if n.PeerGroup != 0 && n.Master != 0 {
			x.masters[n.PeerGroup] = n.Master
		}
		if n.Parent == nil && n.Path != "/" {
			x.orphans = append(x.orphans, n)
		} else if n.Parent != nil {
			s := n.site()
			x.bySite[s] = append(x.bySite[s], n)
		}
	}
	t.twins = x
	return x
}

// of returns the set that n belongs to, or nil if its unmount does not propagate.
func (x *twinIndex) of(n *Node) *twinSet {
	if n.Parent == nil || n.Parent.PeerGroup == 0 {
		return nil
	}
	key := twinKey{n.site(), n.Parent.PeerGroup, n.allows}
	if x.sets[key] == nil {
		x.sets[key] = x.collect(key)
	}
	return x.sets[key]
}

func (x *twinIndex) collect(key twinKey) *twinSet {
	set := &twinSet{firstOutside: math.MaxInt}
	for _, n := range x.bySite[key.site] {
		if !key.includes(n) && !n.own {
			set.firstOutside = min(set.firstOutside, n.age)
		}
		if x.receives(n.Parent, key.group) {
			set.add(n, key.includes(n))
		}
	}
	// A chroot's table omits the mount it lies on. All that is known of a site
	// there is how its path ends.
	for _, n := range x.orphans {
		if strings.HasSuffix(key.site.location, n.Path) {
			set.add(n, key.includes(n))
		}
	}
	set.foreign = slices.Clone(set.outside)
	return set
}

func (key twinKey) includes(n *Node) bool { return n.ToUnmount() && n.allows == key.allows }

func (set *twinSet) add(n *Node, inside bool) {
	if inside {
		set.inside = append(set.inside, n)
	} else {
		set.outside, n.isTwin = append(set.outside, n), true
	}
}

// receives reports whether n is in the peer group, or its slave at any remove.
func (x *twinIndex) receives(n *Node, group uint64) bool {
	master := n.Master
	for hops := 0; master != 0 && master != group && hops < len(x.masters); hops++ {
		master = x.masters[master]
	}
	return n.PeerGroup == group || master == group
}

// SelfAndTwins returns n and the other mounts that go when it is unmounted.
func (t *Table) SelfAndTwins(n *Node) []*Node {
	if set := t.twinIndex().of(n); set != nil {
		return slices.Concat(set.inside, set.outside)
	}
	return []*Node{n}
}

// OrderMatters reports whether unmounts in different branches can change what
// becomes of each other. They can where a cover is copied onto a bind's source.
func (tree *Tree) OrderMatters() bool {
	return slices.ContainsFunc(tree.UnmountOrder, func(n *Node) bool { return n.covers() && n.twins != nil && len(n.twins.outside) > 0 })
}

// EachOutsideTwin yields each mount outside the tree that an unmount in it could reach, with one of the tree
// at the same site. It does so too for the mounts of an earlier look that could not see their twins.
func (tree *Tree) EachOutsideTwin(earlier []*Node, yield func(outside Mount, inside *Node)) {
	seen := map[*twinSet]bool{nil: true}
	for _, n := range tree.UnmountOrder {
		if !seen[n.twins] {
			seen[n.twins] = true
			for _, outside := range n.twins.outside {
				yield(outside.Mount, n)
			}
		}
	}
	for _, n := range earlier {
		parent := tree.Table.Node(n.ParentID)
		if parent == nil || !Within(n.Path, parent.Path) {
			continue // it has gone too, and its ID may be another's
		}
		for _, twin := range tree.Table.SelfAndTwins(&Node{Mount: n.Mount, Parent: parent, inTree: true}) {
			if !twin.ToUnmount() && twin.ShowsSameDir(&n.Mount) {
				yield(twin.Mount, n)
			}
		}
	}
}
