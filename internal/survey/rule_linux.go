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

import "slices"

// A candidate is a Dependent whose entry has not been confirmed on disk yet.
type candidate struct {
	Dependent
	image *image // set if the entry is a loop device's image
	// pick, if set, has the users of the mount. Without any, the mount is idle, and does not count unless
	// countsIdle is set.
	pick       *pick
	countsIdle bool
}

// An onEntry says that a mount is on an entry of a root, or inside a mount that is.
type onEntry struct {
	hit
	isStale bool // the mount on the entry itself is a stale copy
}

// isContainersOwn reports whether m is a container's root, or is straight on that. The parent of such a
// root is not listed. In a chroot that is no mount point, nor is the mount that contains it.
func (m mount) isContainersOwn() bool {
	return m.view.isContainer && (m.Parent == nil || m.Parent.Path == "/")
}

// isStale reports whether m is a stale copy.
func (m mount) isStale() bool {
	hasPrivateParent := m.Parent != nil && m.Parent.PeerGroup == 0 && m.Parent.Master == 0
	return hasPrivateParent && !m.view.isHostWide && !m.isContainersOwn()
}

// pickMounts finds the mounts that deleting the roots would harm, and picks those whose users matter.
func (r *removal) pickMounts() {
	for _, m := range r.mounts {
		if m.Parent == nil {
			continue
		}
		on := r.onEntries[m.Parent]
		for _, h := range r.hitsOn(m.Parent, m.Path) {
			if !slices.ContainsFunc(on, func(outer onEntry) bool { return outer.hit == h }) {
				on = append(slices.Clip(on), onEntry{h, m.isStale()})
			}
		}
		for _, e := range on {
			r.onEntries[m.Node] = on
			if q := e.query; q.Entries && m.view.namespaceKey != r.own.namespaceKey {
				q.picks[e.entry] = append(q.picks[e.entry], r.pickUsers(m, e.isStale))
			}
		}
	}
	for _, q := range r.queries {
		r.pickDeferred(q)
	}
	if slices.ContainsFunc(r.queries, func(q *removalQuery) bool { return q.Dependents }) {
		r.findDependents()
	}
}

// pickDeferred picks the caller's own mounts on q's deferred mount points.
func (r *removal) pickDeferred(q *removalQuery) {
	for _, point := range q.Deferred {
		for id := range point.MountIDs() {
			if n := r.own.Node(id); n != nil && point.Detaches(n.Mount) {
				q.picks[point.Path] = append(q.picks[point.Path], r.pickUsers(mount{n, r.own}, false))
			}
		}
	}
}

// pickUsers picks m, for the users that count.
func (r *removal) pickUsers(m mount, isStale bool) *pick {
	r.picked[m.view.namespaceKey] = true
	k := r.pick(m, new(Finding))
	k.writersOnly = isStale
	return k
}

// judge applies the table at the top of this file to m, which stores its data in b.
func (r *removal) judge(m mount, b backing) {
	c := candidate{Dependent: Dependent{Mount: m.Node, IsOwn: m.view == r.own}}
	isStale := m.isStale()
	// The outermost entry whose deletion would detach m comes first.
	i := slices.IndexFunc(r.onEntries[m.Node], func(e onEntry) bool { return e.query == b.query })
	isOnEntry := i >= 0
	if isOnEntry {
		on := r.onEntries[m.Node][i]
		c.On, isStale = on.entry, on.isStale
	}
	isWholeRoot := b.role == Source && b.entry == b.Path
	// A loop device that is still attached may write to its image, whatever uses the mount.
	keepsLoop := b.image != nil && !isStale
	c.countsIdle = !isWholeRoot && (m.view.isHostWide || m.isContainersOwn() || keepsLoop)
	switch {
	case isWholeRoot && (isOnEntry || b.isOwnMount(m) || r.isListingOnly):
		return
	case c.IsOwn && !isWholeRoot, keepsLoop, c.countsIdle && !isOnEntry: // Its users make no difference.
	case isOnEntry && !b.query.Entries: // The caller has yet to unmount, which may well take this mount.
		c.IsIdle = true
	default:
		c.pick = r.pickUsers(m, isStale)
		if isWholeRoot {
			c.pick.ignoredPID = r.selfPID
		}
	}
	r.addCandidate(c, b, r.mountHolder(m))
}

// addCandidate adds c, which stores its data in b, to the results of b's query. h names c.
func (r *removal) addCandidate(c candidate, b backing, h Holder) {
	c.Entry, c.Role, c.Links, c.image = b.entry, b.role, b.links, b.image
	c.IsHidden = r.own.MountAt(b.entry) != b.mount && !r.own.isOld
	c.Users.addHolder(h)
	b.query.candidates = append(b.query.candidates, c)
}

// usersOf returns the users of the picks. If none was seen for a pick, but a process of its namespace could
// not be inspected, it names the mount and that process, and the limitations say why.
func (r *removal) usersOf(picks ...*pick) (found Finding) {
	for _, k := range picks {
		users := k.users.snapshot()
		if s := r.unseen[k.view.namespaceKey]; s != nil && len(users.Holders) == 0 && !k.writersOnly {
			h := r.holder(HowMount, s[0].thread)
			h.Namespace, h.Device = k.view.namespace, k.Path
			users = Finding{Holders: []Holder{h}, Limitations: []string{s[0].reason}}
		}
		found.Add(users)
	}
	return found
}
