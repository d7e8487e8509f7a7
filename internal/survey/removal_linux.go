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
	"context"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A removalQuery is one call of ForRemoval or InListing.
type removalQuery struct {
	request Request
	// These are the results. A survey replaces them when it ends.
	entries    map[string]Finding
	candidates []candidate
	memory     memory
}

// memory is what a Report holds for the next survey of the same call.
type memory struct {
	survey *removal
	// ownIsClear is set if no mount in the caller's table stored its data in the query's roots.
	ownIsClear bool
}

func (q *removalQuery) earlier() memory {
	if q.request.Earlier == nil {
		return memory{}
	}
	return q.request.Earlier.memory
}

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

// A removal is a survey for the queries of ForRemoval.
type removal struct {
	survey  *survey
	queries []*removalQuery
	roots   rootIndex
	// isListingOnly is set by InListing.
	isListingOnly bool
	// newestID is the Listing.NewestID of the caller's table, and ownIsOld is set if that table is from an
	// earlier survey.
	newestID uint64
	ownIsOld bool

	// testing lets one of the tests of enoughOf run at a time, since tables are read side by side.
	testing sync.Mutex

	onEntries  map[*mounttree.Node][]onEntry
	uses       map[hit][]use // the mounts that deleting each entry would detach
	candidates map[*removalQuery][]candidate
	unseen     unseen
	// cleared has the overlays that have no layer in any root, whatever is unmounted.
	cleared map[overlayKey]bool
}

var removalQueries worker.Shared[*removalQuery]

// ForRemoval reports what would be lost if the request's roots were deleted. No timeout applies but
// ctx and the pool's stall timeout. If the survey cannot finish, ForRemoval returns an error.
func ForRemoval(ctx context.Context, pool *worker.Pool, request Request) (*Report, error) {
	q := &removalQuery{request: request}
	return q.run(ctx, pool, func(t *worker.Task) error {
		answer := func(queries []*removalQuery) error { return newRemoval(t, queries).answer() }
		err := removalQueries.Ask(t, q, answer)
		if err == nil && q.memory.survey.ownIsOld && !q.memory.ownIsClear {
			// A dependent mount has turned up in the old table, but it may have been unmounted since.
			q.request.Earlier = nil
			err = removalQueries.Ask(t, q, answer)
		}
		return err
	})
}

// InListing is ForRemoval for the mounts in request.Listing alone, which came from a custom mounter.
// The roots' mount IDs must be those of that listing. Only Report.Dependents is filled in.
func InListing(ctx context.Context, pool *worker.Pool, request Request) (*Report, error) {
	q := &removalQuery{request: request}
	return q.run(ctx, pool, func(t *worker.Task) error {
		r := newRemoval(t, []*removalQuery{q})
		r.isListingOnly = true
		r.survey.own.setTable(request.Listing)
		r.roots = newRootIndex(r.queries, r.survey.own.table)
		r.pickMounts()
		return r.finish()
	})
}

// run runs the survey, and then confirms its findings on disk. That is left to each call, so that a
// root on a hung server holds up no other call.
func (q *removalQuery) run(ctx context.Context, pool *worker.Pool, survey func(*worker.Task) error) (*Report, error) {
	if err := pool.Run(ctx, survey); err != nil {
		return nil, err
	}
	dependents, err := q.confirm(ctx, pool)
	if err != nil {
		return nil, err
	}
	return &Report{Entries: q.entries, Dependents: dependents, memory: q.memory}, nil
}

func newRemoval(t *worker.Task, queries []*removalQuery) *removal {
	return &removal{
		survey:     newSurvey(t),
		queries:    queries,
		onEntries:  map[*mounttree.Node][]onEntry{},
		uses:       map[hit][]use{},
		candidates: map[*removalQuery][]candidate{},
		cleared:    map[overlayKey]bool{},
	}
}

// answer makes the survey.
func (r *removal) answer() error {
	s := r.survey
	if err := r.loadOwnTable(); err != nil {
		return err
	}
	r.roots = newRootIndex(r.queries, s.own.table)
	s.listThreads()
	s.readOtherTables(r.enoughOf)
	r.pickMounts()
	// Look only at the processes of namespaces that have a picked mount. A large, healthy process can keep
	// its memory map locked for a while, so wait longer for each than a survey that only names holders.
	picked := slices.DeleteFunc(slices.Clone(s.views), func(v *view) bool { return !s.users.namespaces[v.namespaceKey] })
	r.unseen = s.findUsers(picked, time.Second)
	return r.finish()
}

// loadOwnTable gives the survey the caller's table. A query that is alone may have brought one that will do.
func (r *removal) loadOwnTable() error {
	s := r.survey
	listing := r.queries[0].request.Listing
	earlier := r.queries[0].earlier()
	switch alone := len(r.queries) == 1; {
	case alone && listing.All != nil:
		s.own.setTable(listing)
	case alone && earlier.ownIsClear && s.task.Namespace.HasNoMountAfter(earlier.survey.newestID):
		// No mount has been added to a table that had no dependent mount, and unmounts cannot make one.
		s.own.table = earlier.survey.survey.own.table
		s.own.overlays = earlier.survey.survey.own.overlays
		listing.NewestID = earlier.survey.newestID
		r.ownIsOld = true
	default:
		var err error
		if listing, err = s.readOwnTable(); err != nil {
			return err
		}
	}
	r.newestID = listing.NewestID
	return nil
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

// judge applies the table at the top of this file to n, a mount in v that stores its data in b.
func (r *removal) judge(v *view, n *mounttree.Node, b backing) {
	s := r.survey
	request := &b.hit.root.query.request
	if !request.Dependents {
		return
	}
	c := candidate{backing: b, dependent: Dependent{Mount: n, IsOwn: v == s.own}}
	isStale := r.isStale(v, n)
	for _, e := range slices.Backward(r.onEntries[n]) {
		if e.hit.root.query == b.hit.root.query {
			c.dependent.On = e.hit.entry
			isStale = e.isStale
		}
	}
	isOnEntry := c.dependent.On != ""
	isWholeRoot := b.role == Source && b.hit.entry == b.hit.root.path
	// A loop device that is still attached writes to its image whatever uses it.
	c.countsIdle = !isWholeRoot && (s.isHostWide(v) || isContainersOwn(v, n) || b.image != nil && !isStale)
	switch {
	case isWholeRoot && (isOnEntry || b.hit.root.isOwnMount(n) || r.isListingOnly):
		return
	case c.countsIdle && (!isOnEntry || v == s.own || b.image != nil):
	case isOnEntry && !request.Entries: // The caller has yet to unmount, which may well take this mount.
		c.dependent.IsIdle = true
		if !c.countsIdle {
			return
		}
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
	if h.root.query.request.Dependents {
		r.candidates[h.root.query] = append(r.candidates[h.root.query], c)
	}
}

// finish stores the results in the queries, unless the survey is incomplete.
func (r *removal) finish() error {
	if err := r.survey.proc.result(); err != nil {
		return err
	}
	for _, q := range r.queries {
		q.entries = map[string]Finding{}
		q.candidates = nil
		q.memory = memory{survey: r, ownIsClear: q.request.Dependents && r.newestID != 0}
		for _, c := range r.candidates[q] {
			q.memory.ownIsClear = q.memory.ownIsClear && !c.dependent.IsOwn
			if c.use != nil {
				found := r.usersOf(*c.use)
				c.dependent.IsIdle = len(found.Holders) == 0
				c.dependent.Users.Add(found)
			}
			if c.countsIdle || !c.dependent.IsIdle {
				q.candidates = append(q.candidates, c)
			}
		}
	}
	for h, uses := range r.uses {
		found := h.root.query.entries[h.entry]
		for _, u := range uses {
			found.Add(r.usersOf(u))
		}
		h.root.query.entries[h.entry] = found
	}
	return nil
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
