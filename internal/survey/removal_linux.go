package survey

// This file has the steps of a survey before a deletion. rule_linux.go decides which mounts count.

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
