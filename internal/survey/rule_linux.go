package survey

// This file decides which mounts stop a deletion. A deletion can harm a mount in two ways. It can
// destroy the mount's data, or it can delete the mount point, which detaches the mount even if it is
// busy (see mount_namespaces(7)). Whether that counts depends on whose mount it is:
//
//	The mount           Its data is in the root              It is on or inside a mount on an entry
//	in the caller's     always                               the kernel refuses the deletion itself
//	in PID 1's          always                               while it is used
//	a container's own   always                               while it is used
//	a stale copy        while it is used for more than to read
//	any other           while it is used
//
// A container is a process whose root directory is not PID 1's, and its own mounts are that root and the
// mounts straight on it. A stale copy is any other mount whose parent is private, outside the caller's
// namespace and PID 1's. An agent that binds the host's "/" with the default propagation is full of
// those. A reader of one loses nothing, because its descriptor goes on working.
//
// A process that cannot be inspected may be a user, except of a stale copy. A bind of a whole root is
// just another path to the root, and counts only while another process uses it.

import (
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
)

// A candidate is a Dependent whose entry has not been confirmed on disk yet.
type candidate struct {
	dependent Dependent
	backing   backing
	// use, if set, has the users of the mount. Without any, the mount is idle, and does not count unless
	// countsIdle is set.
	use        *use
	countsIdle bool
}

// A use stands for those users of a picked mount that count.
type use struct {
	pick        *pick
	path        string // the mount's path in its own view
	writersOnly bool
	othersOnly  bool // the calling process does not count
}

// An onEntry says that a mount is on an entry of a root, or inside a mount that is.
type onEntry struct {
	hit     hit
	isStale bool // the mount on the entry itself is a stale copy
}

// pickMounts finds the mounts that deleting the roots would harm, and picks those whose users matter.
func (r *removal) pickMounts() {
	s := r.survey
	s.eachMount(func(v *view, n *mounttree.Node) {
		if n.Parent == nil {
			return
		}
		on := r.onEntries[n.Parent]
		for _, h := range r.roots.on(n.Parent, n.Path) {
			if !slices.ContainsFunc(on, func(outer onEntry) bool { return outer.hit == h }) {
				on = append(slices.Clip(on), onEntry{h, r.isStale(v, n)})
			}
		}
		for _, e := range on {
			r.onEntries[n] = on
			if e.hit.root.query.request.Entries && v.namespaceKey != s.own.namespaceKey {
				r.uses[e.hit] = append(r.uses[e.hit], r.useOf(v, n, e.isStale))
			}
		}
	})
	for _, root := range r.roots.all {
		r.pickDeferred(root)
	}
	if slices.ContainsFunc(r.queries, func(q *removalQuery) bool { return q.request.Dependents }) {
		r.findDependents()
	}
}

// pickDeferred picks the caller's own mounts on the deferred mount points of root's query, if root is
// that query's first.
func (r *removal) pickDeferred(root *root) {
	own := r.survey.own
	if root.path != root.query.request.Roots[0].Path {
		return
	}
	for _, point := range root.query.request.Deferred {
		for id := range point.MountIDs() {
			if n := own.table.Node(id); n != nil && point.Detaches(n.Mount) {
				entry := hit{root, point.Path}
				r.uses[entry] = append(r.uses[entry], r.useOf(own, n, false))
			}
		}
	}
}

func (r *removal) useOf(v *view, n *mounttree.Node, isStale bool) use {
	return use{pick: r.survey.users.pick(v, n), path: n.Path, writersOnly: isStale}
}

// isContainersOwn reports whether n is a container's root, or is straight on that. The parent of such a
// root is not listed. In a chroot that is no mount point, nor is the mount that contains it.
func isContainersOwn(v *view, n *mounttree.Node) bool {
	return v.isContainer && (n.Parent == nil || n.Parent.Path == "/")
}

// isStale reports whether n, a mount in v, is a stale copy.
func (r *removal) isStale(v *view, n *mounttree.Node) bool {
	hasPrivateParent := n.Parent != nil && n.Parent.PeerGroup == 0 && n.Parent.Master == 0
	return hasPrivateParent && !r.survey.isHostWide(v) && !isContainersOwn(v, n)
}

// entryUnder returns the outermost entry of q's roots whose deletion would detach n, if there is one.
func (r *removal) entryUnder(n *mounttree.Node, q *removalQuery) (onEntry, bool) {
	for _, e := range r.onEntries[n] {
		if e.hit.root.query == q {
			return e, true
		}
	}
	return onEntry{}, false
}

// judge applies the table at the top of this file to n, a mount in v that stores its data in b.
func (r *removal) judge(v *view, n *mounttree.Node, b backing) {
	s := r.survey
	request := &b.hit.root.query.request
	c := candidate{backing: b, dependent: Dependent{Mount: n, IsOwn: v == s.own}}
	on, isOnEntry := r.entryUnder(n, b.hit.root.query)
	c.dependent.On = on.hit.entry
	isStale := on.isStale || !isOnEntry && r.isStale(v, n)
	isWholeRoot := b.role == Source && b.hit.entry == b.hit.root.path
	// A loop device that is still attached may write to its image, whatever uses the mount.
	keepsLoop := b.image != nil && !isStale
	c.countsIdle = !isWholeRoot && (s.isHostWide(v) || isContainersOwn(v, n) || keepsLoop)
	switch {
	case isWholeRoot && (isOnEntry || b.hit.root.isOwnMount(n) || r.isListingOnly):
		return
	case v == s.own && !isWholeRoot, keepsLoop, c.countsIdle && !isOnEntry: // Its users make no difference.
	case isOnEntry && !request.Entries: // The caller has yet to unmount, which may well take this mount.
		c.dependent.IsIdle = true
	default:
		u := r.useOf(v, n, isStale)
		u.othersOnly = isWholeRoot
		c.use = &u
	}
	c.dependent.Users.addHolder(s.mountHolder(v, n))
	r.add(c)
}

// add adds a candidate to the results of its query.
func (r *removal) add(c candidate) {
	h := c.backing.hit
	c.dependent.Entry = h.entry
	c.dependent.Role = c.backing.role
	c.dependent.Links = c.backing.links
	c.dependent.IsHidden = r.survey.own.table.MountAt(h.entry) != h.root.mount && !r.ownIsOld
	r.candidates[h.root.query] = append(r.candidates[h.root.query], c)
}

// usersOf returns the users that count. If none was seen, but a process of the mount's namespace could
// not be inspected, it names the mount and that process, and the limitations say why.
func (r *removal) usersOf(u use) (found Finding) {
	resultsMu.Lock()
	defer resultsMu.Unlock()
	if u.writersOnly {
		found.Add(u.pick.writers)
	} else {
		found.Add(u.pick.all)
	}
	found.Holders = slices.DeleteFunc(found.Holders, func(h Holder) bool { return u.othersOnly && h.PID == r.survey.selfPID })
	if unseen := r.unseen[u.pick.view.namespaceKey]; len(found.Holders) == 0 && len(unseen.Holders) > 0 && !u.writersOnly {
		found.Add(unseen)
		found.Holders[0].Device = u.path
	}
	return found
}
